// One step of a recurrent layer, forward or backward: a product with the hidden weight, and the cell, in one launch.
//
// A step reads its first factor from one of two ping-pong buffers, and writes that of the next step to the other: the
// hidden vector going forward, and the gradient of the hidden product going backward. Those buffers and the packed
// weight are stored as `T`, with rows of `depth` elements that end in zeros. Forward, the weight's rows are ordered by
// unit and then gate, so that a tile has all the gates of its units. Batches are small, so warps split the sum as well
// as the tile.

enum { TANH, RELU, LSTM, GRU };

struct Layer {
    i64 weight_strides[2];
    // The product has `columns` columns, `unit_columns` of them for each hidden unit.
    int steps, batch, hidden, cell, gates, unit_columns, columns, depth, backward;
};

// What differs between the launches of one layer. `source` is the ping-pong buffer that is read.
struct Timestep { int time, source, is_first; };

constexpr int WARP_K = 4 * CHUNK, BK = WARPS_K * WARP_K, PITCH = BK + CHUNK, STAGE = (BM + BN) * PITCH;
constexpr int MI = BM / WARPS_M / 16, NI = BN / WARPS_N / 8, SUMS_PITCH = BN + 8;

// Packs the weight, fills the ping-pong buffers, and copies the state that the steps update in place.
KERNEL(THREADS) begin(const float* weight, const float* state_in, const i64* lengths, T* packed, T* ping_pong,
                      float* state, ErrorFlag errors, Layer l) {
    const i64 buffer_len = (i64)l.batch * l.depth;
    FOR_EACH(place, (i64)l.columns * l.depth) {
        const int column = place / l.depth, k = place % l.depth, gate = column % l.unit_columns;
        const int row = l.backward ? k : gate * l.hidden + column / l.unit_columns, unit = l.backward ? column : k;
        const bool valid = row < l.gates * l.hidden && unit < l.hidden;
        packed[place] = narrow<T>(valid ? weight[row * l.weight_strides[0] + unit * l.weight_strides[1]] : 0.0f);
    }
    FOR_EACH(place, 2 * buffer_len) {
        const bool valid = !l.backward && place < buffer_len && place % l.depth < l.hidden;
        ping_pong[place] = narrow<T>(valid ? state_in[place / l.depth * l.hidden + place % l.depth] : 0.0f);
    }
    FOR_EACH(place, (l.cell == LSTM ? 2ll : 1ll) * l.batch * l.hidden) {
        state[place] = state_in[place];
    }
    if (lengths) FOR_EACH(sequence, l.batch) errors.check_index(sequence, lengths[sequence], l.steps + 1);
}

