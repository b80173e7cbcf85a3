/* What surrounds the collectives: communicators, threads, MPI's own traffic and errors. */
#include "harness.h"

#include <pthread.h>

static int sum_over(MPI_Comm over, int number)
{
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &number, 1, MPI_INT, MPI_SUM, over) == MPI_SUCCESS);
    return number;
}

/* MPI gives a freed communicator's handle to the next, which has other members. */
SCENARIO(communicators)
{
    const int world_rank = rank, world_size = size;
    for (int round = 0; round < 4; round++) {
        MPI_Comm part;
        MPI_Comm_split(MPI_COMM_WORLD, (world_rank + round) % world_size < 2, round % 2 ? -world_rank : 0, &part);
        use(part);
        check_movement(round);
        MPI_Comm_free(&part);
    }
    use(MPI_COMM_SELF);
    check_movement(3), check_reductions(3);
}

static int sum_at_the_end(MPI_Comm self, int key, void *value, void *state)
{
    (void)self, (void)key, (void)value, (void)state;
    CHECK(sum_over(MPI_COMM_WORLD, 1) == size), served++;
    return MPI_SUCCESS;
}

SCENARIO(a_collective_inside_finalize)
{
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_at_the_end, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
}

static int sum_while_freed(MPI_Comm freed, int key, void *value, void *state)
{
    (void)key, (void)value, (void)state;
    CHECK(sum_over(freed, 1) == size), passed++;
    return MPI_SUCCESS;
}

/* The attribute is set on an unused communicator, then before its first use, then after. */
SCENARIO(a_collective_inside_free)
{
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_while_freed, &key, NULL);
    for (int round = 0; round < 3; round++) {
        MPI_Comm all, alone;
        MPI_Comm_dup(comm, &all);
        if (round == 2)
            SERVED(MPI_Barrier(all));
        MPI_Comm_set_attr(all, key, NULL);
        if (round == 1)
            SERVED(MPI_Barrier(all));
        MPI_Comm_free(&all);
        MPI_Comm_split(comm, rank, 0, &alone);
        CHECK(sum_over(alone, 1) == 1), served++;
        MPI_Comm_free(&alone);
    }
}

SCENARIO(both_names_meet)
{
    SERVED(rank % 2 ? PMPI_Barrier(comm) : MPI_Barrier(comm));
}

static void keep_left(void *from, void *to, int *count, MPI_Datatype *type)
{
    memcpy(to, from, *count * sizeof(int)), (void)type;
}

SCENARIO(calls_that_mpi_keeps)
{
    int number = 1, both[2];
    MPI_Request request;
    PASSED(MPI_Iallreduce(MPI_IN_PLACE, &number, 1, MPI_INT, MPI_SUM, comm, &request));
    /* Rank 0 must move it on from inside the barrier. */
    if (rank > 0)
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    SERVED(MPI_Barrier(comm));
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(number == size);

    MPI_Op ordered;
    MPI_Op_create(keep_left, false, &ordered);
    PASSED(MPI_Allreduce(&rank, &number, 1, MPI_INT, ordered, comm));
    CHECK(number == 0);

    MPI_Comm half, across, ring;
    MPI_Comm_split(comm, rank > 0, 0, &half);
    MPI_Intercomm_create(half, 0, comm, rank == 0, 0, &across);
    PASSED(MPI_Allreduce(&(int){1}, &number, 1, MPI_INT, MPI_SUM, across));
    CHECK(number == (rank ? 1 : size - 1));

    MPI_Cart_create(comm, 1, &size, &(int){true}, false, &ring);
    PASSED(MPI_Neighbor_allgather(&rank, 1, MPI_INT, both, 1, MPI_INT, ring));
    CHECK(both[1] == (rank + 1) % size);
    MPI_Comm_free(&half), MPI_Comm_free(&across), MPI_Comm_free(&ring), MPI_Op_free(&ordered);
}

/* Rank 1 cannot reach the barrier until rank 0, which is in it, has received. */
SCENARIO(pending_traffic)
{
    enum { MESSAGES = 20 };
    MPI_Request requests[MESSAGES];
    for (int index = 0; index < MESSAGES && rank == 0; index++)
        MPI_Irecv(dst + index * (ROOM / MESSAGES), ROOM / MESSAGES, MPI_BYTE, 1, 0, comm, requests + index);
    if (rank == 1)
        usleep(30000);
    for (int index = 0; index < MESSAGES && rank == 1; index++)
        MPI_Ssend(src, ROOM / MESSAGES, MPI_BYTE, 0, 0, comm);
    SERVED(MPI_Barrier(comm));
    for (int index = 0; index < MESSAGES && rank == 0; index++)
        MPI_Wait(requests + index, MPI_STATUS_IGNORE);
}

enum { THREADS = 3 };
static MPI_Comm of_thread[THREADS];

