//! Runs the loops of a [`MatmulPlan`], for matmul and for convolution as an implicit matmul. [`super::plan`] draws
//! them.

use std::ops::Range;

use sintered_ir::Fault;

use super::dots;
use super::epilogue_feed::EpilogueFeed;
use super::microkernel::{self, BlockProduct};
use super::pack::{PackedFormat, pack};
use super::plan::{FactorAccess, MatmulPlan, RightAccess, VectorWidths};
use super::prefetch::PrefetchRegion;
use super::problem::{LeftFactor, MatmulProblem, Placement};
use super::split::SplitK;
use super::tasks::RightSource;
use super::view::{LINE, MatrixView, Panels, ResultView, odd_line_stride, tile_width};
use crate::partition::{AxisSplit, for_each_range, subranges};
use crate::pool::Disjoint;
use crate::product::{Epilogue, Factors, Packing, Product};
use crate::scratch::{ThreadScratch, Workspace};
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
    /// The elements that each factor must have.
    left_span: usize,
    right_span: usize,
    /// The floats of the right factor when it is packed whole, if it can be.
    packed_len: Option<usize>,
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
    /// See [`BlockedMatmul::left_scratch`].
    left_scratch: usize,
}

#[derive(Clone)]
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

fn packed_len(problem: &MatmulProblem, widths: VectorWidths, right_span: usize) -> Option<usize> {
    let MatmulProblem { batch, k, n, .. } = *problem;
    let len = (batch * k).checked_mul(n.next_multiple_of(widths.tile_width))?;
    let has_panels = FactorAccess::choose(problem, widths.lanes).right == RightAccess::PackedPanels && k > 0;
    // A factor that is repeated along the batch, or much narrower than a panel, would grow too much.
    let stays_small = len / 8 <= right_span;
    (has_panels && stays_small).then_some(len)
}

impl BlockedMatmul {
    pub fn new(isa: Isa, problem: MatmulProblem) -> Self {
        let MatmulProblem { m, k, n, .. } = problem;
        // Register tiles suit shorter vectors if the result is narrow. Dot products fill theirs along `k` anyway, and
        // only the widest set multiplies `bf16` pairs.
        let uses_register_tiles = FactorAccess::choose(&problem, isa.lanes()).right.uses_register_tiles();
        let isa = if uses_register_tiles && !problem.bf16_pairs { isa.for_rows_of(n) } else { isa };
        let widths = VectorWidths { lanes: isa.lanes(), tile_width: tile_width(isa) };

        let left_span = if let LeftFactor::Strided(left) = &problem.left { left.span(m, k) } else { 0 };
        let right_span = problem.right.span(k, n);
        let packed_len = packed_len(&problem, widths, right_span);
        let source = if packed_len.is_some() { RightSource::Packable } else { RightSource::Unpackable };
        let plan = MatmulPlan::new(&problem, widths, source);
        Self { isa, widths, problem, plan, left_span, right_span, packed_len }
    }

    #[inline]
    fn split_k(&self) -> SplitK {
        let MatmulProblem { batch, m, n, placement, .. } = self.problem;
        let size = match placement {
            Placement::Stacked => [batch * m, n],
            Placement::SideBySide => [m, batch * n],
            Placement::Column => [batch * n, 1],
        };
        SplitK { lowest_group: self.plan.blocks_in_a_sum, ..SplitK::new(self.plan.k_split.count, size) }
    }

    /// The floats of scratch memory for a strip of the left factor.
    fn left_scratch(&self) -> usize {
        let plan = &self.plan;
        match &self.problem.left {
            LeftFactor::Strided(_) if !plan.copy_left => 0,
            LeftFactor::Strided(_) | LeftFactor::Gathered(_) => plan.strip_rows * copy_stride(plan.block_depth),
            LeftFactor::GatheredTransposed(_) => plan.block_depth * copy_stride(plan.strip_rows),
        }
    }

