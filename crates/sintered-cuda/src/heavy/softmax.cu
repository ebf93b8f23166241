// Softmax and cross-entropy, with their gradients.

struct Options { i64 ignored, gradient_stride; int ignores, log; };

// The largest element of a row and the sum of `exp(x - largest)`, in one pass: the online softmax (Milakov and
// Gimelshein, 2018, "Online Normalizer Calculation for Softmax"). A NaN reaches the sum.
template <int V> INLINE float2 statistics_of(const T* x, const Row<V>& row) {
    const auto shift = [](float largest) { return largest == -INF ? 0.0f : largest; };
    float largest = -INF, sum = 0;
    row.each([&](i64 column) {
        float vec[V], most = largest;
        read(vec, x + row.start + column);
        UNROLLED(v, V) most = fmaxf(most, vec[v]);
        sum *= expf(largest - shift(most));
        UNROLLED(v, V) sum += expf(vec[v] - shift(most));
        largest = most;
    });
    const float most = over_row(largest, [](float a, float b) { return fmaxf(a, b); });
    return make_float2(most, row_sum(sum * expf(largest - shift(most))));
}

KERNEL(1024) softmax(const T* __restrict__ x, T* __restrict__ y, Rows m, Options c) {
    each_row(m, [&](auto row) {
        constexpr int V = COUNT(row);
        const float2 stats = statistics_of(x, row);
        const float scale = c.log ? logf(stats.y) : 1 / stats.y;
        row.each([&](i64 column) {
            float vec[V];
            read(vec, x + row.start + column);
            UNROLLED(v, V) vec[v] = c.log ? vec[v] - stats.x - scale : expf(vec[v] - stats.x) * scale;
            write(y + row.start + column, vec);
        });
    });
}

KERNEL(1024) softmax_grad(const T* __restrict__ gradient, const T* __restrict__ result, T* __restrict__ dx, Rows m,
                          Options c) {
    each_row(m, [&](auto row) {
        constexpr int V = COUNT(row);
        float g[V], y[V], sum = 0;
        row.each([&](i64 column) {
            read(g, gradient + row.start + column);
            if (!c.log) read(y, result + row.start + column);
            UNROLLED(v, V) sum += c.log ? g[v] : g[v] * y[v];
        });
        sum = row_sum(sum);
        row.each([&](i64 column) {
            read(g, gradient + row.start + column);
            read(y, result + row.start + column);
            UNROLLED(v, V) g[v] = c.log ? g[v] - expf(y[v]) * sum : y[v] * (g[v] - sum);
            write(dx + row.start + column, g);
        });
    });
}

KERNEL(1024) cross_entropy(const T* __restrict__ logits, const i64* classes, T* losses, float* statistics,
                           ErrorFlag errors, Rows m, Options c) {
    each_row(m, [&](auto row) {
        const float2 stats = statistics_of(logits, row);
        if (!row.leads) return;
        const i64 chosen = classes[row.index];
        const bool counts = !(c.ignores && chosen == c.ignored) && errors.check_index(row.index, chosen, m.width);
        const float log_sum = logf(stats.y);
        losses[row.index] = narrow<T>(counts ? log_sum - (widen(logits[row.start + chosen]) - stats.x) : 0.0f);
        write(statistics + 2 * row.index, {stats.x, log_sum});
    });
}

// `dx` may be the memory of the logits.
KERNEL(1024) cross_entropy_grad(const T* gradient, const T* logits, const i64* classes,
                                const float* statistics, T* dx, Rows m, Options c) {
    each_row(m, [&](auto row) {
        constexpr int V = COUNT(row);
        const i64 chosen = classes[row.index];
        const bool ignored = c.ignores && chosen == c.ignored;
        const float g = widen(gradient[row.index * c.gradient_stride]);
        const float largest = statistics[2 * row.index], log_sum = statistics[2 * row.index + 1];
        row.each([&](i64 column) {
            float vec[V];
            read(vec, logits + row.start + column);
            UNROLLED(v, V) vec[v] = ignored ? 0.0f : g * (expf(vec[v] - largest - log_sum) - (column + v == chosen));
            write(dx + row.start + column, vec);
        });
    });
}
