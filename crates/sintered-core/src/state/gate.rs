//! Changes of state that take effect only if a `bool` tensor is true, with no value read on the host.

use crate::Tensor;
use crate::context::Context;

/// Runs `f`. Unless `open`, which has rank 0, is true, the parameters and buffers that it changes keep their values.
pub fn gated<R>(open: &Tensor, f: impl FnOnce() -> R) -> R {
    with_gate(Some(gate().map_or_else(|| open.clone(), |outer| outer.logical_and(open))), f)
}

/// The condition of the innermost [`gated`] on this thread.
pub fn gate() -> Option<Tensor> {
    Context::with(|context| context.gate.with(|open| open.clone()))
}

/// Runs `f` with no gate, for a change that has the condition built in.
pub fn ungated<R>(f: impl FnOnce() -> R) -> R {
    with_gate(None, f)
}

/// Runs `f` with this gate in place of any other.
pub(crate) fn with_gate<R>(mut gate: Option<Tensor>, f: impl FnOnce() -> R) -> R {
    Context::with(|context| context.gate.scope(&mut gate, f))
}

/// What state holds after it is given the value `new`. A value of another shape or dtype is no update, and always
/// passes.
pub(super) fn passed(new: Tensor, old: impl FnOnce() -> Tensor) -> Tensor {
    let Some(open) = gate() else { return new };
    let old = old();
    if (old.dtype(), old.shape()) == (new.dtype(), new.shape()) { open.where_cond(new, old) } else { new }
}
