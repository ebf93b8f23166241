//! The walk behind the simple passes: it rebuilds a graph node by node, and lets a pass keep, replace or drop each.

use crate::Spec;
use crate::graph::{Graph, Node, Operand, ValueId};
use crate::op::Op;

/// A graph that has the nodes visited so far.
pub(super) struct Rewriter {
    pub graph: Graph,
    /// For each value, the position of its producer in the new graph.
    producers: Vec<Option<usize>>,
    aliases: Vec<Option<Alias>>,
}

/// The part of another value that a value has turned out to be.
#[derive(Clone, Copy)]
struct Alias {
    value: ValueId,
    offset: usize,
}

/// Gives `visit` each node in turn, with aliases in its inputs resolved. For each output of the node, `visit` must
/// [keep](Rewriter::keep) a node that writes it, or make it an [alias](Rewriter::alias).
pub(super) fn rewrite(mut graph: Graph, visit: &mut dyn FnMut(&mut Rewriter, Node)) -> Graph {
    let nodes = std::mem::take(&mut graph.nodes);
    let mut rewriter = Rewriter { producers: graph.table(None), aliases: graph.table(None), graph };
    for mut node in nodes {
        for input in &mut node.inputs {
            resolve(&rewriter.aliases, input);
        }
        visit(&mut rewriter, node);
    }
    for output in &mut rewriter.graph.outputs {
        resolve(&rewriter.aliases, &mut output.operand);
    }
    rewriter.graph
}

fn resolve(aliases: &[Option<Alias>], operand: &mut Operand) {
    if let Some(alias) = aliases[operand.value] {
        operand.value = alias.value;
        operand.offset = if operand.numel() == 0 { 0 } else { operand.offset + alias.offset };
    }
}

impl Rewriter {
    /// Adds a node that writes values of the old graph.
    pub fn keep(&mut self, node: Node) {
        for output in &node.outputs {
            self.producers[output.value] = Some(self.graph.nodes.len());
        }
        self.graph.nodes.push(node);
    }

    /// Adds a node that writes one new value, and gives that.
    pub fn push(&mut self, op: Op, inputs: Vec<Operand>, output: &Spec) -> Operand {
        self.graph.push_single(op, inputs, output)
    }

    /// Has every later reader of `value` read the memory that starts `offset` elements into `target` instead.
    pub fn alias(&mut self, value: ValueId, target: &Operand, offset: usize) {
        self.aliases[value] = Some(Alias { value: target.value, offset: target.offset + offset });
    }

    /// The node that was kept for `value`. An input has none, nor has a value from [`Rewriter::push`].
    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        let position = self.producers.get(value.index()).copied().flatten()?;
        Some(&self.graph.nodes[position])
    }
}
