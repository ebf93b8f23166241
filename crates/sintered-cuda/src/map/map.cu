// A map whose outputs are all stored. `Invariants`, `find_invariants` and `visit` come from `codegen.rs`.
INLINE void work(const Params& params, u32 block) {
    if (!CAN_FAIL && params.errors.is_set()) return;
    FIND_INVARIANTS
    const Index step = (Index)params.blocks * blockDim.x;
    for (Index point = (Index)block * blockDim.x + threadIdx.x; point < params.kept.count; point += step) {
        Index at[ARRAYS] = {};
        const Index quad = params.kept.locate(point, at);
        visit(params, invariants, at, params.quads.lanes(quad));
    }
}

BATCHABLE_KERNEL(map)
