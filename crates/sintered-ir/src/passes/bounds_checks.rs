//! Bounds-check elimination: finds the gathers and scatters that cannot meet an index that is out of range.
//!
//! ```text
//! e = gather(table, ids)        (can fail)          e = gather(table, ids)        (can fail)
//! d = scatter(zeros, ids, g)    (can fail)    =>    d = scatter(zeros, ids, g)
//! ```
//!
//! Indices are in range if an earlier node has checked them against the same size, or if an `argmax` or a sort found
//! them along an axis that is no longer. Kernels still check them. What changes is the schedule, since every write to
//! state waits for the last node that can fail. So the gradient of an embedding does not hold back the updates of other
//! weights, and a scatter into a KV cache can run in place even if a token is sampled after it. It is bit-exact.
//!
//! The group sizes of a grouped matmul are likewise known to be good once a node has checked them against as many rows.

use foldhash::HashSet;

use crate::graph::{Graph, Operand, ValueId};
use crate::op::{Gather, GroupedInputs, Op, Scatter};

/// Some indices, however they are broadcast, and the size that they are checked against.
#[derive(PartialEq, Eq, Hash)]
struct BoundsCheck {
    value: ValueId,
    offset: usize,
    /// The size and the stride of each axis that affects which elements are read.
    axes: Vec<[usize; 2]>,
    limit: usize,
}

impl BoundsCheck {
    fn new(indices: &Operand, limit: usize) -> Self {
        let mut axes = Vec::new();
        for (size, stride) in indices.spec.axes() {
            // An axis of size 1 has stride 0 too. An empty axis counts, because then nothing is checked.
            if stride != 0 || size == 0 {
                axes.push([size, stride]);
            }
        }
        Self { value: indices.value, offset: indices.offset, axes, limit }
    }
}

pub(super) fn eliminate_bounds_checks(mut graph: Graph) -> Graph {
    let mut checked: HashSet<BoundsCheck> = HashSet::default();
    let mut checked_group_sizes: HashSet<BoundsCheck> = HashSet::default();
    // For each value, a number that all its elements are known to be below.
    let mut known_limits = graph.table(usize::MAX);
    for node in &mut graph.nodes {
        let size = |axis: usize| node.inputs[0].spec.shape()[axis];
        match &node.op {
            Op::ArgReduce(search) => known_limits[node.outputs[0].value] = size(search.axis),
            Op::ArgSort(_) | Op::OrderStatistics(_) => known_limits[node.outputs[0].value] = size(1),
            &Op::Gather(Gather { axis }) | &Op::Scatter(Scatter { axis, .. }) => {
                let (indices, limit) = (&node.inputs[1], size(axis));
                let is_first_check = checked.insert(BoundsCheck::new(indices, limit));
                node.can_fail &= is_first_check && known_limits[indices.value] > limit;
            }
            Op::GroupedMatmul(_) | Op::GroupedMatmulGrad(_) => {
                let sizes = GroupedInputs::of(&node.inputs).sizes;
                node.can_fail &= checked_group_sizes.insert(BoundsCheck::new(sizes, size(0)));
            }
            _ => {}
        }
    }
    graph
}
