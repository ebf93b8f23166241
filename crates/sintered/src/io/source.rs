//! The bytes of a file, on the disk or in memory.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::open_file::OpenFile;
use crate::{Error, Result};

/// The most that one read takes, so that a checksum finds the bytes still in the cache.
const WINDOW: usize = 2 << 20;

/// How much of a file tells its format.
const HEAD_BYTES: usize = 1024;

/// A whole file. Clones share it.
#[derive(Clone)]
pub(super) struct Source(Arc<(PathBuf, Contents)>);

enum Contents {
    OnDisk(OpenFile),
    InMemory(Box<dyn AsRef<[u8]> + Send + Sync>),
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let file = OpenFile::open(path).map_err(|cause| Error::file(path, cause))?;
        Ok(Self(Arc::new((path.into(), Contents::OnDisk(file)))))
    }

    pub fn in_memory(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self(Arc::new(("the file in memory".into(), Contents::InMemory(Box::new(bytes)))))
    }

    /// What errors call the file.
    pub fn path(&self) -> &Path {
        &self.0.0
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.0.1, Contents::OnDisk(_))
    }

    pub fn len(&self) -> usize {
        match &self.0.1 {
            Contents::OnDisk(file) => file.len(),
            Contents::InMemory(bytes) => (**bytes).as_ref().len(),
        }
    }

    /// To be called before a source is handed to code that may write to its file. See
    /// [`OpenFile::wait_until_changes_show`].
    pub fn wait_until_changes_show(&self) {
        if let Contents::OnDisk(file) = &self.0.1 {
            file.wait_until_changes_show();
        }
    }

    /// The `count` bytes at `start`, or as many as there are.
    pub fn bytes(&self, start: usize, count: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; count.min(self.len().saturating_sub(start))];
        self.cursor(start).read_exact(&mut bytes).map(|()| bytes)
    }

    /// The first bytes, which tell the format.
    pub fn head(&self) -> io::Result<Vec<u8>> {
        self.bytes(0, HEAD_BYTES)
    }

    pub fn cursor(&self, position: usize) -> Cursor {
        Cursor { source: self.clone(), position }
    }
}

/// A place in a source. It has no buffer, so a tensor's bytes go straight into the tensor.
pub(super) struct Cursor {
    source: Source,
    position: usize,
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let wanted = out.len().min(self.source.len().saturating_sub(self.position)).min(WINDOW);
        let count = match &self.source.0.1 {
            _ if wanted == 0 => 0,
            Contents::OnDisk(file) => file.read_at(&mut out[..wanted], self.position)?,
            Contents::InMemory(bytes) => (&(**bytes).as_ref()[self.position..]).read(&mut out[..wanted])?,
        };
        self.position += count;
        Ok(count)
    }
}

impl Seek for Cursor {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => (self.position as u64).checked_add_signed(step),
            SeekFrom::End(step) => (self.source.len() as u64).checked_add_signed(step),
        };
        self.position = position.and_then(|position| position.try_into().ok()).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position as u64)
    }
}
