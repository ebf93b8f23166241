//! Scheduling: orders the nodes so that state can be overwritten in place.
//!
//! A node that writes state should run after every node that can fail, so that a failed call changes nothing. It
//! should also run after every other read of the old value, which compilers call an anti-dependence.
//!
//! ```text
//! w2 = map(w, g)                  dx = matmul(dy, w)
//! dx = matmul(dy, w)       =>     w2 = map(w, g)          runs in place
//! store w2 over w                 store w2 over w
//! ```
//!
//! No order may satisfy all of that, as when two buffers swap their values. The new value is then computed in the
//! arena, and a copy at the end of the plan writes it to the state.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::Spec;
use crate::graph::{Destination, Graph, Node};
use crate::op::Map;

pub(super) fn schedule(mut graph: Graph) -> Graph {
    give_outputs_their_own_values(&mut graph);
    let order = Scheduler::new(&graph).into_order(&graph);
    graph.reorder(&order);
    copy_early_state_writes(&mut graph);
    graph
}

/// Appends a copy of an output, which becomes that output.
fn copy_output(graph: &mut Graph, output: usize) {
    let from = graph.outputs[output].operand.clone();
    let to = Spec::new(from.spec.dtype, from.spec.packed());
    graph.outputs[output].operand = graph.push_single(Map::copy(&to).into(), vec![from], &to);
}

/// Each output has a buffer of its own, so it is copied if it is an input, part of a value, or another output too.
fn give_outputs_their_own_values(graph: &mut Graph) {
    let writers = graph.writers();
    let mut is_taken = graph.table(false);
    for output in 0..graph.outputs.len() {
        let operand = &graph.outputs[output].operand;
        if writers[operand.value].is_some() && graph.covers(operand) && !is_taken[operand.value] {
            is_taken[operand.value] = true;
        } else {
            copy_output(graph, output);
        }
    }
}

/// What one node still waits for, and which nodes wait for it.
#[derive(Clone, Default)]
struct Constraints {
    /// How many of its inputs have not been written yet. It cannot run before they are.
    missing_inputs: usize,
    /// How many nodes that should precede it have not run yet. It runs before them only if nothing else can run.
    delays: usize,
    /// The nodes that it delays.
    delayed: Vec<usize>,
    has_run: bool,
}

/// A node whose inputs all exist. The least runs first: the earliest of those that nothing delays.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Ready {
    is_delayed: bool,
    position: usize,
}

/// List scheduling: a topological sort (Kahn, 1962, "Topological Sorting of Large Networks") with a priority queue.
struct Scheduler {
    /// One entry for each node, and a last one that stands for the moment when nothing can fail any more. That entry
    /// saves an edge from every node that can fail to every node that writes state.
    nodes: Vec<Constraints>,
    /// For each value, the nodes that read it.
    readers: Vec<Vec<usize>>,
    queue: BinaryHeap<Reverse<Ready>>,
}

impl Scheduler {
    fn new(graph: &Graph) -> Self {
        let (writers, checks_passed) = (graph.writers(), graph.nodes.len());
        let nodes = vec![Constraints::default(); graph.nodes.len() + 1];
        let mut scheduler = Self { nodes, readers: graph.table(Vec::new()), queue: BinaryHeap::new() };
        for (position, node) in graph.nodes.iter().enumerate() {
            for input in &node.inputs {
                scheduler.readers[input.value].push(position);
                scheduler.nodes[position].missing_inputs += usize::from(writers[input.value].is_some());
            }
            if node.can_fail {
                scheduler.delay(checks_passed, position);
            }
        }
        let can_fail = scheduler.nodes[checks_passed].delays > 0;
        for output in &graph.outputs {
            let Some(writer) = writers[output.operand.value] else { continue };
            if can_fail && output.destination.is_state() {
                scheduler.delay(writer, checks_passed);
            }
            if let Destination::Replaces(input) = output.destination {
                for reader in scheduler.readers[graph.inputs[input]].clone() {
                    if reader != writer {
                        scheduler.delay(writer, reader);
                    }
                }
            }
        }
        scheduler
    }

    /// Holds `node` back until `cause` has run.
    fn delay(&mut self, node: usize, cause: usize) {
        self.nodes[cause].delayed.push(node);
        self.nodes[node].delays += 1;
    }

    /// The positions of the nodes, in the order in which they should run.
    fn into_order(mut self, graph: &Graph) -> Vec<usize> {
        for position in 0..graph.nodes.len() {
            self.enqueue_if_ready(position);
        }
        let mut order = Vec::with_capacity(graph.nodes.len());
        while let Some(Reverse(Ready { position, .. })) = self.queue.pop() {
            // A node is queued when its inputs exist, and again when nothing delays it any more.
            if std::mem::replace(&mut self.nodes[position].has_run, true) {
                continue;
            }
            order.push(position);
            self.release_delayed(position);
            self.release_readers(&graph.nodes[position]);
        }
        order
    }

    fn enqueue_if_ready(&mut self, position: usize) {
        let node = &self.nodes[position];
        if node.missing_inputs == 0 {
            self.queue.push(Reverse(Ready { is_delayed: node.delays > 0, position }));
        }
    }

    fn release_delayed(&mut self, cause: usize) {
        let checks_passed = self.nodes.len() - 1;
        for position in std::mem::take(&mut self.nodes[cause].delayed) {
            self.nodes[position].delays -= 1;
            if self.nodes[position].delays > 0 {
                continue;
            }
            if position == checks_passed {
                self.release_delayed(checks_passed);
            } else {
                self.enqueue_if_ready(position);
            }
        }
    }

    fn release_readers(&mut self, node: &Node) {
        for output in &node.outputs {
            for reader in std::mem::take(&mut self.readers[output.value]) {
                self.nodes[reader].missing_inputs -= 1;
                self.enqueue_if_ready(reader);
            }
        }
    }
}

/// Has a final copy write each piece of state whose producer could not be delayed for long enough.
fn copy_early_state_writes(graph: &mut Graph) {
    let (writers, last_readers) = (graph.writers(), graph.last_readers());
    let last_fallible = graph.nodes.iter().rposition(|node| node.can_fail);
    for output in 0..graph.outputs.len() {
        let (value, destination) = (graph.outputs[output].operand.value, graph.outputs[output].destination);
        let Some(writer) = writers[value] else { continue };
        let node = &graph.nodes[writer];
        let precedes_failure = destination.is_state() && last_fallible >= Some(writer);
        let spoils_old_value = match destination {
            Destination::Replaces(input) => {
                let old = graph.inputs[input];
                let runs_in_place = node.output_index(value).is_some_and(|index| node.can_overwrite(old, index));
                last_readers[old] > Some(writer) || !runs_in_place
            }
            Destination::Fresh | Destination::State => false,
        };
        if precedes_failure || spoils_old_value {
            copy_output(graph, output);
        }
    }
}
