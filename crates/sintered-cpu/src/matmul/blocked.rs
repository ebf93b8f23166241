//! Runs the loops of a [`MatmulPlan`], for matmul and for convolution as an implicit matmul. [`super::plan`] draws
//! them.

use std::ops::Range;

use sintered_ir::Fault;

use super::dots;
use super::epilogue_feed::EpilogueFeed;
use super::microkernel::{self, BlockProduct};
use super::pack::{PackedFormat, pack};
use super::plan::{MatmulPlan, RightAccess, VectorWidths};
use super::prefetch::PrefetchRegion;
use super::problem::{LeftFactor, MatmulProblem, Placement};
use super::split::SplitK;
use super::view::{LINE, MatrixView, Panels, ResultView, odd_line_stride, tile_width};
use crate::partition::{chunks_for, subranges, tasks_of_chunk};
use crate::pool::{self, Disjoint};
use crate::product::{Epilogue, Factors, Packing, Product};
use crate::scratch::ThreadScratch;
use crate::simd::Isa;

// What a strip prefetches, as places in one list.
const NEXT_RIGHT_BLOCK: usize = 0;
const NEXT_RESULT_STRIP: usize = 1;
const NEXT_LEFT_STRIP: usize = 2;
const FIRST_EPILOGUE_ARRAY: usize = 3;
/// Three of the epilogue's arrays are enough for a weight and two moments.
const PREFETCH_REGIONS: usize = FIRST_EPILOGUE_ARRAY + 3;

pub(crate) struct BlockedMatmul {
    isa: Isa,
    widths: VectorWidths,
    problem: MatmulProblem,
    plan: MatmulPlan,
    split_k: SplitK,
    /// The elements that each factor must have.
    left_span: usize,
    right_span: usize,
    /// The floats of scratch memory for a strip of the left factor, and for a block of the right one.
    left_scratch: usize,
    right_scratch: usize,
}

/// The arguments of one call. The factors have been checked against the spans.
struct MatmulArguments<'a> {
    left: &'a [f32],
    right: &'a [f32],
    /// All of the right factor, if it was packed ahead of time.
    packed: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
    /// See [`Factors::alongside`].
    alongside: &'a [usize],
}

struct MatmulTask {
    /// Which matrix of the batch.
    matrix: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    /// Which piece of `k`, and so which partial result.
    partial: usize,
    depth: Range<usize>,
}

/// The stride of a copy of `len` contiguous elements, with a vector's room to spare.
fn copy_stride(len: usize) -> usize {
    odd_line_stride(len + LINE - 1)
}

impl BlockedMatmul {
    pub fn new(isa: Isa, problem: MatmulProblem) -> Self {
        let MatmulProblem { batch, m, k, n, .. } = problem;
        let widths_of = |isa: Isa| VectorWidths { lanes: isa.lanes(), tile_width: tile_width(isa) };
        // Register tiles suit shorter vectors if the result is narrow. Dot products fill theirs along `k` anyway, and
        // only the widest set multiplies `bf16` pairs.
        let uses_register_tiles = MatmulPlan::new(&problem, widths_of(isa)).right_access.uses_register_tiles();
        let isa = if uses_register_tiles && !problem.bf16_pairs { isa.for_rows_of(n) } else { isa };
        let widths = widths_of(isa);
        let plan = MatmulPlan::new(&problem, widths);

        let (rows, width) = match problem.placement {
            Placement::Stacked => (batch * m, n),
            Placement::SideBySide => (m, batch * n),
            Placement::Column => (batch * n, 1),
        };
        let split_k = SplitK { partials: plan.k_split.count, rows, width };
        let left_span = if let LeftFactor::Strided(left) = &problem.left { left.span(m, k) } else { 0 };
        let right_span = problem.right.span(k, n);
        let left_scratch = match &problem.left {
            LeftFactor::Strided(_) if !plan.copy_left => 0,
            LeftFactor::Strided(_) | LeftFactor::Gathered(_) => plan.strip_rows * copy_stride(plan.block_depth),
            LeftFactor::GatheredTransposed(_) => plan.block_depth * copy_stride(plan.strip_rows),
        };
        let task_columns = plan.column_split.piece_len;
        let right_scratch = match plan.right_access {
            RightAccess::PackedPanels => plan.block_depth * task_columns.next_multiple_of(widths.tile_width),
            RightAccess::CopiedColumns => task_columns * copy_stride(plan.block_depth),
            // The last panel is packed, to pad it to whole vectors.
            RightAccess::RowsInPlace if n % widths.lanes != 0 => plan.block_depth * widths.tile_width,
            RightAccess::RowsInPlace | RightAccess::ColumnsInPlace => 0,
        };
        Self { isa, widths, problem, plan, split_k, left_span, right_span, left_scratch, right_scratch }
    }

