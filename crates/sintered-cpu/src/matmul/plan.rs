//! The matmul planner. It decides how `result[m, n] = left[m, k] · right[k, n]` is cut up for the caches and the
//! threads, once, when the kernel is prepared. [`super::blocked`] then follows the plan on every call.
//!
//! # The loops that a plan sizes
//!
//! They are those of Goto and van de Geijn (2008, "Anatomy of High-Performance Matrix Multiplication"), with the roles
//! of the two factors exchanged, since results here are row-major. The fields of [`MatmulPlan`] are named on the right.
//!
//! ```text
//! for each task, in parallel:                            row_split, column_split, k_split
//!     for each block along the task's piece of k:        block_depth
//!         pack right[block, task's columns]              right_access       stays in the L2 cache
//!         for each strip of the task's rows:             strip_rows
//!             copy left[strip, block] if need be         copy_left
//!             for each 6 rows of the strip:                                 stay in the L1 cache
//!                 for each panel of the packed block:
//!                     micro-kernel: add to one register tile of the result  stays in registers
//!
//!             left                   right                    result
//!       ┌───┬───────┬───┐      ┌───┬───────┬───┐        ┌───┬───────┬───┐
//!       │   │       │   │      │   │       │   │        │   │       │   │
//!       ├───┼───────┼───┤      ├───┼─┬─┬─┬─┼───┤        ├───┼───────┼───┤
//! strip │   │▒▒▒▒▒▒▒│   │  ·   │   │▒│▒│▒│▒│   │  adds  │   │▒▒▒▒▒▒▒│   │ strip
//!       ├───┼───────┼───┤      ├───┼─┴─┴─┴─┼───┤   to   ├───┼───────┼───┤
//!       └───┴───────┴───┘      └───┴───────┴───┘        └───┴───────┴───┘
//!          block of k         that block, in panels       task's columns
//! ```
//!
//! A *task* is one piece of the rows, one of the columns and one of `k`, in one matrix of the batch. *Packing* copies a
//! block of the right factor into *panels*, each as wide as a *register tile* (6 rows by 2 or 4 vectors), which the
//! micro-kernel then reads in order. Each task packs for itself, unless many would pack the same blocks: then the whole
//! factor is packed first, for all of them.
//!
//! A left factor is either *strided*, an array in memory, or *gathered*: a convolution's patches, made a strip at a
//! time. For the gradient of the filters, the factor is the transpose of those patches (`GatheredTransposed`).
//!
//! # The three decisions
//!
//! 1. [`FactorAccess::choose`] picks the micro-kernel, whether each factor is read in place or copied, and the depth of
//!    a block. These are rules on shapes and strides.
//! 2. [`super::tasks`] cuts the three axes into tasks.
//! 3. [`strip_rows`] sizes the strips within a task.
//!
//! The first decision fixes the order of each sum, and so never consults the number of threads. The second does.

use super::problem::{LeftFactor, MatmulProblem};
use super::tasks::{self, RightSource, TaskSplits};
use super::view::{LINE, TILE_ROWS};
use crate::partition::AxisSplit;

/// The floats that may be spanned by a block and still stay in a 32 KB L1 cache.
const L1_FLOATS: usize = 6 << 10;
/// The floats of a packed block of the right factor: half of the 512 KB L2 cache of a Zen 3 core.
const PACKED_BLOCK_FLOATS: usize = 64 << 10;
/// The usual depth of a block. A register tile's six rows of the left factor then take 6 KB of the L1 cache.
const BLOCK_DEPTH: usize = 256;
/// The depth of a block where reading a factor, not arithmetic, takes most of the time.
pub(super) const SHALLOW_BLOCK_DEPTH: usize = 64;
/// A result of up to this many rows or columns uses each element of one factor too few times to repay copying it.
const THIN: usize = 8;

/// The vectors of the instruction set that will run the plan.
#[derive(Clone, Copy)]
pub(super) struct VectorWidths {
    /// The floats in one vector.
    pub lanes: usize,
    /// The columns of a register tile, and so of a panel.
    pub tile_width: usize,
}

