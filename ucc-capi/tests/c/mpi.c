/* Checks MPI's collectives, and that this library served each one: Open MPI falls back silently.
 *
 *   mpi SCENARIO LIBRARY
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include <mpi-ext.h>

enum { MAX_RANKS = 8, LARGE = 30001, ROOM = MAX_RANKS * (LARGE + 2 * MAX_RANKS) };

static MPI_Comm comm;
static int rank, size, posts, src[ROOM], dst[ROOM];
static int (*library_post)(void *request);

#define CHECK(condition) check(condition, #condition, __LINE__)
static void check(bool holds, const char *text, int line)
{
    if (!holds) {
        fprintf(stderr, "line %d: rank %d of %d: not true: %s\n", line, rank, size, text);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* Open MPI finds this one first. It counts what the library accepts. */
int ucc_collective_post(void *request)
{
    int status = library_post(request);
    posts += status == 0;
    return status;
}

/* Makes the blocking or the non-blocking form of a call, which must reach the library. Open MPI
 * skips some calls that have no data. */
static bool is_blocking, is_empty;
#define SERVED(blocking, non_blocking, ...) \
    do { \
        int before = posts; \
        MPI_Request request = MPI_REQUEST_NULL; \
        is_blocking ? MPI_##blocking(__VA_ARGS__) : MPI_##non_blocking(__VA_ARGS__, &request); \
        MPI_Wait(&request, MPI_STATUS_IGNORE); \
        CHECK(is_empty || posts == before + 1); \
    } while (0)

static void use(MPI_Comm chosen)
{
    MPI_Comm_rank(comm = chosen, &rank);
    MPI_Comm_size(comm, &size);
}

/* What rank `from` has for rank `to`; SUM stands for the sum over all ranks. */
enum { SUM = -1 };
static int value(int from, int to, int index)
{
    int common = to * 100 + index;
    return from == SUM ? size * (size - 1) / 2 * 1000 + size * common : from * 1000 + common;
}

static void put(int *block, int count, int from, int to)
{
    for (int index = 0; index < count; index++)
        block[index] = value(from, to, index);
}

/* Checks a block, and spoils it for the next call. */
static bool holds(int *block, int count, int from, int to)
{
    for (int index = 0; index < count; block[index++] = -1)
        if (block[index] != value(from, to, index))
            return false;
    return true;
}

#define EACH(peer) for (int peer = 0; peer < size; peer++)

static void check_regular(int count, int root, bool in_place)
{
    bool is_root = rank == root;
    void *from = in_place ? MPI_IN_PLACE : src, *from_at_root = is_root ? from : src;
    MPI_Datatype from_type = in_place ? MPI_DATATYPE_NULL : MPI_INT;
    int *input = in_place ? dst : src, *own = in_place ? dst + rank * count : src;

    SERVED(Barrier, Ibarrier, comm);

    put(dst, count, rank, 0);
    SERVED(Bcast, Ibcast, dst, count, MPI_INT, root, comm);
    CHECK(holds(dst, count, root, 0));

    put(input, count, rank, 0);
    SERVED(Allreduce, Iallreduce, from, dst, count, MPI_INT, MPI_SUM, comm);
    CHECK(holds(dst, count, SUM, 0));

    put(is_root ? input : src, count, rank, 0);
    SERVED(Reduce, Ireduce, from_at_root, is_root ? dst : NULL, count, MPI_INT, MPI_SUM, root, comm);
    CHECK(!is_root || holds(dst, count, SUM, 0));

    put(own, count, rank, 0);
    SERVED(Allgather, Iallgather, from, count, from_type, dst, count, MPI_INT, comm);
    EACH(peer) CHECK(holds(dst + peer * count, count, peer, 0));

    put(is_root ? own : src, count, rank, 0);
    SERVED(Gather, Igather, from_at_root, count, MPI_INT, is_root ? dst : NULL, count, MPI_INT, root, comm);
    EACH(peer) CHECK(!is_root || holds(dst + peer * count, count, peer, 0));

    EACH(peer) put(input + peer * count, count, rank, peer);
    SERVED(Alltoall, Ialltoall, from, count, from_type, dst, count, MPI_INT, comm);
    EACH(peer) CHECK(holds(dst + peer * count, count, peer, rank));

    EACH(peer) put(src + peer * count, count, rank, peer);
    void *to = in_place && is_root ? MPI_IN_PLACE : dst;
    SERVED(Scatter, Iscatter, is_root ? src : NULL, count, MPI_INT, to, count, MPI_INT, root, comm);
    CHECK(to != dst || holds(dst, count, root, rank));

    SERVED(Reduce_scatter_block, Ireduce_scatter_block, src, dst, count, MPI_INT, MPI_SUM, comm);
    CHECK(holds(dst, count, SUM, rank));
}

