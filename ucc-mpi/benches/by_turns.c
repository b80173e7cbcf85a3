/* Times MPI's own collectives and those of a preloaded libucc_mpi.so by turns, in one job, and prints how
 * many times as fast the second are. A size is that of one block. Each call has fresh ends in its input.
 *
 *   mpicc -O2 by_turns.c -o by_turns -lm -ldl && mpirun -np 2 env LD_PRELOAD=libucc_mpi.so ./by_turns
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ALLTOALL, ALLTOALLV, ALLREDUCE, ALLGATHER, REDUCE_SCATTER, BCAST, REDUCE, GATHER, SCATTER,
       SCAN, MINLOC, TRANSPOSE, KINDS };
static const char *const NAMES[KINDS] = {"alltoall", "alltoallv", "allreduce", "allgather", "reduce_scatter", "bcast",
                                         "reduce", "gather", "scatter", "scan", "minloc", "alltoallw"};
static const int SIZES[] = {8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 2 << 20, 8 << 20};
enum { SIZE_COUNT = sizeof SIZES / sizeof *SIZES, TURNS = 7, MAX_RANKS = 1024 };
static const double TURN_SECONDS = 0.002;

static void *libmpi;
static double *src, *dst;
static int rank, size, count, counts[MAX_RANKS], starts[MAX_RANKS], ones[MAX_RANKS];
static int row_starts[MAX_RANKS], column_starts[MAX_RANKS];
static MPI_Datatype rows[MAX_RANKS], columns[MAX_RANKS];

/* The preload has taken both of a function's names, so MPI's own is found by its file. */
#define CALL(name, ...) \
    do { \
        static __typeof__(name) *own; \
        own = own ? own : dlsym(libmpi, #name); \
        (is_own ? own : name)(__VA_ARGS__, MPI_COMM_WORLD); \
    } while (0)

static void call(int kind, bool is_own, int root)
{
    const MPI_Datatype real = MPI_DOUBLE;
    for (int block = 0; block < size; block++)
        src[block * count] = src[(block + 1) * count - 1] = rank + root;
    switch (kind) {
    case ALLTOALL: CALL(MPI_Alltoall, src, count, real, dst, count, real); break;
    case ALLTOALLV: CALL(MPI_Alltoallv, src, counts, starts, real, dst, counts, starts, real); break;
    case ALLREDUCE: CALL(MPI_Allreduce, src, dst, count, real, MPI_SUM); break;
    case ALLGATHER: CALL(MPI_Allgather, src, count, real, dst, count, real); break;
    case REDUCE_SCATTER: CALL(MPI_Reduce_scatter_block, src, dst, count, real, MPI_SUM); break;
    case BCAST: CALL(MPI_Bcast, rank == root ? src : dst, count, real, root); break;
    case REDUCE: CALL(MPI_Reduce, src, dst, count, real, MPI_SUM, root); break;
    case GATHER: CALL(MPI_Gather, src, count, real, dst, count, real, root); break;
    case SCATTER: CALL(MPI_Scatter, src, count, real, dst, count, real, root); break;
    case SCAN: CALL(MPI_Scan, src, dst, count, real, MPI_SUM); break;
    case MINLOC: CALL(MPI_Allreduce, src, dst, (count + 1) / 2, MPI_DOUBLE_INT, MPI_MINLOC); break;
    case TRANSPOSE: CALL(MPI_Alltoallw, src, ones, column_starts, columns, dst, ones, row_starts, rows); break;
    }
}

/* The slowest rank's seconds for each call. */
static double turn(int kind, bool is_own, int calls)
{
    call(kind, is_own, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    double seconds = -MPI_Wtime();
    for (int index = 1; index <= calls; index++)
        call(kind, is_own, index % size);
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds / calls;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The transpose is an FFT's: each rank sends the columns of a square-ish slab, and receives rows. */
static double ratio(int kind, int bytes)
{
    count = bytes / sizeof(double);
    const int width = 1 << (int)log2(count) / 2;
    MPI_Type_vector(count / width, width, size * width, MPI_DOUBLE, columns), MPI_Type_commit(columns);
    MPI_Type_contiguous(count, MPI_DOUBLE, rows), MPI_Type_commit(rows);
    for (int peer = 0; peer < size; peer++) {
        counts[peer] = count, starts[peer] = peer * count, ones[peer] = 1;
        columns[peer] = *columns, column_starts[peer] = peer * width * sizeof(double);
        rows[peer] = *rows, row_starts[peer] = peer * bytes;
    }
    int calls[2];
    double ratios[TURNS];
    for (int is_own = 0; is_own < 2; is_own++)
        calls[is_own] = 2 + 2 * (int)(TURN_SECONDS / 2 / turn(kind, is_own, 8));
    for (int index = 0; index < TURNS; index++) {
        const double own = turn(kind, true, calls[true]);
        ratios[index] = own / turn(kind, false, calls[false]);
    }
    MPI_Type_free(columns), MPI_Type_free(rows);
    qsort(ratios, TURNS, sizeof *ratios, by_value);
    return ratios[TURNS / 2];
}

int main(int argc, char **argv)
{
    Dl_info place;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Initialized"), &place);
    libmpi = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    const size_t room = (size_t)size * SIZES[SIZE_COUNT - 1];
    src = malloc(room), dst = malloc(room);
    if (size > MAX_RANKS || !src || !dst || dlsym(libmpi, "MPI_Bcast") == dlsym(RTLD_DEFAULT, "MPI_Bcast")) {
        fprintf(stderr, "this needs libucc_mpi.so preloaded, 16 MiB for each rank, and at most %d ranks\n", MAX_RANKS);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    memset(src, 1, room), memset(dst, 1, room);
    if (rank > 0)
        (void)!freopen("/dev/null", "w", stdout);

    printf("%-15s", "bytes");
    for (int index = 0; index < SIZE_COUNT; index++)
        printf("%9d", SIZES[index]);
    printf("%9s\n", "geomean");
    double all = 0;
    for (int kind = 0; kind < KINDS; kind++) {
        double logs = 0;
        printf("%-15s", NAMES[kind]);
        for (int index = 0; index < SIZE_COUNT; index++) {
            const double times = ratio(kind, SIZES[index]);
            printf("%9.2f", times), logs += log(times) / SIZE_COUNT;
        }
        printf("%9.2f\n", exp(logs)), all += logs / KINDS;
    }
    printf("geomean of all: %.2f\n", exp(all));
    return MPI_Finalize();
}
