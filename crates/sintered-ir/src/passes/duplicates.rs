//! Does once what the graph does twice.

use foldhash::{HashMap, HashSet};

use super::views::rewrite;
use crate::graph::{Graph, Node, Operand};
use crate::op::Op;

/// Merges nodes that apply one op to the same operands. Bit-exact: random ops differ in their counters.
pub(super) fn merge_duplicates(graph: Graph) -> Graph {
    let mut seen: HashMap<(Op, Vec<Operand>), usize> = HashMap::default();
    rewrite(graph, |graph, node, aliases| {
        let position = *seen.entry((node.op.clone(), node.inputs.clone())).or_insert(graph.nodes.len());
        let Some(first) = graph.nodes.get(position).filter(|first| first.output_specs() == node.output_specs()) else {
            return Some(node);
        };
        node.outputs.iter().zip(&first.outputs).for_each(|(output, same)| aliases.add(output.value, same, 0));
        None
    })
}

/// A gather or scatter cannot fail on indices that an earlier one has checked against the same size. So the gradient
/// of an embedding does not hold back the updates of other weights.
pub(super) fn merge_checks(graph: Graph) -> Graph {
    let mut checked: HashSet<(Operand, usize)> = HashSet::default();
    rewrite(graph, |_, node, _| {
        let axis = match &node.op {
            Op::Gather(gather) => gather.axis,
            Op::Scatter(scatter) => scatter.axis,
            _ => return Some(node),
        };
        let first = checked.insert((node.inputs[1].clone(), node.inputs[0].spec.shape()[axis]));
        Some(Node { can_fail: node.can_fail && first, ..node })
    })
}
