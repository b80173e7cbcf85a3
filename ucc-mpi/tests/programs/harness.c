#include "harness.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>

MPI_Comm comm;
int rank, size;
atomic_int served, passed;
char *src, *dst;

static struct {
    const char *name;
    void (*body)(void);
} scenarios[32];
static char description[200];
static void *driver;

void add_scenario(const char *name, void (*body)(void))
{
    static int count;
    scenarios[count].name = name, scenarios[count++].body = body;
}

void describe(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
}

void check_at(const char *file, int line, const char *text, bool holds)
{
    if (!holds) {
        fprintf(stderr, "%s:%d: rank %d of %d: %s: not true: %s\n", file, line, rank, size, description, text);
        exit(1);
    }
}

void use(MPI_Comm chosen)
{
    MPI_Comm_rank(comm = chosen, &rank);
    MPI_Comm_size(comm, &size);
    CHECK(size <= MAX_RANKS);
}

/* On x86-64 and Arm Linux, integers and pointers travel alike in fixed and variadic calls. */
#define CUDA(name, ...) CHECK(((int (*)(size_t, ...))dlsym(driver, #name))((size_t)__VA_ARGS__) == 0)

void use_device(void)
{
    void *context;
    if (rank > 0 && rank % 2 == 0)
        return;
    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)));
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &context, rank % 2);
    CUDA(cuCtxSetCurrent, context);
    CUDA(cuMemAlloc_v2, &src, (size_t)ROOM);
    CUDA(cuMemAlloc_v2, &dst, (size_t)ROOM);
}

void copy(void *to, const void *from, size_t bytes)
{
    CHECK(bytes <= ROOM);
    if (driver) {
        CUDA(cuMemcpy, to, from, bytes);
        CUDA(cuCtxSynchronize, 0);
    } else {
        memcpy(to, from, bytes);
    }
}

int main(int argc, char **argv)
{
    int provided;
    if (!strcmp(argv[1], "threads"))
        MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    else
        MPI_Init(&argc, &argv);
    src = malloc(ROOM), dst = malloc(ROOM);
    for (char **name = argv + 1; *name; name++) {
        int index = 0;
        while (strcmp(scenarios[index].name, *name))
            index++;
        use(MPI_COMM_WORLD);
        describe("%s", *name);
        scenarios[index].body();
    }
    use(MPI_COMM_WORLD);
    MPI_Finalize();
    printf("expect: rank %d: libucc_mpi.so served %d calls, and passed %d on to MPI\n", rank, served, passed);
    return 0;
}
