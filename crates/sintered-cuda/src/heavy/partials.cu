// Adds the partial results of a sum that was split among blocks, always in one order.

// `partials` is `[count, len]`, and its columns from `split` on go to `second`. `threadIdx.y` shares out its rows.
KERNEL(256) add_partials(const float* __restrict__ partials, T* first, T* second, i64 len, int count, i64 split) {
    __shared__ float sums[256];
    const i64 column = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    float sum = 0;
#pragma unroll 4
    for (int part = threadIdx.y; column < len && part < count; part += blockDim.y) sum += partials[part * len + column];
    sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0 || column >= len) return;
    for (int y = 1; y < blockDim.y; ++y) sum += sums[y * blockDim.x + threadIdx.x];
    *(column < split ? first + column : second + (column - split)) = narrow<T>(sum);
}
