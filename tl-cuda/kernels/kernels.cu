// The library's kernels: many copies in one launch, and an n-ary reduction.
//
// The file includes no header, so that NVRTC and a host compiler both take it. The parameter
// structs are mirrored in src/kernels.rs. After a change, run scripts/build-ptx.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// ---- 16-byte accesses

struct __align__(16) Vector {
    u64 low, high;
};

static __device__ __forceinline__ Vector load_aligned(const u8* from) {
#ifdef __CUDA_ARCH__
    Vector vector;
    asm volatile("ld.global.v2.u64 {%0, %1}, [%2];" : "=l"(vector.low), "=l"(vector.high) : "l"(from));
    return vector;
#else
    return *(const Vector*)from;
#endif
}

static __device__ __forceinline__ void store_aligned(u8* to, Vector vector) {
#ifdef __CUDA_ARCH__
    asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(vector.low), "l"(vector.high) : "memory");
#else
    *(Vector*)to = vector;
#endif
}

// The 16 bytes that begin `skew` bytes into `first` and go on in `second`.
static __device__ __forceinline__ Vector join(Vector first, Vector second, u32 skew) {
    const bool late = skew >= 8;
    const u64 a = late ? first.high : first.low;
    const u64 b = late ? second.low : first.high;
    const u64 c = late ? second.high : second.low;
    const u32 bits = skew % 8 * 8;
    // Shifting in two steps keeps a shift by 64 out.
    return Vector{a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits)};
}

static __device__ __forceinline__ u32 skew_of(const u8* address) { return (u32)(u64)address % 16; }

// Divides `bytes` into a head, whole vectors that are aligned in `to`, and a tail. A skewed load
// touches the two aligned vectors around it, so a margin keeps those inside the source.
struct Split {
    u64 head, vectors;
};

static __device__ __forceinline__ Split split(const u8* to, u64 bytes, bool skewed) {
    const u64 margin = skewed ? 16 : 0;
    const u64 head = (16 - skew_of(to)) % 16 + margin;
    if (bytes < head + margin + 16) return Split{bytes, 0};
    return Split{head, (bytes - head - margin) / 16};
}

// ---- Copies

// A block's pass over a segment is a worker. Workers come in equal waves, each of which fits the
// GPU, and in which every segment has a share by its size. So all peers are read at once, and they
// finish together.
struct Segment {
    u8* to;
    const u8* from;
    u64 bytes;
    // Where its workers end within a wave.
    u64 workers_end;
};

template <int Capacity> struct Copies {
    u32 count, waves;
    Segment segments[Capacity];
};

// Each thread has this many loads in flight before its first store.
static const int UNROLL = 4;

template <bool Skewed>
static __device__ __forceinline__ void copy_vectors(u8* to, const u8* from, u64 vectors, u32 worker, u32 workers) {
    const u32 skew = Skewed ? skew_of(from) : 0;
    from -= skew;
    const u64 tile = (u64)blockDim.x * UNROLL;
    for (u64 base = worker * tile + threadIdx.x; base < vectors; base += workers * tile) {
        Vector first[UNROLL] = {}, second[UNROLL] = {};
#pragma unroll
        for (int step = 0; step < UNROLL; step++) {
            const u64 index = base + step * blockDim.x;
            if (index >= vectors) continue;
            first[step] = load_aligned(from + index * 16);
            if (Skewed) second[step] = load_aligned(from + index * 16 + 16);
        }
#pragma unroll
        for (int step = 0; step < UNROLL; step++) {
            const u64 index = base + step * blockDim.x;
            if (index >= vectors) continue;
            store_aligned(to + index * 16, Skewed ? join(first[step], second[step], skew) : first[step]);
        }
    }
}

