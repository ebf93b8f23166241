//! The new contents of one file, while they are being written.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::target_file::{TargetFile, parent};
use crate::temporary;

const BUFFER_BYTES: usize = 1 << 18;

/// Has `write` give the new contents of `path`. After a failure the file is as it was.
pub fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut draft = Draft::new(path)?;
    write(&mut draft)?;
    draft.finish()
}

/// The new contents of a file, which take its place at [`finish`](Self::finish). Dropping a draft discards them.
#[derive(Debug)]
pub struct Draft {
    file: BufWriter<NamedTempFile<File>>,
    target: TargetFile,
}

impl Draft {
    /// Starts to replace `path`, and removes the temporary files that killed writers left in its folder.
    pub fn new(path: &Path) -> io::Result<Self> {
        Self::at(TargetFile::of(path)?)
    }

    /// Starts a new file at `path` that belongs with this one, and so gets the same owner and permissions.
    pub fn companion(&self, path: &Path) -> io::Result<Self> {
        Self::at(self.target.with_path(path))
    }

    fn at(target: TargetFile) -> io::Result<Self> {
        let file = temporary::create(parent(&target.path), &target.open_options())?;
        target.copy_access_to(file.as_file());
        Ok(Self { file: BufWriter::with_capacity(BUFFER_BYTES, file), target })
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
        self.file.into_inner()?.persist(&self.target.path)?;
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
