// Convolution and its two gradients as implicit GEMMs: matrix products whose matrix of patches is gathered tile by
// tile, and never written (Chetlur and others, 2014, "cuDNN: Efficient Primitives for Deep Learning").
//
//   DIRECTION       rows           columns   summed over
//   FORWARD         result pixels  outputs   taps, inputs
//   INPUT_GRAD      image pixels   inputs    taps, outputs
//   WEIGHT_GRAD     taps, inputs   outputs   result pixels
//
// A block makes `BM` by `BN` sums. `blockIdx.y` splits the sum (split-K), and `add_partials` adds the parts in order.
// `CHUNKED` promises that a group's inputs and outputs are whole chunks.

enum { FORWARD, INPUT_GRAD, WEIGHT_GRAD };

constexpr int BK = 4 * CHUNK, MI = BM / WARPS_M / 16, NI = BN / WARPS_N / 8;
constexpr bool A_ACROSS = DIRECTION == WEIGHT_GRAD, B_ACROSS = DIRECTION != INPUT_GRAD;
constexpr int A_PITCH = A_ACROSS ? BM + 8 : BK + CHUNK, A_SIZE = A_PITCH * (A_ACROSS ? BK : BM);
constexpr int B_PITCH = B_ACROSS ? BN + 8 : BK + CHUNK, B_SIZE = B_PITCH * (B_ACROSS ? BK : BN);

// How the windows of one axis reach into the tensor that is gathered: tap `t` of window `w` is at
// `w · stride + offset + t · step`, and is tap `first + t · skip` of the filter.
struct Axis { int size, stride, offset, step, taps, first, skip; };

// The places `phase + w · stride` of an image all get their gradient through the same taps. So each phase is a
// convolution with stride 1, and no zero is ever multiplied.
INLINE Axis axis_of(const Convolution& c, int axis, int phase) {
    const int stride = c.stride[axis], dilation = c.dilation[axis], taps = c.taps[axis], skip = c.tap_period[axis];
    for (int first = 0; DIRECTION == INPUT_GRAD && first < min(taps, skip); ++first) {
        const int offset = phase + c.padding[axis] - first * dilation;
        if (offset % stride == 0) {
            return {c.result[axis], 1, offset / stride, -(dilation / (stride / skip)), (taps - first - 1) / skip + 1,
                first, skip};
        }
    }
    return DIRECTION == INPUT_GRAD ? Axis{} : Axis{c.image[axis], stride, -c.padding[axis], dilation, taps, 0, 1};
}

struct Tap { int y, x, channel; };
struct Pixel { int sample, y, x; };
// Where the first tap of a window is, which may be outside the image.
struct Window { const T* start; unsigned y, x; };

INLINE Pixel pixel_of(const Convolution& c, unsigned index) {
    const unsigned line = c.grid[1].quotient(index), sample = c.grid[0].quotient(line);
    return {int(sample), int(line - sample * c.grid[0].size), int(index - line * c.grid[1].size)};
}

// One group's channels of a batch of images, as a matrix with a row for each window and a column for each tap.
struct Patches {
    const T* data;
    Axis down, across;
    int channels, pitch;

    INLINE Tap tap(int column) const {
        const int place = column / channels, width = max(across.taps, 1);
        return {place / width, place % width, column % channels};
    }

    INLINE void advance(Tap& tap, int columns) const {
        for (tap.channel += columns; tap.channel >= channels; tap.channel -= channels) {
            if (++tap.x == across.taps) tap.x = 0, ++tap.y;
        }
    }

    // One beyond the batch lies outside every image.
    INLINE Window window(const Convolution& c, int index) const {
        const Pixel at = pixel_of(c, index);
        const unsigned y = (unsigned)at.y * down.stride + down.offset;
        const unsigned x = (unsigned)at.x * across.stride + across.offset;
        const i64 pixel = ((i64)at.sample * down.size + (int)y) * across.size + (int)x;
        return {data + pixel * pitch, at.sample < c.batch ? y : 3u << 30, x};
    }

