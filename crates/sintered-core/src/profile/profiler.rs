//! Collects the times of kernels while a profile is open.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use sintered_ir::Spec;
use sintered_ir::op::Op;

use super::lines::{Line, LineHistory, LineShare};
use super::{KernelLaunch, KernelTime, Profile, TotalTime};
use crate::context::ThreadContext;
use crate::sorting;

/// A Chrome trace holds the first this many launches. The tables count all of them.
const MAX_EVENTS: usize = 1_000_000;

pub(crate) struct Profiler {
    began: Instant,
    indices: HashMap<(Op, Vec<Spec>), usize>,
    kernels: Vec<KernelTime>,
    events: Vec<KernelLaunch>,
    /// By file and line number.
    lines: HashMap<(&'static str, u32), Launches>,
    /// Those whose line is not known yet.
    pending: Launches,
    pub(super) history: LineHistory,
}

#[derive(Clone, Copy, Default)]
struct Launches {
    calls: usize,
    time: Duration,
}

impl Launches {
    fn add(&mut self, calls: usize, time: Duration) {
        self.calls += calls;
        self.time += time;
    }
}

/// One launch of a kernel.
pub(crate) struct Launch<'a> {
    pub op: &'a Op,
    pub inputs: &'a [Spec],
    pub outputs: &'a [Spec],
    /// If it is empty, the launch belongs to the next line that is noted.
    pub lines: &'a [LineShare],
    pub began: Instant,
    pub time: Duration,
}

#[inline]
pub(crate) fn is_on() -> bool {
    ThreadContext::with(|context| context.profiler.is_set())
}

pub(crate) fn note(launch: Launch<'_>) {
    ThreadContext::with(|context| context.profiler.with(|profiler| profiler.add(launch)));
}

impl Profiler {
    pub(super) fn new() -> Self {
        Self {
            began: Instant::now(),
            indices: HashMap::default(),
            kernels: Vec::new(),
            events: Vec::new(),
            lines: HashMap::default(),
            pending: Launches::default(),
            history: LineHistory::new(),
        }
    }

    fn add(&mut self, Launch { op, inputs, outputs, lines, began, time }: Launch<'_>) {
        let kernel = *self.indices.entry((op.clone(), inputs.to_vec())).or_insert(self.kernels.len());
        if kernel == self.kernels.len() {
            self.kernels.push(KernelTime::new(op, inputs, outputs));
        }
        self.kernels[kernel].calls += 1;
        self.kernels[kernel].time += time;
        if self.events.len() < MAX_EVENTS {
            self.events.push(KernelLaunch { kernel, start: began - self.began, time });
        }

        if lines.is_empty() {
            self.pending.add(1, time);
        }
        for share in lines {
            self.launches_of(share.line).add(1, time.mul_f64(share.fraction));
        }
    }

    fn launches_of(&mut self, line: Line) -> &mut Launches {
        self.lines.entry((line.file(), line.line())).or_default()
    }

    /// Gives `line` all that has no line yet.
    pub(super) fn end_line(&mut self, line: Line) {
        let Launches { calls, time } = std::mem::take(&mut self.pending);
        if calls > 0 {
            self.launches_of(line).add(calls, time);
        }
        self.history.push(line);
    }

    pub(super) fn finish(self) -> Profile {
        let elapsed = self.began.elapsed();
        let mut ops: HashMap<String, Launches> = HashMap::default();
        for ((op, _), &index) in &self.indices {
            ops.entry(op.label()).or_default().add(self.kernels[index].calls, self.kernels[index].time);
        }
        let lines = self.lines.into_iter().map(|((file, line), launches)| (format!("{file}:{line}"), launches));
        let names = self.kernels.iter().map(|kernel| kernel.name.clone()).collect();
        let mut kernels = self.kernels;
        sorting::sort_by_key(&mut kernels, |kernel| Reverse(kernel.time));
        Profile { elapsed, kernels, ops: slowest_first(ops), lines: slowest_first(lines), names, events: self.events }
    }
}

fn slowest_first(totals: impl IntoIterator<Item = (String, Launches)>) -> Vec<TotalTime> {
    let total = |(name, Launches { calls, time })| TotalTime { name, calls, time };
    let mut totals: Vec<_> = totals.into_iter().map(total).collect();
    sorting::sort_by(&mut totals, |a, b| b.time.cmp(&a.time).then_with(|| a.name.cmp(&b.name)));
    totals
}