impl VectorWidths {
    /// How fast multiply-adds are beside AVX2's. Sixteen lanes double the arithmetic but not the speed of memory, so
    /// copies weigh twice as much and strips must be twice as tall. On a Zen 5 that gains 4% on a transformer's
    /// products.
    pub fn arithmetic_speed(self) -> usize {
        self.lanes.div_ceil(8)
    }
}

/// Which micro-kernel runs, and how the right factor reaches it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RightAccess {
    /// Register tiles ([`super::microkernel`]), from panels that are packed first. This is the usual case.
    PackedPanels,
    /// Register tiles, straight from the factor's contiguous rows. Only a ragged last panel is packed.
    RowsInPlace,
    /// Dot products ([`super::dots`]), straight from the factor's contiguous columns.
    ColumnsInPlace,
    /// Dot products, from a copy that makes the columns contiguous.
    CopiedColumns,
}

impl RightAccess {
    pub fn uses_register_tiles(self) -> bool {
        matches!(self, Self::PackedPanels | Self::RowsInPlace)
    }
}

/// The sizes of the loops that the module's note shows.
#[derive(Debug)]
pub(super) struct MatmulPlan {
    pub right_access: RightAccess,
    /// Whether each strip of a strided left factor is copied into contiguous rows. A gathered one always has its copy.
    pub copy_left: bool,
    /// A task has one piece of each of these three.
    pub row_split: AxisSplit,
    pub column_split: AxisSplit,
    /// Each piece of `k` needs a partial result of its own; see [`super::split`].
    pub k_split: AxisSplit,
    /// If `k` is cut into single blocks, how many of them one thread would have summed in a row. Otherwise 1.
    pub blocks_in_a_sum: usize,
    /// Whether the right factor is packed in a job of its own, before the tasks run.
    pub packs_first: bool,
    /// How much of `k` a task multiplies at a time.
    pub block_depth: usize,
    /// How many rows a task multiplies at a time.
    pub strip_rows: usize,
    /// The tasks of the whole batch.
    pub tasks: usize,
    /// Their time, in multiply-adds.
    pub work: f64,
    /// Whether the next block and strip are prefetched while this one is multiplied.
    pub prefetch: bool,
    /// Whether that includes the left factor.
    pub prefetch_left: bool,
    /// Whether each matrix is so small that it is one task, one block and one strip, and the loops can be skipped.
    pub skip_loops: bool,
    /// If they are, how many matrices further on the one that is prefetched lies. 0 for none.
    pub matrices_ahead: usize,
}

impl MatmulPlan {
    pub fn new(problem: &MatmulProblem, widths: VectorWidths, source: RightSource) -> Self {
        let access = FactorAccess::choose(problem, widths.lanes);
        let splits = tasks::split(problem, &access, widths, source);
        let strip_rows = strip_rows(problem, &access, widths, &splits);
        let tasks = splits.tasks(problem.batch);

        // The processor prefetches long streams by itself, dot products do their own, and small matrices stay in cache.
        let reads_in_blocks = access.right.uses_register_tiles() && !access.left_streams && !access.right_streams;
        let prefetch = reads_in_blocks && elements_touched(problem) > 4.0 * L1_FLOATS as f64;
        // On a Zen 5, fetching a left factor of 32 MB ahead gains a tenth. One of 8 MB gains nothing.
        let left_is_read_in_short_runs =
            access.block_depth < problem.k && problem.m.saturating_mul(problem.k) > 2 << 20;
        let is_one_step = tasks == problem.batch && access.block_depth == problem.k && strip_rows == problem.m;
        Self {
            right_access: access.right,
            copy_left: access.copy_left,
            row_split: splits.rows,
            column_split: splits.columns,
            k_split: splits.k,
            blocks_in_a_sum: splits.blocks_in_a_sum,
            packs_first: splits.packs_first,
            block_depth: access.block_depth,
            strip_rows,
            tasks,
            work: total_work(problem),
            prefetch,
            prefetch_left: access.copy_left || left_is_read_in_short_runs,
            matrices_ahead: matrices_ahead(problem),
            skip_loops: is_one_step && !prefetch,
        }
    }
}

