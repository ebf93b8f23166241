//! Tells the ways in which a call can stop apart, so that only a deliberate refusal passes an error case.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;

/// Why a call gave no result.
pub enum Stop {
    /// The library panicked at its caller's line or returned an error, or its types cannot express an argument.
    Refused(String),
    /// The case is malformed, or the library panicked at a line of its own.
    Broken(String),
}

impl Stop {
    /// Ends the call that [`attempt`] is running.
    pub fn raise(self) -> ! {
        resume_unwind(Box::new(self))
    }
}

thread_local! {
    static LAST_PANIC: RefCell<Option<Stop>> = const { RefCell::new(None) };
}

/// Records panics for [`attempt`], instead of printing them.
pub fn record_panics() {
    std::panic::set_hook(Box::new(|info| {
        let message = info.payload_as_str().unwrap_or("a panic without a message");
        let families = Path::new(file!()).with_file_name("families");
        // A compiled function finds a bad index when it is called, not while the op is traced.
        let runner = Path::new(file!()).with_file_name("run.rs");
        LAST_PANIC.set(Some(match info.location() {
            Some(place) if [&families, &runner].iter().any(|ours| Path::new(place.file()).starts_with(ours)) => {
                Stop::Refused(message.to_owned())
            }
            place => Stop::Broken(format!("panicked at {}: {message}", place.map_or("?".into(), ToString::to_string))),
        }));
    }));
}

pub fn attempt<T>(call: impl FnOnce() -> T) -> Result<T, Stop> {
    LAST_PANIC.take();
    catch_unwind(AssertUnwindSafe(call)).map_err(|payload| match payload.downcast::<Stop>() {
        Ok(stop) => *stop,
        Err(_) => LAST_PANIC.take().unwrap_or_else(|| Stop::Broken("panicked on another thread".to_owned())),
    })
}
