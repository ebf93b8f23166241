// Layer norm (Ba, Kiros and Hinton, 2016) and RMS norm (Zhang and Sennrich, 2019), with their gradients.

KERNEL(1024) row_norm(const T* __restrict__ x, const T* __restrict__ weight, const T* __restrict__ bias,
                      T* __restrict__ y, float* means, float* variances, Rows m, float eps, int centred) {
    each_row(m, [&](auto row) {
        constexpr int V = COUNT(row);
        float vec[V], w[V], b[V], mean = 0, variance = 0;
        if (centred) {
            // Summing differences from the first element keeps a large mean from costing accuracy.
            const float pivot = widen(x[row.start]), origin = isfinite(pivot) ? pivot : 0.0f;
            row.each([&](i64 column) {
                read(vec, x + row.start + column);
                UNROLLED(v, V) mean += vec[v] - origin;
            });
            mean = origin + row_sum(mean) / m.width;
        }
        row.each([&](i64 column) {
            read(vec, x + row.start + column);
            UNROLLED(v, V) variance += (vec[v] - mean) * (vec[v] - mean);
        });
        variance = row_sum(variance) / m.width;
        if (row.leads) means[row.index] = mean, variances[row.index] = variance;
        const float scale = 1 / sqrtf(variance + eps);
        row.each([&](i64 column) {
            read(vec, x + row.start + column);
            read(w, weight + column);
            read(b, bias + column);
            UNROLLED(v, V) vec[v] = (vec[v] - mean) * scale * w[v] + b[v];
            write(y + row.start + column, vec);
        });
    });
}

// With `h = g · weight` and `x̂` the normalised input, `dx = (h - mean(h) - x̂ · mean(h · x̂)) · scale`.
//
// Each block also writes its part of the gradients of the weight and the bias, `[2, width]`. The threads of a row keep
// sums of their own until the end: in shared memory or, if a row is too wide for that and has the block to itself, in
// the part.
KERNEL(1024) row_norm_grad(const T* __restrict__ gradient, const T* __restrict__ x, const T* __restrict__ weight,
                           const float* means, const float* variances, T* __restrict__ dx, float* partials, Rows m,
                           float eps, int centred, int sums_are_shared) {
    extern __shared__ float4 shared[];
    float* const part = partials + blockIdx.x * 2 * m.width;
    float* const sums = sums_are_shared ? (float*)shared + threadIdx.y * 2 * m.width : part;
    for (i64 column = threadIdx.x; column < 2 * m.width; column += blockDim.x) sums[column] = 0;
    __syncthreads();
    each_row(m, [&](auto row) {
        constexpr int V = COUNT(row);
        const float mean = means[row.index];
        const float scale = 1 / sqrtf(variances[row.index] + eps);
        float g[V], scaled[V], w[V], d_weight[V], d_bias[V], mean_h = 0, mean_hx = 0;
        const auto load = [&](i64 column) {
            read(g, gradient + row.start + column);
            read(scaled, x + row.start + column);
            read(w, weight + column);
            UNROLLED(v, V) scaled[v] = (scaled[v] - mean) * scale;
        };
        row.each([&](i64 column) {
            load(column);
            UNROLLED(v, V) mean_h += g[v] * w[v], mean_hx += g[v] * w[v] * scaled[v];
        });
        mean_h = centred ? row_sum(mean_h) / m.width : 0.0f;
        mean_hx = row_sum(mean_hx) / m.width;
        row.each([&](i64 column) {
            load(column);
            read(d_weight, sums + column);
            read(d_bias, sums + m.width + column);
            UNROLLED(v, V) {
                d_weight[v] += g[v] * scaled[v];
                d_bias[v] += g[v];
                g[v] = (g[v] * w[v] - mean_h - scaled[v] * mean_hx) * scale;
            }
            write(sums + column, d_weight);
            write(sums + m.width + column, d_bias);
            write(dx + row.start + column, g);
        });
    });
    if (!sums_are_shared) return;
    __syncthreads();
    for (int column = threadIdx.y * blockDim.x + threadIdx.x; column < 2 * m.width; column += blockDim.x * blockDim.y) {
        float sum = 0;
        for (int y = 0; y < blockDim.y; ++y) sum += ((float*)shared)[y * 2 * m.width + column];
        part[column] = sum;
    }
}
