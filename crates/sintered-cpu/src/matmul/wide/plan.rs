//! How a product of 64-bit elements is read and cut into tasks. The method, the blocks and the pieces of `k` fix the
//! order of each sum, and so depend on the shapes alone.

use crate::matmul::problem::StridedBatch;
use crate::matmul::view::TILE_ROWS;
use crate::partition::{AxisSplit, slots_for, tasks_to_fill_threads};

/// A block of the right factor is this deep and at most this wide, which takes 256 KB of the L2 cache.
const BLOCK_DEPTH: usize = 256;
const BLOCK_COLUMNS: usize = 128;
/// The rows of a right factor that are read side by side, where it is used too little to repay packing it.
const STREAMED_ROWS: usize = 16;
/// A result of up to this many rows or columns is found by dot products, if the strides suit them.
pub(super) const THIN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// One element at a time, for a matrix so small that setting up anything else would take longer.
    Scalars,
    /// Register tiles, from packed panels.
    PackedTiles,
    /// Register tiles, straight from the right factor's contiguous rows. Only a ragged last panel is packed.
    TilesInPlace,
    /// Dot products of the left factor's contiguous rows with copies of a few columns.
    DotsByRows,
    /// Dot products of the right factor's contiguous columns with copies of a few rows.
    DotsByColumns,
}

pub(super) struct WidePlan {
    pub method: Method,
    pub block_depth: usize,
    /// A task has one piece of each of these three. Each piece of `k` has a partial result of its own.
    pub rows: AxisSplit,
    pub columns: AxisSplit,
    pub depth: AxisSplit,
    /// The time of the whole batch, in multiply-adds of `f32`.
    pub work: f64,
}

impl WidePlan {
    pub fn new([batch, m, k, n]: [usize; 4], left: &StridedBatch, right: &StridedBatch, tile_width: usize) -> Self {
        /// Reading or writing an element, in multiply-adds.
        const TOUCH: f64 = 16.0;
        /// A result of up to this many elements is too small to share well among many threads.
        const SMALL_RESULT: usize = 128 * 128;

        let method = Self::method([m, k, n], left, right);
        let is_streamed = method == Method::TilesInPlace && right.row_stride > BLOCK_COLUMNS;
        let (deepest, widest) = match method {
            Method::PackedTiles => (BLOCK_DEPTH, BLOCK_COLUMNS),
            Method::TilesInPlace if is_streamed => (STREAMED_ROWS, 8 * BLOCK_COLUMNS),
            Method::TilesInPlace => (BLOCK_DEPTH, n),
            Method::Scalars | Method::DotsByRows | Method::DotsByColumns => (4 * BLOCK_DEPTH, n),
        };
        let touched = (m + n) as f64 * k as f64 + (m * n) as f64;
        let work = batch as f64 * (2.0 * (m * n) as f64 * k as f64 + TOUCH * touched + 1000.0);

        let is_small = batch * m * n <= SMALL_RESULT;
        let partials = if is_small { slots_for(work).min(k / (2 * BLOCK_DEPTH)) } else { 1 };
        let depth = AxisSplit::by_count(k, partials, STREAMED_ROWS);
        let block_depth = AxisSplit::by_len(depth.piece_len, deepest, 8).piece_len;
        let (rows, columns) = (AxisSplit::by_count(m, 1, 1), AxisSplit::by_len(n, widest, tile_width));
        let mut plan = Self { method, block_depth, rows, columns, depth, work };
        plan.cut_for_threads(batch, left, tile_width);
        plan
    }

    fn method([m, k, n]: [usize; 3], left: &StridedBatch, right: &StridedBatch) -> Method {
        let has_long_sums = k >= 16;
        // Packing gains nothing if few rows read a block, or if it is nearly contiguous already.
        let is_packing_wasted = m <= 2 * TILE_ROWS || right.row_stride <= BLOCK_COLUMNS / 2;
        if (m * n).saturating_mul(k) <= 64 && k > 0 {
            Method::Scalars
        } else if n <= THIN && n <= m && left.has_contiguous_rows() && has_long_sums {
            Method::DotsByRows
        } else if m <= THIN && right.has_contiguous_columns() && has_long_sums {
            Method::DotsByColumns
        } else if right.has_contiguous_rows() && is_packing_wasted {
            Method::TilesInPlace
        } else {
            Method::PackedTiles
        }
    }

    /// Halves the rows or the columns, whichever repeats less work, until the threads have even shares.
    fn cut_for_threads(&mut self, batch: usize, left: &StridedBatch, tile_width: usize) {
        /// Reading an element again and copying it again, in multiply-adds.
        const REREAD: f64 = 2.0;
        const RECOPY: f64 = 16.0;

        let threads = tasks_to_fill_threads(self.work);
        let repeat_right = if self.method == Method::PackedTiles { RECOPY } else { REREAD };
        let repeat_left = if left.has_contiguous_rows() { REREAD } else { RECOPY };
        let overhead = |split: AxisSplit, unit: usize, cost: f64| {
            if split.piece_len > unit { cost / split.piece_len as f64 } else { f64::INFINITY }
        };
        while threads > 1 && self.tasks(batch) < 8 * threads {
            let of_rows = overhead(self.rows, TILE_ROWS, repeat_right);
            let of_columns = overhead(self.columns, tile_width, repeat_left);
            let tolerated = if self.tasks(batch).is_multiple_of(threads) { 0.02 } else { 1.0 };
            if of_rows.min(of_columns) > tolerated {
                return;
            }
            let (split, unit) =
                if of_rows <= of_columns { (&mut self.rows, TILE_ROWS) } else { (&mut self.columns, tile_width) };
            *split = AxisSplit::by_step(split.len, split.piece_len.div_ceil(2).next_multiple_of(unit));
        }
    }

    pub fn tasks(&self, batch: usize) -> usize {
        batch * self.rows.count * self.columns.count * self.depth.count
    }
}