    /// Tasks are numbered by their columns first, so that neighbours share their rows of the left factor.
    fn task(&self, mut number: usize) -> MatmulTask {
        let MatmulPlan { row_split, column_split, k_split, .. } = self.plan;
        let mut next_digit = |base: usize| {
            let digit = number % base;
            number /= base;
            digit
        };
        let columns = column_split.piece(next_digit(column_split.count));
        let rows = row_split.piece(next_digit(row_split.count));
        let partial = next_digit(k_split.count);
        let matrix = next_digit(self.problem.batch);
        MatmulTask { matrix, rows, columns, partial, depth: k_split.piece(partial) }
    }

    /// The block of a task that starts at `start` along `k`.
    fn block(&self, task: &MatmulTask, start: usize) -> Range<usize> {
        start..task.depth.end.min(start + self.plan.block_depth)
    }

    /// The floats of the right factor when it is packed ahead of time, if it can be.
    fn packed_len(&self) -> Option<usize> {
        let MatmulProblem { batch, k, n, swapped, .. } = self.problem;
        let len = (batch * k).checked_mul(n.next_multiple_of(self.widths.tile_width))?;
        let packs_the_weights = self.plan.right_access == RightAccess::PackedPanels && !swapped && k > 0;
        // A factor that is repeated along the batch, or much narrower than a panel, would grow too much.
        let stays_small = len / 8 <= self.right_span;
        (packs_the_weights && stays_small).then_some(len)
    }

    /// The packed form holds each block of rows in turn, as whole panels.
    fn packed_offset(&self, matrix: usize, depth: &Range<usize>, column: usize) -> usize {
        let padded = self.problem.n.next_multiple_of(self.widths.tile_width);
        (matrix * self.problem.k + depth.start) * padded + column * depth.len()
    }

    /// The row of the result where the task's matrix starts, and the column where the task does.
    fn corner(&self, task: &MatmulTask) -> (usize, usize) {
        match self.problem.placement {
            Placement::Stacked | Placement::Column => (task.matrix * self.problem.m, task.columns.start),
            Placement::SideBySide => (0, task.matrix * self.problem.n + task.columns.start),
        }
    }

    /// The task's columns of its partial result, from the first row of its matrix.
    fn target(&self, task: &MatmulTask, partials: *mut f32) -> ResultView {
        let stride = if self.problem.placement == Placement::SideBySide { self.split_k.width } else { self.problem.n };
        let (top, edge) = self.corner(task);
        ResultView::new(partials.wrapping_add(task.partial * self.split_k.len()), stride).at(top, edge)
    }

    /// As [`BlockedMatmul::target`], with the bias if this task is the one to add it.
    fn biased_target(&self, call: &MatmulArguments<'_>, task: &MatmulTask, partials: *mut f32) -> ResultView {
        let (_, first_column) = self.corner(task);
        let bias = call.bias.filter(|_| task.partial == 0);
        self.target(task, partials).biased(bias.map(|bias| &bias[first_column..]))
    }

    /// A strip of the left factor, where it lies or copied into `to`.
    ///
    /// # Safety
    /// The strip must lie in the problem, and `to` be the scratch memory for one.
    #[inline(always)]
    unsafe fn left_strip(
        &self,
        call: &MatmulArguments<'_>,
        matrix: usize,
        [rows, depth]: [Range<usize>; 2],
        to: &mut [f32],
    ) -> MatrixView {
        match &self.problem.left {
            LeftFactor::Strided(left) => {
                let strip = left.matrix(call.left, matrix).at(rows.start, depth.start);
                if !self.plan.copy_left {
                    return strip;
                }
                let stride = copy_stride(self.plan.block_depth);
                let copy = Panels::row_major(to.as_mut_ptr(), stride, self.widths.tile_width);
                // SAFETY: the strip lies in the factor, and the scratch holds a strip of padded rows.
                unsafe { pack(self.isa, strip, rows.len(), depth.len(), copy) };
                MatrixView::row_major(copy.data, copy.row)
            }
            LeftFactor::Gathered(source) => {
                let stride = copy_stride(self.plan.block_depth);
                source.gather(call.left, matrix, [rows, depth], to, stride);
                MatrixView::row_major(to.as_ptr(), stride)
            }
            LeftFactor::GatheredTransposed(source) => {
                let stride = copy_stride(self.plan.strip_rows);
                source.gather(call.left, matrix, [depth, rows], to, stride);
                MatrixView::row_major(to.as_ptr(), stride).transposed()
            }
        }
    }

