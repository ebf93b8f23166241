//! Finding out that a function no longer does what its plan does.
//!
//! Guards cannot see what a closure captures behind a `Mutex`, an atomic or a `static`. So now and then a call traces the
//! function again, which runs no kernel, and compares that trace with the one that the plan was built from.

use std::fmt;

use sintered_ir::graph::{Graph, Node};

use super::build::Entry;
use super::traced::Traced;
use crate::{Device, Error, Result, Tensor};

/// At least one in this many calls of a plan is checked. On the smallest steps that costs about 1%.
const LONGEST_GAP: u64 = 256;

/// The arithmetic that one core does in 250 times the time that it takes to trace an op: about 200 GFLOP/s, and two
/// microseconds with cold caches, on a Zen 5. So checks take about 0.4% of the time.
const FLOPS_FOR_A_TRACED_OP: f64 = 1e8;

/// The most calls from one check of this graph's plan to the next. A very large step is checked on every call.
pub(super) fn longest_gap(graph: &Graph, device: Device) -> u64 {
    if !device.is_cpu() {
        return LONGEST_GAP;
    }
    let flops_on_each_core = graph.nodes.iter().map(Node::flops).sum::<f64>() / crate::num_threads() as f64;
    let calls = graph.nodes.len() as f64 * FLOPS_FOR_A_TRACED_OP / flops_on_each_core.max(1.0);
    (calls.ceil() as u64).clamp(1, LONGEST_GAP)
}

/// When a plan is checked: on its calls 2, 4 and 8, and then at irregular gaps that grow until they are at their longest.
#[derive(Default)]
pub(super) struct Schedule {
    calls: u64,
    next_check: u64,
    /// How many calls of any of the function's plans had gone unchecked when this one was last checked.
    pub unchecked_before: u64,
}

impl Schedule {
    /// Counts a call without a check, unless one is due.
    pub fn skip_check(&mut self) -> bool {
        let skips = self.calls + 1 < self.next_check;
        self.calls += u64::from(skips);
        skips
    }

    /// Counts a call with a check.
    pub fn checked(&mut self, longest_gap: u64, unchecked_calls: u64) {
        self.calls += 1;
        let gap = self.calls.min(longest_gap);
        // Regular gaps could always miss what a function does on every fourth call, say. Fibonacci hashing varies them.
        let scrambled = self.calls.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let jitter = if self.calls < 8 { 0 } else { scrambled % (gap / 2 + 1) };
        self.next_check = self.calls + gap - jitter;
        self.unchecked_before = unchecked_calls;
    }
}

/// How a trace differs from an earlier one under the same guards.
pub(super) enum Change {
    Ops,
    /// The ops are the same, but not all the captured values.
    Captured {
        /// The positions of those that have ever changed.
        varying: Vec<usize>,
        /// The old and the new value of one that has changed now.
        example: [Tensor; 2],
    },
}

impl Change {
    /// `expected` is the plan that the guards chose for the call, and `same_ops` one with the ops of its trace.
    pub fn find(traced: &Traced, expected: Option<&Entry>, same_ops: Option<&Entry>) -> Result<Option<Self>> {
        if let Some(entry) = same_ops {
            let captures = traced.trace.captures();
            let mut changed = Vec::new();
            for (position, (old, new)) in entry.captures.iter().zip(&captures).enumerate() {
                if entry.varying.binary_search(&position).is_err() && !old.has_same_bits(new)? {
                    changed.push(position);
                }
            }
            if let Some(&first) = changed.first() {
                let example = [entry.captures[first].clone(), captures[first].clone()];
                changed.extend(&entry.varying);
                changed.sort_unstable();
                return Ok(Some(Self::Captured { varying: changed, example }));
            }
        }
        let differs = |entry: &Entry| entry.signature != traced.signature && saw_the_same_state(entry, traced);
        Ok(expected.is_some_and(differs).then_some(Self::Ops))
    }

    /// The captured values that a new plan should take as inputs.
    pub fn varying(&self) -> Vec<usize> {
        match self {
            Self::Ops => Vec::new(),
            Self::Captured { varying, .. } => varying.clone(),
        }
    }

    pub fn refusal(&self, unchecked_calls: u64) -> Error {
        Error::invalid(
            "compile",
            format_args!(
                "{self}, and up to {unchecked_calls} calls have run the old plan since; keep what varies in a `Hyper`, a \
                 `Buffer` or the argument, or choose `trace_every_call(true)`"
            ),
        )
    }
}

/// False if another thread has cleared a gradient or flipped a switch since the guards chose the plan. The trace may then
/// differ from it for that reason alone.
fn saw_the_same_state(entry: &Entry, traced: &Traced) -> bool {
    let same_cells = traced.states.iter().all(|new| {
        let old = entry.state_ids.binary_search(&new.cell.id()).map(|at| &entry.states[at].expects);
        old.ok().and_then(Option::as_ref).zip(new.expects.as_ref()).is_none_or(|(old, new)| old == new)
    });
    let positions: foldhash::HashMap<usize, bool> =
        entry.guards.flags.iter().map(|(flag, position)| (flag.address(), *position)).collect();
    let same_flags =
        traced.guards.flags.iter().all(|(flag, new)| positions.get(&flag.address()).is_none_or(|old| old == new));
    same_cells && same_flags
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Captured { example: [old, new], .. } = self else {
            return f
                .write_str("the function applies other ops than before, so something that it captures has changed");
        };
        match old.as_number().zip(new.as_number()) {
            Some((old, new)) => write!(f, "a number that the function captures has changed from {old} to {new}"),
            None => write!(f, "a {new:?} that the function captures has changed"),
        }
    }
}
