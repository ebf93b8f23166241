//! Dead code elimination: drops the nodes, and the outputs of maps, that no output of the graph depends on.
//!
//! ```text
//! a = matmul(x, w)
//! b, c = map { exp(x), sin(x) }       =>       b = map { exp(x) }
//! return b                                     return b
//! ```
//!
//! Liveness is found in one sweep from the last node to the first. A node that can fail always stays, so that a
//! compiled call reports the errors that an eager one would. It is bit-exact.

use super::loop_nest::LoopNest;
use crate::graph::{Destination, Graph, any_marked, mark};

pub(super) fn eliminate_dead_code(mut graph: Graph) -> Graph {
    let mut is_live = graph.output_flags(|_| true);
    let mut is_dead_node = vec![false; graph.nodes.len()];
    for (position, node) in graph.nodes.iter_mut().enumerate().rev() {
        if !node.can_fail && !any_marked(&is_live, &node.outputs) {
            is_dead_node[position] = true;
            continue;
        }
        let has_dead_output = node.outputs.iter().any(|output| !is_live[output.value]);
        if has_dead_output && let Some(nest) = LoopNest::of(node) {
            *node = nest.with_only_outputs(&|value| is_live[value]).into_node();
        }
        mark(&mut is_live, &node.inputs);
    }
    graph.take_nodes(&is_dead_node);
    graph
}

/// Drops the inputs that nothing reads or replaces, and gives the old indices of the others.
pub fn drop_unused_inputs(graph: &mut Graph) -> Vec<usize> {
    let mut uses = graph.uses();
    for output in &graph.outputs {
        if let Destination::Replaces(input) = output.destination {
            uses[graph.inputs[input]] += 1;
        }
    }
    let mut kept = Vec::new();
    for (index, input) in std::mem::take(&mut graph.inputs).into_iter().enumerate() {
        if uses[input] > 0 {
            kept.push(index);
            graph.inputs.push(input);
        }
    }
    for output in &mut graph.outputs {
        if let Destination::Replaces(input) = &mut output.destination {
            *input = kept.partition_point(|old| old < input);
        }
    }
    kept
}
