//! The operating system's side of signals. This is the only place that uses `signal_hook`. Without the feature `signals`
//! no handler is installed, so a signal ends the process at once.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// Ctrl-C has this number on every system.
const SIGINT: i32 = 2;

/// What the handlers read and write.
#[derive(Debug, Default)]
pub(super) struct Flags {
    /// The number of the last signal that was caught, or 0. Unlike `requested`, it outlasts the listeners.
    pub caught: Arc<AtomicUsize>,
    /// Whether a signal has come while there was a listener.
    pub requested: Arc<AtomicBool>,
    /// Whether Ctrl-C ends the process. The first Ctrl-C sets this, so that a second one does.
    pub interrupt_kills: Arc<AtomicBool>,
    /// Whether SIGTERM ends the process. No signal sets this, because launchers often send SIGTERM both to a process
    /// and to its group.
    pub terminate_kills: Arc<AtomicBool>,
}

/// Installs the handlers for the life of the process. They run in the order in which they are registered.
#[cfg(feature = "signals")]
pub(super) fn install(flags: &Flags) -> io::Result<()> {
    use signal_hook::consts::SIGTERM;
    use signal_hook::flag;

    flag::register_conditional_default(SIGINT, flags.interrupt_kills.clone())?;
    flag::register_conditional_default(SIGTERM, flags.terminate_kills.clone())?;
    flag::register(SIGINT, flags.interrupt_kills.clone())?;
    for signal in [SIGINT, SIGTERM] {
        flag::register_usize(signal, flags.caught.clone(), signal as usize)?;
        flag::register(signal, flags.requested.clone())?;
    }
    Ok(())
}

#[cfg(not(feature = "signals"))]
pub(super) fn install(_: &Flags) -> io::Result<()> {
    Ok(())
}

pub(super) fn name(signal: i32) -> &'static str {
    if signal == SIGINT { "Ctrl-C" } else { "SIGTERM" }
}

/// Ends the process as `signal` would have without a handler.
#[cfg(feature = "signals")]
pub(super) fn end_process(signal: i32) {
    let _ = signal_hook::low_level::emulate_default_handler(signal);
}

/// No signal has been caught, so none is left to act on.
#[cfg(not(feature = "signals"))]
pub(super) fn end_process(_: i32) {}
