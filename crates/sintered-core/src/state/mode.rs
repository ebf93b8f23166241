//! Shared `bool`s that decide which ops run, such as training mode. A compiled plan is guarded on those that it read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::context::Modes;
use crate::trace;

/// A shared `bool` with a description. A plan whose trace read one is used only while it keeps that value.
#[derive(Clone, Debug)]
pub struct GuardedFlag(Arc<AtomicBool>, &'static str);

impl GuardedFlag {
    /// A flag that messages describe as `meaning`.
    pub fn new(meaning: &'static str, value: bool) -> Self {
        Self(Arc::new(AtomicBool::new(value)), meaning)
    }

    /// What messages call it.
    pub fn meaning(&self) -> &'static str {
        self.1
    }

    /// A number that only its clones share.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The value. An open trace is guarded on it from now on.
    pub fn get(&self) -> bool {
        let value = self.0.load(Relaxed);
        trace::with(|trace| trace.depends_on(self, value));
        value
    }

    /// Changes the value. Inside a trace that panics, and the message names `op`.
    #[track_caller]
    pub fn set(&self, op: &str, value: bool) {
        trace::forbid(op);
        self.0.store(value, Relaxed);
    }
}

/// Whether a layer is training or evaluating. A layer that behaves differently in the two holds one as a field.
///
/// A clone is another handle to the same switch.
#[derive(Clone, Debug)]
pub struct Mode(GuardedFlag);

impl Mode {
    /// Starts in training.
    pub fn new() -> Self {
        Self(GuardedFlag::new("whether a layer is training", true))
    }

    /// Whether the layer is to train now. Inside [`evaluating`](crate::evaluating) it is not.
    pub fn is_training(&self) -> bool {
        !Modes::current().evaluating && self.0.get()
    }

    /// Switches between training and evaluating.
    #[track_caller]
    pub fn set_training(&self, training: bool) {
        self.0.set(if training { "train" } else { "eval" }, training);
    }

    /// A separate switch in the same position.
    pub fn deep_copy(&self) -> Self {
        Self(GuardedFlag::new(self.0.meaning(), self.0.get()))
    }
}

impl Default for Mode {
    fn default() -> Self {
        Self::new()
    }
}