/// A batch of small matrices that comes from memory is read in too many short runs for the processor to fetch it ahead.
fn matrices_ahead(problem: &MatmulProblem) -> usize {
    /// Working through this many floats takes about as long as a fetch from memory.
    const DISTANCE: f64 = 1024.0;

    let floats = elements_touched(problem);
    let is_cached = problem.batch as f64 * floats <= 2.0 * PACKED_BLOCK_FLOATS as f64;
    if is_cached || floats > 4.0 * L1_FLOATS as f64 { 0 } else { (DISTANCE / floats).ceil() as usize }
}

/// The elements of both factors and the result, for one matrix of the batch.
pub(super) fn elements_touched(problem: &MatmulProblem) -> f64 {
    let (m, k, n) = (problem.m as f64, problem.k as f64, problem.n as f64);
    m * k + k * n + m * n
}

/// The time of the whole batch, in multiply-adds. Thin products spend it on touching elements and on empty lanes.
pub(super) fn total_work(problem: &MatmulProblem) -> f64 {
    /// Reading or writing an element, and gathering one.
    const TOUCH: f64 = 6.0;
    const GATHER: f64 = 12.0;

    let (m, k, n) = (problem.m as f64, problem.k as f64, problem.n as f64);
    let padded_columns = if problem.m.min(problem.n) > 1 { n.max(LINE as f64) } else { n };
    let gathering = if problem.left.is_gathered() { GATHER * m * k } else { 0.0 };
    problem.batch as f64 * (m * k * padded_columns + TOUCH * elements_touched(problem) + gathering)
}

/// Decision 1: how the factors are read.
pub(super) struct FactorAccess {
    pub right: RightAccess,
    pub copy_left: bool,
    /// Whether the left factor *streams*: it is large and hardly reused, so it is read in place, along a few of its
    /// contiguous columns at a time.
    pub left_streams: bool,
    /// Likewise, for the right factor and its contiguous rows.
    pub right_streams: bool,
    pub block_depth: usize,
}

impl FactorAccess {
    pub fn choose(problem: &MatmulProblem, lanes: usize) -> Self {
        if Self::prefers_dot_products(problem, lanes) {
            Self::for_dot_products(problem)
        } else {
            Self::for_register_tiles(problem, lanes)
        }
    }

    /// A register tile has its vectors along `n`, and wastes them on a thin result, such as a matrix times a vector.
    /// Dot products have theirs along `k`, so they want the larger factor to be contiguous along `k`.
    fn prefers_dot_products(problem: &MatmulProblem, lanes: usize) -> bool {
        let MatmulProblem { m, k, n, ref left, ref right, .. } = *problem;
        // Only register tiles have `bf16` instructions, and a transposed strip is not contiguous along `k`.
        let is_supported = !problem.bf16_pairs && !matches!(left, LeftFactor::GatheredTransposed(_));
        let suits_few_rows = m <= THIN && right.has_contiguous_columns();
        let suits_few_columns = n < lanes.max(THIN) && left.has_contiguous_rows();
        // Each dot product ends by adding up its lanes, which only a long one hides.
        let is_long_enough = k >= 4 * lanes * m.min(n);
        is_supported && (suits_few_rows || suits_few_columns) && is_long_enough
    }

    fn for_dot_products(problem: &MatmulProblem) -> Self {
        let in_place = problem.right.has_contiguous_columns();
        Self {
            right: if in_place { RightAccess::ColumnsInPlace } else { RightAccess::CopiedColumns },
            copy_left: !problem.left.has_contiguous_rows(),
            left_streams: false,
            right_streams: false,
            // The lanes are added up once for each block, so blocks are deep: equal ones, of at most 2,048.
            block_depth: AxisSplit::by_len(problem.k, 8 * BLOCK_DEPTH, LINE).piece_len,
        }
    }

