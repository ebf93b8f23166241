// The PTX instructions that tiles are moved and multiplied with. The simulator has `emulated.cuh` in their place.

// Starts to copy 16 bytes to shared memory, or to write zeros if the source is not `valid`.
INLINE void start_copy(void* to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
    const unsigned place = __cvta_generic_to_shared(to);
    asm volatile("{ .reg .pred ignore; setp.eq.s32 ignore, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, ignore; }"
                 ::"r"(place), "l"(from), "r"((int)valid) : "memory");
#else
    *(uint4*)to = valid ? *(const uint4*)from : make_uint4(0, 0, 0, 0);
#endif
}

// Makes one group of the copies that this thread has started since the last.
INLINE void close_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest `PENDING`.
template <int PENDING> INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Loads four matrices of 8 rows of 16 bytes. Lane `8m + r` points at row `r` of matrix `m`, and lane `4r + w` gets word
// `w` of it in `to[m]`. If `TRANSPOSED`, each is first transposed as 8 by 8 halves.
template <bool TRANSPOSED> INLINE void load_matrices(unsigned (&to)[4], const void* row) {
    const unsigned place = __cvta_generic_to_shared(row);
#define LOAD(turn) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" turn ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(place) : "memory")
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

// Adds to a 16 by 8 block the product of 16 rows and 8 columns, each of eight 32-bit words. Lane `4g + t` holds
//   a: word t of row g, of row g + 8, then word t + 4 of both;
//   b: words t and t + 4 of column g;
//   sums: columns 2t and 2t + 1 of row g, then of row g + 8.
INLINE void multiply_fragments(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#ifdef MMA
    asm volatile("mma.sync.aligned." MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// Rounds to the nearest TF32 number. A tensor core would cut the low bits off.
INLINE unsigned to_tf32(float x) {
    unsigned bits = __float_as_uint(x);
#if __CUDA_ARCH__ >= 800
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
    return bits;
}

// Two numbers as the halves of one word of a fragment.
INLINE unsigned to_halves(float low, float high) {
    unsigned bits = 0;
#ifdef HALVES
    asm("cvt.rn." HALVES ".f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
#endif
    return bits;
}

// `eˣ` for `x ≤ 0`, with an absolute error of about 2⁻²².
INLINE float quick_exp(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634f));
    return x;
}
