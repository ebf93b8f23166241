//! Matmul of 64-bit elements: `f64`, and `i64`, which wraps and to which the other integers are widened.
//!
//! It has the loops that [`super::plan`] draws, without the epilogues, the gathered factors and the prefetching. [`plan`]
//! sizes them, [`microkernel`] has the inner routines, and [`lanes`] their vectors.

mod lanes;
mod microkernel;
mod plan;

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use lanes::{Element, Lanes, Pairs};
use microkernel::{STREAMS, Tile, store_elements};
use plan::{Method, THIN, WidePlan};
use sintered_ir::op::{Matmul, Precision, ProductInputs};
use sintered_ir::{DType, Fault, Spec};

use super::problem::{StridedBatch, StridedProduct};
use super::view::{MatrixView, ResultView, TILE_ROWS};
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::partition::{SlotTree, for_each_range, subranges};
use crate::pool::Disjoint;
use crate::scratch::{ThreadScratch, Workspace};
use crate::simd::{DetectedIsa, Isa};

/// Whether a matmul is all `f64` or all `i64`, and so is for [`prepare_wide`].
pub(crate) fn is_wide(op: &Matmul, inputs: &[Spec]) -> bool {
    let dtype = ProductInputs::of(inputs).first.dtype;
    matches!(dtype, DType::F64 | DType::I64) && op.precision == Precision::of(dtype)
}

pub(crate) fn prepare_wide(isa: Isa, inputs: &[Spec]) -> Box<dyn Kernel> {
    let inputs = ProductInputs::of(inputs);
    match (isa.0, inputs.first.dtype) {
        #[cfg(target_arch = "x86_64")]
        (DetectedIsa::Avx512(set), DType::F64) => WideMatmul::<f64, _>::boxed(set, inputs),
        #[cfg(target_arch = "x86_64")]
        (DetectedIsa::Avx512(set), _) => WideMatmul::<i64, _>::boxed(set, inputs),
        #[cfg(target_arch = "x86_64")]
        (DetectedIsa::Avx2(set), DType::F64) => WideMatmul::<f64, _>::boxed(set, inputs),
        #[cfg(target_arch = "aarch64")]
        (DetectedIsa::Neon(set), DType::F64) => WideMatmul::<f64, _>::boxed(set, inputs),
        (_, DType::F64) => WideMatmul::<f64, _>::boxed(Pairs, inputs),
        _ => WideMatmul::<i64, _>::boxed(Pairs, inputs),
    }
}

struct WideMatmul<T, L> {
    lanes: L,
    sizes: [usize; 4],
    left: StridedBatch,
    right: StridedBatch,
    /// Whether the op's first input is the right factor.
    swapped: bool,
    plan: WidePlan,
    element: PhantomData<T>,
}

/// `target = left · right + addend`, for a task's rows and columns and one block along `k`.
#[derive(Clone, Copy)]
struct Block<T> {
    sizes: [usize; 3],
    left: MatrixView<T>,
    right: MatrixView<T>,
    target: ResultView<T>,
}

impl<T: Element, L: Lanes<T>> WideMatmul<T, L> {
    const TILE_WIDTH: usize = L::COUNT * L::TILE_VECTORS;

    fn boxed(lanes: L, inputs: ProductInputs<&Spec>) -> Box<dyn Kernel> {
        let product = StridedProduct::of(inputs.first, inputs.second);
        let swapped = product.is_better_transposed() && inputs.bias.is_none();
        let StridedProduct { sizes, left, right } = if swapped { product.transposed() } else { product };
        let plan = WidePlan::new(sizes, &left, &right, Self::TILE_WIDTH);
        Box::new(Self { lanes, sizes, left, right, swapped, plan, element: PhantomData })
    }

    /// Enough for a packed block of the right factor, and for the copied rows or columns beside it.
    fn scratch_len(&self) -> usize {
        let panels = if self.plan.method == Method::PackedTiles { self.plan.columns.piece_len } else { 1 };
        self.plan.block_depth * (panels.next_multiple_of(Self::TILE_WIDTH) + TILE_ROWS.max(THIN))
    }

