// A few rows of `f32` activations times weights of 16 or 8 bits, which are read once for each `ROWS` rows.

constexpr int ROWS = 4;

struct Weights {
    const T* data;
    // Null unless the weights are signed bytes.
    const float* scales;
    i64 rows, columns;

    template <int V> INLINE void load(float (&to)[V], i64 row, i64 column) const {
        read(to, data + row * columns + column);
        if (sizeof(T) > 1) return;
        const float scale = scales[row * ((columns + BLOCK - 1) / BLOCK) + column / BLOCK];
        UNROLLED(v, V) to[v] = (to[v] < 128 ? to[v] : to[v] - 256) * scale;
    }
};

// For weights `[outputs, inputs]`. A warp makes one output.
KERNEL(256) narrow_dots(const float* __restrict__ x, Weights w, const float* bias, float* y, int count) {
    const i64 output = (i64)blockIdx.x * 8 + threadIdx.x / 32, top = blockIdx.y * ROWS;
    if (output >= w.rows) return;
    float sums[ROWS] = {};
    with_vector_width(w.columns, [&](auto vec) {
        constexpr int V = COUNT(vec);
#pragma unroll 4
        for (i64 input = threadIdx.x % 32 * V; input < w.columns; input += 32 * V) {
            float weights[V], values[V];
            w.load(weights, output, input);
            UNROLLED(r, ROWS) if (top + r < count) {
                read(values, x + (top + r) * w.columns + input);
                UNROLLED(v, V) sums[r] = fmaf(values[v], weights[v], sums[r]);
            }
        }
    });
    UNROLLED(r, ROWS) if (top + r < count) {
        UNROLLED(d, 5) sums[r] += __shfl_xor_sync(ALL_LANES, sums[r], 1 << d);
        if (threadIdx.x % 32 == 0) y[(top + r) * w.rows + output] = sums[r] + (bias ? bias[output] : 0.0f);
    }
}

// For weights `[inputs, outputs]`. A thread makes a vector of outputs, over the part `blockIdx.z` of the inputs.
KERNEL(256) narrow_sums(const float* __restrict__ x, Weights w, const float* bias, float* partials, int count) {
    with_vector_width(w.columns, [&](auto vec) {
        constexpr int V = COUNT(vec);
        const i64 output = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * V, top = blockIdx.y * ROWS;
        if (output >= w.columns) return;
        float sums[ROWS][V], weights[V];
        UNROLLED(r, ROWS) UNROLLED(v, V) sums[r][v] = bias && blockIdx.z == 0 ? bias[output + v] : 0.0f;
#pragma unroll 4
        for (i64 input = blockIdx.z; input < w.rows; input += gridDim.z) {
            w.load(weights, input, output);
            UNROLLED(r, ROWS) if (top + r < count) {
                UNROLLED(v, V) sums[r][v] = fmaf(x[(top + r) * w.rows + input], weights[v], sums[r][v]);
            }
        }
        UNROLLED(r, ROWS) if (top + r < count) {
            write(partials + (blockIdx.z * count + top + r) * w.columns + output, sums[r]);
        }
    });
}
