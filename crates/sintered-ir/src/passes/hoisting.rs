//! Two passes that move work which depends on little to an earlier time. Both are bit-exact.
//!
//! [`hoist_scalars`] moves arithmetic on single numbers, such as step counts, to the front of the graph. An optimiser's
//! update can then merge with the producer of its gradient, wherever that stands.
//!
//! ```text
//! g = matmul(x, dy)                    t2 = map { t + 1 }
//! t2 = map { t + 1 }          =>       g = matmul(x, dy)
//! w2 = map(w, g, t2)                   w2 = map(w, g, t2)
//! ```
//!
//! [`hoist_constants`] moves work out of the call altogether. It is constant folding, and loop-invariant code motion if
//! the calls are seen as a loop. Here `w` is a *stable* input: a constant, or a weight in inference.
//!
//! ```text
//! p = pack(w)                 =>       when w changes:   p = pack(w)
//! y = matmul(x, w, p)                  on every call:    y = matmul(x, w, p)
//! ```

use crate::graph::{Graph, Node, Operand, any_marked, mark};
use crate::op::Op;
use crate::pipeline::Costs;

pub(super) fn hoist_scalars(mut graph: Graph) -> Graph {
    let is_input = graph.input_flags(&vec![true; graph.inputs.len()]);
    let is_early = hoistable(&graph, is_input, &|node| {
        matches!(node.op, Op::Map(_)) && node.operands().all(|operand| operand.numel() == 1)
    });
    let mut nodes = graph.take_nodes(&is_early);
    nodes.append(&mut graph.nodes);
    graph.nodes = nodes;
    graph
}

/// Splits off, as [`Graph::split`] does, the nodes that depend only on the `stable` inputs.
pub(super) fn hoist_constants(graph: Graph, stable: &[bool], costs: &Costs) -> (Graph, Graph) {
    let is_output = graph.output_flags(|_| true);
    let is_early = hoistable(&graph, graph.input_flags(stable), &|node| {
        // What is hoisted takes memory between calls, so a node that makes much out of little is better run each time.
        let max_bytes = costs.max_hoisted_bytes.max(total_bytes(&node.inputs));
        let is_worth_keeping = total_bytes(&node.outputs) <= max_bytes || matches!(node.op, Op::Pack(_));
        // Each call must write its outputs anew.
        is_worth_keeping && !any_marked(&is_output, &node.outputs)
    });
    graph.split(&is_early)
}

fn total_bytes(operands: &[Operand]) -> usize {
    operands.iter().map(Operand::bytes).sum()
}

/// For each node, whether it can be hoisted: `wanted` accepts it, it cannot fail, and it reads only values that are
/// available early, which the results of other hoisted nodes are.
fn hoistable(graph: &Graph, mut is_available: Vec<bool>, wanted: &dyn Fn(&Node) -> bool) -> Vec<bool> {
    let mut is_hoisted = vec![false; graph.nodes.len()];
    for (position, node) in graph.nodes.iter().enumerate() {
        if !node.can_fail && node.inputs.iter().all(|input| is_available[input.value]) && wanted(node) {
            is_hoisted[position] = true;
            mark(&mut is_available, &node.outputs);
        }
    }
    is_hoisted
}
