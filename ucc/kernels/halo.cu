// Packs and unpacks the strips of a halo exchange. ucc/src/halo/strips.rs has the same structs.

typedef unsigned long long Size;

struct Strip {
    void *corner;
    void *packed;
    Size rows, width;
};

struct Parameters {
    Strip strips[8];
    Size planes, plane_pitch, row_pitch, word_bytes, unpacks;
};

template <class Word>
__device__ __forceinline__ void copy_strip(const Parameters &p, const Strip &strip) {
    Word *corner = (Word *)strip.corner, *packed = (Word *)strip.packed;
    Size words = p.planes * strip.rows * strip.width, threads = (Size)gridDim.x * blockDim.x;
    for (Size at = (Size)blockIdx.x * blockDim.x + threadIdx.x; at < words; at += threads) {
        Size line = at / strip.width;
        Size cell = line / strip.rows * p.plane_pitch + line % strip.rows * p.row_pitch + at % strip.width;
        if (p.unpacks) {
            corner[cell] = packed[at];
        } else {
            packed[at] = corner[cell];
        }
    }
}

extern "C" __global__ void halo_copy_strips(const __grid_constant__ Parameters p) {
#pragma unroll 1
    for (int strip = 0; strip < 8; strip++) {
        if (p.word_bytes == 4) {
            copy_strip<unsigned>(p, p.strips[strip]);
        } else {
            copy_strip<unsigned char>(p, p.strips[strip]);
        }
    }
}
