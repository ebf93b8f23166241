//! Moves work that depends on little to where it is out of the way.

use crate::graph::{Graph, Node};
use crate::op::Op;

/// A result that takes no more bytes than this, or than its node reads, is worth keeping between calls.
const WORTH_KEEPING: usize = 1 << 20;

/// Flags the nodes that `wanted` accepts and that read only `known` values, or the results of other such nodes.
fn computable(graph: &Graph, mut known: Vec<bool>, wanted: impl Fn(&Node) -> bool) -> Vec<bool> {
    let flag = |node: &Node| {
        let early = node.inputs.iter().all(|input| known[input.value.index()]) && wanted(node);
        node.outputs.iter().for_each(|output| known[output.value.index()] = early);
        early
    };
    graph.nodes.iter().map(flag).collect()
}

/// Folds constants: splits off, as [`Graph::split`] does, the nodes that depend only on the `stable` inputs. They need
/// to run again only when one of those changes. Bit-exact.
pub fn hoist_constants(graph: Graph, stable: &[bool]) -> (Graph, Graph) {
    let mut known = graph.table(false);
    graph.inputs.iter().zip(stable).for_each(|(input, &stable)| known[input.index()] = stable);
    let mut returned = graph.table(false);
    graph.outputs.iter().for_each(|output| returned[output.operand.value.index()] = true);
    let early = computable(&graph, known, |node| {
        let [read, written] =
            [&node.inputs, &node.outputs].map(|all| all.iter().map(|x| x.spec.bytes()).sum::<usize>());
        let small = written <= WORTH_KEEPING.max(read) || matches!(node.op, Op::Pack(_));
        small && !node.can_fail && !node.outputs.iter().any(|output| returned[output.value.index()])
    });
    graph.split(&early)
}

/// Runs arithmetic on single numbers, such as step counts, before all else. A map that needs one can then join its
/// producer wherever that stands. Bit-exact.
pub(super) fn advance_scalars(mut graph: Graph) -> Graph {
    let mut known = graph.table(false);
    graph.inputs.iter().for_each(|input| known[input.index()] = true);
    let single = |node: &Node| node.inputs.iter().chain(&node.outputs).all(|operand| operand.spec.numel() == 1);
    let mut early =
        computable(&graph, known, |node| matches!(node.op, Op::Map(_)) && !node.can_fail && single(node)).into_iter();
    let (first, rest): (Vec<Node>, Vec<Node>) = graph.nodes.into_iter().partition(|_| early.next() == Some(true));
    graph.nodes = first.into_iter().chain(rest).collect();
    graph
}
