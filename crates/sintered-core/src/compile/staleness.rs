//! Detects that a plan has gone stale: its guards hold, but the function no longer does what the plan does.
//!
//! Guards cannot see what a closure captures behind a `Mutex`, an atomic or a `static`. So now and then a call traces
//! the function again, which runs no kernel, and compares that trace with the one that the plan was built from.

use std::fmt;

use super::cached_plan::CachedPlan;
use super::traced::TracedFunction;
use crate::trace::Precondition;
use crate::{Error, Result, Tensor, sorting};

/// How a trace differs from an earlier one that has the same guards.
pub(super) enum TraceChange {
    /// The function applies other ops.
    Ops,
    /// The ops are the same, but some captured value is not.
    Captures {
        /// The sorted positions of the captures that have ever changed.
        varying: Vec<usize>,
        /// The old and the new value of one that has changed now, for the message.
        example: [Tensor; 2],
    },
}

impl TraceChange {
    /// `expected` is the plan that the guards chose for the call. `same_ops` is a plan with the same signature as
    /// `traced`.
    pub fn find(
        traced: &TracedFunction,
        expected: Option<&CachedPlan>,
        same_ops: Option<&CachedPlan>,
    ) -> Result<Option<Self>> {
        if let Some(plan) = same_ops
            && let Some(change) = Self::in_captures(plan, &traced.trace.captures())?
        {
            return Ok(Some(change));
        }
        let has_other_ops = |plan: &CachedPlan| plan.signature != traced.signature && saw_the_same_state(plan, traced);
        Ok(expected.is_some_and(has_other_ops).then_some(Self::Ops))
    }

    /// Compares the constants of `plan` with the values that a new trace has captured.
    fn in_captures(plan: &CachedPlan, captures: &[Tensor]) -> Result<Option<Self>> {
        let mut varying = Vec::new();
        for (position, (old, new)) in plan.captures.iter().zip(captures).enumerate() {
            let is_constant = plan.varying_captures.binary_search(&position).is_err();
            if is_constant && !old.has_same_bits(new)? {
                varying.push(position);
            }
        }
        let Some(&first) = varying.first() else { return Ok(None) };
        let example = [plan.captures[first].clone(), captures[first].clone()];
        varying.extend(&plan.varying_captures);
        sorting::sort_by(&mut varying, usize::cmp);
        Ok(Some(Self::Captures { varying, example }))
    }

    /// The captured values that a new plan should take as inputs.
    pub fn varying_captures(&self) -> Vec<usize> {
        match self {
            Self::Ops => Vec::new(),
            Self::Captures { varying, .. } => varying.clone(),
        }
    }

    /// The error for a change that some earlier calls may have missed.
    pub fn missed_by(&self, unchecked_calls: u64) -> Error {
        Error::invalid(
            "compile",
            format_args!(
                "{self}, and up to {unchecked_calls} calls have run the old plan since; keep what varies in a `Hyper`, a \
                 `Buffer` or the argument, or choose `trace_every_call(true)`"
            ),
        )
    }
}

/// False if another thread has cleared a gradient or changed a flag since the guards chose `plan`. The trace may then
/// differ from the plan for that reason alone, which does not make the plan stale.
fn saw_the_same_state(plan: &CachedPlan, traced: &TracedFunction) -> bool {
    let same_cells = traced.states.iter().all(|state| {
        let Ok(position) = plan.state_ids.binary_search(&state.cell.id()) else { return true };
        match (&plan.states[position].precondition, &state.precondition) {
            (Precondition::Anything, _) | (_, Precondition::Anything) => true,
            (old, new) => old == new,
        }
    });
    let old_flags: foldhash::HashMap<usize, bool> =
        plan.guards.flags.iter().map(|(flag, value)| (flag.address(), *value)).collect();
    let same_flags =
        traced.guards.flags.iter().all(|(flag, new)| old_flags.get(&flag.address()).is_none_or(|old| old == new));
    same_cells && same_flags
}

impl fmt::Display for TraceChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Captures { example: [old, new], .. } = self else {
            return f
                .write_str("the function applies other ops than before, so something that it captures has changed");
        };
        match old.as_number().zip(new.as_number()) {
            Some((old, new)) => write!(f, "a number that the function captures has changed from {old} to {new}"),
            None => write!(f, "a {new:?} that the function captures has changed"),
        }
    }
}
