//! The cache of one compiled function's plans. For each call, it decides whether to run a plan, to trace, or to run
//! eagerly.

use std::sync::Arc;

use parking_lot::Mutex;

use super::cached_plan::CachedPlan;
use super::frame::CallFrame;
use super::guards::GuardFailure;
use super::plan_table::{Capacity, FEW_PLANS, PlanTable};
use super::rewrite::Rewrite;
use super::staleness::TraceChange;
use super::traced::{FlatFunction, TraceValidity, TracedFunction};
use crate::Result;
use crate::container::Flat;

/// The statistics of a compiled function's cache of plans.
#[derive(Clone, Debug, Default)]
pub struct CompileStats {
    hits: u64,
    traces: u64,
    plans: usize,
    last_retrace: Option<String>,
}

impl CompileStats {
    /// How many calls found a plan.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// How many calls had to build a plan. A call that traces the function only to check its plan counts as a hit.
    pub fn traces(&self) -> u64 {
        self.traces
    }

    /// How many plans the cache holds now.
    pub fn plans(&self) -> usize {
        self.plans
    }

    /// The reason for the last recompilation: how its call differed from the one before. The wording may change.
    pub fn last_retrace(&self) -> Option<&str> {
        self.last_retrace.as_deref()
    }
}

pub(super) enum CallOutcome {
    /// A plan has run, and its results are in the frame.
    RanPlan,
    /// Nothing has run. The caller must run the function eagerly.
    NeedsEager,
}

#[derive(Default)]
pub(super) struct PlanCache {
    /// The limit that the user chose, if any.
    pub max_plans: Option<usize>,
    pub eager_when_full: bool,
    pub trace_every_call: bool,
    /// This lock is never held while the function is traced or a plan runs.
    state: Mutex<CacheState>,
}

#[derive(Default)]
struct CacheState {
    plans: PlanTable,
    policy: CheckPolicy,
    /// How many calls have run a plan without tracing the function.
    unchecked_calls: u64,
    stats: CompileStats,
}

/// How carefully the function's calls are checked. A function starts with the first policy, and only moves down the
/// list.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum CheckPolicy {
    /// Each plan is checked when its schedule says so.
    #[default]
    CheckSomeCalls,
    /// What the function captures has been seen to change, or could change unseen.
    CheckEveryCall,
    /// No plan can do what the function does.
    RunEagerly,
}

impl PlanCache {
    pub fn clear(&mut self) {
        self.state.get_mut().plans = PlanTable::default();
    }

    fn capacity(&self) -> Capacity {
        let max_plans = self.max_plans.or(self.eager_when_full.then_some(FEW_PLANS));
        max_plans.map_or(Capacity::ByMemory, Capacity::Plans)
    }

    pub fn stats(&self) -> CompileStats {
        let state = self.state.lock();
        CompileStats { plans: state.plans.len(), ..state.stats.clone() }
    }

    /// Runs a plan on the arguments in `frame`, and builds that plan first if need be.
    pub fn call(&self, frame: &mut CallFrame, f: FlatFunction<'_>, rewrites: &[Arc<Rewrite>]) -> Result<CallOutcome> {
        let mut candidates = std::mem::take(&mut frame.candidates);
        let (policy, plans) = {
            let state = self.state.lock();
            candidates.extend(state.plans.candidates(&frame.arguments).cloned());
            (state.policy, state.plans.len())
        };
        if policy == CheckPolicy::RunEagerly {
            return Ok(CallOutcome::NeedsEager);
        }

        // The guards on cells can be checked only under their locks, so a candidate may still turn out not to fit.
        let (mut chosen, mut state_failure) = (None, None);
        for plan in candidates.drain(..) {
            match frame.lock_state(&plan) {
                Ok(()) => {
                    chosen = Some(plan);
                    break;
                }
                Err(failure) => state_failure = state_failure.or(Some(failure)),
            }
        }
        frame.candidates = candidates;

        if let Some(plan) = &chosen {
            if plan.would_cut_gradient(&frame.arguments.tensors) {
                return Ok(CallOutcome::NeedsEager);
            }
            let may_skip_check = !self.trace_every_call && policy == CheckPolicy::CheckSomeCalls;
            if may_skip_check && self.state.lock().try_skip_check(plan) {
                // This is the path of a warm call.
                return frame.run(plan).map(|()| CallOutcome::RanPlan);
            }
            // Tracing reads the cells, so they must not stay locked.
            frame.unlock_state();
        } else if self.eager_when_full && matches!(self.capacity(), Capacity::Plans(most) if plans >= most) {
            return Ok(CallOutcome::NeedsEager);
        }
        self.trace_and_run(frame, f, rewrites, chosen, state_failure)
    }

