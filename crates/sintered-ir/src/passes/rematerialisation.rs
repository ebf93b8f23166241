//! Rematerialisation: lowers a large peak of memory by dropping cheap values and computing them again later.
//!
//! ```text
//! h = map { gelu(x) }                      h = map { gelu(x) }
//! y = matmul(h, w)                         y = matmul(h, w)          h dies here
//! ...the peak of memory...        =>       ...the peak of memory...
//! dw = matmul(hᵀ, dy)                      h2 = map { gelu(x) }
//! dx = map(x, ..)                          dw = matmul(h2ᵀ, dy)
//!                                          dx = map(x, ..)
//! ```
//!
//! The pass finds the node at which most memory is live, which in a training step is near the loss. It drops each
//! result of a map or a norm that only waits there, if what it is computed from stays alive anyway. That is the
//! strategy of dropping the results of cheap ops in Chen, Xu, Zhang and Guestrin (2016, "Training Deep Nets with
//! Sublinear Memory Cost"). It is bit-exact.

use super::loop_nest::LoopNest;
use crate::graph::{Graph, Node, Operand, ValueId};
use crate::op::Op;
use crate::pipeline::{Costs, RematerialisationCosts};

pub(super) fn rematerialise(mut graph: Graph, costs: &Costs) -> Graph {
    let Some(costs) = &costs.rematerialisation else { return graph };
    if graph.nodes.is_empty() {
        return graph;
    }
    let live_until = live_until(&graph);
    let peak = peak_position(&graph, &live_until);
    let dropped = choose_dropped(&graph, &live_until, peak, costs);
    if dropped.bytes < costs.min_saved_bytes {
        return graph;
    }

    let mut copies: Vec<Option<ValueId>> = graph.table(None);
    for mut node in graph.nodes.split_off(peak + 1) {
        for input in &mut node.inputs {
            let value = input.value;
            if let Some(producer) = dropped.producers[value] {
                input.value = *copies[value].get_or_insert_with(|| compute_again(&mut graph, producer, value));
            }
        }
        graph.nodes.push(node);
    }
    graph
}

/// Appends a copy of the node at `producer` that writes new values, and gives the copy of `value`. Dead code
/// elimination drops the other outputs.
fn compute_again(graph: &mut Graph, producer: usize, value: ValueId) -> ValueId {
    let mut node = graph.nodes[producer].clone();
    let index = node.output_index(value).expect("it is the producer");
    for output in &mut node.outputs {
        output.value = graph.new_value(graph[output.value].clone()).value;
    }
    let copy = node.outputs[index].value;
    graph.nodes.push(node);
    copy
}

/// Liveness: for each value, the position of the last node that touches it. The graph's inputs and outputs are live
/// beyond all nodes.
fn live_until(graph: &Graph) -> Vec<usize> {
    let mut live_until = graph.table(0);
    for (position, node) in graph.nodes.iter().enumerate() {
        for operand in node.operands() {
            live_until[operand.value] = position;
        }
    }
    for &input in &graph.inputs {
        live_until[input] = graph.nodes.len();
    }
    for output in &graph.outputs {
        live_until[output.operand.value] = graph.nodes.len();
    }
    live_until
}

/// The position of the node at which the intermediate values take most memory. Of equal peaks it is the last.
fn peak_position(graph: &Graph, live_until: &[usize]) -> usize {
    let mut bytes_freed_after = vec![0usize; graph.nodes.len()];
    let (mut live_bytes, mut peak_bytes, mut peak) = (0usize, 0, 0);
    for (position, node) in graph.nodes.iter().enumerate() {
        for output in &node.outputs {
            let is_intermediate = live_until[output.value] < graph.nodes.len();
            if is_intermediate {
                let (bytes, freed) = (graph.bytes(output.value), &mut bytes_freed_after[live_until[output.value]]);
                *freed = freed.saturating_add(bytes);
                live_bytes = live_bytes.saturating_add(bytes);
            }
        }
        if live_bytes >= peak_bytes {
            (peak_bytes, peak) = (live_bytes, position);
        }
        live_bytes = live_bytes.saturating_sub(bytes_freed_after[position]);
    }
    peak
}

/// The values that are not kept across the peak.
struct Dropped {
    /// For each of them, the position of its producer.
    producers: Vec<Option<usize>>,
    bytes: usize,
}

fn choose_dropped(graph: &Graph, live_until: &[usize], peak: usize, costs: &RematerialisationCosts) -> Dropped {
    // For each value, its first reader from the peak on.
    let mut next_readers: Vec<Option<usize>> = graph.table(None);
    for position in peak..graph.nodes.len() {
        for input in &graph.nodes[position].inputs {
            next_readers[input.value].get_or_insert(position);
        }
    }
    let mut dropped = Dropped { producers: graph.table(None), bytes: 0 };
    for (position, node) in graph.nodes[..peak].iter().enumerate() {
        for output in &node.outputs {
            let (value, bytes) = (output.value, graph.bytes(output.value));
            let Some(next_reader) = next_readers[value] else { continue };
            let only_waits = next_reader > peak && live_until[value] < graph.nodes.len();
            let is_cheap_source = |input: &Operand| {
                let is_alive_anyway =
                    live_until[input.value] >= next_reader && dropped.producers[input.value].is_none();
                let is_negligible = graph.bytes(input.value) <= bytes / costs.negligible_input_ratio;
                // Repeating a reduction would cost a pass over its large input, and save little.
                let is_reduced = input.numel() > output.numel();
                (is_alive_anyway || is_negligible) && !is_reduced
            };
            if only_waits && node.inputs.iter().all(is_cheap_source) && is_cheap(node) {
                dropped.producers[value] = Some(position);
                dropped.bytes += bytes;
            }
        }
    }
    dropped
}

/// Whether the node takes about as long as one pass over its operands.
fn is_cheap(node: &Node) -> bool {
    matches!(node.op, Op::Norm(_)) || LoopNest::of(node).is_some_and(|nest| !nest.needs_64_bits())
}
