//! Checks that a plan is safe to run. Debug builds do so for every plan.

use super::{Location, Plan};
use crate::graph::ValueId;
use crate::{Invalid, ensure};

/// The writable bytes that a value occupies.
#[derive(Clone, Copy, PartialEq)]
struct Extent {
    /// The output of the graph that holds them, or `None` for the arena.
    output: Option<usize>,
    start: usize,
    end: usize,
}

impl Extent {
    fn overlaps(self, other: Self) -> bool {
        self.output == other.output && self.start.max(other.start) < self.end.min(other.end)
    }
}

impl Plan {
    /// Checks that nothing is overwritten before its last read, and that nothing can fail once state has changed.
    pub fn verify(&self) -> Result<(), Invalid> {
        let graph = &self.graph;
        graph.verify()?;
        let last_readers = graph.last_readers();
        let mut live = graph.inputs.clone();
        live.retain(|&input| matches!(self.locations[input], Some(Location::Output(_))));
        let mut state_changed = false;
        for (position, node) in graph.nodes.iter().enumerate() {
            live.retain(|&value| last_readers[value] >= Some(position));
            for (index, output) in node.outputs.iter().enumerate() {
                let written = self.extent(output.value);
                match written.output {
                    Some(output) => state_changed |= graph.outputs[output].destination.is_state(),
                    None => {
                        ensure!(written.end <= self.arena_bytes, "{} lies beyond the arena", output.value);
                    }
                }
                for &other in &live {
                    let occupied = self.extent(other);
                    if written.overlaps(occupied) {
                        let dies_here = last_readers[other] == Some(position);
                        let is_in_place = dies_here && written == occupied && node.can_overwrite(other, index);
                        ensure!(is_in_place, "{} overwrites {other}", output.value);
                    }
                }
                live.push(output.value);
            }
            ensure!(!(state_changed && node.can_fail), "step {position} can fail after state has changed");
        }
        Ok(())
    }

    fn extent(&self, value: ValueId) -> Extent {
        let bytes = self.graph.bytes(value);
        match self.locations[value] {
            Some(Location::Arena(start)) => Extent { output: None, start, end: start + bytes },
            Some(Location::Output(output)) => Extent { output: Some(output), start: 0, end: bytes },
            Some(Location::Input(_)) | None => Extent { output: None, start: 0, end: 0 },
        }
    }
}
