// Runs a kernel thread by thread, and checks each access through the compiler's sanitizer hooks.
#include "kernel.h"
#include <setjmp.h>
#include <string.h>
#include <time.h>

#pragma GCC visibility push(hidden)

extern "C" char __ehdr_start[], _end[];
const FakeKernel *fake_kernels;

namespace {
enum { ILLEGAL_ADDRESS = 700, MISALIGNED_ADDRESS = 716 };

struct Running {
    FakeLaunch *launch;
    FakePosition position;
    size_t stack_top;
    FakeRange recent[2];
    unsigned fault;
    jmp_buf abort;
};
__attribute__((tls_model("initial-exec"))) thread_local Running *running;

[[noreturn]] void fault(unsigned code, size_t address) {
    running->launch->fault_address = address;
    running->fault = code;
    longjmp(running->abort, 1);
}

bool within(FakeRange range, size_t address, size_t size) {
    return address >= range.start && address <= range.end && size <= range.end - address;
}

void search(size_t address, size_t size) {
    const FakeRange *range = running->launch->accessible;
    for (size_t count = running->launch->accessible_count; count > 1; count -= count / 2)
        if (range[count / 2].start <= address) range += count / 2;
    if (within(*range, address, size)) {
        running->recent[1] = running->recent[0];
        running->recent[0] = *range;
    } else if (!within({(size_t)__ehdr_start, (size_t)_end}, address, size)) {
        fault(ILLEGAL_ADDRESS, address);
    }
}

inline void check(const volatile void *pointer, size_t size) {
    size_t address = (size_t)pointer;
    char stack_bottom;
    if (!within({(size_t)&stack_bottom, running->stack_top}, address, size) &&
        !within(running->recent[0], address, size) && !within(running->recent[1], address, size))
        search(address, size);
}

FakeDim nth(size_t index, FakeDim dim) {
    return {unsigned(index % dim.x), unsigned(index / dim.x % dim.y), unsigned(index / dim.x / dim.y)};
}

void run_grid(FakeLaunch *launch, FakePosition &at) {
    // Last block first: a kernel may not count on any order.
    for (size_t block = size_t(at.grid_dim.x) * at.grid_dim.y * at.grid_dim.z; block--;) {
        at.block = nth(block, at.grid_dim);
        for (at.thread.z = 0; at.thread.z < at.block_dim.z; at.thread.z++)
            for (at.thread.y = 0; at.thread.y < at.block_dim.y; at.thread.y++)
                for (at.thread.x = 0; at.thread.x < at.block_dim.x; at.thread.x++)
                    launch->kernel->thread(launch->parameter);
    }
}
} // namespace

unsigned fake_run(FakeLaunch *launch) {
    Running state = {};
    state.launch = launch;
    state.position = {{}, {}, launch->block, launch->grid};
    state.stack_top = (size_t)&state;
    running = &state;
    if (!setjmp(state.abort)) run_grid(launch, state.position);
    return running->fault;
}

FakeDim fake_position(FakeDim FakePosition::*which) { return running->position.*which; }

void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

void fake_nanosleep(unsigned nanoseconds) {
    timespec time = {0, nanoseconds};
    nanosleep(&time, nullptr);
}

// The simulated clock runs at 1 GHz.
long long clock64() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

extern "C" {
#define ACCESS_HOOKS(size)                                          \
    void __tsan_read##size(void *p) { check(p, size); }             \
    void __tsan_write##size(void *p) { check(p, size); }            \
    void __tsan_unaligned_read##size(void *p) { check(p, size); }   \
    void __tsan_unaligned_write##size(void *p) { check(p, size); }
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)

void __tsan_read_range(void *p, size_t size) { check(p, size); }
void __tsan_write_range(void *p, size_t size) { check(p, size); }
void *__tsan_memset(void *to, int byte, size_t size) { return check(to, size), memset(to, byte, size); }
void *__tsan_memmove(void *to, const void *from, size_t size) {
    return check(to, size), check(from, size), memmove(to, from, size);
}
void *__tsan_memcpy(void *to, const void *from, size_t size) { return __tsan_memmove(to, from, size); }
void __tsan_init() {}
void __tsan_func_entry(void *) {}
void __tsan_func_exit() {}
void __ubsan_handle_type_mismatch_v1(void *, size_t address) { fault(MISALIGNED_ADDRESS, address); }
}
