// Attention and its gradients, tile by tile, so that no score is ever stored. This is FlashAttention-2 (Dao, 2023,
// "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning").
//
// A block holds `BM` rows, of which each warp has its own, and streams tiles of `BN` others past them. Features are
// padded to `D`, and `blockIdx.y` picks `SLICE` of those of the outputs.
//
// The forward pass holds queries, and keeps an online softmax: each query's largest score so far, and sums that are
// rescaled when that rises. The gradient finds the weights `P` again from the saved statistics. With `g` the result's
// gradient, `dP = g·vᵀ` and `delta = Σ g·result`, the scores' gradient is `dS = P (dP - delta) · scale`. One launch
// holds queries and sums `dq = dS·k`. Another holds keys and sums `dk = dSᵀ·q` and `dv = Pᵀ·g`. So nothing is summed
// with atomics.

enum { FORWARD, QUERY_GRAD, KEY_VALUE_GRAD };
enum { UNMASKED, BOOL_MASK, ADDED_MASK };
enum { NOT_CAUSAL, TOP_LEFT, BOTTOM_RIGHT };

struct AttentionParams {
    i64 q_strides[4], k_strides[4], v_strides[4], g_strides[4], mask_strides[4], key_len_stride;
    // `sharing` heads have the same keys. Queries and keys have `depth` features, and values `width`.
    int heads, sharing, queries, keys, depth, width, causal, mask, drops;
    // A weight is dropped at the `rate`, or else multiplied by the `gain`.
    float scale, rate, gain;
};

constexpr int MI = BM / (THREADS / 32) / 16, NI = BN / 8, SLICE = D < 128 ? D : 128, DI = SLICE / 8, PITCH = D + CHUNK;
// Whether the rows of a tile of scores are keys, and its columns queries.
constexpr bool TRANSPOSED = MODE == KEY_VALUE_GRAD;
using Rows = Factor<PITCH, false>;
using Columns = Factor<PITCH, true>;
using Scores = float[MI][NI][4];
using Features = float[MI][DI][4];

#define EACH_SCORE UNROLLED(i, MI) UNROLLED(j, NI) UNROLLED(e, 4)

// What decides which keys the queries of one sample see.
struct Sample {
    const AttentionParams& a;
    const void* mask;
    const u64* random_key;
    int index, keys;
    // Query `i` sees the keys before `i + lead`.
    int lead;

    INLINE int seen(int query) const { return max(0, min(query + lead, keys)); }

    INLINE i64 first_row(int head) const { return ((i64)index * a.heads + head) * a.queries; }

    INLINE Matrix matrix(const T* data, const i64 (&strides)[4], int head, int rows, int columns) const {
        return {data + index * strides[0] + head * strides[1], strides[2], strides[3], rows, columns};
    }

    // Turns a warp's dot products, which start at `row` and `column`, into scores.
    INLINE void score(Scores& s, int head, int row, int column) const {
        const auto query = [&](int i, int j, int e) {
            return TRANSPOSED ? column + column_of(j, e) : row + row_of(i, e);
        };
        const auto key = [&](int i, int j, int e) {
            return TRANSPOSED ? row + row_of(i, e) : column + column_of(j, e);
        };
        // Every pass must round a score alike, or its distance from the saved largest one would be off by the rounding
        // error. The compiler never fuses this product with a sum.
        EACH_SCORE s[i][j][e] = __fmul_rn(s[i][j][e], a.scale);
        if (MASK_OR_DROPOUT && a.mask != UNMASKED) EACH_SCORE {
            // Scores beyond the edges count for nothing, so any element of the mask will do for them.
            const i64 place = index * a.mask_strides[0] + head * a.mask_strides[1] +
                min(query(i, j, e), a.queries - 1) * a.mask_strides[2] +
                    min(key(i, j, e), a.keys - 1) * a.mask_strides[3];
            if (a.mask == ADDED_MASK) s[i][j][e] += widen(((const Out*)mask)[place]);
            else if (!((const unsigned char*)mask)[place]) s[i][j][e] = -INF;
        }
        // Only a tile that crosses the causal diagonal, or the end of the keys or queries, has scores to hide.
        const bool hides_keys = TRANSPOSED ? row + 16 * MI > seen(column) : column + BN > seen(row);
        const bool edge = hides_keys || (TRANSPOSED && column + BN > a.queries);
        if (edge) EACH_SCORE {
            if (key(i, j, e) >= seen(query(i, j, e)) || (TRANSPOSED && query(i, j, e) >= a.queries)) s[i][j][e] = -INF;
        }
    }

