//! How the command tells the user what it does: lines, errors and a progress bar.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::path::Path;

use sintered::train::{Progress, StopSignal};
use sintered::{Error, Result};

/// Prints a line about work that should go on even if nobody reads it.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

pub fn fail<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::other(message.into()))
}

pub fn in_file(path: &Path, cause: impl Display) -> Error {
    Error::other(format!("{}: {cause}", path.display()))
}

/// The error that ends the command after Ctrl-C or SIGTERM, once it has tidied up.
#[derive(Debug)]
pub struct Stopped;

impl Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stopped")
    }
}

impl std::error::Error for Stopped {}

/// A progress bar for long work. While it lives, Ctrl-C gives an error, so that a half-written file is removed.
pub struct StoppableProgress {
    progress: Progress,
    signal: StopSignal,
}

impl StoppableProgress {
    pub fn new(label: impl Display) -> Result<Self> {
        Ok(Self { progress: Progress::labelled(label), signal: StopSignal::catch()? })
    }

    /// Shows that this share of the work is done. It gives [`Stopped`] if a signal has come.
    pub fn update(&self, share: f64) -> Result<()> {
        self.progress.set_share(share);
        if self.signal.requested() { Err(Error::other(Stopped)) } else { Ok(()) }
    }
}
