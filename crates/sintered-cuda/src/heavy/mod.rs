//! The ops that have a decomposition, which runs wherever [`select`] gives `None`: for `f64`, for empty tensors, and
//! beyond the limits that each module states.

mod attention;
mod conv;
mod narrow;
mod norm;
mod pooling;
mod recurrent;
mod rows;
mod sparse;
#[cfg(test)]
mod tests;
mod tiles;

use std::fmt::Display;

use sintered_ir::DType;
use sintered_ir::op::Op;

use crate::recipe::{Array, Launch, Ptr, Recipe, THREADS};

/// Adds the commands of a checked op.
pub fn select(recipe: &mut Recipe, op: &Op, inputs: &[Array], outputs: &[Array]) -> Option<()> {
    if inputs.iter().chain(outputs).any(|array| array.numel() == 0 || array.dtype == DType::F64) {
        return None;
    }
    #[cfg(test)]
    tests::pose(recipe);
    match op {
        Op::Softmax(_) | Op::SoftmaxGrad(_) | Op::CrossEntropy(_) | Op::CrossEntropyGrad(_) => {
            rows::softmax(recipe, op, inputs, outputs)
        }
        Op::Norm(op) => norm::forward(recipe, op, inputs, outputs),
        Op::NormGrad(op) => norm::backward(recipe, &op.norm, inputs, outputs),
        Op::MaxPool(_) | Op::MaxPoolGrad(_) | Op::AvgPool(_) | Op::AvgPoolGrad(_) => {
            pooling::select(recipe, op, inputs, outputs)
        }
        Op::Conv(_) | Op::ConvInputGrad(_) | Op::ConvWeightGrad(_) => conv::select(recipe, op, inputs, &outputs[0]),
        Op::NarrowMatmul(op) => narrow::matmul(recipe, op, inputs, &outputs[0]),
        Op::Attention(op) => attention::forward(recipe, op, inputs, outputs),
        Op::AttentionGrad(op) => attention::backward(recipe, &op.attention, inputs, outputs),
        Op::Recurrent(op) => recurrent::forward(recipe, op, inputs, outputs),
        Op::RecurrentGrad(op) => recurrent::backward(recipe, &op.layer, inputs, outputs),
        Op::SparseMatmul(op) => sparse::matmul(recipe, op.0, inputs, &outputs[0]),
        Op::SparseMatmulGrad(op) => sparse::gradient(recipe, op.sparsity, inputs, &outputs[0]),
        Op::Fused(op) => sparse::matmul_and_map(recipe, op, inputs, outputs),
        Op::FusedSparseGrad(op) => sparse::map_and_gradient(recipe, op, inputs, outputs),
        Op::SparseDots(op) => sparse::dots(recipe, op.0, inputs, &outputs[0]),
        _ => None,
    }
}

/// A whole source whose elements are `T`: `runs.cuh`, and then `parts`.
fn source(dtype: DType, parts: &[&str], defines: &[(&str, &dyn Display)]) -> String {
    let defines = [&[("T", &dtype as &dyn Display)], defines].concat();
    crate::recipe::source(include_str!("runs.cuh"), &defines) + &parts.concat()
}

/// How many runs `in_runs` cuts a line into.
fn runs(width: usize) -> usize {
    if width.is_multiple_of(4) { width / 4 } else { width }
}

/// Sizes as a kernel's `int`s, if each leaves room for the sum of a few.
fn ints<const N: usize>(sizes: [usize; N]) -> Option<[i32; N]> {
    sizes.iter().all(|&size| size < 1 << 29).then(|| sizes.map(|size| size as i32))
}

/// Adds up `count` consecutive `f32` copies of `outputs`, which are one or two dense arrays of one dtype.
fn add_parts(recipe: &mut Recipe, parts: Ptr, count: usize, outputs: &[Array]) {
    let len: usize = outputs.iter().map(|output| output.numel()).sum();
    // Short outputs have many parts, and fill the device only if threads share those.
    let sharing = (recipe.hardware.multiprocessors * 1024 / len).min(count / 4).clamp(1, 32).next_power_of_two();
    let launch = Launch::new(source(outputs[0].dtype, &[include_str!("parts.cu")], &[]), "add_parts");
    let launch = launch.block([THREADS / sharing, sharing, 1]).grid([len.div_ceil(THREADS / sharing), 1, 1]);
    let launch = launch.arg(parts).arg(outputs[0].ptr).arg(outputs.get(1).map(|second| second.ptr));
    recipe.launch(launch.arg(len).arg(count as i32).arg(outputs[0].numel()));
}
