/* A profiler that must see MPI_Init before any other call. */
#include <mpi.h>
#include <stdio.h>

static int has_started;

int MPI_Init(int *count, char ***arguments)
{
    has_started = 1;
    return PMPI_Init(count, arguments);
}

int MPI_Barrier(MPI_Comm comm)
{
    printf("the profiler sees a barrier, and has started: %d\n", has_started);
    return PMPI_Barrier(comm);
}
