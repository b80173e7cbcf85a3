// The workloads' computation. The Rust side has the same structs, and adds in the same order.

typedef unsigned long long Size;

#define FOR_EACH(index, count)                                                  \
    for (Size index = (Size)blockIdx.x * blockDim.x + threadIdx.x; index < (count); \
         index += (Size)gridDim.x * blockDim.x)

// The input is padded, so the output cell (y, x) reads the window whose corner is (y, x).
struct Convolution {
    const float *input, *weights;
    float *output;
    Size batch, in_channels, out_channels, kernel_rows, kernel_columns, rows, columns;
    Size first_row, first_column, part_rows, part_columns;
};

extern "C" __global__ void workload_convolve(Convolution p) {
    Size padded_rows = p.rows + p.kernel_rows - 1, padded_columns = p.columns + p.kernel_columns - 1;
    FOR_EACH(cell, p.batch * p.out_channels * p.part_rows * p.part_columns) {
        Size line = cell / p.part_columns, plane = line / p.part_rows;
        Size x = p.first_column + cell % p.part_columns, y = p.first_row + line % p.part_rows;
        const float *weight = p.weights + plane % p.out_channels * p.in_channels * p.kernel_rows * p.kernel_columns;
        Size first_plane = plane / p.out_channels * p.in_channels;
        float sum = 0;
        for (Size channel = 0; channel < p.in_channels; channel++) {
            for (Size row = 0; row < p.kernel_rows; row++) {
                const float *window = p.input + ((first_plane + channel) * padded_rows + y + row) * padded_columns + x;
                for (Size column = 0; column < p.kernel_columns; column++) {
                    sum += *weight++ * window[column];
                }
            }
        }
        p.output[(plane * p.rows + y) * p.columns + x] = sum;
    }
}

// One embedding table. Bag b has the indices from offsets[b] to offsets[b + 1], and its vector
// starts at pooled[b * pitch].
struct Bags {
    float *rows, *pooled;
    const long long *indices, *offsets;
    Size bags, width, pitch;
};

// `rows` is the table.
extern "C" __global__ void workload_sum_bags(Bags p) {
    FOR_EACH(cell, p.bags * p.width) {
        Size bag = cell / p.width, column = cell % p.width;
        float sum = 0;
        for (long long at = p.offsets[bag]; at < p.offsets[bag + 1]; at++) {
            sum += p.rows[p.indices[at] * p.width + column];
        }
        p.pooled[bag * p.pitch + column] = sum;
    }
}

// `rows` is the sparse gradient: for each index, the gradient of its bag.
extern "C" __global__ void workload_spread_bags(Bags p) {
    FOR_EACH(cell, p.bags * p.width) {
        Size bag = cell / p.width, column = cell % p.width;
        float gradient = p.pooled[bag * p.pitch + column];
        for (long long at = p.offsets[bag]; at < p.offsets[bag + 1]; at++) {
            p.rows[(at - p.offsets[0]) * p.width + column] = gradient;
        }
    }
}

struct Rows {
    const float *from;
    float *to;
    Size rows, width, from_pitch, to_pitch;
};

extern "C" __global__ void workload_copy_rows(Rows p) {
    FOR_EACH(cell, p.rows * p.width) {
        Size row = cell / p.width, column = cell % p.width;
        p.to[row * p.to_pitch + column] = p.from[row * p.from_pitch + column];
    }
}
