//! Merges the gradient of a sparse layer's table into the map that makes the gradient of the layer's result, such as an
//! activation's derivative. That result is then never written.

use super::workbench::Workbench;
use crate::backend::Backend;
use crate::graph::{Destination, Graph, Node};
use crate::op::{Op, Spread};

/// The terms of a sum may be grouped differently.
pub(super) fn fuse_spreads(graph: Graph, backend: &dyn Backend) -> Graph {
    let mut is_state = graph.table(false);
    for output in graph.outputs.iter().filter(|output| output.destination != Destination::Fresh) {
        is_state[output.operand.value.index()] = true;
    }
    Workbench::rebuild(graph, |bench, node| {
        let supported = |(_, fused): &(usize, Node)| {
            let (inputs, outputs) = (fused.input_specs(), fused.output_specs());
            fused.op.check(&inputs, &outputs).is_ok() && backend.supports(&fused.op, &inputs, &outputs).is_ok()
        };
        match fuse(bench, &node, &is_state).filter(supported) {
            Some((slot, fused)) => {
                bench.remove(slot);
                bench.put(fused, Some(slot));
            }
            None => bench.put(node, None),
        }
    })
}

fn fuse(bench: &Workbench, node: &Node, is_state: &[bool]) -> Option<(usize, Node)> {
    let (Op::SparseMatmulGrad(product), [g, parts @ ..]) = (&node.op, &node.inputs[..]) else { return None };
    let (slot, writer) = bench.writer(g.value)?;
    let Op::Map(map) = &writer.op else { return None };
    let output = writer.outputs.iter().position(|output| output.value == g.value)?;
    let alone = !bench.is_needed(g.value) && bench.graph.covers(g) && bench.graph.covers(&writer.outputs[output]);
    let movable = bench.latest(parts) < Some(slot) || (!bench.is_read(writer) && bench.latest(parts) != Some(slot));
    // Stored state may be updated in place, which only a map alone can do.
    let mut stored = writer.outputs.iter().zip(&map.folds).filter(|(_, fold)| fold.is_none());
    let writes_state = stored.any(|(output, _)| is_state[output.value.index()]);
    (alone && movable && !writes_state && !writer.can_fail).then_some(())?;

    let layouts = [&writer.outputs[output], g].map(|operand| operand.spec.clone());
    let mut outputs = writer.outputs.clone();
    outputs[output] = node.outputs[0].clone();
    let op = Spread { map: map.clone(), output, gradient: Box::new(layouts), product: product.clone() };
    Some((slot, Node::new(op, [&writer.inputs[..], parts].concat(), outputs)))
}
