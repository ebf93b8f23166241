//! Matmul of 64-bit elements: `f64`, and `i64`, which wraps and to which the other integers are widened.
//!
//! It has the loops that [`super::plan`] draws, without the epilogues, the gathered factors and the prefetching. [`plan`]
//! sizes them, [`block`] multiplies one block,
//! [`microkernel`] has the inner routines, and [`lanes`] their vectors.

#[macro_use]
mod lanes;
mod block;
mod microkernel;
mod plan;

use std::marker::PhantomData;
use std::ops::Range;

use block::SCRATCH_LEN;
pub(crate) use block::{BLOCK_COLUMNS, BLOCK_DEPTH, Block, BlockMultiplier};
use lanes::{Element, Lanes, Pairs};
use plan::WidePlan;
use sintered_ir::op::ProductInputs;
use sintered_ir::{DType, Fault, Spec};

use super::problem::{StridedBatch, StridedProduct};
use super::view::ResultView;
use crate::kernel::{Input, Inputs, Kernel, Outputs};
use crate::partition::{SlotTree, for_each_range, subranges};
use crate::pool::Disjoint;
use crate::scratch::{ThreadScratch, Workspace};
use crate::simd::Isa;

/// The kernel for factors that are `f64` or `i64`.
pub(super) fn prepare(isa: Isa, inputs: &[Spec]) -> Box<dyn Kernel> {
    let ProductInputs { first, second, bias } = ProductInputs::of(inputs);
    prepare_strided(isa, first.dtype, StridedProduct::of(first, second), bias.is_some())
}

pub(super) fn prepare_strided(isa: Isa, dtype: DType, product: StridedProduct, has_bias: bool) -> Box<dyn Kernel> {
    match (isa.0, dtype) {
        (_, DType::F64) => with_f64_lanes!(isa, |lanes| WideMatmul::<f64, _>::boxed(lanes, product, has_bias)),
        #[cfg(target_arch = "x86_64")]
        (crate::simd::DetectedIsa::Avx512(set), _) => WideMatmul::<i64, _>::boxed(set, product, has_bias),
        _ => WideMatmul::<i64, _>::boxed(Pairs, product, has_bias),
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

impl<T: Element, L: Lanes<T>> WideMatmul<T, L> {
    fn boxed(lanes: L, product: StridedProduct, has_bias: bool) -> Box<dyn Kernel> {
        let swapped = product.is_better_transposed() && !has_bias;
        let StridedProduct { sizes, left, right } = if swapped { product.transposed() } else { product };
        let plan = WidePlan::new(sizes, &left, &right, L::TILE_WIDTH);
        Box::new(Self { lanes, sizes, left, right, swapped, plan, element: PhantomData })
    }

    /// # Safety
    /// The factors and the bias must have their specs, and `partials` hold every partial result, with these tasks'
    /// rectangles left to this call.
    unsafe fn run_tasks(&self, tasks: Range<usize>, [left, right]: [&[T]; 2], bias: Option<&[T]>, partials: *mut T) {
        let ([batch, m, _, n], plan) = (self.sizes, &self.plan);
        let mut scratch = ThreadScratch::new::<T>(SCRATCH_LEN);
        let scratch = scratch.slice(SCRATCH_LEN);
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
                unsafe { block.multiply(self.lanes, plan.method, scratch) };
                target = target.accumulating(true);
            }
        }
    }
}

/// Adds up the partial results of the pieces of `k`, in a fixed order.
pub(crate) fn add_partials<T: Element>(partials: &mut [T], result: &mut [T]) {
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
