//! The numbers that passes base their choices on. Only their meanings are here; each back end has its own values.

use crate::op::Op;
use crate::plan::ArenaLayout;

/// What the passes need to know about the speed and the memory of a device.
#[derive(Clone, Copy)]
pub struct Costs {
    /// The limits of map fusion.
    pub fusion: FusionCosts,
    /// A product with a vector becomes a map only if its matrix has at least this many elements.
    pub min_lowered_product_elements: usize,
    /// A constant is kept between calls if it takes at most this many bytes, or no more than what it is made from.
    pub max_hoisted_bytes: usize,
    /// When to compute activations again. `None` if the back end does not list that pass.
    pub rematerialisation: Option<RematerialisationCosts>,
    /// When and how to tile loops. `None` if the back end does not list that pass.
    pub tiling: Option<TilingCosts>,
    /// How intermediate values are spaced in a plan's arena.
    pub arena: ArenaLayout,
}

/// The limits of map fusion.
#[derive(Clone, Copy)]
pub struct FusionCosts {
    /// The most instructions in a fused map.
    pub max_instructions: usize,
    /// The most inputs and outputs of a fused map, together.
    pub max_operands: usize,
    /// A value is computed again, in place of being read, if that costs at most this many simple instructions.
    pub max_recomputed_cost: usize,
    /// What a division, a square root or a transcendental function costs, in simple instructions.
    pub slow_instruction_cost: usize,
    /// A value of at least this many bytes does not stay in cache from one map to the next.
    pub min_uncached_bytes: usize,
    /// Reading an operand counts as free beside reading one that is at least this many times as large.
    pub negligible_read_ratio: usize,
}

/// When to drop activations and compute them again.
#[derive(Clone, Copy)]
pub struct RematerialisationCosts {
    /// Nothing is computed again unless that lowers the peak of memory by at least this many bytes.
    pub min_saved_bytes: usize,
    /// Keeping an input for longer counts as free beside dropping a value that is at least this many times as large.
    pub negligible_input_ratio: usize,
}

/// When and how to run a chain of ops tile by tile. The tiling pass explains the terms.
#[derive(Clone, Copy)]
pub struct TilingCosts {
    /// The tiles that an op runs well on, or `None` if it should not be tiled in the way that has this footprint.
    pub request: fn(&Op, TileFootprint) -> Option<TileRequest>,
    /// An operand of at least this many bytes does not stay in cache from one op to the next.
    pub min_uncached_bytes: usize,
    /// Tiles of at least this many bytes are *coarse*: so few that calling one more kernel for each costs nothing.
    pub min_coarse_tile_bytes: usize,
    /// In a chain with coarse tiles, an op also counts as small if the chain has an operand that is more than this many
    /// times as large as any of the op's.
    pub small_op_ratio: usize,
    /// The most bytes of a reduced output of which every tile stores a partial result.
    pub max_partial_result_bytes: usize,
    /// The most nodes that are deferred until after one chain. It bounds how much longer their inputs must live.
    pub max_deferred_nodes: usize,
    /// Tiling is worthwhile only if a large value is read within this many ops of being written.
    pub max_reuse_distance: usize,
    /// If tiles cannot be as small as requested, there must still be at least this many.
    pub min_oversized_tiles: usize,
    /// Such tiles may be at most this many times as large as requested.
    pub max_oversize_ratio: usize,
    /// Up to this many per cent more tiles are used if that makes them all equal.
    pub max_extra_tiles_percent: usize,
    /// The most copies of an accumulator, each of which lets one more thread work on the loop.
    pub max_accumulator_copies: usize,
    /// The bytes that tiling keeps out of main memory must be at least this many times those of all these copies.
    pub min_saving_per_accumulator_byte: usize,
}

/// The memory that an op touches when it is cut into tiles in one way.
#[derive(Clone, Copy)]
pub struct TileFootprint {
    /// The length of the axis that is cut.
    pub rows: usize,
    /// The bytes of all the operands that are cut, of which each tile touches its own part.
    pub cut_bytes: usize,
    /// The bytes of the largest operand that is not cut, all of which each tile reads or adds to.
    pub shared_bytes: usize,
}

/// The tiles that an op runs well on.
#[derive(Clone, Copy)]
pub struct TileRequest {
    /// How many bytes of its cut operands one tile should have.
    pub tile_bytes: usize,
    /// The fewest rows that a tile other than the last may have. At least 1.
    pub min_rows: usize,
}