/* The blocks lie in reverse order around the buffer's address, so some displacements are negative. */
static void check_vector(int count, int root, bool in_place)
{
    bool is_root = rank == root;
    int counts[MAX_RANKS], pair_counts[MAX_RANKS], starts[MAX_RANKS], stride = count + 2 * size;
    EACH(peer) {
        counts[peer] = count ? count + peer - 1 : 0;
        pair_counts[peer] = count ? counts[peer] + rank : 0;
        starts[peer] = (size - 2 - peer) * stride;
    }
    int *src_base = src + stride, *dst_base = dst + stride, mine = counts[rank];
    void *from = in_place ? MPI_IN_PLACE : src_base;
    int *own = in_place ? dst_base + starts[rank] : src_base;

    put(own, mine, rank, 0);
    SERVED(Allgatherv, Iallgatherv, from, mine, MPI_INT, dst_base, counts, starts, MPI_INT, comm);
    EACH(peer) CHECK(holds(dst_base + starts[peer], counts[peer], peer, 0));

    put(is_root ? own : src_base, mine, rank, 0);
    SERVED(Gatherv, Igatherv, is_root ? from : src_base, mine, MPI_INT, dst_base,
           is_root ? counts : NULL, is_root ? starts : NULL, MPI_INT, root, comm);
    EACH(peer) CHECK(!is_root || holds(dst_base + starts[peer], counts[peer], peer, 0));

    EACH(peer) put((in_place ? dst_base : src_base) + starts[peer], pair_counts[peer], rank, peer);
    SERVED(Alltoallv, Ialltoallv, from, pair_counts, starts, MPI_INT, dst_base, pair_counts, starts,
           MPI_INT, comm);
    EACH(peer) CHECK(holds(dst_base + starts[peer], pair_counts[peer], peer, rank));

    EACH(peer) put(src_base + starts[peer], counts[peer], rank, peer);
    void *to = in_place && is_root ? MPI_IN_PLACE : dst;
    SERVED(Scatterv, Iscatterv, src_base, is_root ? counts : NULL, is_root ? starts : NULL, MPI_INT, to,
           mine, MPI_INT, root, comm);
    CHECK(to != dst || holds(dst, mine, root, rank));

    for (int peer = 0, start = 0; peer < size; start += counts[peer++])
        put(src + start, counts[peer], rank, peer);
    SERVED(Reduce_scatter, Ireduce_scatter, src, dst, counts, MPI_INT, MPI_SUM, comm);
    CHECK(holds(dst, mine, SUM, rank));
}

static void check_types(void)
{
#ifdef MPIX_C_FLOAT16
    /* Sums of 1.0 in half precision, by the number of ranks. */
    const uint16_t sums[] = {0, 0x3c00, 0x4000, 0x4200, 0x4400, 0x4500, 0x4600, 0x4700, 0x4800};
    uint16_t half = sums[1];
    MPI_Allreduce(MPI_IN_PLACE, &half, 1, MPIX_C_FLOAT16, MPI_SUM, comm);
    CHECK(half == sums[size]);
#endif
    long double wide = 1.5;
    MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, comm);
    CHECK(wide == 1.5 * size);
    double _Complex complex = 1 + 2i;
    MPI_Allreduce(MPI_IN_PLACE, &complex, 1, MPI_C_DOUBLE_COMPLEX, MPI_SUM, comm);
    CHECK(complex == size + 2i * size);
    int pair[] = {rank, rank};
    MPI_Allreduce(MPI_IN_PLACE, pair, 1, MPI_2INT, MPI_MAXLOC, comm);
    CHECK(pair[0] == size - 1 && pair[1] == size - 1);

    /* In place, MPI wants the result elsewhere than UCC puts it. */
    EACH(peer) put(dst + 2 * peer, 2, rank, peer);
    MPI_Reduce_scatter_block(MPI_IN_PLACE, dst, 2, MPI_INT, MPI_SUM, comm);
    CHECK(holds(dst, 2, SUM, rank));
}

static void check_many_in_flight(void)
{
    enum { CALLS = 100 };
    MPI_Request requests[CALLS];
    int before = posts;
    put(dst, CALLS, rank, 0);
    for (int call = 0; call < CALLS; call++)
        MPI_Iallreduce(MPI_IN_PLACE, dst + call, 1, MPI_INT, MPI_SUM, comm, &requests[call]);
    MPI_Waitall(CALLS, requests, MPI_STATUSES_IGNORE);
    CHECK(holds(dst, CALLS, SUM, 0) && posts == before + CALLS);
}

/* Open MPI gives each new communicator the id of the one before. */
static void check_splits(void)
{
    for (int round = 0; round < 40; round++) {
        MPI_Comm part;
        int color = size >= 4 ? (rank + round) % size % 2 : 0;
        MPI_Comm_split(comm, color, round % 2 ? rank : -rank, &part);
        use(part);
        is_blocking = round % 3;
        check_regular(3, round % size, false);
        MPI_Comm_free(&part);
        use(MPI_COMM_WORLD);
    }
}

