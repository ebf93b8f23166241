//! The one error type, and how a failure becomes a panic at the caller's line.
//!
//! Nearly every function can fail, so errors are built out of line: a copy at each call would lengthen every build.

use std::fmt;
use std::path::Path;

use sintered_ir::{Fault, Invalid};

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// The result of a call that can fail for reasons outside the calling code.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, axis, dtype, device or setting does not fit.
    Invalid,
    /// A value in a tensor is not allowed: such as an index out of range, or an integer divisor of zero.
    Value,
    /// A file cannot be read or written, or does not hold what it should.
    File,
    /// A device has no room for a tensor.
    OutOfMemory,
    /// An error from outside this library.
    Other,
}

/// A failure, with a message that names the op or file and the cause.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    subject: Option<String>,
    cause: Cause,
}

impl Error {
    /// Wraps an error or a message of your own, as a dataset might return.
    pub fn other(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::new(ErrorKind::Other, None, cause.into())
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The error that this one wraps, if it is an `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.0.cause.downcast_ref()
    }

    #[inline(never)]
    fn new(kind: ErrorKind, subject: Option<&str>, cause: Cause) -> Self {
        Self(Box::new(Details { kind, subject: subject.map(str::to_owned), cause }))
    }

    #[cold]
    #[inline(never)]
    fn with_message(kind: ErrorKind, op: &str, message: &dyn fmt::Display) -> Self {
        Self::new(kind, Some(op), message.to_string().into())
    }

    #[cold]
    #[inline(never)]
    fn with_path(path: &Path, cause: Cause) -> Self {
        Self::new(ErrorKind::File, Some(&path.to_string_lossy()), cause)
    }

    #[cold]
    #[inline(never)]
    fn with_subject(mut self, op: &str) -> Self {
        self.0.subject = Some(op.to_owned());
        self
    }

    #[cold]
    #[inline(never)]
    fn of_fault(op: &str, fault: Fault) -> Self {
        let kind = match fault {
            Fault::Other(cause) => return Self::new(ErrorKind::Other, Some(op), cause),
            Fault::Invalid(_) => ErrorKind::Invalid,
            Fault::OutOfMemory(_) | Fault::DeviceFull { .. } => ErrorKind::OutOfMemory,
            Fault::Index { .. } | Fault::Value { .. } | Fault::DivisionByZero | Fault::Earlier { .. } => {
                ErrorKind::Value
            }
        };
        Self::with_message(kind, op, &fault)
    }

    /// What the error wraps, with its subject if it has one.
    pub(crate) fn into_cause(self) -> Cause {
        if self.0.subject.is_some() { self.into() } else { self.0.cause }
    }

    #[doc(hidden)]
    pub fn invalid(op: &str, message: impl fmt::Display) -> Self {
        Self::with_message(ErrorKind::Invalid, op, &message)
    }

    #[doc(hidden)]
    pub fn value(op: &str, message: String) -> Self {
        Self::with_message(ErrorKind::Value, op, &message)
    }

    /// A failure of kind [`ErrorKind::File`], for a reader of your own. Its message starts with `path`.
    pub fn file(path: impl AsRef<Path>, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::with_path(path.as_ref(), cause.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.subject.iter().try_for_each(|subject| write!(f, "{subject}: "))?;
        fmt::Display::fmt(&self.0.cause, f)
    }
}

/// The same as `Display`, because this is what a `main` that returns an error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.source()
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::File, None, error.into())
    }
}

#[cfg(feature = "files")]
impl From<sintered_atomic::FolderError> for Error {
    fn from(error: sintered_atomic::FolderError) -> Self {
        Self::file(error.path, error.cause)
    }
}

/// Says which op a failure belongs to.
pub trait InOp<T> {
    /// Names `op` as the subject. For an [`Error`], it replaces the inner op that failed.
    fn in_op(self, op: &str) -> Result<T>;
}

impl<T> InOp<T> for Result<T, Invalid> {
    #[inline]
    fn in_op(self, op: &str) -> Result<T> {
        self.map_err(|invalid| Error::invalid(op, invalid))
    }
}

impl<T> InOp<T> for Result<T, Fault> {
    #[inline]
    fn in_op(self, op: &str) -> Result<T> {
        self.map_err(|fault| Error::of_fault(op, fault))
    }
}

impl<T> InOp<T> for Result<T> {
    #[inline]
    fn in_op(self, op: &str) -> Result<T> {
        self.map_err(|error| error.with_subject(op))
    }
}

/// Turns the `try_` form of an op into the plain one.
pub trait OrPanic<T> {
    /// Panics with the error's message at the line of the nearest caller that is not `#[track_caller]`.
    /// Profiles also learn that line here.
    fn or_panic(self) -> T;
}

impl<T> OrPanic<T> for Result<T> {
    #[inline]
    #[track_caller]
    fn or_panic(self) -> T {
        crate::profile::note_line(std::panic::Location::caller());
        match self {
            Ok(value) => value,
            Err(error) => panic_with(error),
        }
    }
}

#[cold]
#[inline(never)]
#[track_caller]
fn panic_with(error: Error) -> ! {
    panic!("{error}")
}

/// Returns an [`ErrorKind::Invalid`] error for the op unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! __require {
    ($condition:expr, $op:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::api::Error::invalid($op, format_args!($($message)+)));
        }
    };
}

pub(crate) use __require as require;