    /// A block of the right factor, where it lies or copied into `to`.
    ///
    /// # Safety
    /// The block must lie in the problem, and `to` be the scratch memory for one.
    #[inline(always)]
    unsafe fn right_block(
        &self,
        call: &MatmulArguments<'_>,
        task: &MatmulTask,
        depth: &Range<usize>,
        to: &mut [f32],
    ) -> RightBlock {
        let block = self.problem.right.matrix(call.right, task.matrix).at(depth.start, task.columns.start);
        let (k, n) = (depth.len(), task.columns.len());
        let VectorWidths { lanes, tile_width } = self.widths;
        let in_place = Panels::row_major(block.data, block.row, tile_width);
        let copy = Panels::packed(to.as_mut_ptr(), k, tile_width);
        match (self.plan.right_access, call.packed) {
            (RightAccess::PackedPanels, Some(packed)) => {
                let data = packed[self.packed_offset(task.matrix, depth, task.columns.start)..].as_ptr();
                RightBlock::Panels(Panels { data, ..copy })
            }
            (RightAccess::PackedPanels, None) => {
                // SAFETY: the block lies in the factor, and the scratch holds its panels.
                unsafe { pack(self.isa, block, k, n, copy) };
                RightBlock::Panels(copy)
            }
            (RightAccess::RowsInPlace, _) if n % lanes == 0 => RightBlock::Panels(in_place),
            (RightAccess::RowsInPlace, _) => {
                let columns_in_place = n - n % tile_width;
                // SAFETY: these columns lie in the factor, and the scratch holds one panel.
                unsafe { pack(self.isa, block.at(0, columns_in_place), k, n - columns_in_place, copy) };
                RightBlock::Ragged { in_place, columns_in_place, rest: copy }
            }
            (RightAccess::ColumnsInPlace, _) => RightBlock::Columns(block),
            (RightAccess::CopiedColumns, _) => {
                let copy = Panels::row_major(copy.data, copy_stride(self.plan.block_depth), tile_width);
                // SAFETY: the block lies in the factor, and the scratch holds its padded columns.
                unsafe { pack(self.isa, block.transposed(), n, k, copy) };
                RightBlock::Columns(MatrixView::row_major(copy.data, copy.row).transposed())
            }
        }
    }

    /// The memory of the block of the right factor that starts at `start` along `k`.
    fn right_block_region(&self, call: &MatmulArguments<'_>, task: &MatmulTask, start: usize) -> PrefetchRegion {
        let depth = self.block(task, start);
        if let Some(packed) = call.packed {
            let start = packed.as_ptr().wrapping_add(self.packed_offset(task.matrix, &depth, task.columns.start));
            return PrefetchRegion::slice(start, depth.len() * task.columns.len());
        }
        let block = self.problem.right.matrix(call.right, task.matrix).at(depth.start, task.columns.start);
        PrefetchRegion::block(block, depth.len(), task.columns.len())
    }

    /// The memory of the result and of the left factor for the strip at row `top` and at `start` along `k`, where the
    /// processor would not fetch it in time by itself.
    fn strip_regions(
        &self,
        call: &MatmulArguments<'_>,
        task: &MatmulTask,
        [top, start]: [usize; 2],
        partials: *mut f32,
    ) -> [PrefetchRegion; 2] {
        let rows = (task.rows.end - top).min(self.plan.strip_rows);
        // After the first block, the result is in cache.
        let result = if start == task.depth.start {
            PrefetchRegion::result(self.target(task, partials).at(top, 0), rows, task.columns.len())
        } else {
            PrefetchRegion::NOTHING
        };
        let left = match &self.problem.left {
            LeftFactor::Strided(left) if self.plan.copy_left => {
                let strip = left.matrix(call.left, task.matrix).at(top, start);
                PrefetchRegion::block(strip, rows, self.block(task, start).len())
            }
            _ => PrefetchRegion::NOTHING,
        };
        [result, left]
    }

