//! A whole file that is being read, on the disk or in memory.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk_file::DiskFile;
use crate::{Error, Result};

/// The most that one read takes, so that a checksum finds the bytes still in the cache.
const MAX_READ_BYTES: usize = 2 << 20;

/// How much of a file tells its format.
const HEAD_BYTES: usize = 1024;

/// A whole file. Clones share it.
#[derive(Clone)]
pub(in crate::io) struct InputFile(Arc<NamedFile>);

struct NamedFile {
    path: PathBuf,
    medium: Medium,
}

enum Medium {
    Disk(DiskFile),
    Memory(Box<dyn AsRef<[u8]> + Send + Sync>),
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = DiskFile::open(path).map_err(|cause| Error::file(path, cause))?;
        Ok(Self(Arc::new(NamedFile { path: path.into(), medium: Medium::Disk(file) })))
    }

    pub fn in_memory(bytes: Box<dyn AsRef<[u8]> + Send + Sync>) -> Self {
        Self(Arc::new(NamedFile { path: "the file in memory".into(), medium: Medium::Memory(bytes) }))
    }

    /// What errors call the file.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.0.medium, Medium::Disk(_))
    }

    pub fn len(&self) -> usize {
        match &self.0.medium {
            Medium::Disk(file) => file.len(),
            Medium::Memory(bytes) => (**bytes).as_ref().len(),
        }
    }

    /// To be called before the file is handed to code that may write to it. See [`DiskFile::wait_until_changes_show`].
    pub fn wait_until_changes_show(&self) {
        if let Medium::Disk(file) = &self.0.medium {
            file.wait_until_changes_show();
        }
    }

    /// The `count` bytes at `start`, or as many as there are.
    pub fn bytes(&self, start: usize, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count.min(self.len().saturating_sub(start))];
        self.reader_at(start).read_exact(&mut bytes)?;
        Ok(bytes)
    }

    /// The first bytes, which tell the format.
    pub fn head(&self) -> io::Result<Vec<u8>> {
        self.bytes(0, HEAD_BYTES)
    }

    pub fn reader_at(&self, position: usize) -> FileReader {
        FileReader { file: self.clone(), position }
    }
}

/// Reads an [`InputFile`] from a position of its own. It has no buffer, so a tensor's bytes go straight into the
/// tensor.
pub(in crate::io) struct FileReader {
    file: InputFile,
    position: usize,
}

impl Read for FileReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let remaining = self.file.len().saturating_sub(self.position);
        let wanted = out.len().min(remaining).min(MAX_READ_BYTES);
        if wanted == 0 {
            return Ok(0);
        }
        let count = match &self.file.0.medium {
            Medium::Disk(file) => file.read_at(&mut out[..wanted], self.position)?,
            Medium::Memory(bytes) => (&(**bytes).as_ref()[self.position..]).read(&mut out[..wanted])?,
        };
        self.position += count;
        Ok(count)
    }
}

impl Seek for FileReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => (self.position as u64).checked_add_signed(step),
            SeekFrom::End(step) => (self.file.len() as u64).checked_add_signed(step),
        };
        self.position = position.and_then(|position| position.try_into().ok()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position as u64)
    }
}
