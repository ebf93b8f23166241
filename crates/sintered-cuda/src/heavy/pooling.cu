// Pooling over channels-last images. A thread makes a vector of channels of one pixel, and the gradients gather from
// the windows that cover it, so they need no atomics. A window size of 0 stands for adaptive windows.

struct Pooling {
    i64 batch, channels;
    int image[2], windows[2], size[2], stride[2], padding[2], dilation[2], counts_padding;
};

// `start + i · step` for `i` in `0..count`. `padded` also counts the taps that fall on padding.
struct WindowSpan { int start, count, step, padded; };

INLINE WindowSpan span_of(const Pooling& p, int axis, int window) {
    const int len = p.image[axis], size = p.size[axis], padding = p.padding[axis], dilation = p.dilation[axis];
    if (size == 0) {
        const int windows = p.windows[axis], start = (u64)window * len / windows;
        const int count = ((u64)(window + 1) * len + windows - 1) / windows - start;
        return {start, count, 1, count};
    }
    const int origin = window * p.stride[axis];
    const auto taps_before = [&](int place) {
        const int distance = max(place - origin, 0);
        return min(dilation == 1 ? distance : (distance + dilation - 1) / dilation, size);
    };
    const int first = taps_before(padding);
    return {origin + first * dilation - padding, taps_before(padding + len) - first, dilation,
        taps_before(len + 2 * padding)};
}

// The first and the last window whose span includes `place`.
INLINE int2 covering(const Pooling& p, int axis, int place) {
    const int len = p.image[axis], windows = p.windows[axis];
    if (p.size[axis] == 0) return make_int2((u64)place * windows / len, ((u64)(place + 1) * windows - 1) / len);
    const int padded = place + p.padding[axis], earliest = max(padded - (p.size[axis] - 1) * p.dilation[axis], 0);
    return make_int2(unsigned(earliest + p.stride[axis] - 1) / p.stride[axis],
        min(int((unsigned)padded / p.stride[axis]), windows - 1));
}

// Calls `f(vec, own, y, x, other)` for vectors of the images of `size`. `own` is the vector's offset, and `other(y, x)`
// that of the same channels in the images of `other_size`.
template <class F>
INLINE void each_pixel(const Pooling& p, const int (&size)[2], const int (&other_size)[2], F f) {
    with_vector_width(p.channels, [&](auto vec) {
        const u64 vecs = p.channels / COUNT(vec);
        FOR_EACH(index, i64(p.batch * size[0] * size[1] * vecs)) {
            const u64 pixel = index / vecs, line = pixel / size[1], sample = line / size[0];
            const i64 first = sample * other_size[0] * other_size[1] * p.channels + (index - pixel * vecs) * COUNT(vec);
            const auto other = [&](int y, int x) { return first + (i64)(y * other_size[1] + x) * p.channels; };
            f(vec, index * COUNT(vec), int(line - sample * size[0]), int(pixel - line * size[1]), other);
        }
    });
}

// Calls `f(y, x)` for each element of a window, and gives what its sum is divided by.
template <class F> INLINE float each_tap(const Pooling& p, int y, int x, F f) {
    const WindowSpan down = span_of(p, 0, y), across = span_of(p, 1, x);
    for (int i = 0; i < down.count; ++i) {
#pragma unroll 2
        for (int j = 0; j < across.count; ++j) f(down.start + i * down.step, across.start + j * across.step);
    }
    return p.counts_padding ? (float)down.padded * across.padded : (float)down.count * across.count;
}

KERNEL(256) max_pool(const T* __restrict__ images, T* __restrict__ values, int* indices, Pooling p) {
    each_pixel(p, p.windows, p.image, [&](auto length, i64 own, int y, int x, auto other) {
        constexpr int V = COUNT(length);
        float best[V], vec[V];
        Vector<int, V> where;
        UNROLLED(v, V) best[v] = -INF, where.at[v] = -1;
        each_tap(p, y, x, [&](int y, int x) {
            read(vec, images + other(y, x));
            UNROLLED(v, V) if (where.at[v] < 0 || (best[v] == best[v] && !(vec[v] <= best[v]))) {
                best[v] = vec[v], where.at[v] = y * p.image[1] + x;
            }
        });
        write(values + own, best);
        *(Vector<int, V>*)(indices + own) = where;
    });
}

KERNEL(256) max_pool_grad(const T* __restrict__ gradient, const int* __restrict__ indices, T* __restrict__ dx,
                          Pooling p) {
    each_pixel(p, p.image, p.windows, [&](auto length, i64 own, int y, int x, auto other) {
        constexpr int V = COUNT(length);
        const int2 down = covering(p, 0, y), across = covering(p, 1, x);
        float sums[V] = {}, g[V];
        for (int i = down.x; i <= down.y; ++i) {
#pragma unroll 1
            for (int j = across.x; j <= across.y; ++j) {
                const Vector<int, V> where = *(const Vector<int, V>*)(indices + other(i, j));
                read(g, gradient + other(i, j));
                UNROLLED(v, V) sums[v] += where.at[v] == y * p.image[1] + x ? g[v] : 0.0f;
            }
        }
        write(dx + own, sums);
    });
}

KERNEL(256) avg_pool(const T* __restrict__ images, T* __restrict__ means, Pooling p) {
    each_pixel(p, p.windows, p.image, [&](auto length, i64 own, int y, int x, auto other) {
        constexpr int V = COUNT(length);
        // Each line is summed apart, which keeps the sum over a large window accurate.
        float sums[V] = {}, line[V] = {}, vec[V];
        int latest = -1;
        const float divisor = each_tap(p, y, x, [&](int y, int x) {
            if (y != latest) UNROLLED(v, V) sums[v] += line[v], line[v] = 0;
            latest = y;
            read(vec, images + other(y, x));
            UNROLLED(v, V) line[v] += vec[v];
        });
        UNROLLED(v, V) sums[v] = (sums[v] + line[v]) / divisor;
        write(means + own, sums);
    });
}

KERNEL(256) avg_pool_grad(const T* __restrict__ gradient, T* __restrict__ dx, Pooling p) {
    each_pixel(p, p.image, p.windows, [&](auto length, i64 own, int y, int x, auto other) {
        constexpr int V = COUNT(length);
        // What a window divides by along an axis, or 0 if its taps step over `place`.
        const auto divisor = [&](int axis, int window, int place) {
            const WindowSpan r = span_of(p, axis, window);
            return r.step > 1 && (place - r.start) % r.step != 0 ? 0.0f : float(p.counts_padding ? r.padded : r.count);
        };
        const int2 down = covering(p, 0, y), across = covering(p, 1, x);
        float sums[V] = {}, g[V];
        for (int i = down.x; i <= down.y; ++i) {
#pragma unroll 1
            for (int j = across.x; j <= across.y; ++j) {
                const float count = divisor(0, i, y) * divisor(1, j, x);
                if (count == 0) continue;
                read(g, gradient + other(i, j));
                UNROLLED(v, V) sums[v] += g[v] / count;
            }
        }
        write(dx + own, sums);
    });
}
