// The entry points that only some driver versions export. All others are in the Rust library.
#include "kernel.h"

#ifdef PLACEHOLDER
#define IN_RUST { return 0; }
#else
#define IN_RUST ;
#endif

extern "C" {
unsigned fake_cuda_attach(int, const FakeKernel **, unsigned (*)(FakeLaunch *)) IN_RUST
unsigned fake_cuda_copy_batch(void *, void *, void *, size_t, void *, void *, size_t, size_t *, void *) IN_RUST
unsigned cuEventElapsedTime(float *, void *, void *) IN_RUST
unsigned cuCtxCreate_v2(void *, unsigned, int) IN_RUST

#ifndef PLACEHOLDER
__attribute__((constructor)) static void attach() { fake_cuda_attach(VERSION, &fake_kernels, fake_run); }
#endif

#if VERSION >= 12080
unsigned cuMemcpyBatchAsync(void *to, void *from, void *sizes, size_t count, void *attributes,
                            void *firsts, size_t attribute_count, size_t *failed, void *stream) {
    return fake_cuda_copy_batch(to, from, sizes, count, attributes, firsts, attribute_count, failed, stream);
}
unsigned cuEventElapsedTime_v2(float *ms, void *start, void *end) { return cuEventElapsedTime(ms, start, end); }
unsigned cuCtxCreate_v4(void *context, void *, unsigned flags, int device) {
    return cuCtxCreate_v2(context, flags, device);
}
#endif

#if VERSION >= 13000
unsigned cuMemcpyBatchAsync_v2(void *to, void *from, void *sizes, size_t count, void *attributes,
                               void *firsts, size_t attribute_count, void *stream) {
    return fake_cuda_copy_batch(to, from, sizes, count, attributes, firsts, attribute_count, nullptr, stream);
}
#endif
}
