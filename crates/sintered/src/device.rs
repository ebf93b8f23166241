//! Where tensors live, and how many threads the CPU uses.

use std::fmt;

use sintered_cpu::{Cpu, MAX_THREADS};
use sintered_ir::backend::Backend;

/// A place that holds tensors and runs ops on them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Device(Place);

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
enum Place {
    #[default]
    Cpu,
}

impl Device {
    /// The host, where constructors put tensors.
    pub const fn cpu() -> Self {
        Self(Place::Cpu)
    }

    /// Whether this is the host.
    pub fn is_cpu(self) -> bool {
        self == Self::cpu()
    }

    pub(crate) fn backend(self) -> &'static dyn Backend {
        match self.0 {
            Place::Cpu => &Cpu,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Place::Cpu => f.pad("cpu"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// How many threads CPU kernels use. By default it is `SINTERED_THREADS`, or else all the cores that the process may
/// use.
pub fn num_threads() -> usize {
    sintered_cpu::num_threads()
}

/// Sets how many threads CPU kernels use, from 1 to 512. Results do not depend on it.
#[track_caller]
pub fn set_num_threads(count: usize) {
    assert!(
        (1..=MAX_THREADS).contains(&count),
        "set_num_threads: the count must be from 1 to {MAX_THREADS}, not {count}"
    );
    sintered_cpu::set_num_threads(count);
}
