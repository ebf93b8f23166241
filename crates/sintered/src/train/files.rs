//! The files of a folder of checkpoints: their names, the lock, and moving them aside.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use sintered_core::internal::sorting;

use crate::{Error, Result};

/// The folder of checkpoints inside the trainer's folder.
pub(super) const CHECKPOINTS: &str = "checkpoints";

pub(super) fn path(folder: &Path, step: u64) -> PathBuf {
    folder.join(file_name(step))
}

fn file_name(step: u64) -> String {
    format!("step-{step:09}.safetensors")
}

/// The names in a folder. One that does not exist has none.
pub(super) fn file_names(folder: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(if folder.as_os_str().is_empty() { Path::new(".") } else { folder }) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
    }
}

/// The steps that the folder has a checkpoint of, in rising order.
pub(super) fn steps(folder: &Path) -> Result<Vec<u64>> {
    let step = |name: &String| {
        let step = name.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok()?;
        (file_name(step) == *name).then_some(step)
    };
    let names = file_names(folder).map_err(|cause| Error::file(folder, cause))?;
    let mut steps: Vec<_> = names.iter().filter_map(step).collect();
    sorting::sort_by(&mut steps, Ord::cmp);
    Ok(steps)
}

/// Makes and locks the folder, and removes what a killed run was writing.
pub(super) fn lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let lock = File::options().create(true).append(true).open(folder.join("lock"))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other("another run is using this folder; stop it, or choose another"),
        TryLockError::Error(cause) => cause,
    })?;
    for name in file_names(folder)?.iter().filter(|name| name.starts_with(".sintered-")) {
        crate::atomic::remove_if_abandoned(&folder.join(name));
    }
    Ok(lock)
}

/// Makes the first of `earlier-1`, `earlier-2` and so on that `folder` lacks.
pub(super) fn make_earlier(folder: &Path) -> io::Result<PathBuf> {
    let mut number = 1;
    loop {
        let earlier = folder.join(format!("earlier-{number}"));
        match fs::create_dir(&earlier) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => number += 1,
            made => return made.map(|()| earlier),
        }
    }
}

/// Moves every checkpoint to the folder `to`. The latest goes last, so the run can be resumed until then.
pub(super) fn move_all(folder: &Path, to: &Path) -> Result<()> {
    steps(folder)?.into_iter().try_for_each(|step| {
        let moved = fs::create_dir_all(to).and_then(|()| fs::rename(path(folder, step), path(to, step)));
        moved.map_err(|cause| Error::file(path(folder, step), cause))
    })
}
