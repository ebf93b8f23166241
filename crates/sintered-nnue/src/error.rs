//! Shorthands for making errors: those that name their file, and those of a failed condition.

use std::fmt::Display;
use std::path::Path;

use sintered::{Error, Result};

/// [`Error::file`], for a cause that is only text to display.
pub(crate) fn in_file(path: &Path, cause: impl Display) -> Error {
    Error::file(path, cause.to_string())
}

/// Says which file a failure belongs to.
pub(crate) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> InFile<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|cause| in_file(path, cause))
    }
}

/// Returns an error with this message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Message::from_message(format!($($message)+)));
        }
    };
}

pub(crate) use ensure;

/// The error types that [`ensure`] can make. Decoders use plain strings, to which their caller adds the file and the
/// offset.
pub(crate) trait Message {
    fn from_message(message: String) -> Self;
}

impl Message for String {
    fn from_message(message: String) -> Self {
        message
    }
}

impl Message for Error {
    fn from_message(message: String) -> Self {
        Error::other(message)
    }
}
