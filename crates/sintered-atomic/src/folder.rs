//! Writing several files that belong together.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::draft::Draft;
use crate::target_file::{follow_links, parent};
use crate::temporary;

/// Why [`write_folder`] failed.
#[derive(Debug)]
pub struct FolderError {
    /// The file or folder that could not be written.
    pub path: PathBuf,
    /// What the system said.
    pub cause: io::Error,
}

type Result<T> = std::result::Result<T, FolderError>;

/// Writes `files`, whose names are relative to `folder`. All are on the disk before any is put in place. A new folder
/// appears whole, and in one that exists, other files stay.
pub fn write_folder(folder: &Path, files: &[(impl AsRef<Path>, impl AsRef<[u8]>)]) -> Result<()> {
    let files: Vec<_> = files.iter().map(|(name, bytes)| (name.as_ref(), bytes.as_ref())).collect();
    write_files(folder, &files)
}

fn write_files(folder: &Path, files: &[(&Path, &[u8])]) -> Result<()> {
    if folder.is_dir() {
        return replace_all(folder, files);
    }
    let in_folder = |cause: io::Error| FolderError { path: folder.into(), cause };
    let destination = follow_links(folder).map_err(in_folder)?;
    let staging = StagingFolder::new(parent(&destination)).map_err(in_folder)?;
    replace_all(&staging.path, files)?;
    fs::rename(&staging.path, destination).map_err(in_folder)
}

fn replace_all(folder: &Path, files: &[(&Path, &[u8])]) -> Result<()> {
    let mut drafts = Vec::new();
    for (name, bytes) in files {
        let path = folder.join(name);
        match synced_draft(&path, bytes) {
            Ok(draft) => drafts.push((draft, path)),
            Err(cause) => return Err(FolderError { path, cause }),
        }
    }
    for (draft, path) in drafts {
        draft.finish().map_err(|cause| FolderError { path, cause })?;
    }
    Ok(())
}

fn synced_draft(path: &Path, bytes: &[u8]) -> io::Result<Draft> {
    fs::create_dir_all(parent(path))?;
    let mut draft = Draft::new(path)?;
    draft.write_all(bytes)?;
    draft.sync().map(|()| draft)
}

/// A temporary folder. Not every system can lock a folder, so a file beside it shows that its writer is alive.
#[derive(Debug)]
pub struct StagingFolder {
    path: PathBuf,
    _lock: tempfile::NamedTempFile,
}

impl StagingFolder {
    /// Makes an empty folder inside `home`. Dropping it removes whatever is still there.
    pub fn new(home: &Path) -> io::Result<Self> {
        fs::create_dir_all(home)?;
        let lock = temporary::create(home, File::options().write(true).create_new(true))?;
        let path = temporary::staging_folder(lock.path());
        fs::create_dir(&path).map(|()| Self { path, _lock: lock })
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for StagingFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_staging_folder_goes_only_once_its_writer_has_gone() {
        let home = tempfile::tempdir().unwrap();
        let live = StagingFolder::new(home.path()).unwrap();
        let killed = home.path().join(".sintered-killed.tmp");
        fs::write(&killed, "").unwrap();
        fs::create_dir_all(temporary::staging_folder(&killed).join("inner")).unwrap();

        write_folder(&home.path().join("net"), &[("a", "1"), ("inner/b", "2")]).unwrap();
        assert!(live.path.is_dir());
        drop(live);
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
        assert_eq!(fs::read(home.path().join("net/inner/b")).unwrap(), b"2");
    }

    #[test]
    fn no_file_is_replaced_if_one_cannot_be() {
        let folder = tempfile::tempdir().unwrap();
        write_folder(folder.path(), &[("a", "old"), ("b/c", "old")]).unwrap();
        assert!(write_folder(folder.path(), &[("a", "new"), ("b", "new")]).is_err());
        assert_eq!(fs::read(folder.path().join("a")).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