    /// The loops over the blocks and strips of one task. `next_task` is only prefetched for.
    ///
    /// # Safety
    /// `partials` must hold every partial result, with this task's rectangle left to it.
    unsafe fn run_task(
        &self,
        call: &MatmulArguments<'_>,
        (task, next_task): (&MatmulTask, Option<&MatmulTask>),
        scratch: &mut [f32],
        partials: *mut f32,
        feed: &mut EpilogueFeed<'_>,
    ) {
        let (plan, n) = (&self.plan, task.columns.len());
        let (left_scratch, right_scratch) = scratch.split_at_mut(self.left_scratch);
        let target = self.biased_target(call, task, partials);
        for depth in subranges(task.depth.clone(), plan.block_depth) {
            let is_first_block = depth.start == task.depth.start;
            let is_last_block = depth.end == task.depth.end;
            // The task of the next block, and where that starts along `k`.
            let next_block =
                if is_last_block { next_task.map(|next| (next, next.depth.start)) } else { Some((task, depth.end)) };
            let mut ahead = [PrefetchRegion::NOTHING; PREFETCH_REGIONS];
            if plan.prefetch
                && let Some((next, start)) = next_block
            {
                let strips = task.rows.len().div_ceil(plan.strip_rows);
                ahead[NEXT_RIGHT_BLOCK] = self.right_block_region(call, next, start).over(strips);
            }
            // SAFETY: the block is one of the task's.
            let right = unsafe { self.right_block(call, task, &depth, right_scratch) };

            for rows in subranges(task.rows.clone(), plan.strip_rows) {
                if plan.prefetch {
                    [ahead[NEXT_RESULT_STRIP], ahead[NEXT_LEFT_STRIP]] = if rows.end < task.rows.end {
                        self.strip_regions(call, task, [rows.end, depth.start], partials)
                    } else if let Some((next, start)) = next_block {
                        self.strip_regions(call, next, [next.rows.start, start], partials)
                    } else {
                        [PrefetchRegion::NOTHING; 2]
                    };
                }
                if is_last_block {
                    for (ahead, &array) in ahead[FIRST_EPILOGUE_ARRAY..].iter_mut().zip(call.alongside) {
                        let strip = self.target(task, std::ptr::without_provenance_mut(array)).at(rows.start, 0);
                        *ahead = PrefetchRegion::result(strip, rows.len(), n);
                    }
                }
                let target = target.accumulating(!is_first_block).at(rows.start, 0);
                // SAFETY: both factors were made at these sizes, and the target is a strip of this task's rectangle.
                unsafe {
                    let left = self.left_strip(call, task.matrix, [rows.clone(), depth.clone()], left_scratch);
                    right.multiply(self, [rows.len(), depth.len(), n], left, target, &mut ahead);
                }
                if is_last_block {
                    self.finish_strip(task, rows, feed);
                }
            }
        }
    }

    /// What [`BlockedMatmul::run_task`] comes to for a small matrix, whose loops would cost more than its arithmetic.
    ///
    /// # Safety
    /// `result` must be whole, with this matrix left to this call.
    unsafe fn run_small_matrix(
        &self,
        call: &MatmulArguments<'_>,
        matrix: usize,
        scratch: &mut [f32],
        result: *mut f32,
        feed: &mut EpilogueFeed<'_>,
    ) {
        let MatmulProblem { m, k, n, .. } = self.problem;
        let task = &MatmulTask { matrix, rows: 0..m, columns: 0..n, partial: 0, depth: 0..k };
        let (left_scratch, right_scratch) = scratch.split_at_mut(self.left_scratch);
        let target = self.biased_target(call, task, result);
        // SAFETY: the caller's promise, and the matrix is one strip and one block.
        unsafe {
            let left = self.left_strip(call, matrix, [0..m, 0..k], left_scratch);
            let right = self.right_block(call, task, &task.depth, right_scratch);
            right.multiply(self, [m, k, n], left, target, &mut []);
        }
        self.finish_strip(task, 0..m, feed);
    }

    #[inline]
    fn finish_strip(&self, task: &MatmulTask, rows: Range<usize>, feed: &mut EpilogueFeed<'_>) {
        let (top, edge) = self.corner(task);
        let columns = edge..edge + task.columns.len();
        if self.problem.placement == Placement::Column {
            let first = top * self.problem.n;
            feed.push(first + columns.start..first + columns.end, 0..1);
        } else {
            feed.push(top + rows.start..top + rows.end, columns);
        }
    }
}

/// A block of the right factor, as a micro-kernel reads it.
#[derive(Clone, Copy)]
enum RightBlock {
    Panels(Panels),
    /// Whole panels where they lie, and a padded copy of the columns that are left over.
    Ragged {
        in_place: Panels,
        columns_in_place: usize,
        rest: Panels,
    },
    /// Contiguous columns, for dot products.
    Columns(MatrixView),
}

