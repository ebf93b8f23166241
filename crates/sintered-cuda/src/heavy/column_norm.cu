// Batch norm over channels-last memory, which is a matrix whose columns are normalised, with its gradient.
//
// Each direction is three launches: two sums for each column over parts of the rows, the sum of those partials, and a
// map. A thread keeps to one vector of columns. It sums in `float`, and all that follows is in `double`.

struct Rows { i64 rows, width; };

// Calls `f(vec, column, live)` for this thread's vectors of columns, as often as for every other thread of the block.
template <class F> INLINE void each_vector(const Rows& m, F f) {
    with_vector_width(m.width, [&](auto vec) {
        for (i64 first = (i64)blockIdx.x * blockDim.x; first * COUNT(vec) < m.width;
            first += (i64)gridDim.x * blockDim.x) {
            const i64 column = (first + threadIdx.x) * COUNT(vec);
            f(vec, column < m.width ? column : 0, column < m.width);
        }
    });
}

// Calls `f(offset)` for the start of each of this thread's rows.
template <class F> INLINE void each_line(const Rows& m, bool live, F f) {
    const i64 end = live ? m.rows * m.width : 0, step = (i64)gridDim.y * blockDim.y * m.width;
#pragma unroll 4
    for (i64 offset = (blockIdx.y * blockDim.y + threadIdx.y) * m.width; offset < end; offset += step) f(offset);
}

// Adds a pair over `threadIdx.y`. The threads for which that is 0 get the result.
INLINE double2 over_lines(double2 pair) {
    __shared__ double2 pairs[256];
    const int own = threadIdx.y * blockDim.x + threadIdx.x;
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
        __syncthreads();
        pairs[own] = pair;
        __syncthreads();
        if (threadIdx.y < half) pair.x += pairs[own + half * blockDim.x].x, pair.y += pairs[own + half * blockDim.x].y;
    }
    return pair;
}

// Sums `x - origin` and its square, where the origin is the column's first element. This is the shifted-data algorithm
// (Chan, Golub and LeVeque, 1983), which keeps a large mean from costing accuracy.
KERNEL(256) sum_moments(const T* __restrict__ x, double2* partials, Rows m) {
    each_vector(m, [&](auto length, i64 column, bool live) {
        constexpr int V = COUNT(length);
        // The thread's own first element is a nearer origin for its sums, should the column's be far from the rest.
        float origin[V], pivot[V], vec[V], sum[V] = {}, squares[V] = {};
        read(origin, x + column);
        read(pivot, x + min((i64)blockIdx.y * blockDim.y + threadIdx.y, m.rows - 1) * m.width + column);
        int count = 0;
        each_line(m, live, [&](i64 offset) {
            read(vec, x + offset + column);
            UNROLLED(v, V) sum[v] += vec[v] - pivot[v], squares[v] += (vec[v] - pivot[v]) * (vec[v] - pivot[v]);
            ++count;
        });
        UNROLLED(v, V) {
            const double gap = (double)pivot[v] - origin[v], moved = sum[v] + count * gap;
            const double2 pair = over_lines(make_double2(moved, squares[v] + gap * (sum[v] + moved)));
            if (live && threadIdx.y == 0) partials[blockIdx.y * m.width + column + v] = pair;
        }
    });
}

// Sums `g` and `g · (x - mean)`.
KERNEL(256) sum_gradients(const T* __restrict__ gradient, const T* __restrict__ x, const float* means,
                          double2* partials, Rows m) {
    each_vector(m, [&](auto length, i64 column, bool live) {
        constexpr int V = COUNT(length);
        float mean[V], g[V], vec[V], sum[V] = {}, moment[V] = {};
        UNROLLED(v, V) mean[v] = means[column + v];
        each_line(m, live, [&](i64 offset) {
            read(g, gradient + offset + column);
            read(vec, x + offset + column);
            UNROLLED(v, V) sum[v] += g[v], moment[v] += g[v] * (vec[v] - mean[v]);
        });
        UNROLLED(v, V) {
            const double2 pair = over_lines(make_double2(sum[v], moment[v]));
            if (live && threadIdx.y == 0) partials[blockIdx.y * m.width + column + v] = pair;
        }
    });
}

// Calls `f(column, first, second)` once for each column, with its two sums over all parts.
template <class F> INLINE void add_pairs(const double2* partials, const Rows& m, int count, F f) {
    const i64 column = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    double2 pair = make_double2(0, 0);
#pragma unroll 4
    for (int part = threadIdx.y; column < m.width && part < count; part += blockDim.y) {
        const double2 next = partials[part * m.width + column];
        pair.x += next.x, pair.y += next.y;
    }
    pair = over_lines(pair);
    if (column < m.width && threadIdx.y == 0) f(column, pair.x, pair.y);
}

KERNEL(256) finish_moments(const T* x, const double2* partials, float* means, float* variances, Rows m, int count) {
    add_pairs(partials, m, count, [&](i64 column, double sum, double squares) {
        const double mean = sum / m.rows, variance = squares / m.rows - mean * mean;
        means[column] = widen(x[column]) + mean;
        variances[column] = variance < 0 ? 0 : variance;
    });
}

// `factors` gets what `column_norm_grad` subtracts from `g`: a constant, and a multiple of `x - mean`.
KERNEL(256) finish_gradients(const double2* partials, const float* variances, float2* factors, T* d_weight,
                             T* d_bias, Rows m, int count, float eps) {
    add_pairs(partials, m, count, [&](i64 column, double sum, double moment) {
        const double scale = 1 / sqrtf(variances[column] + eps);
        factors[column] = make_float2(sum / m.rows, moment * scale * scale / m.rows);
        d_weight[column] = narrow<T>(float(moment * scale));
        d_bias[column] = narrow<T>(float(sum));
    });
}

KERNEL(256) column_norm(const T* __restrict__ x, const T* weight, const T* bias, const float* means,
                        const float* variances, T* __restrict__ y, Rows m, float eps) {
    each_vector(m, [&](auto length, i64 column, bool live) {
        constexpr int V = COUNT(length);
        float mean[V], scale[V], shift[V], vec[V];
        UNROLLED(v, V) {
            mean[v] = means[column + v], shift[v] = widen(bias[column + v]);
            scale[v] = widen(weight[column + v]) / sqrtf(variances[column + v] + eps);
        }
        each_line(m, live, [&](i64 offset) {
            read(vec, x + offset + column);
            UNROLLED(v, V) vec[v] = (vec[v] - mean[v]) * scale[v] + shift[v];
            write(y + offset + column, vec);
        });
    });
}

KERNEL(256) column_norm_grad(const T* __restrict__ gradient, const T* __restrict__ x, const T* weight,
                             const float* means, const float* variances, const float2* factors, T* __restrict__ dx,
                             Rows m, float eps) {
    each_vector(m, [&](auto length, i64 column, bool live) {
        constexpr int V = COUNT(length);
        float mean[V], scale[V], g[V], vec[V];
        float2 factor[V];
        UNROLLED(v, V) {
            mean[v] = means[column + v], factor[v] = factors[column + v];
            scale[v] = widen(weight[column + v]) / sqrtf(variances[column + v] + eps);
        }
        each_line(m, live, [&](i64 offset) {
            read(g, gradient + offset + column);
            read(vec, x + offset + column);
            UNROLLED(v, V) vec[v] = (g[v] - factor[v].x - (vec[v] - mean[v]) * factor[v].y) * scale[v];
            write(dx + offset + column, vec);
        });
    });
}
