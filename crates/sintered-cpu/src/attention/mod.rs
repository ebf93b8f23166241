//! Attention and its gradient, a block of scores at a time. No more of the score matrix ever exists, and blocks
//! that a causal mask or a key length hides are skipped. This is FlashAttention (Dao, Fu, Ermon, Rudra and Ré, 2022,
//! "FlashAttention: Fast and Memory-Efficient Exact Attention with IO-Awareness").
//!
//! The products are [`crate::matmul`]'s micro-kernels, and [`head`] turns each row of scores into weights.
//! [`doubles`] does the same for `f64`.

mod backward;
mod decoding;
mod doubles;
mod forward;
mod head;
mod problem;
#[cfg(test)]
mod tests;

use problem::{AttentionProblem, HeadStrides};
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{
    Attention, AttentionGrad, AttentionGradInputs, AttentionGradOutputs, AttentionInputs, AttentionOutputs,
};
use sintered_ir::{DType, Spec};

use crate::kernel::{Selection, accept, require_elements, require_f32};
use crate::simd::Isa;

/// Wider heads are decomposed, since their blocks would not fit any cache.
const MAX_FEATURES: usize = 2048;

/// What both directions ask of a call.
fn check(op: &Attention, AttentionInputs { q, v, .. }: AttentionInputs<&Spec>) -> Result<(), NoKernel> {
    if q.dtype != DType::F64 {
        require_f32(q)?;
    }
    NoKernel::unless(!op.precision.is_mixed(), "the CPU kernel does not round its factors")?;
    require_elements(q)?;
    require_elements(v)?;
    NoKernel::unless(q.shape()[3].max(v.shape()[3]) <= MAX_FEATURES, "a head has more than 2048 features")
}

pub(crate) fn select_forward<'a>(
    isa: Isa,
    op: &'a Attention,
    inputs: &'a [Spec],
    outputs: &'a [Spec],
) -> Selection<'a> {
    let (inputs, result) = (op.inputs(inputs), AttentionOutputs::of(outputs).result);
    check(op, inputs)?;
    accept(move || {
        let (problem, result) = (AttentionProblem::new(isa, op, inputs), HeadStrides::of(result));
        match inputs.q.dtype {
            DType::F64 => Box::new(doubles::DoubleForward { problem, result }),
            _ => Box::new(forward::AttentionForward { problem, result }),
        }
    })
}

pub(crate) fn select_backward<'a>(
    isa: Isa,
    op: &'a AttentionGrad,
    inputs: &'a [Spec],
    outputs: &'a [Spec],
) -> Selection<'a> {
    let AttentionGradOutputs { dq, dk, dv } = AttentionGradOutputs::of(outputs);
    let AttentionGradInputs { gradient, outputs, forward } = op.inputs(inputs);
    check(&op.attention, forward)?;
    accept(move || {
        let (op, problem) = (op.clone(), AttentionProblem::new(isa, &op.attention, forward));
        let [gradient, result] = [gradient, outputs.result].map(HeadStrides::of);
        let gradients = [dq, dk, dv].map(HeadStrides::of);
        match forward.q.dtype {
            DType::F64 => Box::new(doubles::DoubleBackward { op, problem, gradient, result, gradients }),
            _ => Box::new(backward::AttentionBackward { op, problem, gradient, result, gradients }),
        }
    })
}
