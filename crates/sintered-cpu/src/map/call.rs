//! What the threads that run the tiles of a map are given.

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use super::totals::Totals;

/// The arguments of one call of a map.
pub(super) struct MapCall<'a> {
    /// The first element of each input, and then of each output.
    pub starts: &'a [*mut u8],
    /// The uniform values, and those that the bytecode reads as lanes.
    pub numbers: &'a [f64],
    pub splats: &'a [f32],
    pub totals: &'a Totals,
    pub divided_by_zero: &'a AtomicBool,
}

// SAFETY: the pointers are only used to run tiles, which is `unsafe` and needs concurrent tiles to be kept apart.
unsafe impl Sync for MapCall<'_> {}

/// A rectangle of a map's two innermost loops.
pub(super) struct MapTile {
    /// Which set of totals its reductions add to.
    pub slot: usize,
    /// The step of the loops outside those two, counted as one loop.
    pub outer: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}
