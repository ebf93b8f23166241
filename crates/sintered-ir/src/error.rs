//! The two ways an op goes wrong: its arguments do not fit, or it fails while it runs.

use std::error::Error;
use std::fmt;

use crate::DType;

/// Arguments that break an op's rules. The text gives the facts; the caller adds the name of the op.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid(pub String);

impl Invalid {
    /// Formats the message out of line, which keeps each of the many uses of [`ensure!`](crate::ensure) small.
    #[cold]
    #[inline(never)]
    pub fn new(message: fmt::Arguments<'_>) -> Self {
        Self(fmt::format(message))
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Invalid {}

/// Returns [`Invalid`] with a formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Invalid::new(format_args!($($message)+)).into());
        }
    };
}

/// A failure of a back end.
#[derive(Debug)]
pub enum Fault {
    /// An index held in a tensor lies outside `0..limit`.
    Index {
        /// The first such index, in logical order.
        value: i64,
        /// The size of the indexed axis.
        limit: usize,
    },
    /// A value held in a tensor breaks a rule of the op.
    Value {
        /// What must hold.
        rule: &'static str,
        /// The first such value, in logical order.
        value: crate::Number,
    },
    /// An integer was divided by zero.
    DivisionByZero,
    /// The device has no room for a buffer.
    OutOfMemory(usize),
    /// A GPU has no room for a buffer, even with its cache emptied.
    DeviceFull {
        /// Its name.
        device: String,
        /// The size of the buffer.
        wanted: usize,
        /// What this process holds.
        in_use: usize,
        /// What the device has.
        total: usize,
    },
    /// A compiled call failed after it had returned.
    Earlier {
        /// The step that failed.
        op: String,
        /// Why.
        cause: Box<Fault>,
    },
    /// The arguments break the op's rules.
    Invalid(Invalid),
    /// A driver or a user's kernel failed.
    Other(Box<dyn Error + Send + Sync>),
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index { value, limit } => write!(f, "index {value} is out of range for size {limit}"),
            Self::Value { rule, value } => write!(f, "{rule}, but one is {value}"),
            Self::DivisionByZero => f.write_str("integer division by zero"),
            Self::OutOfMemory(bytes) => write!(f, "out of memory: cannot allocate {bytes} bytes"),
            Self::DeviceFull { device, wanted, in_use, total } => write!(
                f,
                "{device} is out of memory: cannot allocate {wanted} bytes, with {in_use} of its {total} in use by this \
                 process; use a smaller batch or mixed precision, drop tensors, or stop other programs on it"
            ),
            Self::Earlier { op, cause } => {
                write!(f, "an earlier compiled call failed and changed no state: {op}: {cause}")
            }
            Self::Invalid(invalid) => fmt::Display::fmt(invalid, f),
            Self::Other(error) => fmt::Display::fmt(error, f),
        }
    }
}

impl Error for Fault {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        // The message of `Other` is that of its error, so the chain goes on from that error's own source.
        if let Self::Other(error) = self { error.source() } else { None }
    }
}

impl From<Invalid> for Fault {
    fn from(invalid: Invalid) -> Self {
        Self::Invalid(invalid)
    }
}

/// The error for operands whose dtypes should be equal.
pub fn mixed_dtypes(a: DType, b: DType) -> Invalid {
    let hint = match (a, b) {
        (DType::F32, DType::F64) | (DType::F64, DType::F32) => {
            " (untyped float literals make f64 data: write `1.0f32`)"
        }
        _ => "",
    };
    Invalid(format!("dtypes {a} and {b} differ; convert one with `cast`{hint}"))
}
