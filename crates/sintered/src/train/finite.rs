//! Which state must be finite to be worth saving.

use sintered_core::internal::{Saving, require};

use crate::module::{Detail, Entry, Visitor};
use crate::{Buffer, Result, State, Stateful, Tensor, no_grad};

/// Refuses a parameter that is not finite, and a buffer that holds NaN or has grown to infinity.
///
/// Any buffer may hold minus infinity, as a mask does. Plus infinity is allowed in a buffer that has never been written
/// or is named in `unbounded`, since a running minimum starts there.
pub(super) fn check(state: &dyn Stateful, unbounded: &[String], step: u64) -> Result<()> {
    let refusal = |name: &str| format!("{name:?} is not finite after step {step}, so the run is not saved");
    for (name, value) in parameters(state) {
        require!(all(&value.is_finite())?, "checkpoint", "{}", refusal(&name));
    }
    for (name, buffer) in buffers(state) {
        let (may_be_infinite, value) = (is_unchanged(&buffer) || unbounded.contains(&name), buffer.tensor());
        let is_allowed = if may_be_infinite { value.le(f64::INFINITY) } else { value.lt(f64::INFINITY) };
        let remedy = "if that is meant, hold it in a `Hyper`, a `Buffer::resizable` or a `Buffer::unsaved`";
        require!(all(&is_allowed)?, "checkpoint", "{}; {remedy}", refusal(&name));
    }
    Ok(())
}

/// The buffers that have been given an infinity before the run's first step.
pub(super) fn unbounded(state: &dyn Stateful) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (name, buffer) in buffers(state) {
        if !is_unchanged(&buffer) && !all(&buffer.tensor().ne(f64::INFINITY))? {
            names.push(name);
        }
    }
    Ok(names)
}

/// Refuses a parameter that holds NaN.
pub(super) fn check_trained(model: &dyn Stateful, step: u64) -> Result<()> {
    for (name, value) in parameters(model) {
        let cause = "a gradient was not finite; `detect_anomaly` finds the op";
        require!(all(&value.le(f64::INFINITY))?, "Trainer", "{name:?} is NaN after step {step}, since {cause}");
    }
    Ok(())
}

fn all(conditions: &Tensor) -> Result<bool> {
    Ok(conditions.all().try_item()? != 0.0)
}

fn is_unchanged(buffer: &Buffer) -> bool {
    (buffer as &dyn State).cell().version() == 0
}

fn parameters(state: &dyn Stateful) -> Vec<(String, Tensor)> {
    let mut found = Vec::new();
    Visitor::walk(state, |name, entry| match entry {
        Entry::Param(param) if param.dtype().is_float() => found.push((name.to_owned(), no_grad(|| param.tensor()))),
        _ => {}
    });
    found
}

/// The saved buffers of floats, other than lists and sums of scores: those rightly record a bad batch.
fn buffers(state: &dyn Stateful) -> Vec<(String, Buffer)> {
    let (mut scores, mut found) = (Vec::new(), Vec::new());
    Visitor::details(state, |name, detail| scores.extend(matches!(detail, Detail::Scores).then(|| name.to_owned())));
    Visitor::walk(state, |name, entry| {
        let Entry::Buffer(buffer) = entry else { return };
        let holder = name.rsplit_once('.').map_or("", |(holder, _)| holder);
        let holds_scores = scores.iter().any(|name| name == holder);
        if buffer.saving() == Saving::Plain && buffer.dtype().is_float() && !holds_scores {
            found.push((name.to_owned(), buffer.clone()));
        }
    });
    found
}
