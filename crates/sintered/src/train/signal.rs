//! Turning Ctrl-C and SIGTERM into a request that a loop can act on between steps.
//!
//! Handlers cannot be taken away again, so they stay, and do what the system would while nobody is listening.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::{Error, Result};

#[derive(Debug, Default)]
struct Handlers {
    listeners: Mutex<usize>,
    requested: Arc<AtomicBool>,
    interrupt_kills: Arc<AtomicBool>,
    /// Launchers often send SIGTERM both to a process and to its group, so a second one must not kill.
    terminate_kills: Arc<AtomicBool>,
}

/// The number of the last signal that was caught, or 0. Unlike a request, it outlasts the listeners.
static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
/// Whether the program has been told that a run was interrupted by it.
static ACKNOWLEDGED: AtomicBool = AtomicBool::new(false);

static HANDLERS: LazyLock<io::Result<Handlers>> = LazyLock::new(|| {
    let handlers = Handlers::default();
    flag::register_conditional_default(SIGINT, handlers.interrupt_kills.clone())?;
    flag::register_conditional_default(SIGTERM, handlers.terminate_kills.clone())?;
    flag::register(SIGINT, handlers.interrupt_kills.clone())?;
    for signal in [SIGINT, SIGTERM] {
        flag::register_usize(signal, CAUGHT.clone(), signal as usize)?;
        flag::register(signal, handlers.requested.clone())?;
    }
    Ok(handlers)
});

/// While one of these lives, Ctrl-C and SIGTERM do not end the process but ask it to stop.
///
/// A second Ctrl-C ends it at once. So does either signal after the last `StopSignal` has been dropped, even if the
/// program has a handler of its own. [`Checkpoints`](super::Checkpoints) has an example.
///
/// The request is to the whole program: once one has come, a [`Trainer`](super::Trainer) refuses to start.
#[derive(Debug)]
pub struct StopSignal(&'static Handlers);

impl StopSignal {
    /// Starts listening.
    ///
    /// # Errors
    /// If the system refuses a handler.
    pub fn catch() -> Result<Self> {
        let handlers = HANDLERS.as_ref().map_err(|cause| Error::other(format!("cannot catch signals: {cause}")))?;
        let mut listeners = handlers.listeners.lock();
        if *listeners == 0 {
            handlers.set_idle(false);
        }
        *listeners += 1;
        Ok(Self(handlers))
    }

    /// Whether a signal has come.
    pub fn requested(&self) -> bool {
        self.0.requested.load(SeqCst)
    }

    /// Call this before long work, so that a program that was asked to stop does not start it.
    ///
    /// # Errors
    /// If any `StopSignal` of this process has caught a signal, even one that has been dropped since.
    pub fn check() -> Result<()> {
        let name = match caught() {
            None => return Ok(()),
            Some(SIGINT) => "Ctrl-C",
            Some(_) => "SIGTERM",
        };
        Err(Error::other(format!(
            "the program was asked to stop by {name}, so no more is trained; run it again to go on"
        )))
    }

    /// Forgets the signals so far, for a program that means to go on training after one.
    pub fn reset() {
        if let (Some(_), Ok(handlers)) = (caught(), &*HANDLERS) {
            let listeners = handlers.listeners.lock();
            handlers.set_idle(*listeners == 0);
            CAUGHT.store(0, SeqCst);
            ACKNOWLEDGED.store(false, SeqCst);
        }
    }
}

/// The signal that asked this process to stop, if one has.
pub(super) fn caught() -> Option<i32> {
    Some(CAUGHT.load(SeqCst) as i32).filter(|&signal| signal != 0)
}

/// Notes that the program knows of the signal, and will stop by itself.
pub(super) fn acknowledge() {
    ACKNOWLEDGED.fetch_or(caught().is_some(), SeqCst);
}

/// A signal that was put off so that a run could be saved. Dropping this lets it end the process, unless the program has
/// acknowledged it or is still listening.
#[derive(Debug)]
pub(super) struct Deferred;

impl Drop for Deferred {
    fn drop(&mut self) {
        let Some(signal) = caught().filter(|_| !ACKNOWLEDGED.load(SeqCst)) else { return };
        let nobody_listens = HANDLERS.as_ref().is_ok_and(|handlers| *handlers.listeners.lock() == 0);
        if nobody_listens && !std::thread::panicking() {
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        }
    }
}

impl Handlers {
    fn set_idle(&self, idle: bool) {
        self.requested.store(false, SeqCst);
        self.interrupt_kills.store(idle, SeqCst);
        self.terminate_kills.store(idle, SeqCst);
    }
}

impl Drop for StopSignal {
    fn drop(&mut self) {
        let mut listeners = self.0.listeners.lock();
        *listeners -= 1;
        if *listeners == 0 {
            self.0.set_idle(true);
        }
    }
}
