// Tiles of factors in shared memory: fetching them ahead of their use, and a warp's product of two.
//
// Factors are stored as `T`. With `TENSOR_CORES` they go through `mma.sync`, floats as TF32; without, floats are
// multiplied in full. The sums are laid out alike either way, so a kernel is written once: `sums[i][j][e]` is row
// `16i + 8(e / 2) + lane / 4` and column `8j + 2(lane % 4) + e % 2`. Blocks have `THREADS` threads.

// Without the second bound, the compiler spills registers to make room for a third block.
#define TILED_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1)

// The elements in 16 bytes, which is what one copy moves.
constexpr int CHUNK = 16 / sizeof(T);

INLINE int row_of(int i, int e) { return 16 * i + 8 * (e / 2) + threadIdx.x % 32 / 4; }
INLINE int column_of(int j, int e) { return 8 * j + 2 * (threadIdx.x % 4) + e % 2; }

// A factor as the product sees it.
INLINE float rounded(T x) {
    return TENSOR_CORES && sizeof(T) == 4 ? __uint_as_float(to_tf32(widen(x)) & ~0x1fffu) : widen(x);
}

// A factor in shared memory. It is stored `[outer][k]`, or `[k][outer]` if it lies `ACROSS`. Pitches are padded so that
// the rows which a warp reads at once are in different banks.
template <int PITCH, bool ACROSS> struct Factor {
    const T* data;
    INLINE const T* at(int outer, int k) const {
        return data + (ACROSS ? k * PITCH + outer : outer * PITCH + k);
    }
    INLINE Factor from(int outer, int k) const { return {at(outer, k)}; }

    // 16 rows by two chunks: one fragment of a first factor, or two of a `SECOND`.
    template <bool SECOND> INLINE void fragment(unsigned (&to)[4], int outer, int k) const {
        const int lane = threadIdx.x % 32;
        // The constants are added last, so that they become part of the instruction.
        const auto quarter = [&](int m) {
            return from(8 * (SECOND ? m / 2 : m % 2), CHUNK * (SECOND ? m % 2 : m / 2));
        };
        if constexpr (!ACROSS) load_matrices<false>(to, quarter(lane / 8).from(lane % 8, 0).at(outer, k));
        else if constexpr (sizeof(T) == 2) load_matrices<true>(to, quarter(lane / 8).from(0, lane % 8).at(outer, k));
        else UNROLLED(m, 4) to[m] = *(const unsigned*)quarter(m).from(lane / 4, lane % 4).at(outer, k);
        if constexpr (sizeof(T) == 4) UNROLLED(m, 4) to[m] = to_tf32(__uint_as_float(to[m]));
    }

    // Four steps along `k` of `N` neighbouring rows.
    template <int N> INLINE void floats(float (&to)[N][4], int outer, int k) const {
        if constexpr (!ACROSS) {
            UNROLLED(n, N) read(to[n], at(outer + n, k));
        } else UNROLLED(step, 4) {
            float line[N];
            read(line, at(outer, k + step));
            UNROLLED(n, N) to[n][step] = line[n];
        }
    }
};

// Adds `a·bᵀ`, over `K` steps, to a warp's `16 MI` by `8 NI` sums.
template <int K, int MI, int NI, class A, class B>
INLINE void multiply(float (&sums)[MI][NI][4], A a, B b) {
    if constexpr (TENSOR_CORES) {
        UNROLLED(step, K / (2 * CHUNK)) {
            unsigned left[MI][4], right[4];
            UNROLLED(i, MI) a.template fragment<false>(left[i], 16 * i, 2 * CHUNK * step);
            UNROLLED(j, NI / 2) {
                b.template fragment<true>(right, 16 * j, 2 * CHUNK * step);
                UNROLLED(i, MI) UNROLLED(h, 2) {
                    multiply_fragments(sums[i][2 * j + h], left[i], right[2 * h], right[2 * h + 1]);
                }
            }
        }
    } else {
#pragma unroll 2
        for (int k = 0; k < K; k += 4) {
            float left[MI][2][1][4], right[2][4];
            UNROLLED(i, MI) UNROLLED(h, 2) a.floats(left[i][h], row_of(i, 2 * h), k);
            UNROLLED(j, NI) {
                b.floats(right, column_of(j, 0), k);
                UNROLLED(step, 4) UNROLLED(i, MI) UNROLLED(e, 4) {
                    sums[i][j][e] = fmaf(left[i][e / 2][0][step], right[e % 2][step], sums[i][j][e]);
                }
            }
        }
    }
}

