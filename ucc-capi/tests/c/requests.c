/* Callbacks, reposting and threads. */
#include "harness.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

struct watched {
    ucc_coll_req_h request;
    int callbacks, posts;
};

/* Posts again until all posts are made, and then finalizes as Open MPI does. */
static void on_end(void *data, ucc_status_t status)
{
    struct watched *watched = data;
    OK(status);
    OK(ucc_collective_test(watched->request));
    if (++watched->callbacks < watched->posts)
        OK(ucc_collective_post(watched->request));
    else
        OK(ucc_collective_finalize(watched->request));
}

static void run_watched(ucc_coll_args_t args, int posts)
{
    struct watched watched = {.posts = posts};
    args.mask |= UCC_COLL_ARGS_FIELD_CB;
    args.cb = (ucc_coll_callback_t){on_end, &watched};
    OK(ucc_collective_init(&args, &watched.request, world));
    OK(ucc_collective_post(watched.request));
    if (size == 1)
        EXPECT(watched.callbacks, posts);
    while (watched.callbacks < posts)
        OK(ucc_context_progress(context));
    OK(ucc_context_progress(context));
    EXPECT(watched.callbacks, posts);
}

SCENARIO(finalize_inside_the_callback)
{
    static int numbers[100000];
    for (int count = 1; count <= 100000; count *= 10) {
        numbers[count - 1] = 1;
        run_watched(sum_of(numbers, count), 1);
        EXPECT(numbers[count - 1], size);
    }
    ucc_coll_args_t empty = call_of(UCC_COLL_TYPE_ALLTOALL);
    empty.src.info = empty.dst.info = ints(NULL, 0);
    run_watched(empty, 1);
    run_watched(sum_of(NULL, 0), 1);
}

SCENARIO(post_again_inside_the_callback)
{
    int number = 1;
    run_watched(sum_of(&number, 1), 20);
    EXPECT(number, 1 << 20);
}

SCENARIO(callbacks_may_chain_without_end)
{
    run_watched(call_of(UCC_COLL_TYPE_BARRIER), 300000);
}

SCENARIO(persistent_requests)
{
    int numbers[2];
    ucc_coll_req_h requests[2];
    for (int i = 0; i < 2; i++) {
        ucc_coll_args_t args = sum_of(&numbers[i], 1);
        set_flag(&args, UCC_COLL_ARGS_FLAG_PERSISTENT);
        OK(ucc_collective_init(&args, &requests[i], world));
    }
    for (int round = 0; round < 50; round++) {
        numbers[0] = round, numbers[1] = -round;
        if (rank == 1 && round == 0)
            meet();
        OK(ucc_collective_post(requests[rank]));
        if (rank == 0 && round == 0) {
            INVALID(ucc_collective_post(requests[0]));
            INVALID(ucc_collective_finalize(requests[0]));
            meet();
        }
        OK(ucc_collective_post(requests[1 - rank]));
        OK(await(requests[0]));
        OK(await(requests[1]));
        CHECK(numbers[0] == 2 * round && numbers[1] == -2 * round);
    }
    OK(ucc_collective_finalize(requests[0]));
    OK(ucc_collective_finalize(requests[1]));
}

enum { POSTERS = 2, CALLS = 1500 };
static int sums[POSTERS * CALLS];
static _Atomic ucc_coll_req_h queue[POSTERS * CALLS];

/* Tags match the calls, since the threads interleave differently on each rank. */
static void *post_many(void *first)
{
    for (int call = (intptr_t)first; call < POSTERS * CALLS; call += POSTERS) {
        sums[call] = call;
        ucc_coll_args_t args = sum_of(&sums[call], 1);
        args.mask |= UCC_COLL_ARGS_FIELD_TAG;
        args.tag = call;
        queue[call] = start(args, world);
    }
    return NULL;
}

/* As in PyTorch, some threads post while another makes progress and finalizes. */
SCENARIO(progress_on_another_thread)
{
    pthread_t posters[POSTERS];
    for (intptr_t i = 0; i < POSTERS; i++)
        EXPECT(pthread_create(&posters[i], NULL, post_many, (void *)i), 0);
    for (int call = 0; call < POSTERS * CALLS; call++) {
        while (!queue[call])
            sched_yield();
        OK(finish(queue[call]));
        EXPECT(sums[call], call * size);
    }
    for (int i = 0; i < POSTERS; i++)
        pthread_join(posters[i], NULL);
}

static atomic_int allocations;

void *malloc(size_t bytes)
{
    extern void *__libc_malloc(size_t bytes);
    allocations++;
    return __libc_malloc(bytes);
}

SCENARIO(no_allocation_after_warm_up)
{
    CHECK(allocations > 0);
    for (int call = 0; call < 2000; call++) {
        if (call == 1000)
            allocations = 0;
        EXPECT(sum_over(world, call), call * size);
    }
    /* A pool may still grow when the ranks drift further apart than before. */
    CHECK(allocations < 20);
}
