//! Does once what the graph does twice.

use foldhash::{HashMap, HashSet};

use super::views::rewrite;
use crate::graph::{Graph, Node, Operand, ValueId};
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

/// A value, an offset into it, and sizes and strides.
type Elements = (ValueId, usize, Vec<(usize, usize)>);

/// Which elements an operand reads, however it is broadcast.
fn elements(x: &Operand) -> Elements {
    (x.value, x.offset, x.spec.axes().filter(|&(size, stride)| size == 0 || (size > 1 && stride != 0)).collect())
}

/// A gather or scatter cannot fail on indices that an earlier one has checked against the same size. So the gradient
/// of an embedding does not hold back the updates of other weights, and a scatter into state can run in place.
pub(super) fn merge_checks(graph: Graph) -> Graph {
    let mut checked: HashSet<(Elements, usize)> = HashSet::default();
    rewrite(graph, |_, node, _| {
        let axis = match &node.op {
            Op::Gather(gather) => gather.axis,
            Op::Scatter(scatter) => scatter.axis,
            _ => return Some(node),
        };
        let first = checked.insert((elements(&node.inputs[1]), node.inputs[0].spec.shape()[axis]));
        Some(Node { can_fail: node.can_fail && first, ..node })
    })
}
