//! The deterministic mode, which holds for the whole process.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static DETERMINISTIC: AtomicBool = AtomicBool::new(false);

/// Whether kernels must give the same bits on every run, which rules out atomic sums of floats.
pub fn set_deterministic(deterministic: bool) {
    DETERMINISTIC.store(deterministic, Relaxed);
}

/// See [`set_deterministic`].
pub fn is_deterministic() -> bool {
    DETERMINISTIC.load(Relaxed)
}
