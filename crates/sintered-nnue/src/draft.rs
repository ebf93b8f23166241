//! Sintered's atomic writer, with errors that name the file.

use std::io::Write;
use std::path::{Path, PathBuf};

use sintered::Result;
use sintered::atomic;
pub(crate) use sintered::atomic::parent;

use crate::error::InFile;

/// The new contents of a file. Dropping it discards them.
#[derive(Debug)]
pub(crate) struct Draft {
    file: atomic::Draft,
    destination: PathBuf,
}

impl Draft {
    pub fn new(destination: &Path) -> Result<Self> {
        Ok(Self { file: atomic::Draft::new(destination).in_file(destination)?, destination: destination.into() })
    }

    pub fn destination(&self) -> &Path {
        &self.destination
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).in_file(&self.destination)
    }

    /// Puts the file on the disk, and then in its place.
    pub fn finish(self) -> Result<()> {
        self.file.finish().in_file(&self.destination)
    }
}

pub(crate) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    atomic::replace(path, |out| out.write_all(bytes)).in_file(path)
}