    // All that depends on the tap alone is found once for a thread's windows.
    INLINE bool locate(Window window, Tap tap, const T*& from) const {
        const unsigned y = (unsigned)tap.y * down.step, x = (unsigned)tap.x * across.step;
        from = window.start + ((i64)int(y * across.size + x) * pitch + tap.channel);
        return window.y + y < (tap.y < down.taps ? down.size : 0u) && window.x + x < (unsigned)across.size;
    }
};

// A thread's chunks of a tile whose columns are taps. They lie in one column, or if `ALONG` in one row, so that what
// changes from tile to tile is found once for all of them.
template <int ROWS, int COLUMNS, int PITCH, bool ALONG> struct ThreadChunks {
    static constexpr int ACROSS = ALONG ? THREADS / ROWS : COLUMNS / CHUNK, CHUNKS = ROWS * COLUMNS / CHUNK / THREADS;
    static constexpr int WINDOWS = ALONG ? 1 : CHUNKS, TAPS = ALONG ? CHUNKS : 1;
    static INLINE int row(int i) { return threadIdx.x / ACROSS + i % WINDOWS * (THREADS / ACROSS); }
    static INLINE int column(int i) { return (threadIdx.x % ACROSS + i % TAPS * ACROSS) * CHUNK; }

    // Unless the channels are `chunked`, neighbouring columns are not neighbours in memory.
    template <class Locate>
    static INLINE void fetch(T* tile, const Patches& patches, const Tap* first, bool chunked, Locate locate) {
        const T* from;
        if (chunked) {
            UNROLLED(i, CHUNKS) {
                const bool valid = locate(i % WINDOWS, first[i % TAPS], from);
                start_copy(tile + row(i) * PITCH + column(i), from, valid);
            }
            return;
        }
        Tap taps[TAPS];
        UNROLLED(i, TAPS) taps[i] = first[i];
#pragma unroll 1
        for (int e = 0; e < CHUNK; ++e) {
            T values[CHUNKS];
            UNROLLED(i, CHUNKS) values[i] = locate(i % WINDOWS, taps[i % TAPS], from) ? *from : T{};
            UNROLLED(i, CHUNKS) tile[row(i) * PITCH + column(i) + e] = values[i];
            UNROLLED(i, TAPS) patches.advance(taps[i], 1);
        }
    }
};

