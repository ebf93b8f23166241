//! Orders the nodes so that state can be overwritten in place: after every node that can fail, and after every other
//! read of its old value. Where no order allows that, the new value is staged and copied at the end.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::Spec;
use crate::expr::Expr;
use crate::graph::{Destination, Graph, Node};
use crate::op::Map;

pub(super) fn schedule(graph: Graph) -> Graph {
    stage_conflicts(order(own_outputs(graph)))
}

/// Appends a copy of an output, which becomes that output.
fn copy_output(graph: &mut Graph, output: usize) {
    let from = graph.outputs[output].operand.clone();
    let to = Spec::new(from.spec.dtype, from.spec.packed());
    let copy = Map { domain: Some(to.layout.clone()), ..Map::new(Expr::convert(to.dtype, to.dtype)) };
    graph.outputs[output].operand = graph.push(copy, vec![from], &[to]).swap_remove(0);
}

/// Gives each output a whole value of its own that some node writes.
fn own_outputs(mut graph: Graph) -> Graph {
    let mut available: Vec<bool> = graph.writers().iter().map(Option::is_some).collect();
    for output in 0..graph.outputs.len() {
        let operand = &graph.outputs[output].operand;
        if !(graph.covers(operand) && std::mem::take(&mut available[operand.value.index()])) {
            copy_output(&mut graph, output);
        }
    }
    graph
}

/// Keeps the given order, but holds back each write to state for as long as it would conflict and other nodes can run.
fn order(mut graph: Graph) -> Graph {
    let (writers, count) = (graph.writers(), graph.nodes.len());
    let mut readers: Vec<Vec<usize>> = graph.table(Vec::new());
    for (position, node) in graph.nodes.iter().enumerate() {
        node.inputs.iter().for_each(|input| readers[input.value.index()].push(position));
    }
    // Position `count` stands for the moment when nothing can fail any more.
    let mut needs: Vec<usize> = graph
        .nodes
        .iter()
        .map(|node| node.inputs.iter().filter(|x| writers[x.value.index()].is_some()).count())
        .collect();
    let mut prefers = vec![0; count + 1];
    let mut holds_back: Vec<Vec<usize>> = vec![Vec::new(); count + 1];
    let mut prefer = |first: usize, then: usize| {
        holds_back[first].push(then);
        prefers[then] += 1;
    };
    let fallible: Vec<usize> = (0..count).filter(|&position| graph.nodes[position].can_fail).collect();
    fallible.iter().for_each(|&position| prefer(position, count));
    for output in graph.outputs.iter().filter(|output| output.destination != Destination::Fresh) {
        let Some(writer) = writers[output.operand.value.index()] else { continue };
        if !fallible.is_empty() {
            prefer(count, writer);
        }
        if let Destination::Replaces(input) = output.destination {
            readers[graph.inputs[input].index()]
                .iter()
                .filter(|&&reader| reader != writer)
                .for_each(|&reader| prefer(reader, writer));
        }
    }

    // A node is queued when its inputs exist, and again when nothing holds it back any more.
    let mut queue: BinaryHeap<Reverse<(bool, usize)>> =
        (0..count).filter(|&at| needs[at] == 0).map(|at| Reverse((prefers[at] > 0, at))).collect();
    let mut nodes: Vec<Option<Node>> = std::mem::take(&mut graph.nodes).into_iter().map(Some).collect();
    while let Some(Reverse((_, position))) = queue.pop() {
        let Some(node) = nodes[position].take() else { continue };
        let mut released = std::mem::take(&mut holds_back[position]);
        while let Some(next) = released.pop() {
            prefers[next] -= 1;
            match prefers[next] {
                0 if next == count => released.append(&mut holds_back[count]),
                0 if needs[next] == 0 => queue.push(Reverse((false, next))),
                _ => {}
            }
        }
        for &next in node.outputs.iter().flat_map(|output| &readers[output.value.index()]) {
            needs[next] -= 1;
            if needs[next] == 0 {
                queue.push(Reverse((prefers[next] > 0, next)));
            }
        }
        graph.nodes.push(node);
    }
    graph
}

fn stage_conflicts(mut graph: Graph) -> Graph {
    let (writers, last_readers) = (graph.writers(), graph.last_readers());
    let last_fallible = graph.nodes.iter().rposition(|node| node.can_fail);
    for output in 0..graph.outputs.len() {
        let (value, destination) = (graph.outputs[output].operand.value, graph.outputs[output].destination);
        let Some(writer) = writers[value.index()].filter(|_| destination != Destination::Fresh) else { continue };
        let node = &graph.nodes[writer];
        let unread = |input: usize| {
            let (old, index) = (graph.inputs[input], node.outputs.iter().position(|output| output.value == value));
            last_readers[old.index()] <= Some(writer) && index.is_some_and(|index| node.can_overwrite(old, index))
        };
        if last_fallible >= Some(writer) || matches!(destination, Destination::Replaces(input) if !unread(input)) {
            copy_output(&mut graph, output);
        }
    }
    graph
}
