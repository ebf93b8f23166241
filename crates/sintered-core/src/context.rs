//! Everything that holds on one thread for the length of a closure: the modes, and whatever intercepts ops.
//!
//! It is all in one [`Context`], which the guards of compiled functions take apart field by field. So a new mode does not
//! build until those say what it means for a plan.

use std::cell::{Cell, RefCell};

use crate::custom_op::RunningPlan;
use crate::trace::Trace;
use crate::{Generator, Precision, Tensor, autograd, profile};

/// What one thread is in the middle of.
pub(crate) struct Context {
    pub modes: Cell<Modes>,
    /// The loss scaler's condition, without which no parameter or buffer changes.
    pub gate: Scoped<Tensor>,
    /// Where random numbers come from. It is unset until the thread first draws one.
    pub generator: Scoped<Generator>,
    /// How many `with_generator` scopes are open.
    pub generator_depth: Cell<usize>,
    /// Records ops instead of running them.
    pub trace: Scoped<Trace>,
    /// Notes ops, so that a checkpoint can run them again.
    pub tape: Scoped<autograd::Recorder>,
    /// Whether each op's results are searched for NaN.
    pub anomaly_watch: Cell<bool>,
    /// Times kernels.
    pub profiler: Scoped<profile::Recorder>,
    /// The plan that is running, if it calls a user's kernel.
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
    static CONTEXT: Context = const {
        Context {
            modes: Cell::new(Modes { grad: true, evaluating: false, precision: Precision::F32 }),
            gate: Scoped::unset(),
            generator: Scoped::unset(),
            generator_depth: Cell::new(0),
            trace: Scoped::unset(),
            tape: Scoped::unset(),
            anomaly_watch: Cell::new(false),
            profiler: Scoped::unset(),
            running_plan: Scoped::unset(),
        }
    };
}

impl Context {
    /// Shows `f` this thread's context.
    #[inline]
    pub fn with<R>(f: impl FnOnce(&Self) -> R) -> R {
        CONTEXT.with(f)
    }
}

/// Runs a closure when dropped, so that a panic restores a scope too.
pub struct OnExit<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnExit<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs `f` with `value` in `cell`.
#[inline]
pub(crate) fn set_during<T: Copy, R>(cell: &Cell<T>, value: T, f: impl FnOnce() -> R) -> R {
    let outer = cell.replace(value);
    let _restore = OnExit(|| cell.set(outer));
    f()
}

/// A part of the context that may be absent.
pub(crate) struct Scoped<T> {
    /// Kept apart, so that it can be asked while the value is borrowed.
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

    /// Lends the value to `f`, if there is one. `f` must not ask for it again.
    #[inline]
    pub fn with<R>(&self, f: impl FnOnce(&mut T) -> R) -> Option<R> {
        if self.is_set() { self.value.borrow_mut().as_mut().map(f) } else { None }
    }

    pub fn replace(&self, value: Option<T>) -> Option<T> {
        self.is_set.set(value.is_some());
        self.value.replace(value)
    }

    /// Runs `f` with `value` in place of the present one. Afterwards `value` holds whatever `f` has made of it.
    pub fn scope<R>(&self, value: &mut Option<T>, f: impl FnOnce() -> R) -> R {
        let mut swap = || *value = self.replace(value.take());
        swap();
        let _restore = OnExit(swap);
        f()
    }

    /// Runs `f` as if there were no value, and lends it the one that there was.
    pub fn lifted<R>(&self, f: impl FnOnce(Option<&mut T>) -> R) -> R {
        struct Restore<'a, T>(&'a Scoped<T>, Option<T>);

        impl<T> Drop for Restore<'_, T> {
            fn drop(&mut self) {
                self.0.replace(self.1.take());
            }
        }

        if self.is_set() { f(Restore(self, self.replace(None)).1.as_mut()) } else { f(None) }
    }
}

impl Modes {
    #[inline]
    pub fn current() -> Self {
        Context::with(|context| context.modes.get())
    }

    #[inline]
    pub fn scope<R>(self, f: impl FnOnce() -> R) -> R {
        Context::with(|context| set_during(&context.modes, self, f))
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

/// Runs `f` with recording on, even inside [`no_grad`].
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
