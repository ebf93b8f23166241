//! Matrix multiplication, and the pieces of it that convolution is built from.
//!
//! Only the microkernels ([`tile`], [`dots`]) and [`pack`] are compiled for each instruction set. [`plan`] decides how
//! a [`problem`] is cut up, [`blocked`] carries that out, and [`split`] shares it among threads.

pub(crate) mod blocked;
pub(crate) mod dots;
pub(crate) mod pack;
mod pairs;
mod plain;
mod plan;
pub(crate) mod problem;
pub(crate) mod split;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod tile;
pub(crate) mod view;

use blocked::Blocked;
use pairs::Paired;
pub(crate) use plain::{is_plain, plain};
use problem::{Left, Placement, Problem, Strided};
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Matmul, Precision, ProductInputs};
use sintered_ir::{DType, Fault, Spec};

use crate::product::{Epilogue, Factors, PlanProduct, Product, require_unrounded_f32};
use crate::simd::Isa;

/// The tuned kernel for a matmul of `f32` matrices, unless it rounds them in a way that the processor does not help with.
pub(crate) fn select<'a>(isa: Isa, op: &Matmul, inputs: &'a [Spec]) -> Result<PlanProduct<'a>, NoKernel> {
    let unrounded = Precision { operands: DType::F32, ..op.precision };
    let pairs = op.precision.operands == DType::BF16 && isa.bf16_dots().is_some();
    require_unrounded_f32(if pairs { unrounded } else { op.precision }, inputs)?;
    Ok(Box::new(move |result| prepare(isa, pairs, ProductInputs::of(inputs), result)))
}

/// `[m, k, n]` of checked factors `[.., m, k]` and `[.., k, n]`.
fn sizes(a: &Spec, b: &Spec) -> [usize; 3] {
    [a.shape()[a.rank() - 2], a.shape()[a.rank() - 1], b.shape()[b.rank() - 1]]
}

/// With `pairs`, the processor multiplies pairs of `bf16`.
fn prepare(isa: Isa, pairs: bool, inputs: ProductInputs<&Spec>, result: &Spec) -> Box<dyn Product> {
    if result.numel() == 0 {
        return Box::new(Empty);
    }
    let ProductInputs { first: a, second: b, bias } = inputs;
    let [mut m, k, n] = sizes(a, b);
    let (mut left, mut right) = (Strided::of(a), Strided::of(b));
    // Matrices that follow each other and share their second factor are one taller matrix.
    while let (Some(&(len, stride)), Some((_, 0))) = (left.batch.last(), right.batch.last())
        && (m == 1 || stride == m * left.row)
    {
        (left.row, m) = (stride / m, m * len);
        left.batch.pop();
        right.batch.pop();
    }
    let batch = result.numel() / (m * n);
    if pairs && k > 0 {
        return Box::new(Paired::new(isa, [batch, m, k, n], left, right));
    }
    // A column-major matrix times a vector fills whole vectors only as the transposed product.
    let problem = if n == 1 && m > 1 && left.row == 1 && bias.is_none() {
        let (left, right) = (Left::Strided(right.transposed()), left.transposed());
        Problem { placement: Placement::Column, swapped: true, ..Problem::stacked([batch, 1, k, m], left, right) }
    } else {
        Problem::stacked([batch, m, k, n], Left::Strided(left), right)
    };
    Box::new(Blocked::new(isa, problem))
}

/// A product whose result has no elements.
pub(crate) struct Empty;

impl Product for Empty {
    fn run(&self, _: Factors<'_>, _: &mut [f32], _: Option<Epilogue<'_>>) -> Result<(), Fault> {
        Ok(())
    }

    fn slots(&self) -> usize {
        1
    }
}
