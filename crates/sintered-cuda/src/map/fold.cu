// A map with outputs that are reduced over the same axes. `Accumulators`, `finish` and `visit` come from `codegen.rs`.
//
// A block is `columns` kept points by `lanes` reduced ones, and the threads that read neighbouring memory are
// neighbours. A long reduction is split among blocks. Each writes its partial result and counts itself in, and the last
// to arrive merges them all, as in NVIDIA's threadFenceReduction sample. No order of sums depends on timing.
constexpr int WORDS = sizeof(Accumulators) / 4;
union Words { Accumulators totals; u32 words[WORDS]; };

// A butterfly reduction. It merges the totals of threads whose numbers differ only in the bits from `low` up to
// `high`: by shuffles within a warp, and through shared memory beyond it.
INLINE Accumulators merge_lanes(Accumulators own, u32 low, u32 high) {
    __shared__ Accumulators exchanged[256];
    for (u32 bit = low; bit < high; bit *= 2) {
        Words other;
        if (bit < 32) {
            other.totals = own;
#pragma unroll
            for (int i = 0; i < WORDS; i++) other.words[i] = __shfl_xor_sync(ALL_LANES, other.words[i], bit);
        } else {
            exchanged[threadIdx.x] = own;
            __syncthreads();
            other.totals = exchanged[threadIdx.x ^ bit];
            __syncthreads();
        }
        own.merge(other.totals);
    }
    return own;
}

INLINE void work(const Params& params, u32 block) {
    if (!CAN_FAIL && params.errors.is_set()) return;
    FIND_INVARIANTS
    const bool along_rows = params.along_reduced;
    const u32 tile = block % params.tiles, split = block / params.tiles;
    const u32 inner_threads = along_rows ? params.lanes : params.columns;
    const u32 lane = along_rows ? threadIdx.x % inner_threads : threadIdx.x / inner_threads;
    const u32 column_in_tile = along_rows ? threadIdx.x / inner_threads : threadIdx.x % inner_threads;
    const Index column = (Index)tile * params.columns + column_in_tile;
    const bool live = column < params.kept.count;
    Index base[ARRAYS] = {};
    const Index kept_quad = params.kept.locate(live ? column : 0, base);

    Accumulators totals[4];
#pragma unroll
    for (int j = 0; j < 4; j++) totals[j].clear();
    const u32 stride = params.splits * params.lanes;
    for (Index term = split * params.lanes + lane; live && term < params.reduced.count; term += stride) {
        Index at[ARRAYS];
#pragma unroll
        for (int i = 0; i < ARRAYS; i++) at[i] = base[i];
        const Index place = params.reduced.locate(term, at);
        const int n = params.quads.lanes(along_rows ? place : kept_quad);
        const Index first = along_rows ? place * params.quads.pitch : place;
        visit(params, invariants, at, n, totals, first, along_rows ? params.quads.gap : 0);
    }
    if (along_rows) {
        totals[0].merge(totals[1]), totals[2].merge(totals[3]);
        totals[0].merge(totals[2]);
    }

    const int width = along_rows ? 1 : 4;
    Accumulators* partials = (Accumulators*)params.partials + (u64)column * params.splits * width;
    // The first round merges the block's lanes. In a split reduction, the last block goes round again, on the partials.
    const u32 low_bit = along_rows ? 1 : inner_threads, high_bit = along_rows ? inner_threads : blockDim.x;
    for (bool is_complete = params.splits == 1;; is_complete = true) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            if (j < width) totals[j] = merge_lanes(totals[j], low_bit, high_bit);
        }
        if (is_complete) break;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            if (live && lane == 0 && j < width) partials[split * width + j] = totals[j];
            totals[j].clear();
        }
        __threadfence();
        __syncthreads();
        // The counter wraps back to zero with the last block.
        const u32 others = params.splits - 1;
        const bool last = threadIdx.x == 0 && atomicInc(params.counters + tile, others) == others;
        __threadfence();
        if (!__syncthreads_or(last)) return;
        // Along rows, the last three totals repeat the first and are never used. That lets all four loads start at
        // once.
        for (u32 other = lane; live && other < params.splits; other += params.lanes) {
#pragma unroll
            for (int j = 0; j < 4; j++) totals[j].merge(partials[along_rows ? other : other * 4 + j]);
        }
    }
    if (live && lane == 0) finish(params, base, along_rows ? 1 : params.quads.lanes(kept_quad), totals);
}

BATCHABLE_KERNEL(fold)
