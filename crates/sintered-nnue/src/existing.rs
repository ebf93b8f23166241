//! Telling whether a write would destroy something.

use std::fs;
use std::path::Path;

use sintered::Result;

use crate::error::in_file;

/// What a writer does about data that is already at its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfExists {
    Refuse,
    Replace,
}

impl IfExists {
    /// Refuses a file that is not empty, unless it may be replaced.
    pub fn check(self, path: &Path) -> Result<()> {
        let holds_data = path.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
        if holds_data && self == Self::Refuse {
            Err(in_file(path, format!("it already exists; {REMEDY}")))
        } else {
            Ok(())
        }
    }
}

/// What an error about an existing file advises.
pub(crate) const REMEDY: &str = "choose another name, or replace it with --force (`overwrite` in a program)";

/// Whether something is at `path` that does not have these contents.
pub(crate) fn differs(path: &Path, bytes: &[u8]) -> bool {
    let is_same = |size: u64| size == bytes.len() as u64 && fs::read(path).is_ok_and(|old| old == bytes);
    path.metadata().is_ok_and(|file| !is_same(file.len()))
}
