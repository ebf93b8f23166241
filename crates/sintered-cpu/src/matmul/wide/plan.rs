//! How a product of 64-bit elements is read and cut into tasks. The method, the blocks and the pieces of `k` fix the
//! order of each sum, and so depend on the shapes alone.

use super::block::{BLOCK_COLUMNS, BLOCK_DEPTH, DOT_DEPTH, Method};
use crate::matmul::problem::StridedBatch;
use crate::matmul::view::TILE_ROWS;
use crate::partition::{AxisSplit, slots_for, tasks_to_fill_threads};

/// The rows of a right factor that are read side by side, where it is used too little to repay packing it.
const STREAMED_ROWS: usize = 16;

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
        const SHALLOW: usize = BLOCK_DEPTH / 8;

        let method = Method::choose([m, k, n], left.column_stride, [right.row_stride, right.column_stride]);
        let is_streamed = method == Method::TilesInPlace && right.row_stride > BLOCK_COLUMNS;
        let (deepest, widest) = match method {
            // Shallow blocks are wider, since writing the result is most of their work.
            Method::PackedTiles => (BLOCK_DEPTH, BLOCK_COLUMNS * (SHALLOW / k.max(1)).max(1)),
            Method::TilesInPlace if is_streamed => (STREAMED_ROWS, 8 * BLOCK_COLUMNS),
            Method::TilesInPlace => (BLOCK_DEPTH, n),
            Method::Scalars | Method::DotsByRows | Method::DotsByColumns => (DOT_DEPTH, n),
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
