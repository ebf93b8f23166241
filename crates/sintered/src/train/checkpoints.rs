//! A run's folder of checkpoints: who may write to it, which files stay, and which one a run resumes from.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::RunState;
use super::checkpoint::{Best, Checkpoint, Unreadable};
use super::ranks;
use crate::distributed::{Group, Link};
use crate::error::require;
use crate::module::{Entry, SavedState, Visitor};
use crate::{Error, Generator, Result, Stateful, no_grad};

/// The name under which the calling thread's generator is saved.
const RANDOM: &str = "sintered.random";

/// Saves the whole state of a run, so that one that is killed goes on with the bits of an unbroken one.
///
/// A checkpoint is one file with the given state and this thread's random stream. It is on the disk before any older
/// one is removed. Gradients are not saved, so save after an optimiser's step.
///
/// ```
/// use sintered::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// manual_seed(0);
/// let loader = DataLoader::new(TensorDataset::new(Tensor::randn([64, 3]), Tensor::zeros([64, 1]))?, 8).shuffle(true);
/// let model = Linear::new(3, 1);
/// let opt = Adam::new(model.parameters(), 0.01);
///
/// let state = RunState::new().with("model", &model).with("opt", &opt).with("loader", &loader);
/// let mut checkpoints = Checkpoints::open(&folder)?;
/// let mut step = checkpoints.resume(&state)?.map_or(0, |resumed| resumed.step());
/// let stop = StopSignal::catch()?;
/// for _ in loader.next_epoch()..3 {
///     for batch in loader.iter() {
///         let batch = batch?;
///         opt.zero_grad();
///         mse_loss(&model.forward(&batch.inputs), &batch.targets).backward();
///         opt.step();
///         step += 1;
///         let stopping = stop.requested();
///         if step % 10 == 0 || stopping {
///             checkpoints.save(step, &state)?;
///         }
///         if stopping {
///             return Ok(());
///         }
///     }
/// }
/// # Ok::<(), sintered::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    /// Only rank 0 holds the folder, and touches its files.
    lock: Option<File>,
    link: Link,
    keep: usize,
    maximize: bool,
    settings: BTreeMap<String, String>,
    /// The steps that the folder has a checkpoint of.
    steps: BTreeSet<u64>,
    /// Whether those are of an earlier run that has been neither resumed nor cleared.
    foreign: bool,
    best: Best,
}

/// Where a run goes on from.
#[derive(Debug)]
pub struct Resumed {
    step: u64,
    damaged: Vec<Error>,
}

impl Resumed {
    /// The step that was given to [`Checkpoints::save`].
    pub fn step(&self) -> u64 {
        self.step
    }

    /// What was wrong with each later checkpoint. In a group, only rank 0 knows.
    pub fn damaged(&self) -> &[Error] {
        &self.damaged
    }
}