    /// # Safety
    /// The factors and the bias must have their specs, and `partials` hold every partial result, with these tasks'
    /// rectangles left to this call.
    unsafe fn run_tasks(&self, tasks: Range<usize>, [left, right]: [&[T]; 2], bias: Option<&[T]>, partials: *mut T) {
        let ([batch, m, _, n], plan) = (self.sizes, &self.plan);
        let mut scratch = ThreadScratch::new::<T>(self.scratch_len());
        let scratch = scratch.slice(self.scratch_len());
        let is_whole_matrices = plan.tasks(batch) == batch;
        for mut task in tasks {
            let mut next_digit = |base: usize| {
                let digit = if is_whole_matrices { 0 } else { task % base };
                task = if is_whole_matrices { task } else { task / base };
                digit
            };
            let columns = plan.columns.piece(next_digit(plan.columns.count));
            let rows = plan.rows.piece(next_digit(plan.rows.count));
            let (partial, matrix) = (next_digit(plan.depth.count), task);
            let target = ResultView::new(partials, n).at((partial * batch + matrix) * m, 0);
            let mut target = target.biased(bias.filter(|_| partial == 0)).at(rows.start, columns.start);
            for depth in subranges(plan.depth.piece(partial), plan.block_depth) {
                let block = Block {
                    sizes: [rows.len(), depth.len(), columns.len()],
                    left: self.left.matrix(left, matrix).at(rows.start, depth.start),
                    right: self.right.matrix(right, matrix).at(depth.start, columns.start),
                    target,
                };
                // SAFETY: the block lies in the factors and in the task's rectangle.
                unsafe {
                    match plan.method {
                        Method::Scalars => by_scalars(block),
                        Method::PackedTiles | Method::TilesInPlace => self.by_tiles(block, scratch),
                        Method::DotsByRows | Method::DotsByColumns => self.by_dots(block, scratch),
                    }
                }
                target = target.accumulating(true);
            }
        }
    }

    /// # Safety
    /// The views must be valid at the block's sizes, and nothing else may use the target.
    unsafe fn by_tiles(&self, Block { sizes: [m, k, n], left, right, target }: Block<T>, scratch: &mut [T]) {
        let (copied_rows, panels) = scratch.split_at_mut(TILE_ROWS * k);
        let in_place = match self.plan.method {
            Method::TilesInPlace if n.is_multiple_of(L::COUNT) => n,
            Method::TilesInPlace => n - n % Self::TILE_WIDTH,
            _ => 0,
        };
        let panel_start = |column: usize| (column - in_place) * k;
        // SAFETY: each copy and each tile is cut to the block.
        unsafe {
            for column in (in_place..n).step_by(Self::TILE_WIDTH) {
                let (panel, len) = (&mut panels[panel_start(column)..], Self::TILE_WIDTH.min(n - column));
                self.copy(right.at(0, column), [k, len], panel, Self::TILE_WIDTH);
            }
            for rows in subranges(0..m, TILE_ROWS) {
                let mut left = left.at(rows.start, 0);
                // Columns that lie far apart would evict each other from the L1 cache between two panels.
                if left.column > 1 && n > 2 * Self::TILE_WIDTH {
                    self.copy(left.transposed(), [k, rows.len()], copied_rows, TILE_ROWS);
                    left = MatrixView::row_major(copied_rows.as_ptr(), TILE_ROWS).transposed();
                }
                for columns in subranges(0..n, Self::TILE_WIDTH) {
                    let right = match columns.start < in_place {
                        true => right.at(0, columns.start),
                        false => MatrixView::row_major(panels[panel_start(columns.start)..].as_ptr(), Self::TILE_WIDTH),
                    };
                    let (sizes, target) = ([rows.len(), k, columns.len()], target.at(rows.start, columns.start));
                    microkernel::multiply(self.lanes, &Tile { sizes, left, right, target });
                }
            }
        }
    }

    /// # Safety
    /// As for [`WideMatmul::by_tiles`].
    unsafe fn by_dots(&self, Block { sizes: [m, k, n], left, right, target }: Block<T>, scratch: &mut [T]) {
        let is_by_rows = self.plan.method == Method::DotsByRows;
        let right = right.transposed();
        let (long, mut short, many, few) = if is_by_rows { (left, right, m, n) } else { (right, left, n, m) };
        // SAFETY: these are rows and columns of the block, and the long factor's are contiguous.
        unsafe {
            if short.column != 1 {
                self.copy(short, [few, k], scratch, k);
                short = MatrixView::row_major(scratch.as_ptr(), k);
            }
            for streams in subranges(0..many, STREAMS) {
                let rows = from_fn(|i| long.at((streams.start + i).min(many - 1), 0).data);
                for j in 0..few {
                    let sums = microkernel::dots(self.lanes, rows, short.at(j, 0).data, k);
                    for (i, sum) in streams.clone().zip(sums) {
                        store_elements(&[sum], if is_by_rows { target.at(i, j) } else { target.at(j, i) });
                    }
                }
            }
        }
    }

