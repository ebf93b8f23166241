//! The file that a path leads to, whether it may be replaced, and what its replacement inherits.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// The file that a write is to create or replace.
#[derive(Debug)]
pub(super) struct TargetFile {
    /// The end of any chain of symbolic links.
    pub path: PathBuf,
    existing: Option<Metadata>,
}

impl TargetFile {
    pub fn of(path: &Path) -> io::Result<Self> {
        let existing = match fs::metadata(path) {
            Ok(existing) => check_existing(path, &existing).map(|()| Some(existing))?,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            Err(cause) => return Err(cause),
        };
        Ok(Self { path: follow_links(path)?, existing })
    }

    /// A file at another path, which is to inherit the same owner and permissions.
    pub fn with_path(&self, path: &Path) -> Self {
        Self { path: path.into(), existing: self.existing.clone() }
    }

    /// How to create the replacement. A new file gets the usual permissions. One that takes another's place starts
    /// private, so that nobody can open it who could not open the old one.
    pub fn open_options(&self) -> OpenOptions {
        let mut options = File::options();
        options.write(true).create_new(true);
        #[cfg(unix)]
        if self.existing.is_some() {
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        }
        options
    }

    /// Gives `replacement` the old file's group, owner and permissions, as far as the system allows: only the superuser
    /// may give a file away, and some file systems have no permissions at all.
    pub fn copy_access_to(&self, replacement: &File) {
        let Some(existing) = &self.existing else { return };
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, fchown};
            let _ = fchown(replacement, None, Some(existing.gid()));
            let _ = fchown(replacement, Some(existing.uid()), None);
        }
        let _ = replacement.set_permissions(existing.permissions());
    }
}

/// Refuses what is read-only or is not a plain file. A rename asks only for the right to change the folder, so it would
/// replace those with no error.
fn check_existing(path: &Path, existing: &Metadata) -> io::Result<()> {
    if !existing.is_file() {
        let what = if existing.is_dir() { "a folder" } else { "a pipe or a device" };
        return Err(io::Error::other(format!("it is {what}, not a plain file; give the name of a file to write")));
    }
    let denied = io::ErrorKind::PermissionDenied;
    let is_closed_to_this_user = || File::options().write(true).open(path).is_err_and(|cause| cause.kind() == denied);
    if existing.permissions().readonly() || is_closed_to_this_user() {
        return Err(io::Error::new(denied, "it is read-only; make it writable, or write to another name"));
    }
    Ok(())
}

/// Gives the error that replacing `path` would give because of what is there.
pub fn check_replaceable(path: &Path) -> io::Result<()> {
    TargetFile::of(path).map(drop)
}

/// The folder that `path` lies in, which is `.` for a bare name.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Where `path` leads. Unlike [`fs::canonicalize`], this does not need anything to be there.
pub fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        if !path.is_symlink() {
            return Ok(path);
        }
        path = parent(&path).join(fs::read_link(&path)?);
    }
    Err(io::Error::other("it is a symbolic link that leads round in a circle"))
}
