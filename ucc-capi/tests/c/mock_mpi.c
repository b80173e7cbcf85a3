/* A library that passes for an MPI, and puts a callback of its own before an OOB's allgather. */
#include <stddef.h>

typedef int (*allgather)(void *mine, void *all, size_t bytes, void *info, void **request);
static allgather original;

int PMPI_Initialized(int *flag)
{
    *flag = 1;
    return 0;
}

static int forward(void *mine, void *all, size_t bytes, void *info, void **request)
{
    return original(mine, all, bytes, info, request);
}

void mock_take_over(allgather *callback)
{
    original = *callback;
    *callback = forward;
}
