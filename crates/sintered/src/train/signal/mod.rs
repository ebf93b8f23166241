//! Turns Ctrl-C and SIGTERM into a request that a loop can act on between steps.
//!
//! A handler cannot be removed again. So the handlers stay, and while nobody is listening they end the process as the
//! system would.

mod handlers;

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

use self::handlers::Flags;
use crate::{Error, Result};

static FLAGS: LazyLock<Flags> = LazyLock::new(Flags::default);
/// The handlers are installed for the first listener.
static INSTALLED: LazyLock<io::Result<()>> = LazyLock::new(|| handlers::install(&FLAGS));
/// How many [`StopSignal`]s are alive.
static LISTENERS: Mutex<usize> = Mutex::new(0);
/// Whether the program has been told that a signal interrupted a run.
static ACKNOWLEDGED: AtomicBool = AtomicBool::new(false);

/// While one of these lives, Ctrl-C and SIGTERM do not end the process but ask it to stop.
///
/// A second Ctrl-C ends it at once. So does either signal after the last `StopSignal` has been dropped, even if the
/// program has a handler of its own. [`Checkpoints`](super::Checkpoints) has an example.
///
/// The request is to the whole program: once one has come, a [`Trainer`](super::Trainer) refuses to start.
#[derive(Debug)]
pub struct StopSignal(());

impl StopSignal {
    /// Starts listening.
    ///
    /// # Errors
    /// If the system refuses a handler.
    pub fn catch() -> Result<Self> {
        INSTALLED.as_ref().map_err(|cause| Error::other(format!("cannot catch signals: {cause}")))?;
        let mut listeners = LISTENERS.lock();
        if *listeners == 0 {
            rearm(true);
        }
        *listeners += 1;
        Ok(Self(()))
    }

    /// Whether a signal has come.
    #[cfg(feature = "signals")]
    pub fn requested(&self) -> bool {
        FLAGS.requested.load(SeqCst)
    }

    /// Call this before long work, so that a program that was asked to stop does not start it.
    ///
    /// # Errors
    /// If any `StopSignal` of this process has caught a signal, even one that has been dropped since.
    pub fn check() -> Result<()> {
        let Some(name) = caught().map(handlers::name) else { return Ok(()) };
        Err(Error::other(format!(
            "the program was asked to stop by {name}, so no more is trained; run it again to go on"
        )))
    }

    /// Forgets the signals so far, for a program that means to go on training after one.
    #[cfg(feature = "signals")]
    pub fn reset() {
        if caught().is_some() {
            let listeners = LISTENERS.lock();
            rearm(*listeners > 0);
            FLAGS.caught.store(0, SeqCst);
            ACKNOWLEDGED.store(false, SeqCst);
        }
    }
}

impl Drop for StopSignal {
    fn drop(&mut self) {
        let mut listeners = LISTENERS.lock();
        *listeners -= 1;
        if *listeners == 0 {
            rearm(false);
        }
    }
}

/// Forgets any request. The next signal is then a request if somebody listens, and otherwise ends the process.
fn rearm(has_listener: bool) {
    FLAGS.requested.store(false, SeqCst);
    FLAGS.interrupt_kills.store(!has_listener, SeqCst);
    FLAGS.terminate_kills.store(!has_listener, SeqCst);
}

/// The signal that asked this process to stop, if one has.
pub(super) fn caught() -> Option<i32> {
    Some(FLAGS.caught.load(SeqCst) as i32).filter(|&signal| signal != 0)
}

/// Notes that the program knows of the signal, and will stop by itself.
pub(super) fn acknowledge() {
    ACKNOWLEDGED.fetch_or(caught().is_some(), SeqCst);
}

/// A signal that was put off so that a run could be saved. Dropping this lets it end the process, unless the program has
/// acknowledged it or is still listening.
#[derive(Debug)]
pub(super) struct DeferredSignal;

impl Drop for DeferredSignal {
    fn drop(&mut self) {
        let Some(signal) = caught() else { return };
        let program_will_stop = ACKNOWLEDGED.load(SeqCst) || *LISTENERS.lock() > 0 || std::thread::panicking();
        if !program_will_stop {
            handlers::end_process(signal);
        }
    }
}
