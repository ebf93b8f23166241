// Work on the rows of a contiguous matrix. The `blockDim.x` threads of one `threadIdx.y`, a power of two, share a row.
// A pass after the first finds the row in cache.

struct Rows { i64 rows, width; };

// Combines `x` over the threads of a row, and gives all of them the result.
template <class Combine> INLINE float over_row(float x, Combine combine) {
    for (int distance = min(blockDim.x, 32u) / 2; distance > 0; distance /= 2) {
        x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    if (blockDim.x <= 32) return x;
    __shared__ float of_warps[32];
    const int warps = blockDim.x / 32;
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.y * warps + threadIdx.x / 32] = x;
    __syncthreads();
    x = of_warps[threadIdx.y * warps + threadIdx.x % warps];
    for (int distance = warps / 2; distance > 0; distance /= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

INLINE float row_sum(float x) { return over_row(x, [](float a, float b) { return a + b; }); }

// One thread's share of a row, in vectors of `V` elements. Threads beyond the last row have an empty one.
template <int V> struct Row {
    static constexpr int value = V;
    i64 index, start, width;

    // Whether this is the one thread that writes what the row has one of.
    bool leads;

    template <class F> INLINE void each(F f) const {
#pragma unroll 2
        for (i64 column = threadIdx.x * V; column < width; column += blockDim.x * V) f(column);
    }
};

// Calls `f` on this block's rows.
template <class F> INLINE void each_row(const Rows& m, F f) {
    with_vector_width(m.width, [&](auto vec) {
        for (i64 first = (i64)blockIdx.x * blockDim.y; first < m.rows; first += (i64)gridDim.x * blockDim.y) {
            const i64 row = min(first + threadIdx.y, m.rows - 1);
            const bool live = row == first + threadIdx.y;
            f(Row<COUNT(vec)>{row, row * m.width, live ? m.width : 0, live && threadIdx.x == 0});
        }
    });
}
