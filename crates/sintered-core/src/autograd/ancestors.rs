//! What `compile` needs to know of the autograd graph behind a traced function's results, which are called the *roots*
//! here.

use std::hash::{Hash, Hasher};

use foldhash::HashSet;

use super::Edge;
use super::engine::reachable;
use super::node::NodeKind;
use crate::Tensor;

/// Facts about the nodes that the roots depend on. Each set holds the ids of nodes.
#[derive(Default)]
pub(crate) struct Ancestors {
    /// The parameters that any root depends on, oldest first.
    pub params: Vec<Edge>,
    /// The nodes that cannot be differentiated, since a backward pass has freed something that they need.
    freed: HashSet<u64>,
    /// The nodes that were computed from a root.
    depend_on_root: HashSet<u64>,
    /// The nodes that were computed from a table with a sparse gradient.
    depend_on_sparse_lookup: HashSet<u64>,
}

impl Ancestors {
    pub fn of(roots: &[Edge]) -> Self {
        let mut ancestors = Self::default();
        let root_outputs: HashSet<_> = roots.iter().map(|root| (root.id(), root.output)).collect();
        for node in reachable(&mut roots.iter(), 0) {
            let inputs = || node.edges.iter().flatten();
            // Nodes come in topological order, so one sweep carries each mark from a node to all that depend on it.
            let propagate = |marked: &mut HashSet<u64>, starts_here: bool| {
                if starts_here || inputs().any(|input| marked.contains(&input.id())) {
                    marked.insert(node.id);
                }
            };
            propagate(&mut ancestors.freed, node.freed_op().is_some());
            propagate(
                &mut ancestors.depend_on_root,
                inputs().any(|input| root_outputs.contains(&(input.id(), input.output))),
            );
            propagate(&mut ancestors.depend_on_sparse_lookup, matches!(node.kind, NodeKind::SparseLookup { .. }));
            if matches!(node.kind, NodeKind::Param { .. }) {
                ancestors.params.push(Edge { node: node.clone(), output: 0 });
            }
        }
        ancestors
    }

    pub fn is_freed(&self, root: &Edge) -> bool {
        self.freed.contains(&root.id())
    }

    pub fn depends_on_another_root(&self, root: &Edge) -> bool {
        self.depend_on_root.contains(&root.id())
    }

    pub fn has_sparse_grad(&self, root: &Edge) -> bool {
        self.depend_on_sparse_lookup.contains(&root.id())
    }
}

/// Hashes the structure of the graph behind `roots`, and which parameters it reaches. Equal hashes mean equal backward
/// passes. `None` if the graph has a derivative that is a closure, since nothing is known of what that does.
pub(crate) fn hash_graph(roots: &[&Tensor], state: &mut impl Hasher) -> Option<()> {
    let nodes = reachable(&mut roots.iter().filter_map(|root| root.grad_edge()), 0);
    let position = |edge: &Edge| (nodes.partition_point(|node| node.id < edge.id()), edge.output);
    for node in &nodes {
        (std::mem::discriminant(&node.kind), node.freed_op().is_some(), node.edges.len()).hash(state);
        match &node.kind {
            NodeKind::Custom { .. } | NodeKind::Compiled(_) => return None,
            NodeKind::Param { .. } => node.id.hash(state),
            NodeKind::Primitive { call, .. } => call.op.hash(state),
            // These are the rows that get a gradient. They can differ from the rows that were read, as with padding.
            NodeKind::SparseLookup { ids, .. } => ids.symbol()?.value().hash(state),
            NodeKind::Leaf | NodeKind::Argument | NodeKind::Split { .. } => {}
        }
        node.edges.iter().for_each(|edge| edge.as_ref().map(position).hash(state));
    }
    roots.iter().for_each(|root| root.grad_edge().map(position).hash(state));
    Some(())
}
