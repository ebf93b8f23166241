//! The two causes that a reader gives for what it cannot read. The caller adds the name of the file.

use std::io;

/// The cause for a file that breaks its format.
pub(super) fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

/// The cause for a value that is well formed, but that no tensor can hold. The rest of its file is still read.
pub(super) fn unsupported(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, message)
}
