//! Sintered's atomic writer, with errors that name the file.

use std::path::Path;

use sintered::Result;
use sintered::atomic;
pub(crate) use sintered::atomic::parent;

use crate::error::InFile;

pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    atomic::replace(path, |out| out.write_all(bytes)).in_file(path)
}
