//! Makes a map the epilogue of the matmul or convolution that feeds it, so that it runs on each part of the product
//! while that is in cache: an activation, its derivative, the statistics of a norm, or an optimiser's update.

use super::pointwise::{Assembly, Pointwise};
use super::workbench::Workbench;
use crate::backend::Backend;
use crate::graph::{Destination, Graph, Node, Operand};
use crate::op::{Fused, Map, Op};

pub(super) fn fuse_epilogues(graph: Graph, backend: &dyn Backend) -> Graph {
    let mut is_state = graph.table(false);
    for output in graph.outputs.iter().filter(|output| output.destination != Destination::Fresh) {
        is_state[output.operand.value.index()] = true;
    }
    Workbench::rebuild(graph, |bench, node| {
        let mut candidates: Vec<&Operand> = node.inputs.iter().filter(|input| head(bench, input).is_some()).collect();
        candidates.sort_by_key(|input| std::cmp::Reverse(bench.latest([*input])));
        let supported = |(_, fused): &(usize, Node)| {
            let (inputs, outputs) = (fused.input_specs(), fused.output_specs());
            fused.op.check(&inputs, &outputs).is_ok() && backend.supports(&fused.op, &inputs, &outputs).is_ok()
        };
        match candidates.iter().find_map(|input| fuse(bench, &node, input, &is_state).filter(supported)) {
            Some((slot, fused)) => {
                bench.remove(slot);
                bench.put(fused, Some(slot));
            }
            None => bench.put(node, None),
        }
    })
}

/// The product that writes `input`, if it has no epilogue yet.
fn head<'a>(bench: &'a Workbench, input: &Operand) -> Option<(usize, &'a Node, Fused)> {
    let (slot, node) = bench.writer(input.value)?;
    let fused = match &node.op {
        Op::Fused(fused) if fused.epilogue.is_none() => fused.clone(),
        op => op.takes_epilogue().then(|| Fused {
            product: op.clone().into(),
            factors: node.inputs.len(),
            packed: false,
            epilogue: None,
        })?,
    };
    Some((slot, node, fused))
}

fn fuse(bench: &Workbench, node: &Node, input: &Operand, is_state: &[bool]) -> Option<(usize, Node)> {
    let (slot, product, fused) = head(bench, input)?;
    let result = &product.outputs[0];
    if bench.is_read(product) && bench.latest(&node.inputs) != Some(slot) {
        return None;
    }
    let map = Pointwise::of(node).filter(|map| !map.is_wide())?;
    let read = map.inputs.iter().find(|read| read.value == input.value)?;
    let map = map.aligned(&read.spec, &result.spec)?;
    if map.inputs.iter().any(|read| read.value == result.value && read != result) {
        return None;
    }

    // The product is accumulated in the first output. State cannot serve, since its old value is still to be read.
    let serves = |(output, reduction): &(Operand, Option<_>)| {
        reduction.is_none() && output.spec == result.spec && !is_state[output.value.index()]
    };
    let first = map.outputs.iter().position(serves).filter(|_| !bench.is_needed(result.value));
    let mut assembly = Assembly::default();
    let raw = assembly.read(result);
    let mut outputs: Vec<_> = assembly.compute(&map, |_| None).into_iter().zip(map.outputs.iter().cloned()).collect();
    match first {
        Some(first) => outputs.swap(0, first),
        None => outputs.insert(0, (raw, (result.clone(), None))),
    }
    outputs.iter().for_each(|(var, output)| assembly.write(*var, output));
    let epilogue = assembly.finish();

    let others = epilogue.inputs.split_first().filter(|(first, _)| *first == result)?.1;
    let (map, outputs): (Map, _) = epilogue.to_map();
    let inputs = product.inputs.iter().chain(others).cloned().collect();
    Some((slot, Node::new(Fused { epilogue: Some(map), ..fused }, inputs, outputs)))
}
