//! The plans of one compiled function, and the choice among them.

use std::sync::Arc;

use parking_lot::Mutex;

use super::guards::Mismatch;
use super::rechecks::{Change, Schedule};
use super::traced::{Lifetime, Traced};
use super::{Entry, Frame, Function, Rewrite};
use crate::Result;
use crate::container::Flat;

/// How a compiled function's cache of plans has fared.
#[derive(Clone, Debug, Default)]
pub struct CompileStats {
    hits: u64,
    traces: u64,
    plans: usize,
    last_retrace: Option<String>,
}

impl CompileStats {
    /// The calls that found a plan.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// The calls that had to build one. A call that traces the function only to check its plan is a hit.
    pub fn traces(&self) -> u64 {
        self.traces
    }

    /// The plans that are kept now.
    pub fn plans(&self) -> usize {
        self.plans
    }

    /// For the last trace after the first, how its call differed from the one before. The wording may change.
    pub fn last_retrace(&self) -> Option<&str> {
        self.last_retrace.as_deref()
    }
}

pub(super) struct Cache {
    pub capacity: usize,
    pub eager_when_full: bool,
    pub trace_every_call: bool,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// The most recently used first.
    plans: Vec<(Arc<Entry>, Schedule)>,
    trust: Trust,
    /// How many calls have run a plan without a trace of their own.
    unchecked_calls: u64,
    stats: CompileStats,
}

/// How far the function can be relied on to do what it did before. It only ever falls.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Trust {
    /// No plan can stand in for it.
    RunEagerly,
    /// It has been seen to change, or may change unseen.
    CheckEveryCall,
    #[default]
    CheckSomeCalls,
}

impl Default for Cache {
    fn default() -> Self {
        Self { capacity: 32, eager_when_full: false, trace_every_call: false, contents: Mutex::default() }
    }
}

impl Cache {
    pub fn clear(&mut self) {
        self.contents.get_mut().plans.clear();
    }

    pub fn stats(&self) -> CompileStats {
        let contents = self.contents.lock();
        CompileStats { plans: contents.plans.len(), ..contents.stats.clone() }
    }

    /// Runs the plan for the frame's arguments, building it if need be. False if the caller is to run eagerly.
    pub fn call(&self, frame: &mut Frame, f: Function<'_>, rewrites: &[Arc<Rewrite>]) -> Result<bool> {
        let mut candidates = std::mem::take(&mut frame.candidates);
        let (trust, is_full) = {
            let contents = self.contents.lock();
            candidates.extend(contents.fitting(&frame.arguments).cloned());
            (contents.trust, contents.plans.len() >= self.capacity)
        };
        if trust == Trust::RunEagerly {
            return Ok(false);
        }
        // State is guarded under its locks, so a plan may still turn out not to fit once it is tried.
        let mut state_mismatch = None;
        let found = candidates
            .drain(..)
            .find(|entry| frame.lock(entry).map_err(|mismatch| _ = state_mismatch.get_or_insert(mismatch)).is_ok());
        frame.candidates = candidates;

        let checks_every_call = self.trace_every_call || trust == Trust::CheckEveryCall;
        match &found {
            Some(entry) if entry.would_cut_gradient(&frame.arguments.tensors) => return Ok(false),
            Some(entry) if !checks_every_call && self.contents.lock().admit_unchecked(entry) => {
                return frame.run(entry).map(|()| true);
            }
            None if self.eager_when_full && is_full => return Ok(false),
            _ => frame.unlock(),
        }
        self.trace_and_run(frame, f, rewrites, found, state_mismatch)
    }

    /// Traces the function, and runs the plan that does the same. `expected` is the one that its guards chose.
    fn trace_and_run(
        &self,
        frame: &mut Frame,
        f: Function<'_>,
        rewrites: &[Arc<Rewrite>],
        mut expected: Option<Arc<Entry>>,
        mut state_mismatch: Option<Mismatch>,
    ) -> Result<bool> {
        let lifetime = if self.trace_every_call { Lifetime::OneCall } else { Lifetime::ManyCalls };
        // Another thread may change the state between the trace and the lock.
        loop {
            let expected = expected.take();
            let known_prefix = expected.as_ref().and_then(|entry| entry.prefix.clone());
            let Some(mut traced) = Traced::unless_known(f, &frame.arguments, lifetime, known_prefix)? else {
                let Some(entry) = expected.filter(|entry| frame.lock(entry).is_ok()) else { continue };
                self.contents.lock().count_hit(&entry);
                return frame.run(&entry).map(|()| true);
            };
            let mut same_ops = self.plan_with_ops(&traced, expected.as_ref(), &frame.arguments);
            if same_ops.is_none() {
                traced = traced.settled(f, &frame.arguments)?;
                same_ops = self.plan_with_ops(&traced, expected.as_ref(), &frame.arguments);
            }
            let change = Change::find(&traced, expected.as_deref(), same_ops.as_deref())?;
            if let Some(change) = &change {
                self.note_change(change, expected.as_ref().or(same_ops.as_ref()), &traced)?;
            }
            if traced.needs_eager() {
                self.contents.lock().trust = Trust::RunEagerly;
                return Ok(false);
            }

            let (captures, doubted) = (traced.trace.captures(), traced.other_threads_used_state);
            frame.custom_ops.clone_from(&traced.trace.custom_ops);
            let entry = match same_ops {
                Some(entry) if !matches!(change, Some(Change::Captured { .. })) => {
                    drop(traced);
                    self.contents.lock().count_hit(&entry);
                    entry
                }
                outdated => {
                    let varying = change.as_ref().filter(|_| traced.joint.is_none()).map(Change::varying);
                    let entry = Arc::new(Entry::build(traced, varying.unwrap_or_default(), rewrites)?);
                    let why = change.map(|change| change.to_string());
                    self.insert(entry.clone(), outdated.as_ref(), &frame.arguments, why, state_mismatch.take());
                    entry
                }
            };
            self.contents.lock().schedule_next_check(&entry, doubted);
            if entry.would_cut_gradient(&frame.arguments.tensors) {
                return Ok(false);
            }
            match frame.lock(&entry) {
                Ok(()) => {
                    frame.arguments.tensors.extend(entry.varying.iter().map(|&position| captures[position].clone()));
                    drop(captures);
                    return frame.run(&entry).map(|()| true);
                }
                Err(mismatch) => state_mismatch = Some(mismatch),
            }
        }
    }

