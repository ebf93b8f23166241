//! Catches a panic that is expected, without printing it.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// The result of `f`, or `None` if it panics.
///
/// The process has one panic hook. The first call wraps it, so that it still gets every other panic, on any thread.
pub(super) fn attempt<R>(f: impl FnOnce() -> R) -> Option<R> {
    static WRAP_HOOK: Once = Once::new();
    WRAP_HOOK.call_once(|| {
        let hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !EXPECTED.get() {
                hook(info);
            }
        }));
    });
    // A panic that cannot be caught ends the process, and then its message is all that the user has.
    let before = EXPECTED.replace(cfg!(panic = "unwind"));
    let result = panic::catch_unwind(AssertUnwindSafe(f));
    EXPECTED.set(before);
    result.ok()
}