impl RightBlock {
    /// # Safety
    /// As for [`microkernel::multiply`].
    unsafe fn multiply(
        self,
        of: &BlockedMatmul,
        [m, k, n]: [usize; 3],
        left: MatrixView,
        target: ResultView,
        ahead: &mut [PrefetchRegion],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Panels(right) => {
                    let multiply =
                        if of.problem.bf16_pairs { microkernel::multiply_pairs } else { microkernel::multiply };
                    multiply(of.isa, &BlockProduct { m, k, n, left, right, target }, ahead);
                }
                Self::Ragged { in_place, columns_in_place: done, rest } => {
                    Self::Panels(in_place).multiply(of, [m, k, done], left, target, ahead);
                    Self::Panels(rest).multiply(of, [m, k, n - done], left, target.at(0, done), ahead);
                }
                Self::Columns(right) => dots::multiply(of.isa, [m, k, n], left, right, target),
            }
        }
    }
}

impl Product for BlockedMatmul {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let (plan, Factors { first, second, packed, bias, alongside }) = (&self.plan, factors);
        let (left, right) = if self.problem.swapped { (second, first) } else { (first, second) };
        let packed = packed.and_then(|packed| Some(&packed[..self.packed_len()?]));
        let is_column = self.problem.placement == Placement::Column;
        assert!(left.len() >= self.left_span);
        assert!(packed.is_some() || right.len() >= self.right_span);
        assert!(bias.is_none_or(|bias| bias.len() == self.split_k.width && !is_column));

        let epilogue_follows_strips = self.split_k.partials == 1 && !is_column;
        let alongside = if plan.prefetch && epilogue_follows_strips { alongside } else { &[] };
        let call = MatmulArguments { left, right, packed, bias, alongside };
        let scratch_len = self.left_scratch + self.right_scratch;
        self.split_k.run(plan.chunks, result, epilogue, &|chunk, partials, feed| {
            let mut local = (scratch_len > 0).then(|| ThreadScratch::new::<f32>(scratch_len));
            let scratch = local.as_mut().map_or(&mut [][..], |local| local.slice(scratch_len));
            let tasks = tasks_of_chunk(plan.tasks, plan.chunks, chunk);
            if plan.skip_loops {
                for matrix in tasks {
                    // SAFETY: each task has a matrix of its own.
                    unsafe { self.run_small_matrix(&call, matrix, scratch, partials.as_ptr(), feed) };
                }
                return;
            }
            // A thread usually goes on to the next chunk, so it prefetches for that too. On a Zen 3 this gains up to
            // 5%, but loses as much when the left factor is copied as well.
            let prefetch_until = if plan.copy_left { tasks.end } else { plan.tasks };
            for number in tasks {
                let next = (number + 1 < prefetch_until).then(|| self.task(number + 1));
                // SAFETY: no two tasks have the same rectangle of the same partial result.
                unsafe { self.run_task(&call, (&self.task(number), next.as_ref()), scratch, partials.as_ptr(), feed) };
            }
        })
    }

    fn slots(&self) -> usize {
        self.split_k.slots(self.plan.chunks)
    }

    fn packing(&self) -> Option<Packing> {
        // A pointwise convolution and its input gradient read the same filters with different strides.
        let MatmulProblem { batch, ref right, .. } = self.problem;
        let format = PackedFormat::Panels.tag(&[
            self.widths.tile_width,
            self.plan.block_depth,
            batch,
            right.row_stride,
            right.column_stride,
        ]);
        Some(Packing { len: self.packed_len()?, format })
    }

    fn pack(&self, second: &[f32], packed: &mut [f32]) {
        assert!(second.len() >= self.right_span && self.packed_len() == Some(packed.len()));
        let MatmulProblem { batch, k, n, ref right, .. } = self.problem;
        let MatmulPlan { block_depth, column_split, .. } = self.plan;
        let blocks = k.div_ceil(block_depth);
        let tasks = batch * blocks * column_split.count;
        let chunks = chunks_for(6.0 * (batch * k * n) as f64).min(tasks);
        let packed = Disjoint::new(packed);
        pool::run(chunks, |chunk| {
            for task in tasks_of_chunk(tasks, chunks, chunk) {
                let (columns, block) = (column_split.piece(task % column_split.count), task / column_split.count);
                let (matrix, start) = (block / blocks, block % blocks * block_depth);
                let depth = start..k.min(start + block_depth);
                let from = right.matrix(second, matrix).at(start, columns.start);
                let to = packed.as_ptr().wrapping_add(self.packed_offset(matrix, &depth, columns.start));
                let to = Panels::packed(to, depth.len(), self.widths.tile_width);
                // SAFETY: both lengths were checked above, and each task has its own panels.
                unsafe { pack(self.isa, from, depth.len(), columns.len(), to) };
            }
        });
    }
}
