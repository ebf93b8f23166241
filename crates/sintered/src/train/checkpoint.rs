//! One checkpoint: a safetensors file whose metadata holds its version, its step and a checksum of all the rest.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crc32c::crc32c_append;

use sintered_core::internal::sorting::by_name;

use super::files::{self, CHECKPOINTS};
use crate::io::TensorFile;
use crate::module::SavedState;
use crate::{Error, Result, Stateful, Tensor};

const VERSION: u32 = 2;
const VERSION_KEY: &str = "sintered_checkpoint";
const CHECKSUM_KEY: &str = "checksum";
const SETTING: &str = "setting.";
const RECORD: &str = "record.";

/// The checkpoint with the best score so far.
#[derive(Clone, Copy, Debug)]
pub(super) struct Best {
    pub step: u64,
    pub score: f64,
}

/// A checkpoint that has been read and found whole, from which single parts can be loaded.
///
/// ```
/// use sintered::prelude::*;
/// use sintered::train::Checkpoint;
///
/// # let folder = tempfile::tempdir().unwrap();
/// let (trained, fresh) = (Linear::new(2, 1), Linear::new(2, 1));
/// let opt = Adam::new(trained.parameters(), 0.1);
/// let path = Checkpoints::open(&folder)?.save(7, &RunState::new().with("model", &trained).with("opt", &opt))?;
///
/// let checkpoint = Checkpoint::read(path)?;
/// checkpoint.load("model", &fresh)?;
/// assert_eq!(checkpoint.step(), 7);
/// assert_eq!(fresh.weight().tensor().to_vec::<f32>(), trained.weight().tensor().to_vec::<f32>());
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(super) path: PathBuf,
    pub(super) step: u64,
    pub(super) best: Option<Best>,
    pub(super) settings: BTreeMap<String, String>,
    /// What the library itself recognises the run by, as JSON. Version 1 has none.
    pub(super) records: BTreeMap<String, String>,
    pub(super) tensors: BTreeMap<String, Tensor>,
}

/// Why a checkpoint cannot be read.
enum Unreadable {
    Damaged(Error),
    /// The file may be whole, so falling back to an older one would lose work.
    Refused(Error),
}

impl Checkpoint {
    /// Reads a file that [`Checkpoints`](super::Checkpoints) wrote. The folder need not be free.
    ///
    /// # Errors
    /// If it is missing, damaged or from a newer version.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::try_read(path.as_ref()).map_err(|(Unreadable::Damaged(error) | Unreadable::Refused(error))| error)
    }

    /// Reads the checkpoint with the best score from a [`Trainer`](super::Trainer)'s folder, or from one of
    /// [`Checkpoints`](super::Checkpoints). It writes nothing, and works while the run goes on.
    ///
    /// # Errors
    /// If the folder does not exist or has no checkpoint with a score, or the best one cannot be read.
    pub fn read_best(folder: impl AsRef<Path>) -> Result<Self> {
        let (folder, inner) = (folder.as_ref(), folder.as_ref().join(CHECKPOINTS));
        let is_trainers_folder = inner.is_dir() && files::steps(folder)?.is_empty();
        with_best(if is_trainers_folder { &inner } else { folder }, Self::read)
    }

    /// The step that it was saved at.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The value that the run gave this [`setting`](super::Checkpoints::setting).
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }

    /// Loads what was saved under `name` into `part`, by the rules of [`load`](crate::load).
    ///
    /// # Errors
    /// Lists every missing, extra and misshapen tensor, and changes nothing.
    #[track_caller]
    pub fn load(&self, name: &str, part: &(impl Stateful + ?Sized)) -> Result<()> {
        let inside = |(full, tensor): (&String, &Tensor)| {
            let rest = full.strip_prefix(name)?;
            Some((if rest.is_empty() { rest } else { rest.strip_prefix('.')? }.to_owned(), tensor.clone()))
        };
        let restored = SavedState::of(part).restore(by_name(self.tensors.iter().filter_map(inside)));
        restored.map_err(|faults| Error::file(&self.path, format!("under {name:?}, {faults}")))
    }

    /// The settings, for a front end that migrates the checkpoint.
    #[doc(hidden)]
    pub fn settings_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.settings
    }

    /// The tensors, for a front end that migrates the checkpoint.
    #[doc(hidden)]
    pub fn tensors_mut(&mut self) -> &mut BTreeMap<String, Tensor> {
        &mut self.tensors
    }

    pub(super) fn record(&self, name: &str) -> Option<&str> {
        self.records.get(name).map(String::as_str)
    }

    /// The single number that was saved under `name`.
    pub(super) fn number(&self, name: &str) -> Option<f64> {
        self.tensors.get(name)?.try_item().ok()
    }

    fn try_read(path: &Path) -> Result<Self, Unreadable> {
        let damaged = |cause: &str| Unreadable::Damaged(Error::file(path, cause));
        let mut file = TensorFile::read(path).map_err(|error| match error.downcast_ref().map(io::Error::kind) {
            Some(io::ErrorKind::PermissionDenied) => Unreadable::Refused(error),
            _ => Unreadable::Damaged(error),
        })?;
        // Every version has this checksum, so that damage to the version is not taken for a newer file.
        let stated = file.metadata.remove(CHECKSUM_KEY).ok_or_else(|| damaged("it has no checkpoint's checksum"))?;
        if stated != checksum(&file) {
            return Err(damaged("its contents do not match their checksum"));
        }
        let TensorFile { tensors, metadata } = file;
        let version = metadata.get(VERSION_KEY).map_or("", String::as_str);
        if !version.parse().is_ok_and(|version: u32| version <= VERSION) {
            let cause = format!("its format is version {version:?}, but this Sintered reads up to {VERSION}");
            return Err(Unreadable::Refused(Error::file(path, cause + "; use a newer one")));
        }
        let count = |key: &str| metadata.get(key)?.parse().ok();
        let step = count("step").ok_or_else(|| damaged("it has no step"))?;
        let best_score = metadata.get("best_score").and_then(|score| score.parse().ok());
        let best = count("best_step").zip(best_score).map(|(step, score)| Best { step, score });
        let under = |prefix: &str| {
            by_name(
                metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.to_owned(), value.clone()))),
            )
        };
        Ok(Self { path: path.into(), step, best, settings: under(SETTING), records: under(RECORD), tensors })
    }

    pub(super) fn write(self) -> Result<()> {
        let mut metadata = BTreeMap::new();
        metadata.insert(VERSION_KEY.to_owned(), VERSION.to_string());
        metadata.insert("step".to_owned(), self.step.to_string());
        if let Some(Best { step, score }) = self.best {
            metadata.insert("best_step".to_owned(), step.to_string());
            metadata.insert("best_score".to_owned(), score.to_string());
        }
        for (prefix, values) in [(SETTING, self.settings), (RECORD, self.records)] {
            metadata.extend(values.into_iter().map(|(name, value)| (format!("{prefix}{name}"), value)));
        }
        let mut file = TensorFile { tensors: self.tensors, metadata };
        file.metadata.insert(CHECKSUM_KEY.to_owned(), checksum(&file));
        file.write(&self.path)
    }
}

