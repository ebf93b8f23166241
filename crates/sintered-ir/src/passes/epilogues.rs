//! Epilogue fusion: runs a map inside the matmul, convolution or sparse product that feeds it.
//!
//! The kernel hands each finished block of the product to the map while that block is in cache. The map may be an
//! activation, its derivative, the statistics of a norm, or an optimiser's update.
//!
//! ```text
//! p = matmul(x, w)              =>       y = matmul+map(x, w) { relu }
//! y = map { relu(p) }
//! ```
//!
//! The product's own result stays an output if another node reads it. The back end can refuse any fusion that it has no
//! kernel for, or that would be slower. The terms of a sum in the map may be grouped differently.

use super::fuser::{self, Fuser, Placed};
use super::loop_nest::{LoopBuilder, LoopNest, LoopOutput};
use super::target::Target;
use crate::graph::{Destination, Graph, Node};
use crate::op::{Fused, Op};

pub(super) fn fuse_epilogues(graph: Graph, target: &Target<'_>) -> Graph {
    let is_state = graph.output_flags(Destination::is_state);
    fuser::fuse(graph, &|fuser, node| {
        // The latest product is tried first, because the map's other inputs exist by then.
        let mut tried_from = usize::MAX;
        while let Some(product) = last_product_before(fuser, &node, tried_from) {
            tried_from = product.position;
            if let Some(fused) = with_epilogue(fuser, product, &node, &is_state)
                && target.supports(&fused)
            {
                return fuser.replace(tried_from, fused);
            }
        }
        fuser.append(node);
    })
}

/// The last product before position `end` that feeds `node` and has no epilogue yet.
fn last_product_before<'a>(fuser: &'a Fuser, node: &Node, end: usize) -> Option<Placed<'a>> {
    let mut last: Option<Placed<'a>> = None;
    for input in &node.inputs {
        let Some(producer) = fuser.producer(input.value) else { continue };
        let takes_epilogue = match &producer.node.op {
            Op::Fused(fused) => fused.epilogue.is_none(),
            op => op.takes_epilogue(),
        };
        if takes_epilogue && producer.position < end && last.is_none_or(|last| last.position < producer.position) {
            last = Some(producer);
        }
    }
    last
}

/// `product` with `node` as its epilogue, if that is a map that reads each element of the result just once.
fn with_epilogue(fuser: &Fuser, product: Placed<'_>, node: &Node, is_state: &[bool]) -> Option<Node> {
    let result = &product.node.outputs[0];
    if !fuser.can_merge(product, &node.inputs) {
        return None;
    }
    let map = LoopNest::of(node)?;
    let map = map.reshaped(&map.input_of(result.value)?.spec, &result.spec)?;
    let reads_other_elements = map.inputs.iter().any(|input| input.value == result.value && input != result);
    if reads_other_elements || map.needs_64_bits() {
        return None;
    }

    // The kernel accumulates the product in the first output, and the epilogue then overwrites it. That can be an
    // output of the map, if nothing else needs the product. It cannot be state, whose old value is still to be read.
    let can_accumulate = |output: &LoopOutput| {
        output.is_elementwise() && output.operand.spec == result.spec && !is_state[output.operand.value]
    };
    let accumulator =
        if fuser.is_used_elsewhere(result.value) { None } else { map.outputs.iter().position(can_accumulate) };

    // The epilogue's first input is the product.
    let mut builder = LoopBuilder::default();
    let element = builder.read(result);
    let (mut results, mut outputs) = (builder.append(&map), map.outputs);
    match accumulator {
        Some(index) => {
            results.swap(0, index);
            outputs.swap(0, index);
        }
        None => builder.write(element, LoopOutput { operand: result.clone(), reduction: None }),
    }
    for (index, output) in outputs.into_iter().enumerate() {
        builder.write(results[index], output);
    }
    let epilogue = builder.finish();
    if epilogue.inputs.first() != Some(result) {
        return None;
    }

    let mut fused = match &product.node.op {
        Op::Fused(packed) => packed.clone(),
        op => Fused { product: op.clone().into(), factors: product.node.inputs.len(), packed: false, epilogue: None },
    };
    let (map, outputs) = epilogue.to_map();
    fused.epilogue = Some(map);
    let mut inputs = product.node.inputs.clone();
    inputs.extend_from_slice(&epilogue.inputs[1..]);
    Some(Node::new(fused, inputs, outputs))
}