    fn for_register_tiles(problem: &MatmulProblem, lanes: usize) -> Self {
        /// Up to this many rows, reading the right factor is a large share of the work.
        const FEW_ROWS: usize = 6 * TILE_ROWS;
        /// How many rows of a streaming right factor are read side by side. On a Zen 3, 4 and 16 are slower.
        const STREAMED_ROWS: usize = 8;
        /// A shorter row ends before the processor has begun to fetch it ahead.
        const STREAM_LEN: usize = 256;

        let MatmulProblem { m, k, n, ref left, ref right, .. } = *problem;
        let left_is_transposed_copy = matches!(left, LeftFactor::GatheredTransposed(_));
        // A transposed strip takes a cache line for each step along `k`, so fewer steps fit.
        let depth_limit = if left_is_transposed_copy { BLOCK_DEPTH / 2 } else { BLOCK_DEPTH };
        let usual_depth = AxisSplit::by_len(k, depth_limit, LINE).piece_len;

        // A factor's block is *compact* if it fits the L1 cache, or if its steps along `k` are so close together that
        // reading them is nearly sequential.
        let block_fits_l1 = |k_stride: usize| k_stride.saturating_mul(usual_depth) <= L1_FLOATS;
        let is_compact = |k_stride: usize| block_fits_l1(k_stride) || k_stride <= 4 * LINE;

        // The micro-kernel reads single elements of the left factor, so any strides will do unless they scatter a
        // strip.
        let scattered_left = match left {
            LeftFactor::Strided(left) if !left.has_contiguous_rows() && !is_compact(left.column_stride) => Some(left),
            _ => None,
        };
        let left_streams = scattered_left.is_some_and(|left| left.has_contiguous_columns() && n <= THIN);
        let copy_left = scattered_left.is_some() && !left_streams;

        let right_has_long_rows = right.has_contiguous_rows() && !is_compact(right.row_stride);
        let right_is_hardly_reused = right_has_long_rows && m <= THIN;
        let right_streams = right_is_hardly_reused && n >= STREAM_LEN;
        let right_is_whole_vectors = right.has_contiguous_rows() && n % lanes == 0;
        // Many rows read a block many times, so it must fit the L1 cache. For few rows it need only be compact.
        let packing_gains_nothing = block_fits_l1(right.row_stride) || (m <= FEW_ROWS && is_compact(right.row_stride));
        let right_in_place = right_is_hardly_reused || (right_is_whole_vectors && packing_gains_nothing);

        // Where memory is the limit, a shallower block reads fewer runs of it side by side. With few rows and a
        // row-major right factor, that is up to 25% faster on a Zen 3. A gathered left factor keeps deep blocks, since
        // gathering has a set-up for each block.
        let deepest = if right_streams {
            STREAMED_ROWS
        } else if left_streams || right_is_hardly_reused {
            SHALLOW_BLOCK_DEPTH
        } else if m <= FEW_ROWS && right_has_long_rows && !left.is_gathered() {
            2 * SHALLOW_BLOCK_DEPTH
        } else if m <= FEW_ROWS && left_is_transposed_copy {
            SHALLOW_BLOCK_DEPTH
        } else {
            usual_depth
        };
        Self {
            right: if right_in_place { RightAccess::RowsInPlace } else { RightAccess::PackedPanels },
            copy_left,
            left_streams,
            right_streams,
            block_depth: usual_depth.min(deepest),
        }
    }

    /// The most columns that a task may have, for what it reuses to stay in cache.
    pub fn max_task_columns(&self, problem: &MatmulProblem) -> usize {
        let columns_in_l2 = PACKED_BLOCK_FLOATS / self.block_depth.max(1);
        match self.right {
            // A shallow block would allow more columns than a strip of the result has room for in the cache.
            RightAccess::PackedPanels => columns_in_l2.min(1024),
            RightAccess::CopiedColumns => columns_in_l2,
            // No block is kept, so the limit is the result: up to four of its rows take 16 KB of the L1 cache.
            RightAccess::RowsInPlace | RightAccess::ColumnsInPlace => 4096 / problem.m.min(4),
        }
    }
}