static __device__ __forceinline__ void copy_segments(const Segment* segments, u32 count, u32 waves) {
    const u32 wave_workers = (u32)segments[count - 1].workers_end;
    for (u32 id = blockIdx.x; id < waves * wave_workers; id += gridDim.x) {
        const u32 wave = id / wave_workers, slot = id % wave_workers;
        u32 low = 0, high = count - 1;
        while (low < high) {
            const u32 middle = (low + high) / 2;
            if (slot < segments[middle].workers_end) high = middle;
            else low = middle + 1;
        }
        const Segment segment = segments[low];
        const u32 first = low == 0 ? 0 : (u32)segments[low - 1].workers_end;
        const u32 share = (u32)segment.workers_end - first;
        const u32 worker = wave * share + slot - first, workers = waves * share;

        const bool skewed = skew_of(segment.from) != skew_of(segment.to);
        const Split body = split(segment.to, segment.bytes, skewed);
        u8* to = segment.to + body.head;
        const u8* from = segment.from + body.head;
        if (skewed) copy_vectors<true>(to, from, body.vectors, worker, workers);
        else copy_vectors<false>(to, from, body.vectors, worker, workers);

        // The head and tail together are under 64 bytes, and a block has at least 64 threads.
        const u64 edge = threadIdx.x < body.head ? threadIdx.x : threadIdx.x + body.vectors * 16;
        if (worker == 0 && edge < segment.bytes) segment.to[edge] = segment.from[edge];
    }
}

// Two sizes, because a launch copies its whole parameter.
typedef Copies<16> FewCopies;
typedef Copies<127> ManyCopies;

