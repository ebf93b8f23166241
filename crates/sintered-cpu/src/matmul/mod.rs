//! Matrix multiplication, and the pieces of it that convolution, attention and recurrence are built from.
//!
//! | Module | Owns |
//! |---|---|
//! | [`problem`] | what is multiplied: sizes, strides, and where the factors come from |
//! | [`plan`] | the planner, which sizes the loops. Its note draws them, so start there. |
//! | [`tasks`] | cutting the product into tasks for the threads |
//! | [`blocked`] | running those loops |
//! | [`split`], [`epilogue_feed`] | running the tasks on threads, split-K, and handing finished blocks to a fused map |
//! | [`pack`], [`square`], [`microkernel`], [`dots`] | the inner routines, which are compiled for each instruction set |
//! | [`view`], [`prefetch`] | the unchecked views that those take |
//! | [`grouped`] | groups of rows whose sizes are known only during the call |
//! | [`tiny`] | batches of matrices that are too small for a register tile |
//! | [`pairs`] | `bf16` dot-product instructions |
//! | [`wide`] | `f64` and `i64` |

pub(crate) mod blocked;
pub(crate) mod dots;
pub(crate) mod epilogue_feed;
pub(crate) mod grouped;
pub(crate) mod microkernel;
pub(crate) mod pack;
mod pairs;
mod plan;
pub(crate) mod prefetch;
pub(crate) mod problem;
pub(crate) mod split;
pub(crate) mod square;
mod tasks;
#[cfg(test)]
pub(crate) mod tests;
mod tiny;
pub(crate) mod view;
pub(crate) mod wide;

use blocked::BlockedMatmul;
use pairs::Bf16Matmul;
use problem::{LeftFactor, MatmulProblem, Placement, StridedProduct};
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{Matmul, Precision, ProductInputs};
use sintered_ir::{DType, Fault, Spec};
use tiny::TinyMatmul;

use crate::kernel::{ONLY_F32, OTHER_DTYPE, Selection, accept};
use crate::product::{Epilogue, Factors, PlanProduct, Product, require_unrounded_f32};
use crate::simd::Isa;

/// The kernel for a matmul whose result is not `f32`, if there is one. Such a kernel takes no epilogue.
pub(crate) fn select_other_dtype<'a>(isa: Isa, op: &Matmul, inputs: &'a [Spec]) -> Selection<'a> {
    let dtype = ProductInputs::of(inputs).first.dtype;
    match dtype {
        _ if op.precision != Precision::of(dtype) => Err(OTHER_DTYPE),
        DType::F64 | DType::I64 => accept(move || wide::prepare(isa, inputs)),
        DType::BF16 => pairs::select_stored(isa, inputs),
        _ => Err(NoKernel(ONLY_F32)),
    }
}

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
    let product = StridedProduct::of(inputs.first, inputs.second);
    let [batch, _, k, _] = product.sizes;
    if pairs && k > 0 {
        return Box::new(Bf16Matmul::new(isa, product.sizes, product.left, product.right));
    }
    let swapped = product.is_better_transposed() && inputs.bias.is_none();
    if let Some(tiny) = TinyMatmul::new(isa, &product).filter(|_| batch > 1 || !swapped) {
        return Box::new(tiny);
    }
    let StridedProduct { sizes, left, right } = if swapped { product.transposed() } else { product };
    let placement = if swapped { Placement::Column } else { Placement::Stacked };
    let problem =
        MatmulProblem { placement, swapped, ..MatmulProblem::stacked(sizes, LeftFactor::Strided(left), right) };
    Box::new(BlockedMatmul::new(isa, problem))
}

/// A product whose result has no elements.
pub(crate) struct EmptyProduct;

impl Product for EmptyProduct {
    fn run(&self, _: Factors<'_>, _: &mut [f32], _: Option<Epilogue<'_>>) -> Result<(), Fault> {
        Ok(())
    }
}
