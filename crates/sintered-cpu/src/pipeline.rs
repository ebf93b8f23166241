//! How graphs are optimised for the CPU: which passes run, and the cache sizes and thresholds that guide them.
//!
//! Each value says what was measured for it, and on which processor. One that gives only a reason is an estimate,
//! which has not been timed against other values.

use sintered_ir::op::Op;
use sintered_ir::pipeline::{
    Costs, FusionCosts, Pass, RematerialisationCosts, TileFootprint, TileRequest, TilingCosts,
};
use sintered_ir::plan::ArenaLayout;

/// [`Pass`] says why each runs where it does. State writes need no guard, because a failure ends a plan at once, and
/// there is no kernel for a map fused with a sparse gradient, because tiling keeps that map's result in cache.
pub(crate) const PASSES: &[Pass] = &[
    // Simplify the trace, while each node is still one op of the user's.
    Pass::FoldViews,
    Pass::EliminateCommonSubexpressions,
    Pass::BatchSparseProducts,
    Pass::EliminateCommonSubexpressions,
    Pass::SimplifyConcats,
    Pass::EliminateBoundsChecks,
    Pass::EliminateDeadCode,
    Pass::FoldTransposedCopies,
    Pass::EliminateDeadCode,
    // Make as few maps as possible.
    Pass::LowerVectorProducts,
    Pass::HoistScalars,
    Pass::FuseMaps,
    Pass::EliminateDeadCode,
    Pass::FuseGathers,
    // Save memory, and keep in cache what passes between the kernels that are left.
    Pass::Rematerialise,
    Pass::EliminateDeadCode,
    Pass::TileLoops,
    Pass::PackWeights,
    Pass::FuseEpilogues,
    // Nothing more is merged. Decide what runs when.
    Pass::RemoveBarriers,
    Pass::EliminateDeadCode,
    Pass::CheckBeforeCollectives,
    Pass::OverlapCollectives,
    Pass::HoistConstants,
];

const CACHE_LINE_BYTES: usize = 64;

/// Half of the 512 KB second-level cache of a Zen 3 core, which is the smallest among current x86 processors.
const TILE_BYTES: usize = 256 << 10;

/// An operand of at most this size takes little of the cache from a tile.
const MINOR_OPERAND_BYTES: usize = TILE_BYTES / 8;

pub(crate) const COSTS: Costs = Costs {
    fusion: FusionCosts {
        // These two keep the working set of the map kernel within the first-level cache.
        max_instructions: 80,
        max_operands: 24,
        // So few instructions take less time than reading a value from beyond the cache.
        max_recomputed_cost: 8,
        // Such a function is a polynomial of about this length.
        slow_instruction_cost: 16,
        // Twice the second-level cache of a Zen 3 core.
        min_uncached_bytes: 1 << 20,
        // This leaves out broadcast operands, such as a bias or the statistics of a norm.
        negligible_read_ratio: 4,
    },
    // Below this, the matmul kernel's own paths for vectors are quicker to set up than a map.
    min_lowered_product_elements: 1 << 16,
    // Keeping more would hold memory for values, such as masks, that are cheap to make again.
    max_hoisted_bytes: 1 << 20,
    rematerialisation: Some(RematerialisationCosts {
        // Computing again costs a few per cent of a step, and a machine that trains can spare this much memory.
        min_saved_bytes: 128 << 20,
        // This lets a norm's weights and statistics be kept in place of its result.
        negligible_input_ratio: 8,
    }),
    tiling: Some(TilingCosts {
        request: tile_request,
        // Smaller operands stay in the second-level or third-level cache without tiling.
        min_uncached_bytes: 8 * TILE_BYTES,
        // The least that a sparse product with a large table asks for.
        min_coarse_tile_bytes: TILE_BYTES_PER_TABLE_BYTE * TILE_BYTES,
        // The layers after a sparse one are far narrower than it, and must not break its chain.
        small_op_ratio: 4,
        // Every tile stores one, and a further kernel reads them all.
        max_partial_result_bytes: MINOR_OPERAND_BYTES,
        // Both are generous for one layer, and keep the pass linear in the size of the graph.
        max_deferred_nodes: 32,
        max_reuse_distance: 32,
        // With fewer, a few threads would have to share each tile, which would then leave their own caches.
        min_oversized_tiles: 8,
        // Larger tiles would overflow the second-level cache as the whole batch does.
        max_oversize_ratio: 4,
        // Tiles of two thirds of the requested size are still efficient.
        max_extra_tiles_percent: 50,
        // Each copy must be cleared and merged. On a Zen 4 that is 6% of a step of the benchmark's `nnue` workload.
        max_accumulator_copies: 16,
        min_saving_per_accumulator_byte: 5,
    }),
    // Arrays whose sizes are equal powers of two would fall into the same sets of the cache, which repeat every 4 KB.
    // An odd number of lines between them spreads them out.
    arena: ArenaLayout { alignment: CACHE_LINE_BYTES, min_padded_bytes: 4096, padding_bytes: 5 * CACHE_LINE_BYTES },
};

/// With fewer rows in a tile, a matmul spends its time reading the weights.
const MIN_MATMUL_ROWS: usize = 24;

/// The sparse kernels go through the whole table for each tile, so a tile must be larger than the table to pay for
/// that. On a Zen 5, the benchmark's `nnue` workload took 7% longer with 1, and no less time with 8.
const TILE_BYTES_PER_TABLE_BYTE: usize = 3;

/// A much wider op in the same chain shrinks the tiles, and with them the sparse op's own part, while the cost of its
/// table stays. This bounds that. On a Zen 5, forty concatenated lookups took 2 to 4 times as long without it.
const MAX_TABLE_BYTES_PER_TILE_BYTE: usize = 2;

/// A table may exceed [`TILE_BYTES`] if the batch has this many times its bytes, which leaves room for several tiles.
const BATCH_BYTES_PER_TABLE_BYTE: usize = 16;

/// Most kernels run well on a tile that fits the cache, provided that what all tiles share fits too.
fn tile_request(op: &Op, footprint: TileFootprint) -> Option<TileRequest> {
    let TileFootprint { rows, cut_bytes, shared_bytes } = footprint;
    let is_sparse = matches!(op, Op::SparseMatmul(_) | Op::SparseMatmulGrad(_) | Op::SparseDots(_));
    if is_sparse && shared_bytes > MINOR_OPERAND_BYTES {
        let max_table_bytes = TILE_BYTES.max(cut_bytes / BATCH_BYTES_PER_TABLE_BYTE);
        let tile_bytes = TILE_BYTES_PER_TABLE_BYTE * shared_bytes.max(TILE_BYTES);
        let bytes_per_row = (cut_bytes / rows.max(1)).max(1);
        let min_rows = (shared_bytes / MAX_TABLE_BYTES_PER_TILE_BYTE).div_ceil(bytes_per_row);
        return (shared_bytes <= max_table_bytes).then_some(TileRequest { tile_bytes, min_rows });
    }
    let min_rows = if matches!(op, Op::Matmul(_)) { MIN_MATMUL_ROWS } else { 1 };
    (shared_bytes <= TILE_BYTES).then_some(TileRequest { tile_bytes: TILE_BYTES, min_rows })
}
