// Convolution whose groups have too few channels to fill a tile. Neighbouring threads take neighbouring channels.

// Calls `f(channel, sample, y, x, element)` for each element of images with these sizes.
template <class F> INLINE void each_element(i64 len, int channels, const int (&size)[2], F f) {
    FOR_EACH(element, len) {
        const unsigned pixel = (u64)element / channels, line = pixel / size[1];
        f(int(element - (u64)pixel * channels), int(line / size[0]), int(line % size[0]), int(pixel % size[1]),
            element);
    }
}

// The pixel of the images under a tap of a window, or -1 for padding.
INLINE int under(const Convolution& c, int sample, int y, int x, int tap_y, int tap_x) {
    y = y * c.stride[0] + tap_y * c.dilation[0] - c.padding[0];
    x = x * c.stride[1] + tap_x * c.dilation[1] - c.padding[1];
    return (unsigned)y < c.image[0] && (unsigned)x < c.image[1] ? (sample * c.image[0] + y) * c.image[1] + x : -1;
}

KERNEL(THREADS) forward(const T* __restrict__ images, const T* __restrict__ filters, const Out* bias,
                        Out* __restrict__ result, float*, Convolution c) {
    const int all_inputs = c.groups * c.inputs, all_outputs = c.groups * c.outputs;
    each_element(c.len, all_outputs, c.result, [&](int output, int sample, int y, int x, u64 element) {
        float sum = 0;
        for (int input = 0; input < c.inputs; ++input) {
            const T* const channel = images + output / c.outputs * c.inputs + input;
            const T* weight = filters + (i64)input * all_outputs + output;
            for (int tap_y = 0; tap_y < c.taps[0]; ++tap_y) {
#pragma unroll 3
                for (int tap_x = 0; tap_x < c.taps[1]; ++tap_x, weight += (i64)c.inputs * all_outputs) {
                    const int pixel = under(c, sample, y, x, tap_y, tap_x);
                    sum = fmaf(pixel < 0 ? 0.0f : rounded(channel[(i64)pixel * all_inputs]), rounded(*weight), sum);
                }
            }
        }
        result[element] = narrow<Out>(bias ? sum + widen(bias[output]) : sum);
    });
}

// The window that has this tap at `place`, or -1.
INLINE int window_of(const Convolution& c, int axis, int place, int tap) {
    const int start = place + c.padding[axis] - tap * c.dilation[axis], stride = c.stride[axis];
    const int window = stride == 1 ? start : stride == 2 ? start >> 1 : start / stride;
    return start >= 0 && window * stride == start && window < c.result[axis] ? window : -1;
}

KERNEL(THREADS) input_grad(const T* __restrict__ gradient, const T* __restrict__ filters, const Out*,
                           Out* __restrict__ images, float*, Convolution c) {
    const int all_outputs = c.groups * c.outputs;
    each_element(c.len, c.groups * c.inputs, c.image, [&](int channel, int sample, int y, int x, u64 element) {
        const int first = channel / c.inputs * c.outputs, input = channel % c.inputs;
        float sum = 0;
        for (int tap_y = 0; tap_y < c.taps[0]; ++tap_y) {
            const int down = window_of(c, 0, y, tap_y);
            for (int tap_x = 0; down >= 0 && tap_x < c.taps[1]; ++tap_x) {
                const int across = window_of(c, 1, x, tap_x);
                if (across < 0) continue;
                const T* const g =
                    gradient + (i64)((sample * c.result[0] + down) * c.result[1] + across) * all_outputs + first;
                const T* const weight =
                    filters + (i64)((tap_y * c.taps[1] + tap_x) * c.inputs + input) * all_outputs + first;
#pragma unroll 1
                for (int output = 0; output < c.outputs; ++output) {
                    sum = fmaf(rounded(g[output]), rounded(weight[output]), sum);
                }
            }
        }
        images[element] = narrow<Out>(sum);
    });
}

// A block takes one tap and input for 32 outputs, and the part `blockIdx.y` of the result's lines. Each warp takes
// some.
KERNEL(THREADS) weight_grad(const T* __restrict__ images, const T* __restrict__ gradient, const Out*, Out* filters,
                            float* partials, Convolution c) {
    __shared__ float sums[THREADS];
    constexpr int WARPS = THREADS / 32;
    const int all_inputs = c.groups * c.inputs, all_outputs = c.groups * c.outputs;
    const int row = blockIdx.x % c.rows, output = blockIdx.x / c.rows * 32 + threadIdx.x % 32, tap = row / c.inputs;
    const int tap_y = tap / c.taps[1], tap_x = tap % c.taps[1];
    const int lines = output < all_outputs ? c.batch * c.result[0] : 0;
    const T* const channel = images + output / c.outputs * c.inputs + row % c.inputs;
    float sum = 0;
    for (int line = blockIdx.y * WARPS + threadIdx.x / 32; line < lines; line += gridDim.y * WARPS) {
        const int sample = line / c.result[0], y = line % c.result[0];
        float along = 0;
#pragma unroll 4
        for (int x = 0; x < c.result[1]; ++x) {
            const int pixel = under(c, sample, y, x, tap_y, tap_x);
            const float g = rounded(gradient[(i64)(line * c.result[1] + x) * all_outputs + output]);
            along = fmaf(pixel < 0 ? 0.0f : rounded(channel[(i64)pixel * all_inputs]), g, along);
        }
        sum += along;
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= 32 || output >= all_outputs) return;
    for (int warp = 1; warp < WARPS; ++warp) sum += sums[warp * 32 + threadIdx.x];
    const i64 place = (i64)row * all_outputs + output;
    if (gridDim.y > 1) partials[blockIdx.y * c.len + place] = sum;
    else filters[place] = narrow<Out>(sum);
}
