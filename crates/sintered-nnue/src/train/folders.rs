//! What earlier runs have left in an [`Output`]'s folder, and moving it out of a run's way. Nothing is removed.

use std::fs;
use std::path::{Path, PathBuf};

use sintered::Result;
use sintered::atomic::parent;
use sintered::train::Checkpoints;

use super::output::Output;
use super::timeline::Timeline;
use crate::error::{InFile, ensure, in_file};
use crate::export::Files;

pub(super) const LOG: &str = "log.txt";
pub(super) const VALIDATION_LOG: &str = "validation.txt";
pub(super) const PLOT: &str = "loss.svg";
/// Only a run of format 1 has this file.
pub(super) const FINGERPRINTS: &str = "fingerprints.json";

impl Output {
    /// The run's latest checkpoint, if it has one. The run may still be going.
    pub fn latest_checkpoint(&self) -> Option<PathBuf> {
        checkpoints(&self.run_folder()).pop()
    }

    /// Whether a run would go on from a checkpoint.
    pub fn resumes(&self) -> bool {
        !self.restart && self.latest_checkpoint().is_some()
    }

    /// Whether `path` is, or is inside, something whose place a new run from this superbatch on would take.
    pub fn displaces(&self, path: impl AsRef<Path>, first_superbatch: u64) -> bool {
        let Ok(path) = path.as_ref().canonicalize() else { return false };
        let displaced =
            [self.exports_from(first_superbatch), checkpoints(&self.run_folder()), self.bullet_files()].concat();
        displaced.iter().flat_map(|place| place.canonicalize()).any(|place| path.starts_with(place))
    }

    /// Refuses a run that would write over what is not its own.
    pub(super) fn check_room(&self, Timeline { first, last, .. }: Timeline) -> Result<()> {
        let name = &self.name;
        let is_plain_name = Path::new(name).file_name().is_some_and(|file_name| file_name == &**name);
        ensure!(is_plain_name, "a run's name must be a plain file name, not {name:?}");
        let other_name = "give this run another name";
        if is_export(&self.run_folder()) {
            return Err(in_file(&self.run_folder(), format!("it is an export, not a run's folder; {other_name}")));
        }
        for (superbatch, folder) in self.numbered_folders() {
            let will_export = (first..=last).contains(&superbatch) && self.is_due(superbatch, last);
            if will_export && is_run(&folder) {
                let cause = "it is the folder of another run, and this one would export into it";
                return Err(in_file(&folder, format!("{cause}; {other_name}")));
            }
        }
        let is_new_without_restart = !self.restart && !self.resumes();
        match self.exports_from(first).first() {
            Some(export) if is_new_without_restart => {
                let cause = "it is of an earlier run, which has no checkpoint to go on from";
                let restart = "move the old exports aside with --restart (`Output::restart` in a program)";
                Err(in_file(export, format!("{cause}; {other_name}, or {restart}")))
            }
            _ => Ok(()),
        }
    }

    /// The exports of this superbatch and of later ones, in order.
    pub(super) fn exports_from(&self, first: u64) -> Vec<PathBuf> {
        let later = self.numbered_folders().into_iter().filter(|(superbatch, _)| *superbatch >= first);
        later.map(|(_, folder)| folder).filter(|folder| is_export(folder)).collect()
    }

    /// The files in the run's folder that the general trainer does not know of.
    pub(super) fn bullet_files(&self) -> Vec<PathBuf> {
        let paths = [LOG, VALIDATION_LOG, PLOT, FINGERPRINTS].map(|name| self.run_folder().join(name));
        paths.into_iter().filter(|path| path.exists()).collect()
    }

    /// Moves `paths` into a new folder `<name>.old-<n>`, in which they have the same layout, and gives that folder.
    pub(super) fn move_aside(&self, paths: &[PathBuf]) -> Result<PathBuf> {
        let mut names = (1..=u64::MAX).map(|number| self.folder.join(format!("{}.old-{number}", self.name)));
        let aside = names.find(|path| path.symlink_metadata().is_err()).expect("not every number is taken");
        for path in paths {
            let destination = aside.join(path.strip_prefix(&self.folder).in_file(path)?);
            fs::create_dir_all(parent(&destination)).in_file(&aside)?;
            fs::rename(path, destination).in_file(path)?;
        }
        Ok(aside)
    }

    /// Everything that is named as an export would be, by its number.
    fn numbered_folders(&self) -> Vec<(u64, PathBuf)> {
        let number = |name: String| {
            let number: u64 = name.strip_prefix(&self.name)?.strip_prefix('-')?.parse().ok()?;
            Some((number, self.export_folder(number)))
        };
        let mut folders: Vec<_> = names_in(parent(&self.run_folder())).filter_map(number).collect();
        folders.sort();
        folders.dedup();
        folders
    }
}

/// Whether `folder` has one of `files` with other contents. The log does not count, since it holds no weights.
pub(super) fn holds_another_export(folder: &Path, files: &Files) -> bool {
    files.iter().any(|(name, bytes)| *name != LOG && crate::existing::differs(&folder.join(name), bytes))
}

fn is_run(folder: &Path) -> bool {
    folder.join("lock").exists() || !checkpoints(folder).is_empty()
}

fn is_export(folder: &Path) -> bool {
    !is_run(folder) && ["optimiser_state", "quantised.bin", "raw.bin"].iter().any(|name| folder.join(name).exists())
}

/// The checkpoints in `folder`, with the latest last. A folder that cannot be listed has none.
fn checkpoints(folder: &Path) -> Vec<PathBuf> {
    Checkpoints::open(folder).map(|checkpoints| checkpoints.paths()).unwrap_or_default()
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}
