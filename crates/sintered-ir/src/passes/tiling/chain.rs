//! The chain that the tiler is collecting, and what it is legal to add to it.

use super::member::{Member, OutputMode, is_outermost, largest_operand_bytes};
use crate::graph::{Graph, Node};

/// When a value exists, relative to the loop that the chain will become.
#[derive(Clone, Copy, PartialEq)]
enum Availability {
    /// The chain has no part in it.
    BeforeLoop,
    /// A member writes it tile by tile. Inside the loop, only the current tile's rows of it exist.
    PerTile,
    /// It is reduced over all the tiles, or a deferred node writes it.
    AfterLoop,
}

/// The nodes that will run in one loop, and those that must wait for that loop.
pub(super) struct Chain {
    members: Vec<Member>,
    /// Nodes that depend on the chain but are no part of it. They run after it, in this order.
    deferred: Vec<Node>,
    /// One entry for each value of the graph.
    availability: Vec<Availability>,
    tile_bytes: usize,
    largest_operand_bytes: usize,
}

impl Chain {
    pub fn new(graph: &Graph) -> Self {
        let availability = graph.table(Availability::BeforeLoop);
        Self { members: Vec::new(), deferred: Vec::new(), availability, tile_bytes: 0, largest_operand_bytes: 0 }
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn deferred_count(&self) -> usize {
        self.deferred.len()
    }

    /// The largest size of tile that a member requests, or 0 if there are no members.
    pub fn tile_bytes(&self) -> usize {
        self.tile_bytes
    }

    /// The size of the largest operand of any member.
    pub fn largest_operand_bytes(&self) -> usize {
        self.largest_operand_bytes
    }

    /// Whether `node` reads a result of a member or of a deferred node, so that it cannot run before the loop.
    pub fn is_read_by(&self, node: &Node) -> bool {
        node.inputs.iter().any(|input| self.availability[input.value] != Availability::BeforeLoop)
    }

    /// Whether all that `candidate` reads for one tile exists when the loop is at that tile.
    pub fn has_inputs_in_each_tile(&self, graph: &Graph, candidate: &Member) -> bool {
        candidate.node.inputs.iter().enumerate().all(|(index, input)| {
            match (self.availability[input.value], candidate.cut.inputs[index]) {
                (Availability::BeforeLoop, _) => true,
                // The producer cut this value along its outermost axis, so the reader must too.
                (Availability::PerTile, Some(axis)) => is_outermost(&input.spec, axis, graph[input.value].span()),
                // A shared input needs the rows of every tile.
                (Availability::PerTile, None) => false,
                (Availability::AfterLoop, _) => false,
            }
        })
    }

    pub fn add(&mut self, member: Member) {
        for (index, output) in member.node.outputs.iter().enumerate() {
            self.availability[output.value] = match member.output_mode(index) {
                OutputMode::Rows(_) => Availability::PerTile,
                OutputMode::Partial(_) | OutputMode::Accumulated => Availability::AfterLoop,
            };
        }
        self.tile_bytes = self.tile_bytes.max(member.request.tile_bytes);
        self.largest_operand_bytes = self.largest_operand_bytes.max(largest_operand_bytes(&member.node));
        self.members.push(member);
    }

    pub fn defer(&mut self, node: Node) {
        self.set_availability(&node, Availability::AfterLoop);
        self.deferred.push(node);
    }

    /// Empties the chain, and gives its members and its deferred nodes. Their results exist before any later chain.
    pub fn take_nodes(&mut self) -> (Vec<Member>, Vec<Node>) {
        let (members, deferred) = (std::mem::take(&mut self.members), std::mem::take(&mut self.deferred));
        for member in &members {
            self.set_availability(&member.node, Availability::BeforeLoop);
        }
        for node in &deferred {
            self.set_availability(node, Availability::BeforeLoop);
        }
        (self.tile_bytes, self.largest_operand_bytes) = (0, 0);
        (members, deferred)
    }

    fn set_availability(&mut self, producer: &Node, availability: Availability) {
        for output in &producer.outputs {
            self.availability[output.value] = availability;
        }
    }
}