static void *work(void *argument)
{
    const int thread = (int)(size_t)argument;
    /* The ranks first use these communicators in different orders. */
    usleep((thread + rank) % THREADS * 10000);
    for (int round = 0; round < 100; round++) {
        int least[2] = {-thread * rank, rank};
        CHECK(sum_over(of_thread[thread], round + 1000 * thread) == size * (round + 1000 * thread)), served++;
        SERVED(MPI_Allreduce(MPI_IN_PLACE, least, 1, MPI_2INT, MPI_MINLOC, of_thread[thread]));
        CHECK(least[0] == -thread * (size - 1) && least[1] == (thread ? size - 1 : 0));
    }
    MPI_Comm_free(of_thread + thread);
    return NULL;
}

SCENARIO(threads)
{
    pthread_t ids[THREADS];
    for (size_t thread = 0; thread < THREADS; thread++)
        MPI_Comm_dup(comm, of_thread + thread);
    for (size_t thread = 0; thread < THREADS; thread++)
        pthread_create(ids + thread, NULL, work, (void *)thread);
    for (size_t thread = 0; thread < THREADS; thread++)
        pthread_join(ids[thread], NULL);
}

static int handled;

static void note_error(MPI_Comm *failed, int *code, ...)
{
    CHECK(*failed == comm);
    MPI_Error_class(*code, &handled);
}

#define FAILS(class, call) (handled = 0, CHECK((call) != MPI_SUCCESS), CHECK(handled == (class)))

SCENARIO(errors)
{
    MPI_Errhandler handler;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_get_errhandler(comm, &handler);
    CHECK(handler == MPI_ERRORS_ARE_FATAL);
    MPI_Comm_create_errhandler(note_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    FAILS(MPI_ERR_ROOT, MPI_Bcast(src, 1, MPI_INT, size, comm));
    FAILS(MPI_ERR_COUNT, MPI_Allreduce(src, dst, -1, MPI_INT, MPI_SUM, comm));
    FAILS(MPI_ERR_TYPE, MPI_Bcast(src, 1, MPI_DATATYPE_NULL, 0, comm));
    FAILS(MPI_ERR_BUFFER, MPI_Allgather(src, 1, MPI_INT, MPI_IN_PLACE, 1, MPI_INT, comm));
    FAILS(MPI_ERR_BUFFER, MPI_Allreduce(NULL, dst, 1, MPI_INT, MPI_SUM, comm));
    MPI_Allreduce(src, dst, 1, MPI_DOUBLE, MPI_BAND, comm), passed++;
    CHECK(handled == MPI_ERR_OP);
    CHECK(sum_over(comm, 1) == size), served++;
    FAILS(MPI_ERR_NOT_SAME, MPI_Allreduce(src, dst, 4 + rank, MPI_INT, MPI_SUM, comm));
    MPI_Comm_free(&comm), MPI_Errhandler_free(&handler);
    CHECK(sum_over(MPI_COMM_WORLD, 1) == size), served++;
}

SCENARIO(a_rank_skips_a_call)
{
    if (rank == 0)
        MPI_Barrier(comm);
}

SCENARIO(device)
{
    use_device();
    check_movement(1), check_reductions(3);
}

/* Only the processes with HAS_LIBRARY in their environment have it. Nothing of its may reach a receive. */
SCENARIO(outsiders)
{
    const bool has_library = getenv("HAS_LIBRARY");
    MPI_Comm alike;
    MPI_Request request;
    int number = -1;
    MPI_Irecv(&number, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &request);
    MPI_Send(&rank, 1, MPI_INT, (rank + 1) % size, 0, comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK((number + 1) % size == rank);
    CHECK(sum_over(comm, 1) == size), passed++;
    MPI_Comm_split(comm, has_library, 0, &alike);
    use(alike);
    CHECK(sum_over(comm, 1) == size), served++;
    MPI_Comm_free(&alike);
}

SCENARIO(spawn)
{
    char program[4096] = "";
    MPI_Comm across, all;
    MPI_Comm_get_parent(&across);
    const bool is_child = across != MPI_COMM_NULL;
    CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    if (!is_child)
        MPI_Comm_spawn(program, (char *[]){"spawn", NULL}, 2, MPI_INFO_NULL, 0, comm, &across, MPI_ERRCODES_IGNORE);
    CHECK(sum_over(comm, 1) == size), served++;
    MPI_Intercomm_merge(across, is_child, &all);
    use(all);
    CHECK(sum_over(comm, 1) == size), passed++;
    MPI_Comm_free(&all), MPI_Comm_disconnect(&across);
}

SCENARIO(the_root_finalizes_first)
{
    int number = rank;
    SERVED(MPI_Barrier(comm));
    usleep(rank > 0 ? 50000 : 0);
    SERVED(MPI_Bcast(&number, 1, MPI_INT, 0, comm));
    CHECK(number == 0);
}
