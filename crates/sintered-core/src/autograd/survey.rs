//! What lies behind some tensors in the autograd graph, as a compiled function has to know it of its results.

use std::hash::{Hash, Hasher};

use foldhash::HashSet;

use super::Edge;
use super::engine::reachable;
use super::node::Kind;
use crate::Tensor;

#[derive(Default)]
pub(crate) struct Survey {
    /// The parameters that any root depends on, oldest first.
    pub params: Vec<Edge>,
    /// The nodes that cannot be differentiated, since a backward pass has freed something that they need.
    freed: HashSet<u64>,
    /// The nodes that were computed from a root.
    after_root: HashSet<u64>,
    /// The nodes that were computed from a table whose gradient is held as rows.
    after_rows: HashSet<u64>,
}

impl Survey {
    pub fn of(roots: &[Edge]) -> Self {
        let mut survey = Self::default();
        let root_places: HashSet<_> = roots.iter().map(|root| (root.order(), root.output)).collect();
        for node in reachable(roots.iter(), 0) {
            let inputs = || node.edges.iter().flatten();
            let spread = |marked: &mut HashSet<u64>, starts_here: bool| {
                if starts_here || inputs().any(|input| marked.contains(&input.order())) {
                    marked.insert(node.order);
                }
            };
            spread(&mut survey.freed, node.freed().is_some());
            spread(&mut survey.after_root, inputs().any(|input| root_places.contains(&(input.order(), input.output))));
            spread(&mut survey.after_rows, matches!(node.kind, Kind::Rows { .. }));
            if matches!(node.kind, Kind::Param { .. }) {
                survey.params.push(Edge { node: node.clone(), output: 0 });
            }
        }
        survey
    }

    pub fn is_freed(&self, root: &Edge) -> bool {
        self.freed.contains(&root.order())
    }

    pub fn builds_on_another(&self, root: &Edge) -> bool {
        self.after_root.contains(&root.order())
    }

    pub fn reads_rows(&self, root: &Edge) -> bool {
        self.after_rows.contains(&root.order())
    }
}

/// Hashes how the graph behind `roots` is connected, and to which parameters. `None` if its backward pass would run a
/// closure, which may do anything.
pub(crate) fn hash_graph(roots: &[&Tensor], state: &mut impl Hasher) -> Option<()> {
    let nodes = reachable(roots.iter().filter_map(|root| root.origin()), 0);
    let place = |edge: &Edge| (nodes.partition_point(|node| node.order < edge.order()), edge.output);
    for node in &nodes {
        (std::mem::discriminant(&node.kind), node.freed().is_some(), node.edges.len()).hash(state);
        match &node.kind {
            Kind::Closure { .. } | Kind::Compiled(_) => return None,
            Kind::Param { .. } => node.order.hash(state),
            Kind::Primitive { call, .. } => call.op.hash(state),
            // The rows that get a gradient, which need not be those that were read.
            Kind::Rows { ids, .. } => ids.symbol()?.value().hash(state),
            Kind::Input | Kind::Argument | Kind::Parts { .. } => {}
        }
        node.edges.iter().for_each(|edge| edge.as_ref().map(place).hash(state));
    }
    roots.iter().for_each(|root| root.origin().map(place).hash(state));
    Some(())
}