// Multiplies this block's tile, and calls `finish(sequence, unit, sum)`, where `sum(gate)` is one of the unit's sums.
template <class Finish>
INLINE void step(const T* factor, const T* packed, int depth, const Layer& l, Finish finish) {
    extern __shared__ uint4 shared[];
    T* const tiles = (T*)shared;
    const int across = (l.columns + BN - 1) / BN, left = blockIdx.x % across * BN, top = blockIdx.x / across * BM;
    const int warp = threadIdx.x / 32, part = warp % WARPS_K;
    const int warp_left = warp / WARPS_K % WARPS_N * 8 * NI, warp_top = warp / WARPS_K / WARPS_N * 16 * MI;
    const Matrix first{factor, l.depth, 1, l.batch, l.depth, true};
    const Matrix second{packed, l.depth, 1, l.columns, l.depth, true};
    const auto fetch = [&](int index, int stage) {
        first.fetch<BM, BK, PITCH>(tiles + stage * STAGE, top, index * BK);
        second.fetch<BN, BK, PITCH>(tiles + stage * STAGE + BM * PITCH, left, index * BK);
    };
    float sums[MI][NI][4] = {};
    pipeline((depth + BK - 1) / BK, fetch, [&](int index, int stage) {
        const Factor<PITCH, false> tile{tiles + stage * STAGE + part * WARP_K};
        if (index * BK + part * WARP_K < depth) {
            multiply<WARP_K>(sums, tile.from(warp_top, 0), tile.from(BM + warp_left, 0));
        }
    });

    __syncthreads();
    float* const partials = (float*)shared;
    UNROLLED(i, MI) UNROLLED(j, NI) UNROLLED(h, 2) {
        const int row = part * BM + warp_top + row_of(i, 2 * h);
        write(partials + row * SUMS_PITCH + warp_left + column_of(j, 0), {sums[i][j][2 * h], sums[i][j][2 * h + 1]});
    }
    __syncthreads();
    const int units = BN / l.unit_columns;
    for (int place = threadIdx.x; place < BM * units; place += THREADS) {
        const int row = place / units, column = place % units * l.unit_columns;
        const auto sum = [&](int gate) {
            float total = 0;
            UNROLLED(part, WARPS_K) total += partials[(part * BM + row) * SUMS_PITCH + column + gate];
            return total;
        };
        if (top + row < l.batch && left + column < l.columns) finish(top + row, (left + column) / l.unit_columns, sum);
    }
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// `gates` may be the memory of `projected`, and is null if nothing is kept.
TILED_KERNEL forward(const float* projected, const float* bias, const i64* lengths, const T* packed, T* ping_pong,
                     float* hidden, float* state, float* gates, float* history, Layer l, Timestep now) {
    const i64 buffer_len = (i64)l.batch * l.depth, plane = (i64)l.batch * l.hidden;
    step(ping_pong + now.source * buffer_len, packed, l.depth, l, [&](int sequence, int unit, auto sum) {
        const i64 row = (i64)now.time * l.batch + sequence, own = (i64)sequence * l.hidden + unit;
        const i64 first_gate = row * l.gates * l.hidden + unit, place = row * l.hidden + unit;
        const bool live = !lengths || now.time < lengths[sequence];
        float x[4] = {}, p[4] = {};
        UNROLLED(gate, 4) if (gate < l.gates) {
            x[gate] = projected[first_gate + gate * l.hidden];
            p[gate] = sum(gate) + bias[gate * l.hidden + unit];
        }
        const float old = state[own];
        float next, second = 0;
        if (l.cell == LSTM) {
            UNROLLED(gate, 4) x[gate] = gate == 2 ? tanhf(x[gate] + p[gate]) : sigmoid(x[gate] + p[gate]);
            second = state[plane + own];
            const float cell = x[1] * second + x[0] * x[2];
            next = x[3] * tanhf(cell);
            if (live) state[plane + own] = cell;
        } else if (l.cell == GRU) {
            UNROLLED(gate, 2) x[gate] = sigmoid(x[gate] + p[gate]);
            second = p[2];
            x[2] = tanhf(x[2] + x[0] * second);
            next = x[2] + x[1] * (old - x[2]);
        } else {
            const float total = x[0] + p[0];
            next = x[0] = l.cell == TANH ? tanhf(total) : total < 0 ? 0.0f : total;
        }
        hidden[place] = live ? next : 0.0f;
        state[own] = live ? next : old;
        ping_pong[(1 - now.source) * buffer_len + (i64)sequence * l.depth + unit] = narrow<T>(live ? next : old);
        if (!gates) return;
        UNROLLED(gate, 4) if (gate < l.gates) gates[first_gate + gate * l.hidden] = live ? x[gate] : 0.0f;
        history[place] = live ? old : 0.0f;
        if (l.gates > 1) history[l.steps * plane + place] = live ? second : 0.0f;
    });
}

// The product finishes the gradient of the state after this step. A last launch, with a time of -1, only does that.
// `d_projected` may be the memory of `gates`, and only a GRU has `d_product`.
TILED_KERNEL backward(const float* gates, const float* history, const float* d_hidden, const i64* lengths,
                      const T* packed, T* ping_pong, float* d_projected, float* d_state, float* d_product, Layer l,
                      Timestep now) {
    const i64 buffer_len = (i64)l.batch * l.depth, plane = (i64)l.batch * l.hidden;
    const int depth = now.is_first ? 0 : l.depth;
    step(ping_pong + now.source * buffer_len, packed, depth, l, [&](int sequence, int unit, auto sum) {
        const i64 row = (i64)now.time * l.batch + sequence, own = (i64)sequence * l.hidden + unit;
        const i64 first_gate = row * l.gates * l.hidden + unit, place = row * l.hidden + unit;
        float carried = d_state[own] + sum(0), x[4] = {}, d_gates[4] = {}, reset = 1;
        if (now.time >= 0 && (!lengths || now.time < lengths[sequence])) {
            UNROLLED(gate, 4) if (gate < l.gates) x[gate] = gates[first_gate + gate * l.hidden];
            const float dh = carried + d_hidden[place], second = l.gates > 1 ? history[l.steps * plane + place] : 0.0f;
            carried = 0;
            if (l.cell == LSTM) {
                const float squashed = tanhf(x[1] * second + x[0] * x[2]);
                const float dc = d_state[plane + own] + dh * x[3] * (1 - squashed * squashed);
                d_gates[0] = dc * x[2] * x[0] * (1 - x[0]);
                d_gates[1] = dc * second * x[1] * (1 - x[1]);
                d_gates[2] = dc * x[0] * (1 - x[2] * x[2]);
                d_gates[3] = dh * squashed * x[3] * (1 - x[3]);
                d_state[plane + own] = dc * x[1];
            } else if (l.cell == GRU) {
                d_gates[2] = dh * (1 - x[1]) * (1 - x[2] * x[2]);
                d_gates[0] = d_gates[2] * second * x[0] * (1 - x[0]);
                d_gates[1] = dh * (history[place] - x[2]) * x[1] * (1 - x[1]);
                reset = x[0];
                carried = dh * x[1];
            } else {
                d_gates[0] = l.cell == TANH ? dh * (1 - x[0] * x[0]) : x[0] <= 0 ? 0.0f : dh;
            }
        }
        d_state[own] = carried;
        UNROLLED(gate, 4) if (now.time >= 0 && gate < l.gates) {
            const float d_sum = gate == 2 ? d_gates[gate] * reset : d_gates[gate];
            d_projected[first_gate + gate * l.hidden] = d_gates[gate];
            if (d_product) d_product[first_gate + gate * l.hidden] = d_sum;
            T* const next_factor = ping_pong + (1 - now.source) * buffer_len;
            next_factor[(i64)sequence * l.depth + gate * l.hidden + unit] = narrow<T>(d_sum);
        }
    });
}