    /// Traces the function, finds or builds the plan that matches the trace, and runs it.
    ///
    /// `expected` is the plan that the guards chose, if any. `state_failure` says why a candidate's guards on cells
    /// failed.
    fn trace_and_run(
        &self,
        frame: &mut CallFrame,
        f: FlatFunction<'_>,
        rewrites: &[Arc<Rewrite>],
        mut expected: Option<Arc<CachedPlan>>,
        mut state_failure: Option<GuardFailure>,
    ) -> Result<CallOutcome> {
        let validity = if self.trace_every_call { TraceValidity::OneCall } else { TraceValidity::ManyCalls };
        // Another thread may change a cell between the trace and the lock. Then the loop starts again, and expects no
        // plan.
        loop {
            let expected = expected.take();
            let prefix = expected.as_ref().and_then(|plan| plan.prefix.clone());
            let Some(mut traced) = TracedFunction::unless_prefix_matches(f, &frame.arguments, validity, prefix)? else {
                // The forward pass was that of the expected plan, so the rest is too.
                let Some(plan) = expected.filter(|plan| frame.lock_state(plan).is_ok()) else { continue };
                self.state.lock().count_hit(&plan);
                return frame.run(&plan).map(|()| CallOutcome::RanPlan);
            };

            // Compare the trace with the plans.
            let mut same_ops = self.plan_with_same_ops(&traced, expected.as_ref(), &frame.arguments);
            if same_ops.is_none() {
                traced = traced.steady_state(f, &frame.arguments)?;
                same_ops = self.plan_with_same_ops(&traced, expected.as_ref(), &frame.arguments);
            }
            let change = TraceChange::find(&traced, expected.as_deref(), same_ops.as_deref())?;
            if let Some(change) = &change {
                self.state.lock().note_change(change, expected.as_ref().or(same_ops.as_ref()), &traced)?;
            }
            if traced.needs_eager() {
                self.state.lock().tighten_policy(CheckPolicy::RunEagerly);
                return Ok(CallOutcome::NeedsEager);
            }

            // Reuse the plan with the same ops if its constants are still right. Otherwise build one.
            let (captures, check_next_call) = (traced.trace.captures(), traced.other_threads_used_state);
            frame.custom_ops.clone_from(&traced.trace.custom_ops);
            let constants_changed = matches!(change, Some(TraceChange::Captures { .. }));
            let plan = match same_ops {
                Some(plan) if !constants_changed => {
                    // The trace may hold the old values of cells, which would keep them from being updated in place.
                    drop(traced);
                    self.state.lock().count_hit(&plan);
                    plan
                }
                stale => {
                    let varying = change.as_ref().filter(|_| traced.joint.is_none()).map(TraceChange::varying_captures);
                    let plan = Arc::new(CachedPlan::build(traced, varying.unwrap_or_default(), rewrites)?);
                    let state = &mut *self.state.lock();
                    state.count_compilation(change, &frame.arguments, state_failure.take());
                    state.insert(plan.clone(), stale.as_ref(), self.capacity());
                    plan
                }
            };
            self.state.lock().schedule_next_check(&plan, check_next_call);

            if plan.would_cut_gradient(&frame.arguments.tensors) {
                return Ok(CallOutcome::NeedsEager);
            }
            match frame.lock_state(&plan) {
                Ok(()) => {
                    let varying = plan.varying_captures.iter().map(|&position| captures[position].clone());
                    frame.arguments.tensors.extend(varying);
                    drop(captures);
                    return frame.run(&plan).map(|()| CallOutcome::RanPlan);
                }
                Err(failure) => state_failure = Some(failure),
            }
        }
    }