// `gathered` is the images, or for `INPUT_GRAD` the gradient. `other` is the filters, or for `WEIGHT_GRAD` the
// gradient.
TILED_KERNEL convolve(const T* gathered, const T* other, const Out* bias, Out* output, float* partials, Convolution c) {
    extern __shared__ uint4 shared[];
    T* const tiles = (T*)shared;
    unsigned block = blockIdx.x;
    const auto next = [&](unsigned count) {
        const int digit = block % count;
        block /= count;
        return digit;
    };
    const int columns = DIRECTION == INPUT_GRAD ? c.inputs : c.outputs, left = next((columns + BN - 1) / BN) * BN;
    const int phase_x = DIRECTION == INPUT_GRAD ? next(c.phases[1]) : 0;
    const int phase_y = DIRECTION == INPUT_GRAD ? next(c.phases[0]) : 0;
    const int top = next((c.rows + BM - 1) / BM) * BM, group = block;

    const int channels = DIRECTION == INPUT_GRAD ? c.outputs : c.inputs, all_outputs = c.groups * c.outputs;
    const Patches patches{gathered + group * channels, axis_of(c, 0, phase_y), axis_of(c, 1, phase_x), channels,
        c.groups * channels};
    const bool chunked = CHUNKED || channels % CHUNK == 0;
    const int depth = DIRECTION == WEIGHT_GRAD ? c.batch * c.result[0] * c.result[1]
                                               : patches.down.taps * patches.across.taps * channels;
    const Matrix second{other + group * c.outputs, all_outputs, 1, depth, c.outputs, CHUNKED};
    const int steps = (depth + BK - 1) / BK, share = (steps + gridDim.y - 1) / gridDim.y, first = blockIdx.y * share;

    using A = ThreadChunks<A_ACROSS ? BK : BM, A_ACROSS ? BM : BK, A_PITCH, A_ACROSS>;
    using B = ThreadChunks<BN, BK, B_PITCH, false>;
    Tap taps[A::TAPS];
    Window windows[A::WINDOWS];
    UNROLLED(i, A::TAPS) taps[i] = patches.tap(A::column(i) + (A_ACROSS ? top : first * BK));
    UNROLLED(i, A::WINDOWS) windows[i] = patches.window(c, top + A::row(i));

    const auto fetch = [&](int step, int stage) {
        T* const tile = tiles + stage * (A_SIZE + B_SIZE);
        const int k = (first + step) * BK;
        if (A_ACROSS) windows[0] = patches.window(c, k + A::row(0));
        A::fetch(tile, patches, taps, chunked, [&](int i, Tap tap, const T*& from) {
            return patches.locate(windows[i], tap, from);
        });
        if constexpr (B_ACROSS) {
            second.fetch<BK, BN, B_PITCH>(tile + A_SIZE, k, left);
        } else {
            B::fetch(tile + A_SIZE, patches, taps, chunked, [&](int i, Tap tap, const T*& from) {
                const unsigned y = patches.down.first + (unsigned)tap.y * patches.down.skip;
                const unsigned x = patches.across.first + (unsigned)tap.x * patches.across.skip;
                const unsigned input = left + B::row(i);
                from =
                    second.data + tap.channel + (u64)((y * c.taps[1] + x) * c.inputs + input) * (unsigned)all_outputs;
                return tap.y < patches.down.taps && input < (unsigned)c.inputs;
            });
        }
        if (!A_ACROSS) patches.advance(taps[0], BK);
    };

    const int warp = threadIdx.x / 32, warp_top = warp / WARPS_N * 16 * MI, warp_left = warp % WARPS_N * 8 * NI;
    float sums[MI][NI][4] = {};
    pipeline(max(0, min(share, steps - first)), fetch, [&](int, int stage) {
        const T* const tile = tiles + stage * (A_SIZE + B_SIZE);
        const Factor<A_PITCH, A_ACROSS> a{tile};
        const Factor<B_PITCH, B_ACROSS> b{tile + A_SIZE};
        multiply<BK>(sums, a.from(warp_top, 0), b.from(warp_left, 0));
    });

    const int first_column = left + warp_left;
    if (DIRECTION == FORWARD && bias && blockIdx.y == 0) UNROLLED(j, NI) UNROLLED(odd, 2) {
        const int column = first_column + column_of(j, odd);
        const float added = column < columns ? widen(bias[group * columns + column]) : 0.0f;
        UNROLLED(i, MI) UNROLLED(h, 2) sums[i][j][2 * h + odd] += added;
    }
    const auto store = [&](auto* to) {
        UNROLLED(i, MI) UNROLLED(h, 2) {
            int row = top + warp_top + row_of(i, 2 * h);
            if (row >= c.rows) continue;
            if (DIRECTION == INPUT_GRAD) {
                const Pixel at = pixel_of(c, row);
                const int y = at.y * c.stride[0] + phase_y, x = at.x * c.stride[1] + phase_x;
                if (y >= c.image[0] || x >= c.image[1]) continue;
                row = (at.sample * c.image[0] + y) * c.image[1] + x;
            }
            write_row(to + ((i64)row * c.groups + group) * columns + first_column, sums[i], h, columns - first_column);
        }
    };
    if constexpr (sizeof(Out) == 4) store(gridDim.y > 1 ? partials + blockIdx.y * c.len : (float*)output);
    else if (gridDim.y > 1) store(partials + blockIdx.y * c.len);
    else store(output);
}
