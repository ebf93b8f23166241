//! Catching a panic that is expected, without printing it. A panic is how a function says that it does not take a size.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

/// What a panic of the exported function means.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnPanic {
    /// It is a bug, which the caller is to see.
    Propagate,
    /// The function does not take the sizes that are being tried.
    SkipSizes,
}

thread_local! {
    static IS_PANIC_EXPECTED: Cell<bool> = const { Cell::new(false) };
}

/// The result of `f`, or `None` if it panics.
pub(super) fn catch_silently<R>(f: impl FnOnce() -> R) -> Option<R> {
    let (mut f, mut result) = (Some(f), None);
    run_silently(&mut || result = f.take().map(|f| f()));
    result
}

/// The process has one panic hook. The first call wraps it, so that it still gets every other panic, on any thread.
fn run_silently(f: &mut dyn FnMut()) {
    static WRAP_HOOK: Once = Once::new();
    WRAP_HOOK.call_once(|| {
        let hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_PANIC_EXPECTED.get() {
                hook(info);
            }
        }));
    });
    // A panic that cannot be caught ends the process, and then its message is all that the user has.
    let before = IS_PANIC_EXPECTED.replace(cfg!(panic = "unwind"));
    let _ = panic::catch_unwind(AssertUnwindSafe(f));
    IS_PANIC_EXPECTED.set(before);
}
