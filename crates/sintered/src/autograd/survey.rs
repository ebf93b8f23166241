//! What lies behind some tensors in the autograd graph, as a compiled function has to know it of its results.

use foldhash::HashSet;

use super::Edge;
use super::engine::reachable;
use super::node::Kind;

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
