//! What earlier runs have left in an [`Output`]'s folder, and moving it out of a run's way. Nothing is removed.

use std::fs;
use std::path::{Path, PathBuf};

use sintered::Result;

use super::Output;
use super::trainer::Length;
use crate::error::{InFile, in_file};
use crate::export::Files;

pub(super) const LOG: &str = "log.txt";
pub(super) const VALIDATION_LOG: &str = "validation.txt";
pub(super) const PLOT: &str = "loss.svg";
pub(super) const FINGERPRINTS: &str = "fingerprints.json";

impl Output {
    /// The run's latest checkpoint, if it has one. The run may still be going.
    pub fn latest_checkpoint(&self) -> Option<PathBuf> {
        checkpoints(&self.run_folder()).max().map(|(_, path)| path)
    }

    /// Whether a run would go on from a checkpoint.
    pub fn resumes(&self) -> bool {
        !self.restart && self.latest_checkpoint().is_some()
    }

    /// Whether `path` is, or is inside, something whose place a new run from this superbatch on would take.
    pub fn displaces(&self, path: impl AsRef<Path>, first_superbatch: u64) -> bool {
        let Ok(path) = path.as_ref().canonicalize() else { return false };
        let displaced = [self.exports_from(first_superbatch), self.run_files()].concat();
        displaced.iter().flat_map(|place| place.canonicalize()).any(|place| path.starts_with(place))
    }

    /// Refuses a run that would write over what is not its own.
    pub(super) fn check_room(&self, Length { first, last, .. }: Length) -> Result<()> {
        let other_name = "give this run another name";
        if is_export(&self.run_folder()) {
            return Err(in_file(&self.run_folder(), format!("it is an export, not a run's folder; {other_name}")));
        }
        for (superbatch, folder) in self.numbered_folders() {
            if (first..=last).contains(&superbatch) && self.is_due(superbatch, last) && is_run(&folder) {
                let cause = "it is the folder of another run, and this one would export into it";
                return Err(in_file(&folder, format!("{cause}; {other_name}")));
            }
        }
        let starts_unasked = !self.restart && !self.resumes();
        match self.exports_from(first).first() {
            Some(export) if starts_unasked => {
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

    /// What a run has written into its own folder. The latest checkpoint comes last, so that a run which is killed
    /// while these are moved can still be resumed.
    pub(super) fn run_files(&self) -> Vec<PathBuf> {
        let folder = self.run_folder();
        let mut checkpoints: Vec<_> = checkpoints(&folder).collect();
        checkpoints.sort();
        let records = [LOG, VALIDATION_LOG, PLOT, FINGERPRINTS].map(|name| folder.join(name));
        records.into_iter().filter(|path| path.exists()).chain(checkpoints.into_iter().map(|(_, path)| path)).collect()
    }

    /// Moves `paths` into a new folder `<name>.old-<n>`, in which they have the same layout, and gives that folder.
    pub(super) fn move_aside(&self, paths: &[PathBuf]) -> Result<PathBuf> {
        let mut names = (1..=u64::MAX).map(|number| self.folder.join(format!("{}.old-{number}", self.name)));
        let aside = names.find(|path| path.symlink_metadata().is_err()).expect("not every number is taken");
        for path in paths {
            let destination = aside.join(path.strip_prefix(&self.folder).in_file(path)?);
            fs::create_dir_all(crate::draft::parent(&destination)).in_file(&aside)?;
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
        let mut folders: Vec<_> = names_in(crate::draft::parent(&self.run_folder())).filter_map(number).collect();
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
    folder.join("lock").exists() || checkpoints(folder).next().is_some()
}

fn is_export(folder: &Path) -> bool {
    !is_run(folder) && ["optimiser_state", "quantised.bin", "raw.bin"].iter().any(|name| folder.join(name).exists())
}

/// Each with its step.
fn checkpoints(folder: &Path) -> impl Iterator<Item = (u64, PathBuf)> {
    names_in(folder).filter_map(move |name| {
        let step = name.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok()?;
        Some((step, folder.join(name)))
    })
}

fn names_in(folder: &Path) -> impl Iterator<Item = String> + use<> {
    folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}
