/* Execution engines and triggered posts. */
#include "harness.h"

#include <pthread.h>

static ucc_ev_t input_is_ready = {.ev_type = UCC_EVENT_COMPUTE_COMPLETE};

ucc_coll_req_h trigger(ucc_ee_h engine, ucc_coll_args_t args)
{
    ucc_ev_t event;
    scramble(&event, sizeof event);
    event.ev_type = UCC_EVENT_COMPUTE_COMPLETE;
    OK(ucc_collective_init(&args, &event.req, world));
    OK(ucc_collective_triggered_post(engine, &event));
    return event.req;
}

void expect_post(ucc_ee_h engine, ucc_coll_req_h request)
{
    ucc_ev_t *event;
    OK(ucc_ee_get_event(engine, &event));
    CHECK(event->ev_type == UCC_EVENT_COLLECTIVE_POST && event->req == request);
    OK(ucc_ee_ack_event(engine, event));
    EXPECT(ucc_ee_get_event(engine, &event), UCC_ERR_NOT_FOUND);
}

static int computed;

static void *compute(void *engine)
{
    usleep(20000);
    computed = 21;
    OK(ucc_ee_set_event(engine, &input_is_ready));
    return NULL;
}

SCENARIO(thread_engines)
{
    ucc_ee_h engine;
    UNSUPPORTED(ucc_ee_create(world, &(ucc_ee_params_t){.ee_type = UCC_EE_ROCM_STREAM}, &engine));
    OK(ucc_ee_create(world, &(ucc_ee_params_t){.ee_type = UCC_EE_CPU_THREAD}, &engine));

    /* The input is read only after the event. */
    ucc_coll_req_h request = trigger(engine, sum_of(&computed, 1));
    ucc_ev_t event, *none;
    EXPECT(ucc_collective_test(request), UCC_INPROGRESS);
    EXPECT(ucc_ee_get_event(engine, &none), UCC_ERR_NOT_FOUND);
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, compute, engine), 0);
    OK(ucc_ee_wait(engine, &event));
    CHECK(event.ev_type == UCC_EVENT_COLLECTIVE_POST && event.req == request);
    OK(finish(request));
    EXPECT(computed, 42);
    pthread_join(thread, NULL);

    /* The event may come first. */
    OK(ucc_ee_set_event(engine, &input_is_ready));
    request = trigger(engine, sum_of(&computed, 1));
    expect_post(engine, request);
    OK(finish(request));
    EXPECT(computed, 84);

    request = trigger(engine, sum_of(&computed, 1));
    OK(ucc_ee_destroy(engine));
    EXPECT(finish(request), UCC_ERR_NO_MESSAGE);
    EXPECT(sum_over(world, 1), size);
}
