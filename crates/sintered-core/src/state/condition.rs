//! Conditional updates of state, by which a loss scaler skips a step whose gradients overflowed.
//!
//! The *update condition* is a `bool` tensor of rank 0 in the thread's context. While one is set, each update of a
//! parameter or buffer stores `where(condition, new, old)`. So the host never reads the condition, and the step can be
//! compiled.

use crate::Tensor;
use crate::context::ThreadContext;

/// Runs `f`. The parameters and buffers that it updates keep their old values unless `condition` is true. Nested
/// conditions must all be true.
pub fn update_only_if<R>(condition: &Tensor, f: impl FnOnce() -> R) -> R {
    let combined = match update_condition() {
        Some(outer) => outer.logical_and(condition),
        None => condition.clone(),
    };
    with_update_condition(Some(combined), f)
}

/// The condition that is in force on this thread, if any.
pub fn update_condition() -> Option<Tensor> {
    ThreadContext::with(|context| context.update_condition.with(|condition| condition.clone()))
}

/// Runs `f` with no condition in force. It is for an update that has applied the condition itself.
pub fn without_update_condition<R>(f: impl FnOnce() -> R) -> R {
    with_update_condition(None, f)
}

/// Runs `f` with `condition` in place of any other.
pub(crate) fn with_update_condition<R>(mut condition: Option<Tensor>, f: impl FnOnce() -> R) -> R {
    ThreadContext::with(|context| context.update_condition.scope(&mut condition, f))
}

/// The value to store when state is set to `new`. A value of another shape or dtype cannot be mixed with the old one,
/// so it is stored whatever the condition.
pub(super) fn new_or_old(new: Tensor, old: impl FnOnce() -> Tensor) -> Tensor {
    let Some(condition) = update_condition() else { return new };
    let old = old();
    let is_update = old.dtype() == new.dtype() && old.shape() == new.shape();
    if is_update { condition.where_cond(new, old) } else { new }
}
