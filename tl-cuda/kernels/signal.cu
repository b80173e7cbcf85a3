// Stream memory operations as a kernel of one thread, for drivers that refuse them.
// src/signal.rs mirrors the parameter.

enum Kind : unsigned { WRITE, WAIT_FOR_BITS, WAIT_AT_LEAST };

struct Signal {
    volatile unsigned *flag;
    unsigned value;
    Kind kind;
};

struct Signals {
    Signal signals[128];
    unsigned count;
};

__device__ __forceinline__ bool is_met(const Signal &signal) {
    unsigned found = *signal.flag;
    return signal.kind == WAIT_FOR_BITS ? (found & signal.value) != 0 : int(found - signal.value) >= 0;
}

extern "C" __global__ void __launch_bounds__(1) ucc_signal(const __grid_constant__ Signals p) {
    for (unsigned index = 0; index < p.count; index++) {
        const Signal &signal = p.signals[index];
        if (signal.kind == WRITE) {
            // Peers and the host must see all earlier work before the flag.
            __threadfence_system();
            *signal.flag = signal.value;
        } else {
            // Each look crosses PCIe, which the copies need too.
            while (!is_met(signal)) __nanosleep(500);
        }
    }
    __threadfence_system();
}
