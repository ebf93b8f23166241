//! Temporary files, and removing those of writers that were killed.
//!
//! A writer holds a lock on its temporary file, and the system drops that lock however the process ends. So a file that
//! can be locked has no writer. Where the file system has no locks, nothing is removed.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use tempfile::NamedTempFile;

const PREFIX: &str = ".sintered-";
const SUFFIX: &str = ".tmp";

/// Listing a folder at every write would make filling it take quadratic time. So after a listing of `n` entries,
/// the next `n / ENTRIES_PER_WRITE` writes go without one.
const ENTRIES_PER_WRITE: usize = 256;

/// How many more writes to each large folder go without a listing.
static WRITES_TO_SKIP: Mutex<BTreeMap<PathBuf, usize>> = Mutex::new(BTreeMap::new());

/// Makes a locked file in `folder`, which is removed when it is dropped.
pub(super) fn create(folder: &Path, options: &OpenOptions) -> io::Result<NamedTempFile> {
    remove_abandoned_files(folder);
    loop {
        let made = tempfile::Builder::new().prefix(PREFIX).suffix(SUFFIX).make_in(folder, |path| options.open(path));
        let file = made.map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => {
                io::Error::new(cause.kind(), "it cannot be written, since its folder does not exist")
            }
            _ => cause,
        })?;
        // Until it is locked, another writer can take the file for abandoned and remove it.
        let was_removed = file.as_file().lock().is_ok() && !file.path().try_exists()?;
        if !was_removed {
            return Ok(file);
        }
    }
}

/// The name of a folder that is kept for as long as the temporary `file` has a writer.
pub(super) fn staging_folder(file: &Path) -> PathBuf {
    file.with_added_extension("d")
}

/// Removes a temporary file, unless its writer is alive. What cannot be removed only wastes room, so nothing is
/// reported.
pub fn remove_if_abandoned(path: &Path) {
    // Opening a pipe would wait for ever.
    if !path.symlink_metadata().is_ok_and(|entry| entry.is_file()) {
        return;
    }
    let Ok(file) = File::open(path) else { return };
    if file.try_lock_shared().is_ok() {
        let _ = fs::remove_dir_all(staging_folder(path));
        let _ = fs::remove_file(path);
    }
}

fn remove_abandoned_files(folder: &Path) {
    if let Some(to_skip @ 1..) = WRITES_TO_SKIP.lock().get_mut(folder) {
        *to_skip -= 1;
        return;
    }
    let mut entries = 0;
    for entry in fs::read_dir(folder).into_iter().flatten().map_while(Result::ok) {
        entries += 1;
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX)) {
            remove_if_abandoned(&entry.path());
        }
    }
    if entries >= ENTRIES_PER_WRITE {
        WRITES_TO_SKIP.lock().insert(folder.into(), entries / ENTRIES_PER_WRITE);
    }
}