extern "C" __global__ void __launch_bounds__(1024) ucc_copy_few(const __grid_constant__ FewCopies p) {
    copy_segments(p.segments, p.count, p.waves);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_copy_many(const __grid_constant__ ManyCopies p) {
    copy_segments(p.segments, p.count, p.waves);
}

// ---- Element types: each turns bits into a value to compute with, and rounds it back. A NaN gets
// every bit but the sign, as on the host.

static __device__ __forceinline__ float float_from(u32 bits) {
#ifdef __CUDA_ARCH__
    return __uint_as_float(bits);
#else
    float value;
    __builtin_memcpy(&value, &bits, 4);
    return value;
#endif
}

static __device__ __forceinline__ u32 bits_of(float value) {
#ifdef __CUDA_ARCH__
    return __float_as_uint(value);
#else
    u32 bits;
    __builtin_memcpy(&bits, &value, 4);
    return bits;
#endif
}

// `Wrapping` is unsigned and at least as wide as `int`, so that overflow is defined.
template <class Stored, class Wide, class Unsigned> struct Integer {
    typedef Wide Value;
    typedef Unsigned Wrapping;
    static const int BYTES = sizeof(Stored);
    static const bool FLOATING = false;
    static __device__ __forceinline__ Value decode(u64 bits) { return (Stored)bits; }
    static __device__ __forceinline__ u64 encode(Value value) { return (u64)value; }
};

template <class Wide, int Bytes> struct Floating {
    typedef Wide Value;
    typedef Wide Wrapping;
    static const int BYTES = Bytes;
    static const bool FLOATING = true;
};

struct Float16 : Floating<float, 2> {
    static constexpr float MAX = 65504;
#ifdef __CUDA_ARCH__
    static __device__ __forceinline__ float decode(u64 bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
        return value;
    }
    static __device__ __forceinline__ u64 encode(float value) {
        u16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return value != value ? 0x7fff : bits;
    }
#else
    static float decode(u64 bits) {
        const u32 sign = (bits & 0x8000) << 16, rest = (bits & 0x7fff) << 13;
        if (rest >= 0x7c00 << 13) return float_from(sign | 0x7f800000 | rest);
        return float_from(sign | bits_of(float_from(rest) * float_from(239 << 23)));
    }
    static u64 encode(float value) {
        const u32 sign = bits_of(value) >> 16 & 0x8000, rest = bits_of(value) & 0x7fffffff;
        if (rest >= 143 << 23) return rest > 0x7f800000 ? 0x7fff : sign | 0x7c00;
        // Adding 0.5 leaves a subnormal's rounded bits at the bottom of the sum.
        if (rest < 113 << 23) return sign | (bits_of(float_from(rest) + 0.5f) - bits_of(0.5f));
        return sign | (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    }
#endif
};

struct Bfloat16 : Floating<float, 2> {
    static constexpr float MAX = 0x1.fep127f;
    static __device__ __forceinline__ float decode(u64 bits) { return float_from((u32)bits << 16); }
    static __device__ __forceinline__ u64 encode(float value) {
        const u32 bits = bits_of(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

struct Float32 : Floating<float, 4> {
    static constexpr float MAX = 0x1.fffffep127f;
    static __device__ __forceinline__ float decode(u64 bits) { return float_from((u32)bits); }
    static __device__ __forceinline__ u64 encode(float value) { return value != value ? 0x7fffffff : bits_of(value); }
};

struct Float64 : Floating<double, 8> {
    static constexpr double MAX = 0x1.fffffffffffffp1023;
#ifdef __CUDA_ARCH__
    static __device__ __forceinline__ double decode(u64 bits) { return __longlong_as_double(bits); }
    static __device__ __forceinline__ u64 encode(double value) {
        return value != value ? ~0ull >> 1 : __double_as_longlong(value);
    }
#else
    static double decode(u64 bits) {
        double value;
        __builtin_memcpy(&value, &bits, 8);
        return value;
    }
    static u64 encode(double value) {
        u64 bits;
        __builtin_memcpy(&bits, &value, 8);
        return value != value ? ~0ull >> 1 : bits;
    }
#endif
};

// ---- Reductions

enum Op { SUM, PROD, MAX, MIN, LAND, LOR, LXOR, BAND, BOR, BXOR, DIVIDE };

template <class Type, Op op>
static __device__ __forceinline__ typename Type::Value apply(typename Type::Value a, typename Type::Value b) {
    typedef typename Type::Value Value;
    typedef typename Type::Wrapping Wrapping;
    switch (op) {
    case SUM: return (Value)((Wrapping)a + (Wrapping)b);
    case PROD: return (Value)((Wrapping)a * (Wrapping)b);
    case MAX: return b > a || b != b ? b : a;
    case MIN: return b < a || b != b ? b : a;
    case LAND: return a != 0 && b != 0;
    case LOR: return a != 0 || b != 0;
    case LXOR: return (a != 0) != (b != 0);
    default: return a / b;
    }
}

template <class Type, Op op> static __device__ __forceinline__ u64 each_lane(u64 left, u64 right) {
    const int bits = Type::BYTES * 8;
    u64 result = 0;
#pragma unroll
    for (int shift = 0; shift < 64; shift += bits) {
        typedef typename Type::Value Value;
        const Value other = op == DIVIDE ? (Value)(u32)right : Type::decode(right >> shift);
        const Value value = apply<Type, op>(Type::decode(left >> shift), other);
        result |= (Type::encode(value) & ~0ull >> (64 - bits)) << shift;
    }
    return result;
}

template <class Type, Op op> static __device__ __forceinline__ Vector each_lane(Vector a, Vector b) {
    return Vector{each_lane<Type, op>(a.low, b.low), each_lane<Type, op>(a.high, b.high)};
}

template <class Type> static __device__ __forceinline__ Vector combine(u32 op, Vector a, Vector b) {
    if constexpr (Type::FLOATING) {
        if (op == PROD) return each_lane<Type, PROD>(a, b);
        return op == MAX ? each_lane<Type, MAX>(a, b) : each_lane<Type, MIN>(a, b);
    }
    if (op == SUM) return each_lane<Type, SUM>(a, b);
    switch (op) {
    case PROD: return each_lane<Type, PROD>(a, b);
    case MAX: return each_lane<Type, MAX>(a, b);
    case MIN: return each_lane<Type, MIN>(a, b);
    case LAND: return each_lane<Type, LAND>(a, b);
    case LOR: return each_lane<Type, LOR>(a, b);
    case LXOR: return each_lane<Type, LXOR>(a, b);
    case BAND: return Vector{a.low & b.low, a.high & b.high};
    case BOR: return Vector{a.low | b.low, a.high | b.high};
    default: return Vector{a.low ^ b.low, a.high ^ b.high};
    }
}

static const int MOST_INPUTS = 72;

struct Reduction {
    u8* output;
    u64 bytes;
    u32 op;
    u32 divisor; // Above 1 for an average.
    u32 count;
    u32 skewed; // Whether some input lies differently from the output within 16 bytes.
    const u8* inputs[MOST_INPUTS];
    // The logarithms of the scales in a floating-point average: see `Weights` in ucc-base.
    u8 shifts[MOST_INPUTS];
};

// Each of the three accumulators below takes a vector of every input in turn.

// Rounds after each input, so it holds just a vector.
template <class Type> struct Stepwise {
    // Its code has every operation, so it is compiled once and not for each load in flight.
    static const bool UNROLLS = false;
    Vector so_far = {};

    __device__ __forceinline__ void add(const Reduction& p, u32 input, Vector next) {
        so_far = input == 0 ? next : combine<Type>(p.op, so_far, next);
    }

    __device__ __forceinline__ Vector result(const Reduction& p) const {
        if (Type::FLOATING || p.divisor == 1) return so_far;
        return each_lane<Type, DIVIDE>(so_far, Vector{p.divisor, p.divisor});
    }
};

// A vector's elements as values to compute with.
template <class Type> struct Lanes {
    typedef typename Type::Value Value;
    static const int COUNT = 16 / Type::BYTES, BITS = Type::BYTES * 8;
    Value values[COUNT];

    // Adding a negative zero changes no number.
    __device__ __forceinline__ Lanes() {
#pragma unroll
        for (int lane = 0; lane < COUNT; lane++) values[lane] = -0.0f;
    }

    __device__ __forceinline__ void add(Vector vector, Value factor) {
#pragma unroll
        for (int lane = 0; lane < COUNT; lane++) {
            values[lane] += Type::decode((lane < COUNT / 2 ? vector.low : vector.high) >> lane * BITS % 64) * factor;
        }
    }

    __device__ __forceinline__ Vector rounded() const {
        Vector vector = {};
#pragma unroll
        for (int lane = 0; lane < COUNT; lane++) {
            (lane < COUNT / 2 ? vector.low : vector.high) |= Type::encode(values[lane]) << lane * BITS % 64;
        }
        return vector;
    }
};

// A floating-point sum, rounded once.
template <class Type> struct WideSum {
    static const bool UNROLLS = true;
    Lanes<Type> sums;

    __device__ __forceinline__ void add(const Reduction&, u32, Vector next) { sums.add(next, 1); }
    __device__ __forceinline__ Vector result(const Reduction&) const { return sums.rounded(); }
};

static __device__ __forceinline__ float power_of_two(int exponent) { return float_from((127 + exponent) << 23); }

// A floating-point average. A second sum, scaled down, serves the elements whose first overflows.
template <class Type> struct WideAverage {
    typedef typename Type::Value Value;
    static const bool UNROLLS = true;
    static const int HEADROOM_BITS = 32;
    Lanes<Type> sums, scaled;

    __device__ __forceinline__ void add(const Reduction& p, u32 input, Vector next) {
        sums.add(next, power_of_two(p.shifts[input]));
        scaled.add(next, power_of_two(p.shifts[input] - HEADROOM_BITS));
    }

    static __device__ __forceinline__ bool fits(Value value) { return value >= -Type::MAX && value <= Type::MAX; }

    __device__ __forceinline__ Vector result(const Reduction& p) const {
        Lanes<Type> means;
#pragma unroll
        for (int lane = 0; lane < Lanes<Type>::COUNT; lane++) {
            Value mean = sums.values[lane] / (Value)p.divisor;
            if (!fits(mean)) {
                const Value sum = scaled.values[lane];
                mean = sum / ((Value)p.divisor * power_of_two(-HEADROOM_BITS));
                if (sum - sum == 0 && !fits(mean)) mean = sum < 0 ? -Type::MAX : Type::MAX;
            }
            means.values[lane] = mean;
        }
        return means.rounded();
    }
};

// Each thread asks for this many inputs before it uses the first, so their round trips overlap.
static const int INPUTS_IN_FLIGHT = 4;

// Reduces the whole vector at `at`.
template <class Accumulator> static __device__ __forceinline__ Vector reduce_vector(const Reduction& p, u64 at) {
    Accumulator accumulator;
#pragma unroll 1
    for (u32 first = 0; first < p.count; first += INPUTS_IN_FLIGHT) {
        Vector next[INPUTS_IN_FLIGHT] = {}, after[INPUTS_IN_FLIGHT] = {};
#pragma unroll
        for (int step = 0; step < INPUTS_IN_FLIGHT; step++) {
            const u8* from = p.inputs[first + step] + at;
            const bool exists = first + step < p.count;
            if (exists) next[step] = load_aligned(from - skew_of(from));
            if (exists && skew_of(from) != 0) after[step] = load_aligned(from - skew_of(from) + 16);
        }
        if (p.skewed) {
#pragma unroll
            for (int step = 0; step < INPUTS_IN_FLIGHT; step++) {
                next[step] = join(next[step], after[step], skew_of(p.inputs[first + step] + at));
            }
        }
        if (Accumulator::UNROLLS) {
#pragma unroll
            for (int step = 0; step < INPUTS_IN_FLIGHT; step++) {
                if (first + step < p.count) accumulator.add(p, first + step, next[step]);
            }
        } else {
#pragma unroll 1
            for (u32 input = first; input < first + INPUTS_IN_FLIGHT && input < p.count; input++) {
                accumulator.add(p, input, next[0]);
#pragma unroll
                for (int step = 1; step < INPUTS_IN_FLIGHT; step++) next[step - 1] = next[step];
            }
        }
    }
    return accumulator.result(p);
}

// Reduces the one element at `at`, in the lowest lane.
template <class Accumulator, int Bytes> static __device__ __forceinline__ void reduce_element(const Reduction& p, u64 at) {
    Accumulator accumulator;
#pragma unroll 1
    for (u32 input = 0; input < p.count; input++) {
        u64 bits = 0;
#pragma unroll
        for (int byte = 0; byte < Bytes; byte++) bits |= (u64)p.inputs[input][at + byte] << byte * 8;
        accumulator.add(p, input, Vector{bits, 0});
    }
    const u64 bits = accumulator.result(p).low;
#pragma unroll
    for (int byte = 0; byte < Bytes; byte++) p.output[at + byte] = (u8)(bits >> byte * 8);
}

template <class Accumulator, int Bytes> static __device__ __forceinline__ void reduce_with(const Reduction& p) {
    // No aligned vector holds whole elements of an output that is itself unaligned.
    const Split body = skew_of(p.output) % Bytes ? Split{p.bytes, 0} : split(p.output, p.bytes, p.skewed);
    const u64 units = body.vectors + (p.bytes - body.vectors * 16) / Bytes;
    const u64 threads = (u64)gridDim.x * blockDim.x;
    for (u64 unit = (u64)blockIdx.x * blockDim.x + threadIdx.x; unit < units; unit += threads) {
        if (unit < body.vectors) {
            const u64 at = body.head + unit * 16;
            store_aligned(p.output + at, reduce_vector<Accumulator>(p, at));
        } else {
            const u64 edge = (unit - body.vectors) * Bytes;
            reduce_element<Accumulator, Bytes>(p, edge < body.head ? edge : edge + body.vectors * 16);
        }
    }
}

template <class Type> static __device__ __forceinline__ void reduce(const Reduction& p) {
    if constexpr (Type::FLOATING) {
        if (p.divisor > 1) return reduce_with<WideAverage<Type>, Type::BYTES>(p);
        if (p.op == SUM) return reduce_with<WideSum<Type>, Type::BYTES>(p);
    }
    reduce_with<Stepwise<Type>, Type::BYTES>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_int8(const __grid_constant__ Reduction p) {
    reduce<Integer<signed char, int, u32>>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_int16(const __grid_constant__ Reduction p) {
    reduce<Integer<short, int, u32>>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_int32(const __grid_constant__ Reduction p) {
    reduce<Integer<int, int, u32>>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_int64(const __grid_constant__ Reduction p) {
    reduce<Integer<long long, long long, u64>>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_uint8(const __grid_constant__ Reduction p) {
    reduce<Integer<u8, u32, u32>>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_uint16(const __grid_constant__ Reduction p) {
    reduce<Integer<u16, u32, u32>>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_uint32(const __grid_constant__ Reduction p) {
    reduce<Integer<u32, u32, u32>>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_uint64(const __grid_constant__ Reduction p) {
    reduce<Integer<u64, u64, u64>>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_float16(const __grid_constant__ Reduction p) {
    reduce<Float16>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_bfloat16(const __grid_constant__ Reduction p) {
    reduce<Bfloat16>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_float32(const __grid_constant__ Reduction p) {
    reduce<Float32>(p);
}

extern "C" __global__ void __launch_bounds__(1024) ucc_reduce_float64(const __grid_constant__ Reduction p) {
    reduce<Float64>(p);
}
