//! Replacing a file whole or not at all. Every crate of Sintered writes through this one, which is internal and promises
//! nothing.
//!
//! The new contents go to a temporary file beside the old, which is flushed to the disk and renamed. A symbolic link is
//! followed, and the file keeps its permissions. What is read-only or is not a plain file is refused.

#![forbid(unsafe_code)]

mod destination;
mod folder;
mod temporary;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use self::destination::Destination;
pub use self::destination::follow_links;
pub use self::folder::{FolderError, Staging, write_folder};
pub use self::temporary::remove_if_abandoned;

const BUFFER_BYTES: usize = 1 << 18;

/// Has `write` give the new contents of `path`. After a failure the file is as it was.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut draft = Draft::new(path)?;
    write(&mut draft)?;
    draft.finish()
}

/// Gives the error that replacing `path` would give because of what is there.
pub fn check_replaceable(path: &Path) -> io::Result<()> {
    Destination::of(path).map(drop)
}

/// The folder that `path` lies in, which is `.` for a bare name.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The new contents of a file, which take its place at [`finish`](Self::finish). Dropping a draft discards them.
#[derive(Debug)]
pub struct Draft {
    file: BufWriter<NamedTempFile<File>>,
    destination: Destination,
}

impl Draft {
    /// Starts to replace `path`, and removes the temporary files that killed writers left in its folder.
    pub fn new(path: &Path) -> io::Result<Self> {
        Self::at(Destination::of(path)?)
    }

    /// Starts a new file at `path` that belongs with this one, and so gets the same owner and permissions.
    pub fn companion(&self, path: &Path) -> io::Result<Self> {
        Self::at(self.destination.with_path(path))
    }

    fn at(destination: Destination) -> io::Result<Self> {
        let file = temporary::create(parent(&destination.path), &destination.open_options())?;
        destination.copy_access_to(file.as_file());
        Ok(Self { file: BufWriter::with_capacity(BUFFER_BYTES, file), destination })
    }

    /// Puts all that was written on the disk. Only the rename can fail after this, so drafts that belong together are
    /// all synced before the first is finished.
    pub fn sync(&mut self) -> io::Result<()> {
        self.flush()?;
        self.file.get_ref().as_file().sync_all()
    }

    /// Puts the file on the disk, and then in its place.
    pub fn finish(mut self) -> io::Result<()> {
        self.sync()?;
        self.file.into_inner()?.persist(&self.destination.path)?;
        Ok(())
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_write_that_fails_half_way_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        replace(&path, |out| out.write_all(b"old")).unwrap();
        let failed = replace(&path, |out| out.write_all(&[0; 1 << 20]).and(Err(io::ErrorKind::StorageFull.into())));
        assert_eq!(failed.unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
