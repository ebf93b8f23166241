//! Matrix multiplication, and the pieces of it that convolution, attention and recurrence are built from.
//!
//! | Module | Owns |
//! |---|---|
//! | [`problem`] | what is multiplied: sizes, strides, and where the factors come from |
//! | [`plan`] | the planner, which sizes the loops. Its note draws them, so start there. |
//! | [`tasks`] | cutting the product into tasks for the threads |
//! | [`blocked`] | running those loops |
//! | [`split`], [`epilogue_feed`] | running the tasks on threads, split-K, and handing finished blocks to a fused map |
//! | [`pack`], [`microkernel`], [`dots`] | the inner routines, which are compiled for each instruction set |
//! | [`view`], [`prefetch`] | the unchecked views that those take |
//! | [`grouped`] | groups of rows whose sizes are known only during the call |
//! | [`pairs`], [`mod@plain`] | `bf16` dot-product instructions, and `f64` and `i64` |

pub(crate) mod blocked;
pub(crate) mod dots;
pub(crate) mod epilogue_feed;
pub(crate) mod grouped;
pub(crate) mod microkernel;
pub(crate) mod pack;
mod pairs;
mod plain;
mod plan;
pub(crate) mod prefetch;
pub(crate) mod problem;
pub(crate) mod split;
mod tasks;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod view;

use blocked::BlockedMatmul;
use pairs::Bf16Matmul;
pub(crate) use plain::{is_plain, plain};
use problem::{LeftFactor, MatmulProblem, Placement, StridedBatch, sizes};
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Matmul, Precision, ProductInputs};
use sintered_ir::{DType, Fault, Spec};

use crate::product::{Epilogue, Factors, PlanProduct, Product, require_unrounded_f32};
use crate::simd::Isa;

/// The tuned kernel for a matmul of `f32` matrices, unless it rounds them in a way that the processor does not help
/// with.
pub(crate) fn select<'a>(isa: Isa, op: &Matmul, inputs: &'a [Spec]) -> Result<PlanProduct<'a>, NoKernel> {
    let unrounded = Precision { operands: DType::F32, ..op.precision };
    let pairs = op.precision.operands == DType::BF16 && isa.bf16_dots().is_some();
    require_unrounded_f32(if pairs { unrounded } else { op.precision }, inputs)?;
    Ok(Box::new(move |result| prepare(isa, pairs, ProductInputs::of(inputs), result)))
}

/// With `pairs`, the processor multiplies pairs of `bf16`.
fn prepare(isa: Isa, pairs: bool, inputs: ProductInputs<&Spec>, result: &Spec) -> Box<dyn Product> {
    if result.numel() == 0 {
        return Box::new(EmptyProduct);
    }
    let ProductInputs { first: a, second: b, bias } = inputs;
    let [mut m, k, n] = sizes(a, b);
    let (mut left, mut right) = (StridedBatch::of(a), StridedBatch::of(b));
    // Matrices that follow each other and share their second factor are one taller matrix.
    while let (Some(&(len, stride)), Some((_, 0))) = (left.batch.last(), right.batch.last())
        && (m == 1 || stride == m * left.row_stride)
    {
        (left.row_stride, m) = (stride / m, m * len);
        left.batch.pop();
        right.batch.pop();
    }
    let batch = result.numel() / (m * n);
    if pairs && k > 0 {
        return Box::new(Bf16Matmul::new(isa, [batch, m, k, n], left, right));
    }
    // A column-major matrix times a vector fills whole vectors only as the transposed product.
    let is_matrix_times_vector = n == 1 && m > 1;
    let problem = if is_matrix_times_vector && left.has_contiguous_columns() && bias.is_none() {
        let (left, right) = (LeftFactor::Strided(right.transposed()), left.transposed());
        MatmulProblem {
            placement: Placement::Column,
            swapped: true,
            ..MatmulProblem::stacked([batch, 1, k, m], left, right)
        }
    } else {
        MatmulProblem::stacked([batch, m, k, n], LeftFactor::Strided(left), right)
    };
    Box::new(BlockedMatmul::new(isa, problem))
}

/// A product whose result has no elements.
pub(crate) struct EmptyProduct;

impl Product for EmptyProduct {
    fn run(&self, _: Factors<'_>, _: &mut [f32], _: Option<Epilogue<'_>>) -> Result<(), Fault> {
        Ok(())
    }
}