/// Decision 3: the rows of a strip. A strip is what is copied, prefetched and handed to the epilogue at a time, so it
/// should be tall enough to repay those steps and still leave the packed block in the L2 cache.
fn strip_rows(problem: &MatmulProblem, access: &FactorAccess, widths: VectorWidths, splits: &TaskSplits) -> usize {
    /// The floats of the left factor in a strip. Its part of the result may take twice as many.
    const STRIP_FLOATS: usize = 12 << 10;

    // Gathering has a set-up for each strip, so it gets tall strips on any instruction set.
    let budget = STRIP_FLOATS * if problem.left.is_gathered() { 2 } else { widths.arithmetic_speed() };
    let floats_per_row = access.block_depth.max(splits.columns.piece_len / 2).max(1);
    let tallest = (budget / floats_per_row).clamp(2 * TILE_ROWS, 32 * TILE_ROWS);
    AxisSplit::by_len(splits.rows.piece_len, tallest, TILE_ROWS).piece_len
}

#[cfg(test)]
mod tests {
    use smallvec::SmallVec;

    use super::*;
    use crate::matmul::problem::StridedBatch;

    /// The plan on AVX2 for a row-major left factor, and a right one that is row-major or column-major.
    fn plan_on(threads: usize, [m, k, n]: [usize; 3], right_is_row_major: bool) -> MatmulPlan {
        let row_major = |row| StridedBatch { batch: SmallVec::new(), row_stride: row, column_stride: 1 };
        let right = if right_is_row_major { row_major(n) } else { row_major(k).transposed() };
        let problem = MatmulProblem::stacked([1, m, k, n], LeftFactor::Strided(row_major(k)), right);
        let widths = VectorWidths { lanes: 8, tile_width: 16 };
        crate::pool::with_threads(threads, || MatmulPlan::new(&problem, widths, RightSource::Packable))
    }

    fn plan(sizes: [usize; 3], right_is_row_major: bool) -> MatmulPlan {
        plan_on(2, sizes, right_is_row_major)
    }

    #[test]
    fn the_example_in_the_note_on_tasks_holds() {
        let plan = plan([512, 1024, 1024], true);
        assert_eq!((plan.right_access, plan.block_depth), (RightAccess::PackedPanels, 256));
        assert_eq!((plan.row_split.piece_len, plan.column_split.piece_len), (258, 128));
        assert_eq!((plan.tasks, plan.strip_rows, plan.packs_first), (16, 48, false));
        assert!(plan_on(64, [512, 1024, 1024], true).tasks >= 64);
    }

    #[test]
    fn a_factor_that_many_tasks_share_is_packed_once() {
        let plan = plan_on(64, [1536, 512, 128], false);
        assert!(plan.tasks >= 60 && plan.packs_first, "{plan:?}");
    }

    #[test]
    fn a_vector_times_a_matrix_reads_the_matrix_in_place_in_either_order() {
        let streamed = plan([1, 2048, 2048], true);
        assert_eq!((streamed.right_access, streamed.block_depth), (RightAccess::RowsInPlace, 8));
        assert_eq!(plan([1, 2048, 2048], false).right_access, RightAccess::ColumnsInPlace);
    }

    #[test]
    fn a_small_result_of_a_long_sum_is_split_along_k() {
        let plan = plan([16, 100_000, 16], true);
        assert_eq!((plan.row_split.count, plan.column_split.count), (1, 1));
        assert!(plan.k_split.count >= 16);
    }

    #[test]
    fn a_small_product_skips_the_loops() {
        assert!(plan_on(1, [16, 32, 16], true).skip_loops);
    }
}
