//! How graphs are optimised for a GPU: which passes run, and the thresholds that guide them.
//!
//! The thresholds are estimates. None has been timed against other values on a GPU.

use sintered_ir::pipeline::{Costs, FusionCosts, Pass};
use sintered_ir::plan::ArenaLayout;

/// [`Pass`] says why each runs where it does. Loops are not tiled, because a kernel needs the whole batch to fill the
/// device, and weights are not packed, because cuBLAS takes them as they are. Nothing is rematerialised.
pub(crate) const PASSES: &[Pass] = &[
    // Simplify the trace. These passes help on any device.
    Pass::FoldViews,
    Pass::EliminateCommonSubexpressions,
    Pass::BatchSparseProducts,
    Pass::EliminateCommonSubexpressions,
    Pass::SimplifyConcats,
    Pass::EliminateBoundsChecks,
    Pass::EliminateDeadCode,
    Pass::FoldTransposedCopies,
    Pass::EliminateDeadCode,
    // Make as few launches as possible. A GPU runs every step even after one has failed, so state needs a guard,
    // and needs it again once fusion has changed which op writes it.
    Pass::LowerVectorProducts,
    Pass::HoistScalars,
    Pass::GuardStateWrites,
    Pass::FuseMaps,
    Pass::EliminateDeadCode,
    Pass::FuseEpilogues,
    Pass::FuseSparseGradients,
    Pass::RemoveBarriers,
    Pass::GuardStateWrites,
    // Decide what runs when.
    Pass::EliminateDeadCode,
    Pass::CheckBeforeCollectives,
    Pass::OverlapCollectives,
    Pass::HoistConstants,
];

pub(crate) const COSTS: Costs = Costs {
    fusion: FusionCosts {
        // These two bound the registers and the arguments of a generated kernel, and the time to compile it.
        max_instructions: 80,
        max_operands: 24,
        // A map is limited by memory, so a few instructions are cheaper than one more read.
        max_recomputed_cost: 8,
        slow_instruction_cost: 16,
        // Reading a smaller value twice costs about as little as a launch.
        min_uncached_bytes: 1 << 20,
        // Broadcast operands come from the cache.
        negligible_read_ratio: 4,
    },
    // Smaller products are left to cuBLAS.
    min_lowered_product_elements: 1 << 16,
    // A kept constant takes device memory for as long as its plan lives.
    max_hoisted_bytes: 1 << 20,
    rematerialisation: None,
    tiling: None,
    // Vector loads need 16 bytes of alignment. The padding keeps arrays of one size from sharing cache sets.
    arena: ArenaLayout { alignment: 64, min_padded_bytes: 4096, padding_bytes: 320 },
};