    INLINE bool drops() const { return MASK_OR_DROPOUT && a.drops; }

    // A bit for each of this thread's weights that dropout keeps. Neighbouring keys share a block of random numbers.
    INLINE u64 kept(int head, int row, int column) const {
        u64 bits = 0;
#pragma unroll 1
        for (int n = 0; drops() && n < MI * NI * 4; n += TRANSPOSED ? 1 : 2) {
            const int down = row + row_of(n / 4 / NI, n % 4), across = column + column_of(n / 4 % NI, n % 4);
            const int query = TRANSPOSED ? across : down, key = TRANSPOSED ? down : across;
            const Quad<u32> words =
                philox(random_key[0], random_key[1] + (first_row(head) + query) * ((a.keys + 3) / 4) + key / 4);
            const unsigned even = key & 2 ? words.v[2] : words.v[0], odd = key & 2 ? words.v[3] : words.v[1];
            const auto keeps = [&](unsigned word) { return u64(unit_interval(word) >= a.rate); };
            bits |= (TRANSPOSED ? keeps(key & 1 ? odd : even) : keeps(even) | keeps(odd) << 1) << n;
        }
        return bits;
    }

    INLINE void drop(Scores& s, u64 kept) const {
        if (drops()) EACH_SCORE s[i][j][e] *= kept >> ((i * NI + j) * 4 + e) & 1 ? a.gain : 0.0f;
    }

    // Where a row starts in an output, which is stored `[batch, position, head, feature]`.
    INLINE i64 place(int row, int rows, int head, int heads, int features) const {
        return (((i64)index * rows + row) * heads + head) * features;
    }

    INLINE void store(Out* to, const Features& f, int top, int rows, int head, int heads, int features) const {
        UNROLLED(i, MI) UNROLLED(h, 2) {
            const int row = top + row_of(i, 2 * h), left = blockIdx.y * SLICE;
            if (row < rows) write_row(to + place(row, rows, head, heads, features) + left, f[i], h, features - left);
        }
    }
};