    /// Copies a block into rows of `stride`. The rest of each row keeps what it held, whose products are dropped.
    ///
    /// # Safety
    /// `from` must be valid at this size.
    unsafe fn copy(&self, from: MatrixView<T>, [rows, columns]: [usize; 2], to: &mut [T], stride: usize) {
        /// The columns of a transposed block that are read side by side.
        const STRIP: usize = 4;

        assert!(columns <= stride && rows * stride <= to.len());
        let to = to.as_mut_ptr();
        // SAFETY: the caller's promise, and the room in `to` has just been checked.
        self.lanes.within(
            #[inline(always)]
            || unsafe {
                let mut done = 0;
                if from.column == 1 && columns == Self::TILE_WIDTH {
                    (0..rows).for_each(|i| {
                        to.add(i * stride).copy_from_nonoverlapping(from.at(i, 0).data, Self::TILE_WIDTH)
                    });
                    return;
                }
                if from.column == 1 && columns == TILE_ROWS {
                    (0..rows).for_each(|i| to.add(i * stride).copy_from_nonoverlapping(from.at(i, 0).data, TILE_ROWS));
                    return;
                }
                while done + STRIP <= columns {
                    for i in 0..rows {
                        to.add(i * stride + done).cast::<[T; STRIP]>().write(from_fn(|j| *from.at(i, done + j).data));
                    }
                    done += STRIP;
                }
                for j in done..columns {
                    (0..rows).for_each(|i| *to.add(i * stride + j) = *from.at(i, j).data);
                }
            },
        );
    }
}

/// # Safety
/// As for [`WideMatmul::by_tiles`].
unsafe fn by_scalars<T: Element>(Block { sizes: [m, k, n], left, right, target }: Block<T>) {
    for i in 0..m {
        for j in 0..n {
            // SAFETY: the caller's promise.
            unsafe {
                let term = |p: usize| (*left.at(i, p).data).times(*right.at(p, j).data);
                store_elements(&[(1..k).fold(term(0), |sum, p| sum.plus(term(p)))], target.at(i, j));
            }
        }
    }
}

/// Adds up the partial results of the pieces of `k`, in a fixed order.
fn add_partials<T: Element>(partials: &mut [T], result: &mut [T]) {
    let (slots, len) = (partials.len() / result.len(), result.len());
    let (partials, result) = (Disjoint::new(partials), Disjoint::new(result));
    // SAFETY: the tree gives each call its own elements of the slots, and never the same slot twice.
    let part = |slot: usize, at: &Range<usize>| unsafe { partials.slice(slot * len + at.start..slot * len + at.end) };
    let add = |[into, from]: [usize; 2], at: Range<usize>| {
        part(into, &at).iter_mut().zip(&*part(from, &at)).for_each(|(sum, &term)| *sum = sum.plus(term));
    };
    // SAFETY: the tree finishes each element once.
    let finish = |at: Range<usize>| unsafe { result.slice(at.clone()) }.copy_from_slice(part(0, &at));
    SlotTree { slots, lowest_group: 1, len, cost: 24.0 }.merge(&add, &finish);
}

impl<T: Element, L: Lanes<T>> Kernel for WideMatmul<T, L> {
    fn run(&self, inputs: Inputs<'_>, mut outputs: Outputs<'_, '_>) -> Result<(), Fault> {
        let ProductInputs { first, second, bias } = ProductInputs::of(inputs);
        let factors = if self.swapped { [second, first] } else { [first, second] }.map(Input::get::<T>);
        let (bias, result, plan) = (bias.map(Input::get::<T>), outputs.take::<T>(0), &self.plan);
        let fill = |partials: &mut [T]| {
            let partials = Disjoint::new(partials);
            // SAFETY: the arguments span their specs, and no two tasks have the same rectangle of a partial result.
            let run = |tasks| unsafe { self.run_tasks(tasks, factors, bias, partials.as_ptr()) };
            for_each_range(plan.tasks(self.sizes[0]), plan.work, &run);
        };
        if plan.depth.count == 1 {
            fill(result);
        } else {
            let mut partials = Workspace::new::<T>(plan.depth.count * result.len())?;
            fill(partials.slice());
            add_partials(partials.slice(), result);
        }
        Ok(())
    }
}