// As `multiply`, for a first factor that the warp holds as the sums of an earlier product.
template <int MI, int NI, int KI, int PITCH>
INLINE void multiply_held(float (&sums)[MI][NI][4], const float (&a)[MI][KI][4], Factor<PITCH, true> b) {
    unsigned left[MI][4], right[4];
    if constexpr (TENSOR_CORES && sizeof(T) == 2) {
        UNROLLED(step, KI / 2) {
            UNROLLED(i, MI) UNROLLED(m, 4) {
                left[i][m] = to_halves(a[i][2 * step + m / 2][m % 2 * 2], a[i][2 * step + m / 2][m % 2 * 2 + 1]);
            }
            UNROLLED(j, NI / 2) {
                b.template fragment<true>(right, 16 * j, 16 * step);
                UNROLLED(i, MI) UNROLLED(h, 2) {
                    multiply_fragments(sums[i][2 * j + h], left[i], right[2 * h], right[2 * h + 1]);
                }
            }
        }
    } else if constexpr (TENSOR_CORES) {
        // A lane holds steps 2t and 2t + 1 where the instruction wants t and t + 4. The order of a sum is free, so the
        // second factor is read in the first one's order.
        UNROLLED(step, KI) {
            UNROLLED(i, MI) UNROLLED(m, 4) left[i][m] = to_tf32(a[i][step][m % 2 * 2 + m / 2]);
            UNROLLED(j, NI) {
                UNROLLED(h, 2) right[h] = to_tf32(widen(*b.at(8 * j + threadIdx.x % 32 / 4, column_of(step, h))));
                UNROLLED(i, MI) multiply_fragments(sums[i][j], left[i], right[0], right[1]);
            }
        }
    } else {
#pragma unroll 1
        for (int owner = 0; owner < 4; ++owner) UNROLLED(step, KI) UNROLLED(odd, 2) {
            float rows[MI][2], columns[2];
            UNROLLED(i, MI) UNROLLED(h, 2) rows[i][h] = __shfl_sync(ALL_LANES, a[i][step][2 * h + odd], owner, 4);
            UNROLLED(j, NI) {
                read(columns, b.at(column_of(j, 0), 8 * step + 2 * owner + odd));
                UNROLLED(i, MI) UNROLLED(e, 4) sums[i][j][e] = fmaf(rows[i][e / 2], columns[e % 2], sums[i][j][e]);
            }
        }
    }
}

// A matrix in device memory.
struct Matrix {
    const T* data;
    i64 row_stride, column_stride;
    int rows, columns;
    bool is_known_chunked = false;

    // Whether each row is made of whole, aligned chunks.
    INLINE bool is_chunked() const {
        if (is_known_chunked) return true;
        return column_stride == 1 && (row_stride | columns) % CHUNK == 0 && (size_t)data % 16 == 0;
    }

    // Fetches a tile, with zeros beyond the matrix's edges.
    template <int ROWS, int COLUMNS, int PITCH> INLINE void fetch(T* tile, int top, int left) const {
        if (is_chunked()) {
            constexpr int ACROSS = COLUMNS / CHUNK, DOWN = THREADS / ACROSS;
            const int first = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS * CHUNK;
            const T* from = data + (first * row_stride + column) + (top * row_stride + left);
            UNROLLED(i, (ROWS + DOWN - 1) / DOWN) {
                const int row = first + i * DOWN;
                const bool valid = row < rows - top && column < columns - left;
                if (ROWS % DOWN == 0 || row < ROWS) start_copy(tile + row * PITCH + column, from, valid);
                from += DOWN * row_stride;
            }
        } else {
#pragma unroll 2
            for (int place = threadIdx.x; place < ROWS * COLUMNS; place += THREADS) {
                const int row = place / COLUMNS, column = place % COLUMNS;
                const bool valid = row < rows - top && column < columns - left;
                const T* const from = data + (top + row) * row_stride + (left + column) * column_stride;
                tile[row * PITCH + column] = valid ? *from : T{};
            }
        }
    }
};

// A multi-stage software pipeline. It calls `use(index, stage)` for each of `count` tiles, while
// `fetch(index, stage)` runs `STAGES - 1` tiles ahead. Copies that were started before arrive with the first tile.
template <class Fetch, class Use> INLINE void pipeline(int count, Fetch fetch, Use use) {
#pragma unroll 1
    for (int ahead = 0; ahead < count + STAGES - 1; ++ahead) {
        const int now = ahead - (STAGES - 1);
        if (now >= 0) {
            await_copies<STAGES - 2>();
            __syncthreads();
        }
        if (ahead < count) fetch(ahead, (unsigned)ahead % STAGES);
        close_copies();
        if (now >= 0) use(now, (unsigned)now % STAGES);
    }
    await_copies<0>();
}

// Stores half `h` of a block of 16 rows of sums: this thread's part of one row, which has `columns` from `line` on.
template <int NI, class E> INLINE void write_row(E* line, const float (&sums)[NI][4], int h, int columns) {
    if (columns >= 8 * NI && (size_t)line % (2 * sizeof(E)) == 0) {
        UNROLLED(j, NI) write(line + column_of(j, 0), {sums[j][2 * h], sums[j][2 * h + 1]});
    } else UNROLLED(j, NI) UNROLLED(odd, 2) {
        if (column_of(j, odd) < columns) line[column_of(j, odd)] = narrow<E>(sums[j][2 * h + odd]);
    }
}
