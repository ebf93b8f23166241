//! The walk behind the fusion passes: it rebuilds a graph node by node, and lets a pass merge the current node with one
//! that it has placed earlier.
//!
//! The nodes between the two are the difficulty. Here `c` cannot merge with its producer `a`, because `b` must run
//! after the one and before the other:
//!
//! ```text
//! a = map(x)
//! b = matmul(a, w)
//! c = map(a, b)
//! ```
//!
//! Searching for such a path would take quadratic time, so [`Fuser::can_merge`] allows only two cases that are quick to
//! recognise. If no node placed so far reads the producer, the producer can move down to the consumer. If the consumer
//! reads nothing that is written after the producer, the consumer can move up to the producer.

use crate::graph::{Graph, Node, Operand, ValueId};

/// A graph being rebuilt. The *current* node has been taken from the old graph, and is not placed yet.
pub(super) struct Fuser {
    /// The values, inputs and outputs. Its list of nodes is empty until the end.
    pub graph: Graph,
    /// The nodes placed so far, in order. Removing one leaves a hole, so that the positions of the others stay.
    placed: Vec<Option<Node>>,
    /// For each value, the position of its producer.
    producers: Vec<Option<usize>>,
    /// For each value, the position of the reader that was placed most recently.
    last_readers: Vec<Option<usize>>,
    /// For each value, how many operands of placed nodes read it.
    earlier_uses: Vec<usize>,
    /// For each value, how many operands read it after the current node, the graph's outputs among them.
    later_uses: Vec<usize>,
}

/// A placed node, and its position.
#[derive(Clone, Copy)]
pub(super) struct Placed<'a> {
    pub position: usize,
    pub node: &'a Node,
}

/// Gives `visit` each node in turn as the current one. It must place that node, or one that does its work.
pub(super) fn fuse(mut graph: Graph, visit: &dyn Fn(&mut Fuser, Node)) -> Graph {
    let (later_uses, nodes) = (graph.uses(), std::mem::take(&mut graph.nodes));
    let mut fuser = Fuser {
        placed: Vec::new(),
        producers: graph.table(None),
        last_readers: graph.table(None),
        earlier_uses: graph.table(0),
        later_uses,
        graph,
    };
    for node in nodes {
        for input in &node.inputs {
            fuser.later_uses[input.value] -= 1;
        }
        visit(&mut fuser, node);
    }
    for node in fuser.placed.into_iter().flatten() {
        fuser.graph.nodes.push(node);
    }
    fuser.graph
}

impl Fuser {
    /// The placed node that writes `value`.
    pub fn producer(&self, value: ValueId) -> Option<Placed<'_>> {
        self.node_at(self.producers[value]?)
    }

    /// The node placed most recently among those that read `value`, unless it has been removed since.
    pub fn last_reader(&self, value: ValueId) -> Option<Placed<'_>> {
        self.node_at(self.last_readers[value]?)
    }

    fn node_at(&self, position: usize) -> Option<Placed<'_>> {
        Some(Placed { position, node: self.placed[position].as_ref()? })
    }

    /// Whether a placed node reads an output of `node`. The current node does not count.
    pub fn has_earlier_readers(&self, node: &Node) -> bool {
        node.outputs.iter().any(|output| self.earlier_uses[output.value] > 0)
    }

    /// Whether a node after the current one, or an output of the graph, reads `value`.
    pub fn is_used_later(&self, value: ValueId) -> bool {
        self.later_uses[value] > 0
    }

    /// Whether anything but the current node reads `value`.
    pub fn is_used_elsewhere(&self, value: ValueId) -> bool {
        self.earlier_uses[value] > 0 || self.is_used_later(value)
    }

    /// Whether the current node, which has these inputs, can become one node with `producer`, which writes one of them.
    pub fn can_merge(&self, producer: Placed<'_>, inputs: &[Operand]) -> bool {
        let producer_can_move_down = !self.has_earlier_readers(producer.node);
        let consumer_can_move_up = self.last_written_at(inputs) == Some(producer.position);
        producer_can_move_down || consumer_can_move_up
    }

    /// The position of the last node that writes one of `operands`.
    fn last_written_at(&self, operands: &[Operand]) -> Option<usize> {
        let mut last = None;
        for operand in operands {
            last = last.max(self.producers[operand.value]);
        }
        last
    }

    /// Removes a placed node whose work the current one has taken over, and leaves a hole.
    pub fn remove(&mut self, position: usize) {
        let node = self.placed[position].take().expect("a node is removed only once");
        for input in &node.inputs {
            self.earlier_uses[input.value] -= 1;
        }
    }

    /// Places a node after all the others.
    pub fn append(&mut self, node: Node) {
        self.place(node, None);
    }

    /// Places `merged` instead of the node at `position`, or at the end if it reads something that is written later.
    pub fn replace(&mut self, position: usize, merged: Node) {
        self.remove(position);
        self.place(merged, Some(position));
    }

    /// Places a node in `hole`, if one is given and all the node's inputs are written before it. Otherwise appends it.
    pub fn place(&mut self, node: Node, hole: Option<usize>) {
        let position = match hole {
            Some(hole) if self.last_written_at(&node.inputs) < Some(hole) => hole,
            _ => {
                self.placed.push(None);
                self.placed.len() - 1
            }
        };
        for input in &node.inputs {
            self.earlier_uses[input.value] += 1;
            self.last_readers[input.value] = Some(position);
        }
        for output in &node.outputs {
            self.producers[output.value] = Some(position);
        }
        self.placed[position] = Some(node);
    }
}
