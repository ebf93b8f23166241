//! Detects that another thread used state while a function was traced.
//!
//! A trace belongs to one thread. If the function hands work to another thread, that work runs eagerly, and the trace
//! captures its result as a constant. If the work read a parameter, that constant will go stale. There is no way to
//! tell whether another thread works for the function, so any such access makes `compile` check the function on its
//! next call.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::context::OnExit;

static WATCHERS: AtomicU64 = AtomicU64::new(0);
static UNTRACED_ACCESSES: AtomicU64 = AtomicU64::new(0);

/// Runs `f`, and says whether any thread used state outside a trace meanwhile.
pub(crate) fn watching_other_threads<R>(f: impl FnOnce() -> R) -> (R, bool) {
    WATCHERS.fetch_add(1, Relaxed);
    let _leave = OnExit(|| _ = WATCHERS.fetch_sub(1, Relaxed));
    let before = UNTRACED_ACCESSES.load(Relaxed);
    let result = f();
    (result, UNTRACED_ACCESSES.load(Relaxed) != before)
}

/// Notes that this thread reads or writes a cell.
#[inline]
pub(crate) fn note_state_access() {
    if WATCHERS.load(Relaxed) > 0 && !super::is_open() {
        UNTRACED_ACCESSES.fetch_add(1, Relaxed);
    }
}
