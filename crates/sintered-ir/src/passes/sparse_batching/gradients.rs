//! Batches the gradients of a table: `S₁ᵀ·g₁ + … + Sₙᵀ·gₙ` becomes `interleave(S₁, …, Sₙ)ᵀ·interleave(g₁, …, gₙ)`.
//!
//! The backward pass adds these terms two at a time, so the sum is a tree of maps. The root of each tree is replaced,
//! and dead code elimination drops the rest of it.

use std::cmp::Reverse;

use super::interleave::{are_alike, can_interleave, interleave};
use crate::expr::{Binary, Expr};
use crate::graph::{Graph, Node, Operand};
use crate::op::Op;

pub(super) fn batch_table_gradients(mut graph: Graph) -> Graph {
    // For each value, the gradients whose sum it is, if there are several.
    let mut batches: Vec<Vec<Node>> = Vec::new();
    for positions in find_sums(&graph) {
        batches.push(if positions.len() > 1 { in_view_order(&graph.nodes, &positions) } else { Vec::new() });
    }
    for mut node in std::mem::take(&mut graph.nodes) {
        if let [total] = &node.outputs[..]
            && let terms @ [_, ..] = &batches[total.value][..]
        {
            let mut inputs = Vec::new();
            for input in 0..terms[0].inputs.len() {
                inputs.push(interleave(&mut graph, terms, input));
            }
            node = Node::new(terms[0].op.clone(), inputs, node.outputs);
        }
        graph.nodes.push(node);
    }
    graph
}

/// For each value that is a sum of table gradients and no part of a larger such sum, the positions of those gradients.
fn find_sums(graph: &Graph) -> Vec<Vec<usize>> {
    let (uses, writers) = (graph.uses(), graph.writers());
    let mut sums: Vec<Vec<usize>> = graph.table(Vec::new());
    for (position, node) in graph.nodes.iter().enumerate() {
        if is_lone_gradient(node) {
            sums[node.outputs[0].value].push(position);
        }
        let Some([a, b]) = summands(node) else { continue };
        let (Some(&term_of_a), Some(&term_of_b)) = (sums[a.value].first(), sums[b.value].first()) else { continue };
        let total = &node.outputs[0];
        let is_consumed_whole = |summand: &Operand| {
            let as_written = writers[summand.value].map(|writer| &graph.nodes[writer].outputs[0]);
            uses[summand.value] == 1 && as_written == Some(summand) && summand.spec == total.spec
        };
        let count = sums[a.value].len() + sums[b.value].len();
        if is_consumed_whole(a)
            && is_consumed_whole(b)
            && are_alike(&graph.nodes[term_of_a], &graph.nodes[term_of_b], count)
        {
            let mut terms = std::mem::take(&mut sums[a.value]);
            terms.append(&mut sums[b.value]);
            sums[total.value] = terms;
        }
    }
    sums
}

/// Whether this is the gradient of a table, which is not added to anything yet and could be batched.
fn is_lone_gradient(node: &Node) -> bool {
    matches!(node.op, Op::SparseMatmulGrad(_)) && node.op.addend() == Some(node.inputs.len()) && can_interleave(node)
}

/// The two inputs of a map that only adds them.
fn summands(node: &Node) -> Option<[&Operand; 2]> {
    let (Op::Map(map), [a, b]) = (&node.op, &node.inputs[..]) else { return None };
    (map.folds[..] == [None] && map.expr == Expr::binary(Binary::Add, a.spec.dtype)).then_some([a, b])
}

/// The nodes at these positions, in the order of their views in the forward pass. Interleaving their inputs then needs
/// no new copy: the ids have been interleaved so already, and column blocks of one gradient stay in their order.
fn in_view_order(nodes: &[Node], positions: &[usize]) -> Vec<Node> {
    // The backward pass meets the views in reverse.
    let key = |term: &Node| (term.inputs[0].offset, Reverse(term.outputs[0].value));
    let mut terms: Vec<Node> = Vec::with_capacity(positions.len());
    for &position in positions {
        let term = &nodes[position];
        terms.insert(terms.partition_point(|other| key(other) < key(term)), term.clone());
    }
    terms
}