    /// A plan whose trace had the same signature as `traced`. Its captured values may differ.
    fn plan_with_same_ops(
        &self,
        traced: &TracedFunction,
        expected: Option<&Arc<CachedPlan>>,
        arguments: &Flat,
    ) -> Option<Arc<CachedPlan>> {
        let has_same_ops = |plan: &&Arc<CachedPlan>| plan.signature == traced.signature;
        let among_others = || self.state.lock().plans.candidates(arguments).find(has_same_ops).cloned();
        expected.filter(has_same_ops).cloned().or_else(among_others)
    }
}

impl CacheState {
    fn tighten_policy(&mut self, policy: CheckPolicy) {
        self.policy = self.policy.max(policy);
    }

    /// Counts a hit, and makes `plan` the most recently used.
    fn count_hit(&mut self, plan: &Arc<CachedPlan>) {
        self.stats.hits += 1;
        self.plans.mark_as_used(plan);
    }

    /// Counts a new plan, and notes why it was needed. That is `change` if the function itself changed, else the failed
    /// guard of the most recently used plan, and else `state_failure`.
    fn count_compilation(
        &mut self,
        change: Option<TraceChange>,
        arguments: &Flat,
        state_failure: Option<GuardFailure>,
    ) {
        let failure =
            self.plans.most_recently_used().and_then(|last| last.guards.check(arguments).err()).or(state_failure);
        let reason = change.map(|change| change.to_string()).or_else(|| failure.map(|failure| failure.to_string()));
        if reason.is_some() {
            self.stats.last_retrace = reason;
        }
        self.stats.traces += 1;
    }

    /// Adds `plan` in place of the `stale` one, if any, and evicts the least recently used plans beyond `capacity`.
    fn insert(&mut self, plan: Arc<CachedPlan>, stale: Option<&Arc<CachedPlan>>, capacity: Capacity) {
        // Only a trace can tell a plan what fields a user's op has in this call.
        if plan.custom_ops.iter().any(|op| op.has_fields()) {
            self.tighten_policy(CheckPolicy::CheckEveryCall);
        }
        if let Some(stale) = stale {
            self.plans.remove(stale);
        }
        self.plans.insert(plan, capacity);
    }

    /// Has every later call checked, now that the function has changed. It is an error if earlier calls ran the `stale`
    /// plan without a check, since their results may have been wrong.
    fn note_change(
        &mut self,
        change: &TraceChange,
        stale: Option<&Arc<CachedPlan>>,
        traced: &TracedFunction,
    ) -> Result<()> {
        let was_skipping_checks = self.policy == CheckPolicy::CheckSomeCalls;
        // A backward program runs some time after its call, so it cannot take values that are different in each call.
        self.tighten_policy(if traced.joint.is_some() { CheckPolicy::RunEagerly } else { CheckPolicy::CheckEveryCall });

        let Some(schedule) = stale.and_then(|plan| self.plans.schedule_of(plan)) else { return Ok(()) };
        let unchecked_since = self.unchecked_calls - schedule.unchecked_calls_at_last_check;
        if was_skipping_checks && unchecked_since > 0 { Err(change.missed_by(unchecked_since)) } else { Ok(()) }
    }

    /// Counts a call that runs `plan` without a trace and returns true, unless the plan is due for a check.
    fn try_skip_check(&mut self, plan: &Arc<CachedPlan>) -> bool {
        // Another thread may have changed the policy, or evicted the plan, since it was chosen.
        let Some(schedule) = self.plans.schedule_of(plan) else { return false };
        let skips = self.policy == CheckPolicy::CheckSomeCalls && schedule.try_skip_check();
        if skips {
            self.unchecked_calls += 1;
            self.count_hit(plan);
        }
        skips
    }

    fn schedule_next_check(&mut self, plan: &Arc<CachedPlan>, check_next_call: bool) {
        if let Some(schedule) = self.plans.schedule_of(plan) {
            schedule.record_check(if check_next_call { 1 } else { plan.longest_gap }, self.unchecked_calls);
        }
    }
}
