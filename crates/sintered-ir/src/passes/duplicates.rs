//! Does once what the graph does twice.

use foldhash::{HashMap, HashSet};

use super::views::rewrite;
use crate::graph::{Graph, Node, Operand, ValueId};
use crate::op::{Gather, Op, Scatter};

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

/// A gather or scatter cannot fail on indices that an earlier one has checked against the same size, nor on those that
/// a search or a sort found along an axis no longer than its own. So the gradient of an embedding does not hold back
/// the updates of other weights, and a scatter into state can run in place, even if a token is sampled after it.
pub(super) fn merge_checks(graph: Graph) -> Graph {
    let mut checked: HashSet<(Elements, usize)> = HashSet::default();
    let mut limits = graph.table(usize::MAX);
    rewrite(graph, |_, node, _| {
        let size = |axis: usize| node.inputs[0].spec.shape()[axis];
        match &node.op {
            Op::ArgReduce(search) => limits[node.outputs[0].value.index()] = size(search.axis),
            Op::ArgSort(_) => limits[node.outputs[0].value.index()] = size(1),
            &Op::Gather(Gather { axis }) | &Op::Scatter(Scatter { axis, .. }) => {
                let (index, size) = (&node.inputs[1], size(axis));
                let unchecked = limits[index.value.index()] > size && checked.insert((elements(index), size));
                return Some(Node { can_fail: node.can_fail && unchecked, ..node });
            }
            _ => {}
        }
        Some(node)
    })
}
