/* Device memory and CUDA streams. The driver is loaded at run time, so this builds without CUDA. */
#include "harness.h"

#include <dlfcn.h>

/* On x86-64 and Arm Linux, integers and pointers travel alike in fixed and variadic calls. */
static void *driver;
#define CUDA(name, ...) EXPECT(((int (*)(size_t, ...))dlsym(driver, #name))((size_t)__VA_ARGS__), 0)

enum { COUNT = 5000, BYTES = COUNT * sizeof(int), NON_BLOCKING = 1, CAPTURE_GLOBAL = 0 };

static void *stream;
static int *on_device, *pinned;

static void open_gpu(void)
{
    void *gpu_context;
    CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW));
    CUDA(cuInit, 0);
    CUDA(cuDevicePrimaryCtxRetain, &gpu_context, rank);
    CUDA(cuCtxSetCurrent, gpu_context);
    CUDA(cuStreamCreate, &stream, NON_BLOCKING);
    CUDA(cuMemAlloc_v2, &on_device, (size_t)BYTES);
    CUDA(cuMemHostAlloc, &pinned, (size_t)BYTES, 0);
}

static void enqueue_copy(void *to, void *from)
{
    CUDA(cuMemcpyAsync, to, from, (size_t)BYTES, stream);
}

static void set_input(int round)
{
    for (int i = 0; i < COUNT; i++)
        pinned[i] = round + i + rank;
}

static void await_sum(int round)
{
    CUDA(cuStreamSynchronize, stream);
    for (int i = 0; i < COUNT; i++)
        EXPECT(pinned[i], size * (round + i) + size * (size - 1) / 2);
}

static ucc_ee_h open_engine(void)
{
    ucc_ee_h engine;
    OK(ucc_ee_create(world, &(ucc_ee_params_t){UCC_EE_CUDA_STREAM, stream, sizeof stream}, &engine));
    return engine;
}

SCENARIO(device_memory)
{
    open_gpu();
    for (int round = 0; round < 2; round++) {
        set_input(round);
        enqueue_copy(on_device, pinned);
        CUDA(cuStreamSynchronize, stream);
        ucc_coll_args_t args = sum_of(on_device, COUNT);
        args.dst.info.mem_type = round ? UCC_MEMORY_TYPE_CUDA : UCC_MEMORY_TYPE_UNKNOWN;
        OK(run(args, world));
        enqueue_copy(pinned, on_device);
        await_sum(round);
    }
}

/* As PyTorch does: it asks for the event at once, and then relies on the stream alone. */
SCENARIO(stream_engines)
{
    open_gpu();
    ucc_ee_h engine = open_engine();
    for (int round = 0; round < 3; round++) {
        set_input(round);
        enqueue_copy(on_device, pinned);
        ucc_coll_req_h empty = trigger(engine, sum_of(on_device, 0));
        expect_post(engine, empty);
        ucc_coll_req_h sum = trigger(engine, sum_of(on_device, COUNT));
        expect_post(engine, sum);
        enqueue_copy(pinned, on_device);
        await_sum(round);
        OK(finish(empty));
        OK(finish(sum));
    }

    set_input(40);
    enqueue_copy(on_device, pinned);
    ucc_coll_req_h message = trigger(engine, message_of(1, 0, 7, on_device));
    expect_post(engine, message);
    enqueue_copy(pinned, on_device);
    CUDA(cuStreamSynchronize, stream);
    CHECK(pinned[0] == 41 && pinned[1] == 41 + rank);
    OK(finish(message));
    OK(ucc_ee_destroy(engine));
}

SCENARIO(stream_engines_in_a_graph)
{
    open_gpu();
    ucc_ee_h engine = open_engine();
    void *graph, *replay;
    CUDA(cuStreamBeginCapture_v2, stream, CAPTURE_GLOBAL);
    enqueue_copy(on_device, pinned);
    ucc_coll_req_h sum = trigger(engine, sum_of(on_device, COUNT));
    expect_post(engine, sum);
    enqueue_copy(pinned, on_device);
    CUDA(cuStreamEndCapture, stream, &graph);
    OK(finish(sum));

    CUDA(cuGraphInstantiateWithFlags, &replay, graph, 0ull);
    for (int round = 0; round < 3; round++) {
        set_input(round);
        CUDA(cuGraphLaunch, replay, stream);
        await_sum(round);
    }
    CUDA(cuGraphExecDestroy, replay);
    CUDA(cuGraphDestroy, graph);
    OK(ucc_ee_destroy(engine));
}
