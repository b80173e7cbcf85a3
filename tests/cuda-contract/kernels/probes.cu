// Kernels for the driver-contract suite and the probes. Each ends by itself.
// Every field is 8 bytes, so the host passes an array. After a change, run scripts/build-ptx.

typedef unsigned long long u64;

static __device__ __forceinline__ u64 nanoseconds() {
#ifdef __CUDA_ARCH__
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    return clock64();
#endif
}

struct Clock {
    u64* now;
};

extern "C" __global__ void probe_clock(Clock p) { *p.now = nanoseconds(); }

struct Spin {
    u64 deadline;
};

extern "C" __global__ void __launch_bounds__(1024) probe_spin(Spin p) {
    while (nanoseconds() < p.deadline) {}
}

struct __align__(16) Vector {
    u64 low, high;
};

struct Copy {
    char* to;
    const char* from;
    u64 bytes;
};

// Both addresses must be multiples of 16.
extern "C" __global__ void probe_copy(Copy p) {
    const u64 first = (u64)blockIdx.x * blockDim.x + threadIdx.x, step = (u64)gridDim.x * blockDim.x;
    for (u64 i = first; i < p.bytes / 16; i += step) ((Vector*)p.to)[i] = ((const Vector*)p.from)[i];
    for (u64 i = p.bytes / 16 * 16 + first; i < p.bytes; i += step) p.to[i] = p.from[i];
}

struct Counter {
    unsigned* value;
};

extern "C" __global__ void probe_increment(Counter p) { ++*p.value; }

struct HandOff {
    volatile unsigned* ball;
    u64 side, turns, deadline;
};

// Two of these, with sides 0 and 1, take turns at raising one word.
extern "C" __global__ void probe_hand_off(HandOff p) {
    for (unsigned turn = p.side; turn < p.turns; turn += 2) {
        while (*p.ball != turn)
            if (nanoseconds() > p.deadline) return;
        *p.ball = turn + 1;
        __threadfence_system();
    }
}