    /// The floats of scratch memory for a block of the right factor.
    fn right_scratch(&self) -> usize {
        let (plan, VectorWidths { lanes, tile_width }) = (&self.plan, self.widths);
        let task_columns = plan.column_split.piece_len;
        match plan.right_access {
            RightAccess::PackedPanels => plan.block_depth * task_columns.next_multiple_of(tile_width),
            RightAccess::CopiedColumns => task_columns * copy_stride(plan.block_depth),
            // The last panel is packed, to pad it to whole vectors.
            RightAccess::RowsInPlace if !self.problem.n.is_multiple_of(lanes) => plan.block_depth * tile_width,
            RightAccess::RowsInPlace | RightAccess::ColumnsInPlace => 0,
        }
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

    /// The packed form holds each block of rows in turn, as whole panels. A task that starts within a panel ends there.
    fn packed_offset(&self, matrix: usize, depth: &Range<usize>, column: usize) -> usize {
        let padded = self.problem.n.next_multiple_of(self.widths.tile_width);
        let within_panel = column % self.widths.tile_width;
        (matrix * self.problem.k + depth.start) * padded + (column - within_panel) * depth.len() + within_panel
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
        let stride =
            if self.problem.placement == Placement::SideBySide { self.split_k().width } else { self.problem.n };
        let (top, edge) = self.corner(task);
        ResultView::new(partials.wrapping_add(task.partial * self.split_k().len()), stride).at(top, edge)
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
            return PrefetchRegion::slice(start, depth.len() * task.columns.len().max(self.widths.tile_width));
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
            LeftFactor::Strided(left) if self.plan.prefetch_left => {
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
        let (left_scratch, right_scratch) = scratch.split_at_mut(call.left_scratch);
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
        let (left_scratch, right_scratch) = scratch.split_at_mut(call.left_scratch);
        let target = self.biased_target(call, task, result);
        let later = &MatmulTask { matrix: matrix + self.plan.matrices_ahead, ..task.clone() };
        let mut regions;
        let ahead = match &self.problem.left {
            LeftFactor::Strided(left) if later.matrix > matrix && later.matrix < self.problem.batch => {
                regions = [
                    PrefetchRegion::block(left.matrix(call.left, later.matrix), m, k),
                    self.right_block_region(call, later, 0),
                    PrefetchRegion::result(self.target(later, result), m, n),
                ];
                &mut regions[..]
            }
            _ => &mut [],
        };
        // SAFETY: the caller's promise, and the matrix is one strip and one block.
        unsafe {
            let left = self.left_strip(call, matrix, [0..m, 0..k], left_scratch);
            let right = self.right_block(call, task, &task.depth, right_scratch);
            right.multiply(self, [m, k, n], left, target, ahead);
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
                Self::Columns(right) => {
                    ahead.iter_mut().for_each(PrefetchRegion::fetch_all);
                    match (of.problem.m, of.problem.n) {
                        (1, 1) => dots::multiply_vectors(of.isa, k, [left.data, right.data], target),
                        _ => dots::multiply(of.isa, [m, k, n], left, right, target),
                    }
                }
            }
        }
    }
}

impl Product for BlockedMatmul {
    fn run(&self, factors: Factors<'_>, result: &mut [f32], epilogue: Option<Epilogue<'_>>) -> Result<(), Fault> {
        let (plan, Factors { first, second, packed, bias, alongside }) = (&self.plan, factors);
        let (left, right) = if self.problem.swapped { (second, first) } else { (first, second) };
        let (split_k, is_column) = (self.split_k(), self.problem.placement == Placement::Column);
        assert!(left.len() >= self.left_span);
        assert!(bias.is_none_or(|bias| bias.len() == split_k.width && !is_column));

        let mut shared_panels;
        let packed = match (packed, self.packed_len) {
            (Some(packed), Some(len)) if !self.problem.swapped => Some(&packed[..len]),
            (_, Some(len)) if plan.packs_first => {
                shared_panels = Workspace::new::<f32>(len)?;
                self.pack(right, shared_panels.slice());
                Some(&*shared_panels.slice())
            }
            _ => None,
        };
        assert!(packed.is_some() || right.len() >= self.right_span);

        let epilogue_follows_strips = split_k.partials == 1 && !is_column;
        let alongside = if plan.prefetch && epilogue_follows_strips { alongside } else { &[] };
        let call = MatmulArguments { left, right, packed, bias, alongside, left_scratch: self.left_scratch() };
        let scratch_len = call.left_scratch + self.right_scratch();
        split_k.run((plan.tasks, plan.work), result, epilogue, &|tasks, partials, feed| {
            let mut local = (scratch_len > 0).then(|| ThreadScratch::new::<f32>(scratch_len));
            let scratch = local.as_mut().map_or(&mut [][..], |local| local.slice(scratch_len));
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

    fn expect_packed(&mut self) {
        self.plan = MatmulPlan::new(&self.problem, self.widths, RightSource::Packed);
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
        // Only the op's second input is packed ahead of time.
        Some(Packing { len: self.packed_len.filter(|_| !self.problem.swapped)?, format })
    }

    fn pack(&self, right_data: &[f32], packed: &mut [f32]) {
        /// Packing an element, in multiply-adds.
        const COST: f64 = 16.0;

        assert!(right_data.len() >= self.right_span && self.packed_len == Some(packed.len()));
        let (&MatmulProblem { batch, k, n, ref right, .. }, block_depth) = (&self.problem, self.plan.block_depth);
        let (blocks, column_split) = (k.div_ceil(block_depth), AxisSplit::by_step(n, self.widths.tile_width));
        let packed = Disjoint::new(packed);
        for_each_range(batch * blocks * column_split.count, COST * (batch * k * n) as f64, &|tasks| {
            for task in tasks {
                let (columns, block) = (column_split.piece(task % column_split.count), task / column_split.count);
                let (matrix, start) = (block / blocks, block % blocks * block_depth);
                let depth = start..k.min(start + block_depth);
                let from = right.matrix(right_data, matrix).at(start, columns.start);
                let to = packed.as_ptr().wrapping_add(self.packed_offset(matrix, &depth, columns.start));
                let to = Panels::packed(to, depth.len(), self.widths.tile_width);
                // SAFETY: both lengths were checked above, and each task has its own panels.
                unsafe { pack(self.isa, from, depth.len(), columns.len(), to) };
            }
        });
    }
}
