//! Finds the part of a graph that is needed to compute some of its values.

use sintered_ir::graph::{Graph, Node, ValueId};

/// The part of a graph on which some values depend.
pub(crate) struct Dependencies<'a> {
    /// The nodes that have to run, in the graph's order.
    pub nodes: Vec<&'a Node>,
    /// For each value of the graph, whether it is wanted or one of those nodes reads it.
    needed: Vec<bool>,
}

impl<'a> Dependencies<'a> {
    /// What it takes to compute `wanted`. The search stops at the values for which `is_available` is true.
    pub fn of(graph: &'a Graph, wanted: &[ValueId], is_available: &dyn Fn(ValueId) -> bool) -> Self {
        let mut needed = graph.table(false);
        wanted.iter().for_each(|value| needed[value.index()] = true);
        let mut nodes = Vec::new();
        for node in graph.nodes.iter().rev() {
            if node.outputs.iter().any(|output| needed[output.value.index()] && !is_available(output.value)) {
                node.inputs.iter().for_each(|input| needed[input.value.index()] = true);
                nodes.push(node);
            }
        }
        nodes.reverse();
        Self { nodes, needed }
    }

    pub fn needs(&self, value: ValueId) -> bool {
        self.needed[value.index()]
    }

    pub fn cloned_nodes(&self) -> Vec<Node> {
        self.nodes.iter().copied().cloned().collect()
    }
}
