//! A file on the disk that is read by offset, and that gives the bytes it had when it was opened or an error.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

/// How many files are held open at once. A process may have only 256 on macOS and 1,024 on Linux, and a corpus may have
/// thousands of shards. Any more are opened again for each read.
const MAX_HELD: usize = 128;
static HELD: AtomicUsize = AtomicUsize::new(0);

/// The longest tick of the clock with which common file systems stamp a write.
const CLOCK_TICK: Duration = Duration::from_millis(if cfg!(windows) { 16 } else { 10 });

pub(super) struct DiskFile {
    handle: FileHandle,
    stamp: ChangeStamp,
}

enum FileHandle {
    Held(File),
    /// The file is opened again for each read, by this absolute path.
    Reopened(PathBuf),
}

/// What a write into a file changes, and a rename, a new link or a new mode does not.
#[derive(PartialEq)]
struct ChangeStamp {
    len: u64,
    modified: Option<SystemTime>,
}

impl ChangeStamp {
    fn of(metadata: &Metadata) -> Self {
        Self { len: metadata.len(), modified: metadata.modified().ok() }
    }
}

impl DiskFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Opening a pipe would wait for its writer.
        if !fs::metadata(path)?.is_file() {
            return Err(io::Error::other("it is a folder, a pipe or a device, but a plain file is needed"));
        }
        let file = File::open(path)?;
        let stamp = ChangeStamp::of(&file.metadata()?);
        if usize::try_from(stamp.len).is_err() {
            return Err(io::Error::other("it is too large for a 32-bit program"));
        }
        let has_room = |held| (held < MAX_HELD).then_some(held + 1);
        let handle = match HELD.fetch_update(Ordering::Relaxed, Ordering::Relaxed, has_room) {
            Ok(_) => FileHandle::Held(file),
            Err(_) => FileHandle::Reopened(path::absolute(path)?),
        };
        Ok(Self { handle, stamp })
    }

    pub fn len(&self) -> usize {
        self.stamp.len as usize
    }

    /// Waits out the tick in which the file was written, if that is not over. A second write in it would leave no
    /// trace.
    pub fn wait_until_changes_show(&self) {
        let age = self.stamp.modified.and_then(|modified| modified.elapsed().ok());
        if let Some(rest) = age.and_then(|age| CLOCK_TICK.checked_sub(age)) {
            std::thread::sleep(rest);
        }
    }

    /// Reads some of the bytes at `offset`, which lies inside the file.
    pub fn read_at(&self, out: &mut [u8], offset: usize) -> io::Result<usize> {
        let file = match &self.handle {
            FileHandle::Held(file) => file,
            FileHandle::Reopened(path) => &File::open(path)?,
        };
        #[cfg(unix)]
        let count = std::os::unix::fs::FileExt::read_at(file, out, offset as u64)?;
        #[cfg(windows)]
        let count = std::os::windows::fs::FileExt::seek_read(file, out, offset as u64)?;

        // A write stamps the file before it changes a byte, so the stamp is checked after the read.
        if ChangeStamp::of(&file.metadata()?) != self.stamp {
            return Err(io::Error::other(
                "the file was changed or cut short after it was opened; open it again once its writer has finished",
            ));
        }
        Ok(count)
    }
}

impl Drop for DiskFile {
    fn drop(&mut self) {
        if matches!(self.handle, FileHandle::Held(_)) {
            HELD.fetch_sub(1, Ordering::Relaxed);
        }
    }
}
