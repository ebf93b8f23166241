//! Two passes that order the all-reduces of a distributed step. Both are bit-exact.
//!
//! An all-reduce is two nodes: `start` hands over this rank's terms, and `wait` gives the sums.
//!
//! [`check_before_collectives`] makes the last start depend on every node that can fail without it. A rank that gets
//! those sums then knows that every rank has passed its checks. Its wait comes before any write to state, so the ranks
//! agree on whether the step failed, with no further message.
//!
//! ```text
//! t = all_reduce_start(g)                         e = gather(x, ids)   (can fail)
//! e = gather(x, ids)   (can fail)        =>       t = all_reduce_start(g, e)
//! ```
//!
//! [`overlap_collectives`] starts each all-reduce as soon as its terms exist, so that it runs beside the rest of the
//! backward pass (Li and others, 2020, "PyTorch Distributed: Experiences on Accelerating Data Parallel Training").
//!
//! ```text
//! g2 = matmul(h, dy)                              g2 = matmul(h, dy)
//! g1 = matmul(x, dh)                     =>       t2 = all_reduce_start(g2)
//! t2 = all_reduce_start(g2)                       g1 = matmul(x, dh)
//! t1 = all_reduce_start(g1)                       t1 = all_reduce_start(g1)
//! ```

use crate::graph::{Graph, any_marked, mark};
use crate::op::{Collective, Op, Phase};

fn last_start(graph: &Graph) -> Option<usize> {
    graph.nodes.iter().rposition(|node| matches!(node.op, Op::Collective(Collective { phase: Phase::Start, .. })))
}

pub(super) fn check_before_collectives(mut graph: Graph) -> Graph {
    let Some(last_start) = last_start(&graph) else { return graph };

    // The start, and all that depends on it, move to the end.
    let (mut depends_on_start, mut is_late) = (graph.table(false), vec![false; graph.nodes.len()]);
    for (position, node) in graph.nodes.iter().enumerate() {
        if position == last_start || any_marked(&depends_on_start, &node.inputs) {
            is_late[position] = true;
            mark(&mut depends_on_start, &node.outputs);
        }
    }
    let mut late = graph.take_nodes(&is_late);
    let start = &mut late[0];

    // A check that the start depends on already gets no edge, which would only keep its result alive.
    let mut feeds_start = graph.table(false);
    mark(&mut feeds_start, &start.inputs);
    for node in graph.nodes.iter().rev() {
        let is_ancestor = any_marked(&feeds_start, &node.outputs);
        if is_ancestor || node.can_fail {
            mark(&mut feeds_start, &node.inputs);
        }
        if node.can_fail
            && !is_ancestor
            && let Some(result) = node.outputs.first()
        {
            start.inputs.push(result.clone());
        }
    }
    graph.nodes.append(&mut late);
    graph
}

/// Runs what the first collective needs, then that collective, then what the second needs, and so on.
pub(super) fn overlap_collectives(mut graph: Graph) -> Graph {
    if last_start(&graph).is_none() {
        return graph;
    }
    // A node's deadline is the position of the first collective that depends on it, or the end if none does.
    let end = graph.nodes.len();
    let mut value_deadlines = graph.table(end);
    let mut nodes_by_deadline: Vec<Vec<usize>> = vec![Vec::new(); end + 1];
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        let mut deadline = if matches!(node.op, Op::Collective(_)) { position } else { end };
        for output in &node.outputs {
            deadline = deadline.min(value_deadlines[output.value]);
        }
        for input in &node.inputs {
            value_deadlines[input.value] = value_deadlines[input.value].min(deadline);
        }
        nodes_by_deadline[deadline].push(position);
    }
    let mut order = Vec::with_capacity(end);
    for positions in &mut nodes_by_deadline {
        positions.reverse();
        order.append(positions);
    }
    graph.reorder(&order);
    graph
}