impl Checkpoints {
    /// Makes the folder if need be, and holds it until this is dropped or the process ends in any way.
    ///
    /// # Errors
    /// If it cannot be written, or another run holds it.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Self::open_in_group(folder, &Group::solo())
    }

    /// As [`open`](Self::open), for a run of several ranks. Each must then make the same calls, and all get an error
    /// if one does. Only rank 0 needs the folder.
    ///
    /// Whatever differs between the ranks, such as random streams, is saved for each. The run can be resumed with
    /// another number of ranks, though then not with the same bits.
    pub fn open_in_group(folder: impl AsRef<Path>, group: &Group) -> Result<Self> {
        let (folder, link) = (folder.as_ref().to_owned(), group.link.clone());
        let taken = (link.rank == 0).then(|| take(&folder).map_err(|cause| Error::file(&folder, cause)));
        let (lock, steps) = link.agree(taken.transpose())?.unzip();
        let steps: BTreeSet<u64> = link.broadcast("list checkpoints", &steps)?;
        let (foreign, settings) = (!steps.is_empty(), BTreeMap::new());
        Ok(Self { folder, lock, link, keep: 3, maximize: false, settings, steps, foreign, best: None })
    }

    /// How many of the latest checkpoints stay, besides the best; 3 by default. With 1, damage leaves no fallback.
    ///
    /// # Panics
    /// If it is 0.
    #[must_use]
    #[track_caller]
    pub fn keep_last(mut self, count: usize) -> Self {
        assert!(count > 0, "Checkpoints: at least 1 checkpoint must be kept");
        self.keep = count;
        self
    }

    /// Makes the highest score the best, as for accuracy. By default it is the lowest.
    #[must_use]
    pub fn maximize(mut self) -> Self {
        self.maximize = true;
        self
    }

    /// Records something that shapes the run but is in no tensor, such as the length of a schedule. A checkpoint with
    /// other settings is refused.
    #[must_use]
    pub fn setting(mut self, name: impl Into<String>, value: impl Display) -> Self {
        self.settings.insert(name.into(), value.to_string());
        self
    }

    /// Loads the latest whole checkpoint into `state` and this thread's generator. `None` if the folder has none.
    ///
    /// A damaged one is reported on standard error and renamed to end in `.damaged`, and the one before it is used.
    ///
    /// # Errors
    /// If all are damaged, or the latest whole one is from a newer version, or has other tensors or settings: the error
    /// then lists the differences. After an error `state` and the folder are as they were.
    #[track_caller]
    pub fn resume(&mut self, state: &(impl Stateful + ?Sized)) -> Result<Option<Resumed>> {
        if self.steps.is_empty() {
            return Ok(None);
        }
        let (found, damaged) = self.on_rank_0(|own| own.latest_whole())?.unzip();
        let checkpoint = ranks::hand_out(&self.link, found, RANDOM, |step| self.path(step))?;
        let (step, best, damaged) = (checkpoint.step, checkpoint.best, damaged.unwrap_or_default());
        self.link.agree(self.restore(checkpoint, &state))?;
        damaged.iter().for_each(|error| eprintln!("warning: {error}; resuming from step {step} instead"));
        let later = self.steps.split_off(&step).into_iter().skip(1);
        self.on_rank_0(|own| {
            later.map(|step| own.path(step)).try_for_each(|path| {
                fs::rename(&path, path.with_extension("safetensors.damaged")).map_err(|cause| Error::file(path, cause))
            })
        })?;
        self.steps.insert(step);
        (self.best, self.foreign) = (best, false);
        Ok(Some(Resumed { step, damaged }))
    }

    /// Removes every checkpoint, so that a new run can start in the folder.
    ///
    /// # Errors
    /// If one cannot be removed.
    pub fn clear(&mut self) -> Result<()> {
        self.remove(self.steps.iter().copied().collect())?;
        (self.best, self.foreign) = (None, false);
        Ok(())
    }

    /// Saves `state` as it is after `step` steps, removes the checkpoints that are no longer kept, and gives the path.
    ///
    /// # Errors
    /// If the file cannot be written; if a parameter is not finite; if a later step has been saved; or if the folder
    /// holds an earlier run that was neither resumed nor cleared. No checkpoint is lost then.
    #[track_caller]
    pub fn save(&mut self, step: u64, state: &(impl Stateful + ?Sized)) -> Result<PathBuf> {
        self.save_scored(step, state, f64::NAN)
    }

    /// As [`save`](Self::save), with a score such as the validation loss. The checkpoint with the best score is kept
    /// however old it is. NaN is never the best, and among equals the first is.
    #[track_caller]
    pub fn save_scored(&mut self, step: u64, state: &(impl Stateful + ?Sized), score: f64) -> Result<PathBuf> {
        let in_folder = |cause: String| Err(Error::file(&self.folder, cause));
        match self.steps.last() {
            Some(last) if self.foreign => {
                return in_folder(format!("it holds another run, up to step {last}; `resume` or `clear` it first"));
            }
            Some(&last) if last > step => return in_folder(format!("step {step} cannot be saved after step {last}")),
            _ => {}
        }
        self.link.agree(check_finite(&state, step))?;
        let beats = |(_, best): (u64, f64)| if self.maximize { score > best } else { score < best };
        let best = if !score.is_nan() && self.best.is_none_or(beats) { Some((step, score)) } else { self.best };
        let tensors = RunState::new().with("", &state).with(RANDOM, &Generator::current()).state_dict();
        let tensors = ranks::gather(&self.link, tensors)?;
        self.on_rank_0(|own| {
            Checkpoint { path: own.path(step), step, best, settings: own.settings.clone(), tensors }.write()?;
            // The new name must be on the disk before an old file goes. Some systems cannot flush a folder.
            let _ = File::open(&own.folder).and_then(|folder| folder.sync_all());
            Ok(())
        })?;
        self.steps.insert(step);
        self.best = best;
        self.prune()?;
        Ok(self.path(step))
    }

    /// The file of the latest checkpoint.
    pub fn latest(&self) -> Option<PathBuf> {
        self.steps.last().map(|&step| self.path(step))
    }

    /// The file of the checkpoint with the best score. [`Checkpoint::read`] reads it. Before a `resume`, this reads the
    /// latest checkpoint to find out.
    pub fn best(&self) -> Option<PathBuf> {
        let best = if self.foreign { self.latest_whole().ok()?.0.best } else { self.best };
        best.filter(|(step, _)| self.steps.contains(step)).map(|(step, _)| self.path(step))
    }

    fn path(&self, step: u64) -> PathBuf {
        self.folder.join(file_name(step))
    }

    /// With what is wrong with each later one.
    fn latest_whole(&self) -> Result<(Checkpoint, Vec<Error>)> {
        let mut damaged = Vec::new();
        for &step in self.steps.iter().rev() {
            match Checkpoint::try_read(&self.path(step)) {
                Ok(checkpoint) if checkpoint.step == step => return Ok((checkpoint, damaged)),
                Ok(other) => damaged.push(Error::file(other.path, format!("it holds step {}", other.step))),
                Err(Unreadable::Damaged(error)) => damaged.push(error),
                Err(Unreadable::Refused(error)) => return Err(error),
            }
        }
        let causes: String = damaged.iter().map(|error| format!("\n  {error}")).collect();
        Err(Error::file(&self.folder, format!("every checkpoint is damaged; remove them to start afresh:{causes}")))
    }

    #[track_caller]
    fn restore(&self, checkpoint: Checkpoint, state: &dyn Stateful) -> Result<()> {
        let Checkpoint { path, settings, tensors, .. } = checkpoint;
        let whole = SavedState::of(&RunState::new().with("", state).with(RANDOM, &Generator::current()));
        let shown = |value: Option<&String>| value.map_or("not set".to_owned(), |value| format!("{value:?}"));
        let names = crate::sorting::by_name(settings.keys().chain(self.settings.keys()).map(|name| (name, ())));
        let difference = |name: &String| {
            let (was, is) = (settings.get(name), self.settings.get(name));
            (was != is).then(|| format!("{name} was {}, but is now {}", shown(was), shown(is)))
        };
        let mut faults: Vec<_> = names.into_keys().filter_map(difference).collect();
        let outcome = if faults.is_empty() { whole.restore(tensors) } else { whole.check(&tensors) };
        faults.extend(outcome.err());
        if faults.is_empty() {
            Ok(())
        } else {
            Err(Error::file(path, format!("it is of another run: {}", faults.join("; "))))
        }
    }

    fn prune(&mut self) -> Result<()> {
        let is_best = |step: u64| self.best.is_some_and(|(best, _)| best == step);
        self.remove(self.steps.iter().rev().skip(self.keep).copied().filter(|&step| !is_best(step)).collect())
    }

    fn remove(&mut self, steps: BTreeSet<u64>) -> Result<()> {
        self.on_rank_0(|own| {
            steps.iter().map(|&step| own.path(step)).try_for_each(|path| match fs::remove_file(&path) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::file(path, cause)),
                _ => Ok(()),
            })
        })?;
        self.steps.retain(|step| !steps.contains(step));
        Ok(())
    }

    /// Gives `None` on the other ranks, and its error on all.
    fn on_rank_0<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        self.link.agree(self.lock.is_some().then(|| work(self)).transpose())
    }
}

