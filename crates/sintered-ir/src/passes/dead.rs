//! Drops what no output depends on.

use super::pointwise::Pointwise;
use crate::graph::{Destination, Graph};

/// Drops nodes, and outputs of maps, that nothing reads. A node that can fail stays. Bit-exact.
pub fn drop_dead(mut graph: Graph) -> Graph {
    let mut live = graph.table(false);
    graph.outputs.iter().for_each(|output| live[output.operand.value.index()] = true);
    let mut kept = Vec::new();
    for mut node in std::mem::take(&mut graph.nodes).into_iter().rev() {
        let read = node.outputs.iter().filter(|output| live[output.value.index()]).count();
        if !node.can_fail && read == 0 {
            continue;
        }
        if let Some(map) = (!node.can_fail && read < node.outputs.len()).then(|| Pointwise::of(&node)).flatten() {
            node = map.retain(|value| live[value.index()]).into_node();
        }
        node.inputs.iter().for_each(|input| live[input.value.index()] = true);
        kept.push(node);
    }
    graph.nodes = kept.into_iter().rev().collect();
    graph
}

/// Drops the inputs that nothing reads or replaces, and gives the old indices of the others.
pub fn drop_unused_inputs(graph: &mut Graph) -> Vec<usize> {
    let mut uses = graph.uses();
    for output in &graph.outputs {
        if let Destination::Replaces(input) = output.destination {
            uses[graph.inputs[input].index()] += 1;
        }
    }
    let kept: Vec<usize> = (0..graph.inputs.len()).filter(|&input| uses[graph.inputs[input].index()] > 0).collect();
    for output in &mut graph.outputs {
        if let Destination::Replaces(input) = &mut output.destination {
            *input = kept.partition_point(|old| old < input);
        }
    }
    graph.inputs = kept.iter().map(|&input| graph.inputs[input]).collect();
    kept
}
