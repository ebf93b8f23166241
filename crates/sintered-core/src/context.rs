//! The per-thread context: every mode and every recorder that is scoped to a closure, as `no_grad` is.
//!
//! They are all fields of one [`ThreadContext`], which `compile/guards.rs` destructures exhaustively. So a new field
//! does not compile until that file says whether a compiled plan depends on it.

use std::cell::{Cell, RefCell};

use crate::custom_op::RunningPlan;
use crate::trace::Trace;
use crate::{Generator, Precision, Tensor, autograd, profile};

/// The modes and recorders that are active on one thread.
pub(crate) struct ThreadContext {
    pub modes: Cell<Modes>,
    /// A `bool` tensor that must be true for any parameter or buffer to change. A loss scaler sets it to skip a step.
    pub update_condition: Scoped<Tensor>,
    /// Where random numbers come from. It is unset until the thread first draws one.
    pub generator: Scoped<Generator>,
    /// How many `with_generator` scopes are open.
    pub generator_depth: Cell<usize>,
    /// The trace that records ops instead of running them, while a function is compiled.
    pub trace: Scoped<Trace>,
    /// The tape that records the ops inside a `checkpoint`, so that the backward pass can recompute them.
    pub tape: Scoped<autograd::TapeRecorder>,
    /// Whether `detect_anomaly` is searching each op's results for NaN.
    pub anomaly_watch: Cell<bool>,
    /// The profiler that times each kernel.
    pub profiler: Scoped<profile::Profiler>,
    /// Whether the ops belong to a larger one, whose caller's line they all get in a profile.
    pub is_inside_op: Cell<bool>,
    /// The compiled plan that is running. It is set only if the plan contains a `CustomOp`.
    pub running_plan: Scoped<RunningPlan>,
}

/// The plain switches that change what an op does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Modes {
    pub grad: bool,
    pub evaluating: bool,
    pub precision: Precision,
}

thread_local! {
    static CONTEXT: ThreadContext = const {
        ThreadContext {
            modes: Cell::new(Modes { grad: true, evaluating: false, precision: Precision::F32 }),
            update_condition: Scoped::unset(),
            generator: Scoped::unset(),
            generator_depth: Cell::new(0),
            trace: Scoped::unset(),
            tape: Scoped::unset(),
            anomaly_watch: Cell::new(false),
            profiler: Scoped::unset(),
            is_inside_op: Cell::new(false),
            running_plan: Scoped::unset(),
        }
    };
}

impl ThreadContext {
    /// Shows `f` this thread's context.
    #[inline]
    pub fn with<R>(f: impl FnOnce(&Self) -> R) -> R {
        CONTEXT.with(f)
    }
}

/// A scope guard: it runs its closure when it is dropped, so also when a panic unwinds the scope.
pub struct OnExit<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnExit<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs `f` with `value` in `cell`, and then restores the old value.
#[inline]
pub(crate) fn set_during<T: Copy, R>(cell: &Cell<T>, value: T, f: impl FnOnce() -> R) -> R {
    let outer = cell.replace(value);
    let _restore = OnExit(|| cell.set(outer));
    f()
}

/// A part of the context that may be absent.
pub(crate) struct Scoped<T> {
    /// Whether `value` is `Some`. It is a separate field so that it can be read while `value` is borrowed.
    is_set: Cell<bool>,
    value: RefCell<Option<T>>,
}

impl<T> Scoped<T> {
    const fn unset() -> Self {
        Self { is_set: Cell::new(false), value: RefCell::new(None) }
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.is_set.get()
    }

    /// Calls `f` on the value, if there is one. The value is borrowed meanwhile, so `f` must not access it again.
    #[inline]
    pub fn with<R>(&self, f: impl FnOnce(&mut T) -> R) -> Option<R> {
        if !self.is_set() {
            return None;
        }
        Some(f(self.value.borrow_mut().as_mut()?))
    }

    /// As [`with`](Self::with), but does nothing while the value is borrowed.
    #[inline]
    pub fn unless_borrowed<R>(&self, f: impl FnOnce(&mut T) -> R) -> Option<R> {
        if !self.is_set() {
            return None;
        }
        Some(f(self.value.try_borrow_mut().ok()?.as_mut()?))
    }

    pub fn replace(&self, mut value: Option<T>) -> Option<T> {
        self.swap(&mut value);
        value
    }

    /// Runs `f` with `value` in place of the current one. Afterwards `value` holds whatever `f` has made of it.
    pub fn scope<R>(&self, value: &mut Option<T>, f: impl FnOnce() -> R) -> R {
        self.swap(value);
        let _restore = OnExit(|| self.swap(value));
        f()
    }

    #[inline(never)]
    fn swap(&self, value: &mut Option<T>) {
        std::mem::swap(&mut *self.value.borrow_mut(), value);
        self.is_set.set(self.value.borrow().is_some());
    }

    /// Unsets the value while `f` runs, and passes it to `f` as an argument.
    pub fn unset_during<R>(&self, f: impl FnOnce(Option<&mut T>) -> R) -> R {
        if !self.is_set() {
            return f(None);
        }
        let mut restore = Restore { scoped: self, value: None };
        self.swap(&mut restore.value);
        f(restore.value.as_mut())
    }
}

/// Puts a value back into a [`Scoped`] when it is dropped.
struct Restore<'a, T> {
    scoped: &'a Scoped<T>,
    value: Option<T>,
}

impl<T> Drop for Restore<'_, T> {
    fn drop(&mut self) {
        self.scoped.swap(&mut self.value);
    }
}

impl Modes {
    #[inline(never)]
    pub fn current() -> Self {
        ThreadContext::with(|context| context.modes.get())
    }

    #[inline]
    pub fn scope<R>(self, f: impl FnOnce() -> R) -> R {
        // This guard is not generic, unlike `set_during`, since there is a scope for each `no_grad` in a program.
        struct RestoreModes(Modes);

        impl Drop for RestoreModes {
            #[inline]
            fn drop(&mut self) {
                self.0.make_current();
            }
        }

        let _restore = RestoreModes(self.make_current());
        f()
    }

    /// Returns the modes that were current before.
    #[inline(never)]
    fn make_current(self) -> Self {
        ThreadContext::with(|context| context.modes.replace(self))
    }
}

/// Runs `f` without recording anything for a backward pass, which saves time and memory.
///
/// ```
/// # use sintered::prelude::*;
/// let w = Param::new(Tensor::ones([3]));
/// assert!(!no_grad(|| w.tensor() * 2.0).requires_grad());
/// ```
pub fn no_grad<R>(f: impl FnOnce() -> R) -> R {
    Modes { grad: false, ..Modes::current() }.scope(f)
}

/// Runs `f` with autograd recording, even inside [`no_grad`].
pub fn enable_grad<R>(f: impl FnOnce() -> R) -> R {
    Modes { grad: true, ..Modes::current() }.scope(f)
}

/// Whether ops on this thread are recorded for a backward pass.
pub fn is_grad_enabled() -> bool {
    Modes::current().grad
}

/// Runs `f` with every layer in evaluation mode, on this thread only. Gradients are still recorded.
pub fn evaluating<R>(f: impl FnOnce() -> R) -> R {
    Modes { evaluating: true, ..Modes::current() }.scope(f)
}
