// The instructions of `instructions.cuh` in plain C++, for the simulator. Each takes and gives the same fragments, so
// that all the code around them is what a GPU runs.

// A copy is put off until it is waited for, and its place holds NaNs until then.
struct Copy { void* to; const void* from; int group; };
struct Copies { Copy list[256]; int first, end, group; };
static Copies copies_of_thread[256];

__noinline__ void start_copy(void* to, const void* from, bool valid) {
    Copies& copies = copies_of_thread[threadIdx.x];
    assert(copies.end - copies.first < 256);
    *(uint4*)to = make_uint4(~0u, ~0u, ~0u, ~0u);
    copies.list[copies.end++ % 256] = {to, valid ? from : nullptr, copies.group};
}

inline void close_copies() { ++copies_of_thread[threadIdx.x].group; }

template <int PENDING> __noinline__ void await_copies() {
    Copies& copies = copies_of_thread[threadIdx.x];
    for (; copies.first < copies.end && copies.list[copies.first % 256].group < copies.group - PENDING;
        ++copies.first) {
        const Copy copy = copies.list[copies.first % 256];
        *(uint4*)copy.to = copy.from ? *(const uint4*)copy.from : make_uint4(0, 0, 0, 0);
    }
    if (copies.first == copies.end) copies.first = copies.end = copies.group = 0;
}

template <bool TRANSPOSED> __noinline__ void load_matrices(unsigned (&to)[4], const void* row) {
    assert((size_t)row % 16 == 0);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int m = 0; m < 4; ++m) {
        const auto halves = [&](int r) {
            return (const unsigned short*)__shfl_sync(ALL_LANES, (size_t)row, 8 * m + r);
        };
        to[m] = TRANSPOSED ? halves(2 * t)[g] | (unsigned)halves(2 * t + 1)[g] << 16 : ((const unsigned*)halves(g))[t];
    }
}

template <class E> float dot_of_words(unsigned a, unsigned b) {
    if constexpr (sizeof(E) == 4) {
        return __uint_as_float(a & ~0x1fffu) * __uint_as_float(b & ~0x1fffu);
    } else {
        const auto half = [](unsigned bits) { return widen(E{(unsigned short)bits}); };
        return half(a) * half(b) + half(a >> 16) * half(b >> 16);
    }
}

__noinline__ void multiply_fragments(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const auto of_lane = [](u64 low, u64 high, int lane) { return __shfl_sync(ALL_LANES, low | high << 32, lane); };
    for (int word = 0; word < 4; ++word) {
        const u64 rows[] = {of_lane(a[0], a[2], 4 * g + word), of_lane(a[1], a[3], 4 * g + word)};
        const u64 columns[] = {of_lane(b0, b1, 8 * t + word), of_lane(b0, b1, 8 * t + 4 + word)};
        for (int e = 0; e < 4; ++e) {
            const u64 row = rows[e / 2], column = columns[e % 2];
            sums[e] += dot_of_words<T>(row, column) + dot_of_words<T>(row >> 32, column >> 32);
        }
    }
}

inline unsigned to_tf32(float x) { return isfinite(x) ? (__float_as_uint(x) + 0x1000) & ~0x1fffu : __float_as_uint(x); }

template <class E = T> unsigned to_halves(float low, float high) {
    if constexpr (sizeof(E) == 2) return narrow<E>(low).bits | (unsigned)narrow<E>(high).bits << 16;
    return 0;
}

inline float quick_exp(float x) { return expf(x); }
