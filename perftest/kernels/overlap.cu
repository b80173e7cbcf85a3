// The load that `ucc_perftest overlap` runs beside a collective.
//
// The parameter is mirrored in src/overlap/load.rs. After a change, run scripts/build-ptx.

struct OverlapLoad {
    unsigned int* sink;
    unsigned long long rounds;
};

// Arithmetic alone, so that it competes for SMs and not for memory.
extern "C" __global__ void overlap_load(OverlapLoad load) {
    unsigned int state = blockIdx.x * blockDim.x + threadIdx.x;
    for (unsigned long long round = 0; round < load.rounds; ++round) {
        state = (state ^ state >> 15) * 0x2c1b3c6du + 1;
    }
    // A store that may happen keeps the compiler from dropping the loop.
    if (state == 0) *load.sink = 1;
}
