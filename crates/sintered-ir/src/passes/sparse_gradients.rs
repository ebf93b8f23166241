//! Fuses the gradient of a sparse layer's table with the map that feeds it, such as the derivative of an activation.
//!
//! The kernel adds each element of `g` to the table's gradient as soon as the map has computed it, so `g` is never
//! stored. The terms of a sum may be grouped differently.
//!
//! ```text
//! g, db = map(dy, h)                       =>       dtable, db = map+sparse_matmul_grad(dy, h, ids)
//! dtable = sparse_matmul_grad(g, ids)
//! ```

use super::fuser::{self, Fuser};
use super::target::Target;
use crate::graph::{Destination, Graph, Node};
use crate::op::{FusedSparseGrad, Op};

pub(super) fn fuse_sparse_gradients(graph: Graph, target: &Target<'_>) -> Graph {
    let is_state = graph.output_flags(Destination::is_state);
    fuser::fuse(graph, &|fuser, node| match with_its_map(fuser, &node, &is_state) {
        Some((position, fused)) if target.supports(&fused) => fuser.replace(position, fused),
        _ => fuser.append(node),
    })
}

/// If `node` is a sparse gradient that can merge with the map that feeds it, the position of that map and the result.
fn with_its_map(fuser: &Fuser, node: &Node, is_state: &[bool]) -> Option<(usize, Node)> {
    let (Op::SparseMatmulGrad(product), [g, sparse @ ..]) = (&node.op, &node.inputs[..]) else { return None };
    let placed = fuser.producer(g.value)?;
    let producer = placed.node;
    let Op::Map(map) = &producer.op else { return None };
    let output = producer.output_index(g.value)?;

    let is_only_reader = !fuser.is_used_elsewhere(g.value) && fuser.graph.covers(g);
    let can_merge = fuser.can_merge(placed, &node.inputs) && !producer.writes_any(sparse) && !producer.can_fail;
    // State that a map stores may be updated in place, which the fused kernel cannot do.
    let stores_state = |index: usize| map.folds[index].is_none() && is_state[producer.outputs[index].value];
    if !is_only_reader || !can_merge || (0..producer.outputs.len()).any(stores_state) {
        return None;
    }

    let gradient = Box::new([producer.outputs[output].spec.clone(), g.spec.clone()]);
    let op = FusedSparseGrad { map: map.clone(), output, gradient, product: product.clone() };
    let (mut inputs, mut outputs) = (producer.inputs.clone(), producer.outputs.clone());
    inputs.extend_from_slice(sparse);
    outputs[output] = node.outputs[0].clone();
    Some((placed.position, Node::new(op, inputs, outputs)))
}