    /// A plan whose trace had the same ops as this one, if perhaps other captured values.
    fn plan_with_ops(&self, traced: &Traced, expected: Option<&Arc<Entry>>, arguments: &Flat) -> Option<Arc<Entry>> {
        let has_ops = |entry: &&Arc<Entry>| entry.signature == traced.signature;
        expected.filter(has_ops).cloned().or_else(|| self.contents.lock().fitting(arguments).find(has_ops).cloned())
    }

    /// Has all later calls checked. It is an error if an earlier one may have missed the change.
    fn note_change(&self, change: &Change, outdated: Option<&Arc<Entry>>, traced: &Traced) -> Result<()> {
        let mut contents = self.contents.lock();
        let is_first = contents.trust == Trust::CheckSomeCalls;
        // A backward pass runs after later calls, so its plan cannot take their values in turn.
        let trust = if traced.joint.is_some() { Trust::RunEagerly } else { Trust::CheckEveryCall };
        contents.trust = contents.trust.min(trust);

        let schedule = outdated.and_then(|entry| contents.position(entry)).map(|at| &contents.plans[at].1);
        let unchecked = schedule.map_or(0, |schedule| contents.unchecked_calls - schedule.unchecked_before);
        if is_first && unchecked > 0 { Err(change.refusal(unchecked)) } else { Ok(()) }
    }

    fn insert(
        &self,
        entry: Arc<Entry>,
        outdated: Option<&Arc<Entry>>,
        arguments: &Flat,
        change: Option<String>,
        state_mismatch: Option<Mismatch>,
    ) {
        let Contents { plans, trust, stats, .. } = &mut *self.contents.lock();
        let mismatch = plans.first().and_then(|(last, _)| last.guards.check(arguments).err()).or(state_mismatch);
        stats.last_retrace = change.or(mismatch.map(|mismatch| mismatch.to_string())).or(stats.last_retrace.take());
        stats.traces += 1;
        if entry.custom_ops.iter().any(|op| op.has_fields()) {
            *trust = Trust::CheckEveryCall.min(*trust);
        }
        plans.retain(|(plan, _)| outdated.is_none_or(|outdated| !Arc::ptr_eq(plan, outdated)));
        plans.insert(0, (entry, Schedule::default()));
        plans.truncate(self.capacity);
    }
}

impl Contents {
    fn fitting<'a>(&'a self, arguments: &'a Flat) -> impl Iterator<Item = &'a Arc<Entry>> {
        self.plans.iter().map(|(entry, _)| entry).filter(|entry| entry.guards.check(arguments).is_ok())
    }

    /// `None` if another thread has pushed it out.
    fn position(&self, entry: &Arc<Entry>) -> Option<usize> {
        self.plans.iter().position(|(other, _)| Arc::ptr_eq(other, entry))
    }

    fn count_hit(&mut self, entry: &Arc<Entry>) {
        self.stats.hits += 1;
        if let Some(position) = self.position(entry) {
            self.plans[..=position].rotate_right(1);
        }
    }

    /// Counts a call that runs this plan without a trace. False if the plan is due for a check instead.
    fn admit_unchecked(&mut self, entry: &Arc<Entry>) -> bool {
        let is_trusted = self.trust == Trust::CheckSomeCalls;
        let admitted = is_trusted && self.position(entry).is_some_and(|at| self.plans[at].1.skip_check());
        if admitted {
            self.unchecked_calls += 1;
            self.count_hit(entry);
        }
        admitted
    }

    fn schedule_next_check(&mut self, entry: &Arc<Entry>, doubted: bool) {
        if let Some(position) = self.position(entry) {
            let longest_gap = if doubted { 1 } else { entry.longest_gap };
            self.plans[position].1.checked(longest_gap, self.unchecked_calls);
        }
    }
}
