/* Four processes add up their numbers.
 *
 *   cc allreduce.c $(pkg-config --cflags --libs ucc) -o allreduce && ./allreduce
 *
 * UCC leaves it to its client to start the ranks and to introduce them with an allgather. Here they
 * are forked, and meet in shared memory. A real client would use MPI or a key-value store.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucc/api/ucc.h>
#include <unistd.h>

enum { RANKS = 4 };

static unsigned rank;
static struct {
    pthread_barrier_t barrier;
    char bytes[1 << 20];
} *shared;

static ucc_status_t allgather(void *mine, void *all, size_t size, void *info, void **request)
{
    if (RANKS * size > sizeof shared->bytes)
        return UCC_ERR_NO_MEMORY;
    memcpy(shared->bytes + rank * size, mine, size);
    pthread_barrier_wait(&shared->barrier);
    memcpy(all, shared->bytes, RANKS * size);
    pthread_barrier_wait(&shared->barrier);
    *request = info;
    return UCC_OK;
}

/* The allgather above has ended when it returns, so there is nothing to test or free. */
static ucc_status_t done(void *request)
{
    (void)request;
    return UCC_OK;
}

/* Passes UCC_INPROGRESS on. The library has logged the cause of an error. */
static ucc_status_t check(ucc_status_t status)
{
    if (status < UCC_OK) {
        fprintf(stderr, "rank %u: %s\n", rank, ucc_status_string(status));
        exit(1);
    }
    return status;
}

static void run_rank(void)
{
    ucc_lib_h lib;
    check(ucc_init(&(ucc_lib_params_t){.mask = 0}, NULL, &lib));

    ucc_context_params_t context_params = {
        .mask = UCC_CONTEXT_PARAM_FIELD_OOB,
        .oob = {.allgather = allgather, .req_test = done, .req_free = done,
                .n_oob_eps = RANKS, .oob_ep = rank},
    };
    ucc_context_h context;
    check(ucc_context_create(lib, &context_params, NULL, &context));

    ucc_team_h team;
    check(ucc_team_create_post(&context, 1, &(ucc_team_params_t){.mask = 0}, &team));
    while (check(ucc_team_create_test(team)) == UCC_INPROGRESS)
        check(ucc_context_progress(context));

    double mine = rank + 1, sum;
    ucc_coll_args_t args = {
        .coll_type = UCC_COLL_TYPE_ALLREDUCE,
        .src.info = {&mine, 1, UCC_DT_FLOAT64, UCC_MEMORY_TYPE_HOST},
        .dst.info = {&sum, 1, UCC_DT_FLOAT64, UCC_MEMORY_TYPE_HOST},
        .op = UCC_OP_SUM,
    };
    ucc_coll_req_h request;
    check(ucc_collective_init_and_post(&args, &request, team));
    while (check(ucc_collective_test(request)) == UCC_INPROGRESS)
        check(ucc_context_progress(context));
    check(ucc_collective_finalize(request));
    printf("rank %u: the sum is %g\n", rank, sum);

    check(ucc_team_destroy(team));
    check(ucc_context_destroy(context));
    check(ucc_finalize(lib));
}

int main(void)
{
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        return 1;
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, RANKS);

    for (rank = 0; rank < RANKS; rank++)
        if (fork() == 0) {
            run_rank();
            return 0;
        }
    int status, failures = 0;
    while (wait(&status) > 0)
        failures += status != 0;
    return failures;
}