impl Drop for Checkpoints {
    /// Closing the file would not be enough while a child process that is being started has a copy of it.
    fn drop(&mut self) {
        self.lock.iter().for_each(|lock| _ = lock.unlock());
    }
}

fn file_name(step: u64) -> String {
    format!("step-{step:09}.safetensors")
}

/// Locks the folder, removes what a killed run was writing, and lists the steps that it has.
fn take(folder: &Path) -> io::Result<(File, BTreeSet<u64>)> {
    fs::create_dir_all(folder)?;
    let lock = File::options().create(true).append(true).open(folder.join("lock"))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => io::Error::other("another run is using this folder; stop it, or choose another"),
        TryLockError::Error(cause) => cause,
    })?;
    let mut steps = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.starts_with(".sintered-") {
            crate::atomic::remove_if_abandoned(&folder.join(&name));
        }
        let step = name.strip_prefix("step-").and_then(|rest| rest.strip_suffix(".safetensors")?.parse().ok());
        steps.extend(step.filter(|&step| file_name(step) == name));
    }
    Ok((lock, steps))
}

fn check_finite(state: &dyn Stateful, step: u64) -> Result<()> {
    let mut params = Vec::new();
    Visitor::walk(state, |name, entry| {
        if let Entry::Param(param) = entry {
            params.push((name.to_owned(), param.clone()));
        }
    });
    for (name, param) in params {
        let finite = no_grad(|| param.tensor()).is_finite().all().try_item()? != 0.0;
        require!(finite, "checkpoint", "{name:?} is not finite after step {step}, so the run is not saved");
    }
    Ok(())
}
