// What the Rust driver and the host-compiled kernels know of each other (see src/driver/kernel.rs).
#pragma once

typedef __SIZE_TYPE__ size_t;

struct FakeDim { unsigned x, y, z; };
struct FakeRange { size_t start, end; };

struct FakeKernel {
    const char *name;
    size_t parameter_size;
    void (*thread)(const void *parameter);
    const FakeKernel *next;
};

struct FakeLaunch {
    const FakeKernel *kernel;
    const void *parameter;
    FakeDim grid, block;
    const FakeRange *accessible; // sorted
    size_t accessible_count;
    size_t fault_address;
};

struct FakePosition { FakeDim thread, block, block_dim, grid_dim; };

#pragma GCC visibility push(hidden)
extern const FakeKernel *fake_kernels;
unsigned fake_run(FakeLaunch *launch);
__attribute__((pure)) FakeDim fake_position(FakeDim FakePosition::*which);
long long clock64();
void __threadfence_system();
void fake_nanosleep(unsigned nanoseconds);
#pragma GCC visibility pop
