//! Which sparse ops can run as one, and how their inputs are combined.

use crate::graph::{Graph, Node, Operand};
use crate::op::Concat;
use crate::{Layout, Spec};

/// The position of the ids among the inputs of a sparse product, and of its gradient.
const IDS: usize = 1;

/// The most ops in one batch. Their results are all alive at once, so without a limit a loop over hundreds of lookups
/// would need memory for all of them, where it needed it for one.
const MAX_BATCHED_OPS: usize = 16;

/// Whether the rows of this sparse op can be interleaved with those of others.
pub(super) fn can_interleave(node: &Node) -> bool {
    // Ragged rows have a vector of ids, and padded ones a matrix.
    let has_padded_rows = matches!(node.inputs[IDS].spec.shape(), &[rows, _] if rows > 1);
    let is_row_major =
        |input: &Operand| input.numel() > 0 && input.spec.strides().first() >= input.spec.strides().last();
    has_padded_rows && node.inputs.iter().all(is_row_major)
}

/// Whether two sparse ops are the same op on inputs of the same shapes, and `count` such ops would fit into one.
pub(super) fn are_alike(first: &Node, other: &Node, count: usize) -> bool {
    let has_same_shape = |input: usize| first.inputs[input].spec.shape() == other.inputs[input].spec.shape();
    // A sparse op numbers its rows with an `i32`.
    let rows_fit = first.inputs[IDS].spec.shape()[0].saturating_mul(count) <= i32::MAX as usize;
    count <= MAX_BATCHED_OPS
        && rows_fit
        && first.op == other.op
        && first.inputs.len() == other.inputs.len()
        && (0..first.inputs.len()).all(has_same_shape)
}

/// Adds a node that interleaves one input of several ops. `n` matrices `[rows, width]` give one `[n · rows, width]`.
pub(super) fn interleave(graph: &mut Graph, ops: &[Node], input: usize) -> Operand {
    let mut parts = Vec::with_capacity(ops.len());
    for op in ops {
        parts.push(op.inputs[input].clone());
    }
    let (dtype, rows, width) = (parts[0].spec.dtype, parts[0].spec.shape()[0], parts[0].spec.shape()[1]);
    let matrix = |rows: usize, width: usize| Layout::contiguous(&[rows, width]).expect("all the parts are in memory");
    // Matrices side by side have the same elements in the same order as their interleaved rows.
    let side_by_side = Spec::new(dtype, matrix(rows, ops.len() * width));
    graph.push_single(Concat { axis: 1 }.into(), parts, &side_by_side).with_layout(matrix(ops.len() * rows, width))
}
