//! Lays all intermediate values out in one arena. Values that are alive together never overlap; an output takes over
//! the memory of an input that dies at its node where the op allows that, and otherwise the best-fitting gap.

use std::collections::{BTreeMap, BTreeSet};

use super::{Place, Plan};
use crate::graph::{Destination, Graph};

const LINE: usize = 64;

/// Large blocks get a few lines more. Equal powers of two would put the arrays of one loop in the same cache sets.
fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(LINE) + if bytes >= 4096 { 5 * LINE } else { 0 }
}

#[derive(Default)]
struct Arena {
    /// The length of the gap at each start, and the same gaps by length.
    gaps: BTreeMap<usize, usize>,
    by_length: BTreeSet<(usize, usize)>,
    end: usize,
}

impl Arena {
    fn take(&mut self, len: usize) -> usize {
        let fitting = self.by_length.range((len, 0)..).next().map(|&(_, start)| start);
        let last = self.gaps.last_key_value().filter(|(start, len)| *start + *len == self.end).map(|(&start, _)| start);
        let start = fitting.or(last).unwrap_or(self.end);
        let gap = self.close(start);
        self.open(start + len, gap.saturating_sub(len));
        self.end = self.end.max(start + len);
        start
    }

    fn give_back(&mut self, start: usize, len: usize) {
        let before = self.gaps.range(..start).next_back().filter(|(at, len)| *at + *len == start).map(|(&at, _)| at);
        let joined = before.map_or(0, |at| self.close(at)) + len + self.close(start + len);
        self.open(before.unwrap_or(start), joined);
    }

    fn open(&mut self, start: usize, len: usize) {
        if len > 0 {
            self.gaps.insert(start, len);
            self.by_length.insert((len, start));
        }
    }

    /// Removes the gap that starts here, if there is one, and gives its length.
    fn close(&mut self, start: usize) -> usize {
        self.gaps.remove(&start).inspect(|&len| _ = self.by_length.remove(&(len, start))).unwrap_or(0)
    }
}

pub(super) fn plan_memory(graph: Graph) -> Plan {
    let mut places = graph.table(None);
    for (index, output) in graph.outputs.iter().enumerate() {
        places[output.operand.value.index()] = Some(Place::Output(index));
        if let Destination::Replaces(input) = output.destination {
            places[graph.inputs[input].index()] = Some(Place::Output(index));
        }
    }
    let mut read_only = 0..;
    for input in &graph.inputs {
        places[input.index()] = places[input.index()].or_else(|| read_only.next().map(Place::Input));
    }

    let last_readers = graph.last_readers();
    let mut arena = Arena::default();
    // Whether each value's block is still its own to give back.
    let mut holds = graph.table(false);
    for (position, node) in graph.nodes.iter().enumerate() {
        let dies = |value: crate::graph::ValueId| last_readers[value.index()] <= Some(position);
        for (index, output) in node.outputs.iter().enumerate() {
            let (value, bytes) = (output.value, graph[output.value].bytes());
            if places[value.index()].is_some() {
                continue;
            }
            let mut inputs = node.inputs.iter().map(|input| input.value);
            let donor = inputs.find(|&old| {
                holds[old.index()] && dies(old) && graph[old].bytes() == bytes && node.can_overwrite(old, index)
            });
            places[value.index()] = match donor {
                Some(old) => {
                    holds[old.index()] = false;
                    places[old.index()]
                }
                None if bytes == 0 => Some(Place::Arena(0)),
                None => Some(Place::Arena(arena.take(padded(bytes)))),
            };
            holds[value.index()] = bytes > 0;
        }
        for value in node.inputs.iter().chain(&node.outputs).map(|operand| operand.value).filter(|&value| dies(value)) {
            if let (true, Some(Place::Arena(start))) =
                (std::mem::take(&mut holds[value.index()]), places[value.index()])
            {
                arena.give_back(start, padded(graph[value].bytes()));
            }
        }
    }
    Plan { graph, places, arena_bytes: arena.end }
}