/// The latest of `steps` whose checkpoint is whole, with what is wrong with each later one.
pub(super) fn latest_whole(folder: &Path, steps: &[u64]) -> Result<(Checkpoint, Vec<Error>)> {
    let mut damaged = Vec::new();
    for &step in steps.iter().rev() {
        match Checkpoint::try_read(&files::path(folder, step)) {
            Ok(checkpoint) if checkpoint.step == step => return Ok((checkpoint, damaged)),
            Ok(other) => damaged.push(Error::file(other.path, format!("it holds step {}", other.step))),
            Err(Unreadable::Damaged(error)) => damaged.push(error),
            Err(Unreadable::Refused(error)) => return Err(error),
        }
    }
    let causes: String = damaged.iter().map(|error| format!("\n  {error}")).collect();
    Err(Error::file(folder, format!("every checkpoint is damaged; remove them to start afresh:{causes}")))
}

/// Gives `read` the path of the best checkpoint. A run may be saving meanwhile, and remove the file that was about to
/// be read, so a failure counts only if the folder has not changed.
pub(super) fn with_best<T>(folder: &Path, read: impl Fn(PathBuf) -> Result<T>) -> Result<T> {
    loop {
        let listed = files::steps(folder)?;
        if listed.is_empty() {
            let cause = if folder.exists() { "it holds no checkpoint" } else { "it does not exist" };
            return Err(Error::file(folder, cause));
        }
        let unscored = || Error::file(folder, "no checkpoint has been saved with a score yet");
        let best = latest_whole(folder, &listed).and_then(|(latest, _)| latest.best.ok_or_else(unscored));
        let outcome = best.and_then(|best| read(files::path(folder, best.step)));
        if outcome.is_ok() || files::steps(folder)? == listed {
            return outcome;
        }
    }
}

/// CRC-32C over the metadata and then the tensors, in the order of their names.
fn checksum(file: &TensorFile) -> String {
    let sum = file.metadata.iter().fold(0, |sum, (key, value)| append_text(append_text(sum, key), value));
    format!("{:08x}", file.tensors.iter().fold(sum, |sum, (name, tensor)| append_tensor(sum, name, tensor)))
}

/// Continues the checksum `sum` with a tensor's name, dtype, shape and bytes.
pub(super) fn append_tensor(sum: u32, name: &str, tensor: &Tensor) -> u32 {
    let header = [name, &tensor.dtype().to_string(), &format!("{:?}", tensor.shape())];
    crc32c_append(header.into_iter().fold(sum, append_text), &tensor.to_bytes())
}

fn append_text(sum: u32, text: &str) -> u32 {
    crc32c_append(crc32c_append(sum, text.as_bytes()), &[0])
}
