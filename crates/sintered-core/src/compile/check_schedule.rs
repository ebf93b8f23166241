//! Decides on which calls a function is traced again, to check that its plan has not gone stale.

use sintered_ir::graph::{Graph, Node};

use crate::Device;

/// At least one in this many calls of a plan is checked. On the smallest steps that costs about 1%.
const LONGEST_GAP: u64 = 256;

/// A plan is checked about once each time that one core has done this much arithmetic for every op of its graph.
///
/// On a Zen 5, a core does about 200 GFLOP/s, and tracing an op takes two microseconds with cold caches. This much
/// arithmetic takes 250 times as long, so the checks take about 0.4% of the time.
const FLOPS_FOR_A_TRACED_OP: f64 = 1e8;

/// The most calls from one check of a plan to the next, given its optimised graph. A very large step is checked on every call.
pub(super) fn longest_gap(traced_ops: usize, graph: &Graph, device: Device) -> u64 {
    if !device.is_cpu() {
        return LONGEST_GAP;
    }
    let flops_on_each_core = graph.nodes.iter().map(Node::flops).sum::<f64>() / crate::num_threads() as f64;
    let calls = traced_ops as f64 * FLOPS_FOR_A_TRACED_OP / flops_on_each_core.max(1.0);
    (calls.ceil() as u64).clamp(1, LONGEST_GAP)
}

/// When one plan is checked: on its calls 2, 4 and 8, and then with exponential back-off and jitter, up to its longest
/// gap.
#[derive(Default)]
pub(super) struct CheckSchedule {
    calls: u64,
    next_check: u64,
    /// The function's count of unchecked calls, over all its plans, when this plan was last checked.
    pub unchecked_calls_at_last_check: u64,
}

impl CheckSchedule {
    /// For a plan of a function that has many. Their early checks together would trace it on most calls, and the checks
    /// of its first plans have already shown whether it changes from call to call.
    pub fn starting_late() -> Self {
        Self { calls: 16, ..Self::default() }
    }

    /// Counts a call without a check and returns true, unless a check is due.
    pub fn try_skip_check(&mut self) -> bool {
        let skips = self.calls + 1 < self.next_check;
        self.calls += u64::from(skips);
        skips
    }

    /// Counts a call with a check, and schedules the next check.
    pub fn record_check(&mut self, longest_gap: u64, unchecked_calls: u64) {
        self.calls += 1;
        let gap = self.calls.min(longest_gap);
        // Regular gaps could always miss what a function does on every fourth call, say. Fibonacci hashing varies them.
        let scrambled = self.calls.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let jitter = if self.calls < 8 { 0 } else { scrambled % (gap / 2 + 1) };
        self.next_check = self.calls + gap - jitter;
        self.unchecked_calls_at_last_check = unchecked_calls;
    }
}
