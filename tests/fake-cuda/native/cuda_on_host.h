// The part of CUDA C++ that the project's kernels may use, for the host compiler.
#pragma once
#include "kernel.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __threadfence __threadfence_system
#define __nanosleep fake_nanosleep

#define threadIdx fake_position(&FakePosition::thread)
#define blockIdx fake_position(&FakePosition::block)
#define blockDim fake_position(&FakePosition::block_dim)
#define gridDim fake_position(&FakePosition::grid_dim)

struct __align__(8) uint2 { unsigned x, y; };
struct __align__(16) uint4 { unsigned x, y, z, w; };
struct __align__(16) ulonglong2 { unsigned long long x, y; };
struct __align__(16) float4 { float x, y, z, w; };

// Not instrumented, so that passing a large parameter by value costs no checks.
template <class Parameter, void (*kernel)(Parameter)>
__attribute__((no_sanitize("thread"))) void fake_thread(const void *parameter) {
    kernel(*static_cast<const Parameter *>(parameter));
}

template <class Parameter> Parameter fake_parameter_of(void (*)(Parameter));

#define FAKE_CUDA_KERNEL(name)                                                                  \
    __attribute__((constructor, no_sanitize("thread"))) static void fake_list_##name() {        \
        using Parameter = decltype(fake_parameter_of(name));                                    \
        static FakeKernel kernel = {#name, sizeof(Parameter), fake_thread<Parameter, name>, 0}; \
        kernel.next = fake_kernels;                                                             \
        fake_kernels = &kernel;                                                                 \
    }