static void check_everything(void)
{
    const int counts[] = {0, 1, 100, LARGE};
    for (int form = 0; form < 16; form++) {
        is_blocking = form & 1;
        is_empty = counts[form / 4] == 0;
        check_regular(counts[form / 4], form % size, form & 2);
        check_vector(counts[form / 4], form % size, form & 2);
    }
    check_types();
    check_many_in_flight();
    check_splits();
}

/* Valid calls that run on UCC, in which Open MPI keeps the odd or the even ranks' part for itself. */
static void check_mixed_datatypes(void)
{
    MPI_Datatype pair;
    MPI_Type_contiguous(2, MPI_INT, &pair);
    MPI_Type_commit(&pair);
    is_empty = true;
    for (int form = 0; form < 4; form++) {
        is_blocking = form & 1;
        bool is_derived = rank % 2 == form / 2;
        MPI_Datatype type = is_derived ? pair : MPI_INT;
        int count = is_derived ? 1 : 2, counts[MAX_RANKS], starts[MAX_RANKS], before = posts;
        EACH(peer) counts[peer] = count, starts[peer] = peer * count;

        EACH(peer) put(src + 2 * peer, 2, rank, peer);
        SERVED(Scatter, Iscatter, src, count, type, dst, 2, MPI_INT, 0, comm);
        CHECK(holds(dst, 2, 0, rank));

        EACH(peer) put(dst + 2 * peer, 2, rank, peer);
        SERVED(Alltoall, Ialltoall, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, dst, count, type, comm);
        EACH(peer) CHECK(holds(dst + 2 * peer, 2, peer, rank));

        EACH(peer) put(dst + 2 * peer, 2, rank, peer);
        SERVED(Alltoallv, Ialltoallv, MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, dst, counts, starts,
               type, comm);
        EACH(peer) CHECK(holds(dst + 2 * peer, 2, peer, rank));

        put(dst, 2, rank, 0);
        MPI_Allreduce(MPI_IN_PLACE, dst, 2, MPI_INT, MPI_SUM, comm);
        CHECK(holds(dst, 2, SUM, 0) && posts == before + 1);
    }
    MPI_Type_free(&pair);
}

/* The standard forbids these, but they run on Open MPI and on UCC. */
static void check_longer_receives(void)
{
    int sent[MAX_RANKS], room[MAX_RANKS], starts[MAX_RANKS];
    for (int count = 1; count < LARGE; count *= 150) {
        is_blocking = !is_blocking;
        EACH(peer) sent[peer] = count, room[peer] = LARGE, starts[peer] = peer * LARGE;
        memset(dst, -1, sizeof dst);
        put(src, count, rank, 0);
        SERVED(Gatherv, Igatherv, src, count, MPI_INT, dst, room, starts, MPI_INT, 0, comm);
        EACH(peer) CHECK(rank > 0 || (holds(dst + starts[peer], count, peer, 0) && dst[starts[peer] + count] == -1));
        EACH(peer) put(src + starts[peer], count, 0, peer);
        SERVED(Scatterv, Iscatterv, src, sent, starts, MPI_INT, dst, LARGE, MPI_INT, 0, comm);
        CHECK(holds(dst, count, 0, rank) && dst[count] == -1);
    }
}

static long sleeps(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

/* Rank 0 waits for 200 ms, in which naps would number many hundreds. */
static void check_that_a_wait_never_sleeps(void)
{
    MPI_Barrier(comm);
    long before = sleeps();
    if (rank > 0)
        usleep(200000);
    MPI_Barrier(comm);
    CHECK(sleeps() - before < 50);
}

int main(int argc, char **argv)
{
    Dl_info origin;
    library_post = dlsym(RTLD_NEXT, "ucc_collective_post");
    MPI_Init(&argc, &argv);
    use(MPI_COMM_WORLD);
    CHECK(argc == 3 && size <= MAX_RANKS);
    CHECK(dladdr(library_post, &origin) && !strcmp(origin.dli_fname, argv[2]));

    if (!strcmp(argv[1], "correct"))
        check_everything();
    else if (!strcmp(argv[1], "mixed_datatypes"))
        check_mixed_datatypes();
    else if (!strcmp(argv[1], "longer_receives"))
        check_longer_receives();
    else if (!strcmp(argv[1], "long_wait"))
        check_that_a_wait_never_sleeps();
    else if (!strcmp(argv[1], "different_counts"))
        SERVED(Allreduce, Iallreduce, src, dst, 4 + 4 * rank, MPI_INT, MPI_SUM, comm);
    else if (!strcmp(argv[1], "different_operations"))
        MPI_Allreduce(src, dst, 4, MPI_INT, rank ? MPI_MAX : MPI_SUM, comm);
    else if (rank == 0)
        MPI_Allreduce(src, dst, 4, MPI_INT, MPI_SUM, comm);
    else
        MPI_Bcast(dst, 4, MPI_INT, 0, comm);

    MPI_Finalize();
    if (rank == 0)
        puts("all is well");
    return 0;
}