INLINE float sum_of_quad(float x) {
    x += __shfl_xor_sync(ALL_LANES, x, 1);
    return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// `FORWARD` writes `result` and `statistics`. `QUERY_GRAD` reads them, and writes `dq` to `first`, and each query's
// `query_terms`: its largest score, the reciprocal of its sum, and `delta`. `KEY_VALUE_GRAD` reads those, and writes
// `dk` to `first` and `dv` to `second`.
TILED_KERNEL attend(const T* q, const T* k, const T* v, const void* mask, const i64* key_len, const u64* random_key,
                    Out* result, float* statistics, const T* gradient, float4* query_terms, Out* first, Out* second,
                    const __grid_constant__ AttentionParams a) {
    extern __shared__ uint4 shared[];
    T* const held = (T*)shared;
    const auto streamed = [&](int stage, int which) {
        return held + ((MODE == FORWARD ? 1 : 2) * BM + (2 * stage + which) * BN) * PITCH;
    };
    const int own_heads = TRANSPOSED ? a.heads / a.sharing : a.heads;
    const int tiles = ((TRANSPOSED ? a.keys : a.queries) + BM - 1) / BM;
    // Under a causal mask the last queries and the first keys have the most work, so they start first.
    const int tile = blockIdx.x % tiles, top = (TRANSPOSED ? tile : tiles - 1 - tile) * BM;
    const int head = blockIdx.x / tiles % own_heads;
    const int index = blockIdx.x / tiles / own_heads, warp_top = threadIdx.x / 32 * 16 * MI, row = top + warp_top;
    const int keys = key_len ? max(0ll, min(key_len[index * a.key_len_stride], (i64)a.keys)) : a.keys;
    const int lead = a.causal == NOT_CAUSAL ? keys : a.causal == TOP_LEFT ? 1 : keys + 1 - a.queries;
    const Sample sample{a, mask, random_key, index, keys, lead};

    const int group = TRANSPOSED ? head : head / a.sharing, slice = blockIdx.y * SLICE;
    const auto fetch_keys = [&](auto rows, T* to_k, T* to_v, int from) {
        sample.matrix(k, a.k_strides, group, keys, a.depth).fetch<COUNT(rows), D, PITCH>(to_k, from, 0);
        sample.matrix(v, a.v_strides, group, keys, a.width).fetch<COUNT(rows), D, PITCH>(to_v, from, 0);
    };
    const auto fetch_queries = [&](auto rows, T* to_q, T* to_g, int head, int from) {
        sample.matrix(q, a.q_strides, head, a.queries, a.depth).fetch<COUNT(rows), D, PITCH>(to_q, from, 0);
        if (MODE != FORWARD) {
            sample.matrix(gradient, a.g_strides, head, a.queries, a.width).fetch<COUNT(rows), D, PITCH>(to_g, from, 0);
        }
    };
    const auto stream_keys = [&](int step, int stage) {
        fetch_keys(Count<BN>{}, streamed(stage, 0), streamed(stage, 1), step * BN);
    };
    const int key_tiles = (sample.seen(min(top + BM, a.queries) - 1) + BN - 1) / BN;
    const Rows own{held + warp_top * PITCH}, own_second = own.from(BM, 0);
    Features sums = {};

    if constexpr (MODE == FORWARD) {
        fetch_queries(Count<BM>{}, held, nullptr, head, top);
        float largest[MI][2], total[MI][2] = {};
        UNROLLED(i, MI) UNROLLED(h, 2) largest[i][h] = -INF;
        pipeline(key_tiles, stream_keys, [&](int step, int stage) {
            Scores s = {};
            multiply<D>(s, own, Rows{streamed(stage, 0)});
            sample.score(s, head, row, step * BN);
            UNROLLED(i, MI) UNROLLED(h, 2) {
                // A NaN is passed over here, since it reaches every result through the total.
                float most = largest[i][h];
                UNROLLED(j, NI) UNROLLED(odd, 2) most = fmaxf(most, s[i][j][2 * h + odd]);
                UNROLLED(d, 2) most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 1 << d));
                const float shift = most == -INF ? 0.0f : most, rescale = quick_exp(largest[i][h] - shift);
                largest[i][h] = most;
                total[i][h] *= rescale;
                UNROLLED(j, NI) UNROLLED(odd, 2) {
                    total[i][h] += s[i][j][2 * h + odd] = quick_exp(s[i][j][2 * h + odd] - shift);
                }
                UNROLLED(j, DI) UNROLLED(odd, 2) sums[i][j][2 * h + odd] *= rescale;
            }
            sample.drop(s, sample.kept(head, row, step * BN));
            multiply_held(sums, s, Columns{streamed(stage, 1) + slice});
        });
        UNROLLED(i, MI) UNROLLED(h, 2) {
            const float sum = sum_of_quad(total[i][h]), inverse = sum == 0 ? 0.0f : 1 / sum;
            UNROLLED(j, DI) UNROLLED(odd, 2) sums[i][j][2 * h + odd] *= inverse;
            const int query = row + row_of(i, 2 * h);
            if (query < a.queries && threadIdx.x % 4 == 0 && slice == 0) {
                write(statistics + 2 * (sample.first_row(head) + query), {sum == 0 ? 0.0f : largest[i][h], inverse});
            }
        }
        sample.store(result, sums, row, a.queries, head, a.heads, a.width);
    } else if constexpr (MODE == QUERY_GRAD) {
        fetch_queries(Count<BM>{}, held, held + BM * PITCH, head, top);
        float4 terms[MI][2];
        UNROLLED(i, MI) UNROLLED(h, 2) {
            const int query = min(row + row_of(i, 2 * h), a.queries - 1);
            const T* const g = gradient + index * a.g_strides[0] + head * a.g_strides[1] + query * a.g_strides[2];
            const Out* const y = result + sample.place(query, a.queries, head, a.heads, a.width);
            float delta = 0;
#pragma unroll 8
            for (int feature = threadIdx.x % 4; feature < a.width; feature += 4) {
                delta += rounded(g[feature]) * widen(y[feature]);
            }
            const i64 place = sample.first_row(head) + query;
            terms[i][h] = make_float4(statistics[2 * place], statistics[2 * place + 1], sum_of_quad(delta), 0);
            if (query == row + row_of(i, 2 * h) && threadIdx.x % 4 == 0 && slice == 0) query_terms[place] = terms[i][h];
        }
        pipeline(key_tiles, stream_keys, [&](int step, int stage) {
            Scores s = {}, dp = {};
            multiply<D>(s, own, Rows{streamed(stage, 0)});
            sample.score(s, head, row, step * BN);
            multiply<D>(dp, own_second, Rows{streamed(stage, 1)});
            sample.drop(dp, sample.kept(head, row, step * BN));
            EACH_SCORE {
                const float4 t = terms[i][e / 2];
                s[i][j][e] = quick_exp(s[i][j][e] - t.x) * (t.y * a.scale) * (dp[i][j][e] - t.z);
            }
            multiply_held(sums, s, Columns{streamed(stage, 0) + slice});
        });
        sample.store(first, sums, row, a.queries, head, a.heads, a.depth);
    } else {
        fetch_keys(Count<BM>{}, held, held + BM * PITCH, top);
        float4* const terms = (float4*)streamed(STAGES, 0);
        const int start = top < keys ? max(0, top + 1 - lead) / BN : 1 << 30;
        const int per_head = max(0, (a.queries + BN - 1) / BN - start);
        const auto head_of = [&](int step) { return head * a.sharing + step / per_head; };
        const auto column_at = [&](int step) { return (start + step % per_head) * BN; };
        const auto fetch = [&](int step, int stage) {
            fetch_queries(Count<BN>{}, streamed(stage, 0), streamed(stage, 1), head_of(step), column_at(step));
            const int query = column_at(step) + threadIdx.x;
            if (threadIdx.x < BN) {
                start_copy(terms + stage * BN + threadIdx.x, query_terms + sample.first_row(head_of(step)) + query,
                    query < a.queries);
            }
        };
        Features dv = {};
        pipeline(per_head * a.sharing, fetch, [&](int step, int stage) {
            const u64 kept = sample.kept(head_of(step), row, column_at(step));
            Scores s = {}, dp = {};
            multiply<D>(s, own, Rows{streamed(stage, 0)});
            sample.score(s, head_of(step), row, column_at(step));
            multiply<D>(dp, own_second, Rows{streamed(stage, 1)});
            sample.drop(dp, kept);
            EACH_SCORE {
                const float4 t = terms[stage * BN + column_of(j, e)];
                s[i][j][e] = quick_exp(s[i][j][e] - t.x) * t.y;
                dp[i][j][e] = s[i][j][e] * a.scale * (dp[i][j][e] - t.z);
            }
            multiply_held(sums, dp, Columns{streamed(stage, 0) + slice});
            sample.drop(s, kept);
            multiply_held(dv, s, Columns{streamed(stage, 1) + slice});
        });
        sample.store(first, sums, row, a.keys, head, own_heads, a.depth);
        sample.store(second, dv, row, a.keys, head, own_heads, a.width);
    }
}
