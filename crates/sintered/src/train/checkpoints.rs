//! A run's folder of checkpoints: who may write to it, which files stay, and which one a run resumes from.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::checkpoint::{Best, Checkpoint, latest_whole, with_best};
use super::data_fingerprint::{DataFingerprint, for_each_loader};
use super::rank_state::{self, RANDOM};
use super::{RunState, files, finite};
use crate::distributed::{Communicator, Group};
use crate::module::{Parameters, SavedState};
use crate::{Error, Generator, Result, Stateful, Tensor};

/// The record that holds a fingerprint of each loader's data, by the loader's name.
const DATA: &str = "data";
/// How many differences an error lists.
const MAX_DIFFERENCES: usize = 12;
/// The key under which the format stores the trainer's monitored score.
pub(super) const MONITOR_SETTING: &str = "the best review";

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
    /// Whether this run has taken the folder. Only rank 0 holds the `lock`, and touches the files.
    locked: bool,
    lock: Option<File>,
    communicator: Communicator,
    keep: usize,
    maximize: bool,
    settings: BTreeMap<String, String>,
    /// The steps that the folder has a checkpoint of, in rising order.
    steps: Vec<u64>,
    /// Whether those are of an earlier run that has been neither resumed nor cleared.
    holds_other_run: bool,
    best: Option<Best>,
    /// What each checkpoint keeps, as JSON, so that the library can recognise the run.
    records: BTreeMap<String, String>,
    /// On rank 0, the fingerprint of each loader's data.
    data: BTreeMap<String, DataFingerprint>,
    /// The buffers that held an infinity when the run began.
    unbounded: Vec<String>,
    /// Where cleared checkpoints wait until a new one has been saved.
    cleared: Option<PathBuf>,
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

/// Why a checkpoint may not be resumed, besides what [`Checkpoints`] find themselves.
#[derive(Default)]
pub(super) struct Objections {
    pub differences: Vec<String>,
    /// The lines that end a refusal.
    pub advice: Vec<String>,
}

impl Checkpoints {
    /// Looks at the folder, which need not exist yet. Nothing is written until it is [locked](Self::lock), so the
    /// [`best`](Self::best) of a run can be found while it goes on, or on a read-only disk.
    ///
    /// # Errors
    /// If it exists and cannot be listed.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        Self::open_in_group(folder, &Group::solo())
    }

    /// As [`open`](Self::open), for a run of several ranks. Each must then make the same calls, and all get an error
    /// if one does. Only rank 0 needs the folder.
    ///
    /// Whatever differs between the ranks, such as random streams, is saved for each. The run can be resumed with
    /// another number of ranks, though then not with the same bits.
    pub fn open_in_group(folder: impl AsRef<Path>, group: &Group) -> Result<Self> {
        let (folder, communicator) = (folder.as_ref().to_owned(), group.communicator.clone());
        let steps = communicator.on_rank_0(|| files::steps(&folder))?;
        let steps: Vec<u64> = communicator.broadcast("list checkpoints", &steps)?;
        Ok(Self {
            folder,
            locked: false,
            lock: None,
            communicator,
            keep: 3,
            maximize: false,
            settings: BTreeMap::new(),
            holds_other_run: !steps.is_empty(),
            steps,
            best: None,
            records: BTreeMap::new(),
            data: BTreeMap::new(),
            unbounded: Vec::new(),
            cleared: None,
        })
    }

    /// Makes the folder if need be, and holds it until this is dropped or the process ends in any way. Resuming, saving,
    /// clearing and setting aside all do this first.
    ///
    /// # Errors
    /// If it cannot be written, or another run holds it.
    pub fn lock(&mut self) -> Result<()> {
        if self.locked {
            return Ok(());
        }
        let take_folder = || {
            let lock = files::lock(&self.folder).map_err(|cause| Error::file(&self.folder, cause))?;
            Ok((lock, files::steps(&self.folder)?))
        };
        let (lock, steps) = self.communicator.on_rank_0(take_folder)?.unzip();
        self.steps = self.communicator.broadcast("list checkpoints", &steps)?;
        self.locked = true;
        self.lock = lock;
        self.holds_other_run = !self.steps.is_empty();
        Ok(())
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
    /// If all are damaged, or the latest whole one is from a newer version, or has other tensors, settings or data: the
    /// error then lists the differences. After an error `state` and the folder are as they were.
    #[track_caller]
    pub fn resume(&mut self, state: &(impl Stateful + ?Sized)) -> Result<Option<Resumed>> {
        self.resume_unless(&state, &|_| Ok(Objections::default()))
    }

    /// As [`resume`](Self::resume), but rank 0 first lets `inspect` migrate the checkpoint and object to it.
    #[track_caller]
    pub(super) fn resume_unless(
        &mut self,
        state: &dyn Stateful,
        inspect: &dyn Fn(&mut Checkpoint) -> Result<Objections>,
    ) -> Result<Option<Resumed>> {
        self.lock()?;
        if self.steps.is_empty() {
            return self.begin(state).map(|()| None);
        }
        let (mut objections, mut damaged) = (Objections::default(), Vec::new());
        let read = self.communicator.on_rank_0(|| {
            let mut checkpoint;
            (checkpoint, damaged) = latest_whole(&self.folder, &self.steps)?;
            objections = inspect(&mut checkpoint)?;
            Ok(checkpoint)
        })?;
        let checkpoint = rank_state::scatter(&self.communicator, read, &self.folder)?;
        let advice: Vec<String> = self.communicator.broadcast("resume", &objections.advice)?;

        // Everything is checked before anything is loaded, so that a refusal changes nothing and lists all differences.
        let data =
            checkpoint.record(DATA).and_then(|json| serde_json::from_slice(json.as_bytes()).ok()).unwrap_or_default();
        let target = SavedState::of(&RunState::new().with("", state).with(RANDOM, &Generator::current()));
        self.communicator.on_rank_0(|| {
            let differences = [self.changed_settings(&checkpoint), other_data(&data, state), objections.differences];
            let mut differences = differences.concat();
            if differences.is_empty() {
                return Ok(());
            }
            if let Err(misfits) = target.check(&checkpoint.tensors) {
                differences.insert(0, misfits);
            }
            Err(refusal(&checkpoint.path, differences, &advice))
        })?;
        let Checkpoint { path, step, best, records, tensors, .. } = checkpoint;
        self.communicator.agree(target.restore(tensors).map_err(|misfits| refusal(&path, vec![misfits], &advice)))?;
        (self.records, self.data) = (records, data);
        self.begin(state)?;

        damaged.iter().for_each(|error| eprintln!("warning: {error}; resuming from step {step} instead"));
        self.mark_damaged_after(step)?;
        (self.best, self.holds_other_run) = (best, false);
        Ok(Some(Resumed { step, damaged }))
    }

    /// Renames the checkpoints after `step`, which could not be read, so that they are kept but never tried again.
    fn mark_damaged_after(&mut self, step: u64) -> Result<()> {
        self.communicator.on_rank_0(|| {
            self.steps.iter().filter(|&&later| later > step).try_for_each(|&later| {
                let path = self.path(later);
                fs::rename(&path, path.with_extension("safetensors.damaged")).map_err(|cause| Error::file(path, cause))
            })
        })?;
        self.steps.retain(|&kept| kept <= step);
        Ok(())
    }

    /// Takes note of `state` as it is before this process's first step.
    pub(super) fn begin(&mut self, state: &dyn Stateful) -> Result<()> {
        self.take_fingerprints(state);
        self.unbounded = self.communicator.agree(finite::unbounded(state))?;
        Ok(())
    }

    /// Moves every checkpoint to a new folder inside this one, `earlier-1` or the next that is free, so that a new run
    /// can start and nothing is lost.
    ///
    /// # Errors
    /// If one cannot be moved.
    pub fn set_aside(&mut self) -> Result<()> {
        self.move_to_earlier().map(drop)
    }

    /// Lets a new run start in the folder. The checkpoints are [set aside](Self::set_aside) at once, and removed when
    /// the new run has saved one of its own.
    ///
    /// # Errors
    /// If one cannot be moved.
    pub fn clear(&mut self) -> Result<()> {
        self.cleared = self.move_to_earlier()?.or(self.cleared.take());
        Ok(())
    }

    fn move_to_earlier(&mut self) -> Result<Option<PathBuf>> {
        self.lock()?;
        let make_earlier = || {
            if files::steps(&self.folder)?.is_empty() {
                return Ok(None);
            }
            files::make_earlier(&self.folder).map(Some).map_err(|cause| Error::file(&self.folder, cause))
        };
        let earlier = self.communicator.on_rank_0(make_earlier)?.flatten();
        self.move_to(earlier.as_deref()).map(|()| earlier)
    }

    /// Moves every checkpoint to a folder, which only rank 0 gives.
    pub(super) fn move_to(&mut self, folder: Option<&Path>) -> Result<()> {
        self.communicator.agree(folder.map_or(Ok(()), |to| files::move_all(&self.folder, to)))?;
        if !self.holds_other_run {
            self.data.clear();
        }
        self.steps.clear();
        self.best = None;
        self.holds_other_run = false;
        Ok(())
    }

    /// Saves `state` as it is after `step` steps, removes the checkpoints that are no longer kept, and gives the path.
    ///
    /// # Errors
    /// If the file cannot be written; if a later step has been saved; if the best checkpoint is of this step, has other
    /// parameters and is not beaten; if the folder holds an earlier run that was neither resumed nor set aside; or if a
    /// parameter is not finite, or a buffer holds NaN or has grown to infinity. Lists and [`Metrics`](super::Metrics) may
    /// hold anything. No checkpoint is lost after an error.
    #[track_caller]
    pub fn save(&mut self, step: u64, state: &(impl Stateful + ?Sized)) -> Result<PathBuf> {
        self.save_scored(step, state, f64::NAN)
    }

    /// As [`save`](Self::save), with a score such as the validation loss. The checkpoint with the best score is kept
    /// however old it is. NaN is never the best, and among equals the first is.
    ///
    /// # Errors
    /// As for `save`.
    #[track_caller]
    pub fn save_scored(&mut self, step: u64, state: &(impl Stateful + ?Sized), score: f64) -> Result<PathBuf> {
        self.lock()?;
        let in_folder = |cause: String| Err(Error::file(&self.folder, cause));
        match self.steps.last() {
            Some(last) if self.holds_other_run => {
                return in_folder(format!(
                    "it holds another run, up to step {last}; call `resume` or `set_aside` first"
                ));
            }
            Some(&last) if last > step => return in_folder(format!("step {step} cannot be saved after step {last}")),
            _ => {}
        }
        self.communicator.agree(finite::check(&state, &self.unbounded, step))?;
        self.take_fingerprints(&state);
        if !self.data.is_empty() {
            self.set_record(DATA, serde_json::to_string(&self.data).map_err(Error::other)?);
        }
        let beats = |best: Best| if self.maximize { score > best.score } else { score < best.score };
        let is_best = !score.is_nan() && self.best.is_none_or(beats);
        let best = if is_best { Some(Best { step, score }) } else { self.best };
        let tensors = RunState::new().with("", &state).with(RANDOM, &Generator::current()).state_dict();
        let tensors = rank_state::gather(&self.communicator, tensors)?;
        self.communicator.on_rank_0(|| {
            if !is_best {
                self.protect_best(step, &state, &tensors)?;
            }
            let (settings, records) = (self.settings.clone(), self.records.clone());
            Checkpoint { path: self.path(step), step, best, settings, records, tensors }.write()?;
            // The new name must be on the disk before an old file goes. Some systems cannot flush a folder.
            let _ = File::open(&self.folder).and_then(|folder| folder.sync_all());
            Ok(())
        })?;
        if self.steps.last() != Some(&step) {
            self.steps.push(step);
        }
        self.best = best;
        self.prune()?;
        Ok(self.path(step))
    }

    /// Refuses to write `tensors` over the best checkpoint, unless they have its weights: the parameters of `state`, or
    /// all of it if it has none.
    fn protect_best(&self, step: u64, state: &dyn Stateful, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
        let Some(Best { score, .. }) = self.best.filter(|best| best.step == step) else { return Ok(()) };
        // If the file is gone or damaged, writing over it loses nothing.
        let Ok(best) = Checkpoint::read(self.path(step)) else { return Ok(()) };
        let params = Parameters::of(state);
        let is_weight =
            |name: &str| if params.is_empty() { !name.contains(RANDOM) } else { params.get(name).is_some() };
        let differs = |name: &str, new: &Tensor| best.tensors.get(name).map(Tensor::to_bytes) != Some(new.to_bytes());
        let Some((name, _)) = tensors.iter().find(|(name, new)| is_weight(name) && differs(name, new)) else {
            return Ok(());
        };
        let cause = format!(
            "it is the best checkpoint, with a score of {score}, and saving step {step} again would replace its {name:?} \
             without a better score; save under a later step"
        );
        Err(Error::file(best.path, cause))
    }

    /// The file of the latest checkpoint.
    pub fn latest(&self) -> Option<PathBuf> {
        self.paths().pop()
    }

    /// The files of all the checkpoints, with the latest last.
    pub fn paths(&self) -> Vec<PathBuf> {
        let listed_now = self.is_listing_stale().then(|| files::steps(&self.folder).unwrap_or_default());
        listed_now.as_ref().unwrap_or(&self.steps).iter().map(|&step| self.path(step)).collect()
    }

    /// The file of the checkpoint with the best score. Before a `resume`, this reads the latest checkpoint to find out.
    /// [`Checkpoint::read_best`] reads the file too, or says why there is none.
    pub fn best(&self) -> Option<PathBuf> {
        if self.holds_other_run || self.is_listing_stale() {
            let existing = |path: PathBuf| Ok(fs::metadata(&path).map(|_| path)?);
            return with_best(&self.folder, existing).ok();
        }
        self.best.filter(|best| self.steps.contains(&best.step)).map(|best| self.path(best.step))
    }

    /// Whether another run may have changed the folder since it was listed.
    fn is_listing_stale(&self) -> bool {
        !self.locked && self.communicator.size == 1
    }

    /// What the checkpoint that was resumed had under this name, or the next will have.
    pub(super) fn record(&self, name: &str) -> Option<&str> {
        self.records.get(name).map(String::as_str)
    }

    pub(super) fn set_record(&mut self, name: &str, json: String) {
        self.records.insert(name.to_owned(), json);
    }

    fn path(&self, step: u64) -> PathBuf {
        files::path(&self.folder, step)
    }

    /// Of the loaders in `state` that have none yet.
    fn take_fingerprints(&mut self, state: &dyn Stateful) {
        for_each_loader(state, &mut |name, data| {
            if self.communicator.rank == 0 && !self.data.contains_key(name) {
                self.data.insert(name.to_owned(), DataFingerprint::of(data));
            }
        });
    }

    fn changed_settings(&self, checkpoint: &Checkpoint) -> Vec<String> {
        let shown = |value: Option<&String>| value.map_or("not set".to_owned(), |value| format!("{value:?}"));
        let mut of_either = checkpoint.settings.clone();
        of_either.extend(self.settings.clone());
        let difference = |name: &String| {
            let (was, is) = (checkpoint.settings.get(name), self.settings.get(name));
            let name = if name == MONITOR_SETTING { "the monitored score" } else { name };
            (was != is).then(|| format!("{name} was {}, but is now {}", shown(was), shown(is)))
        };
        of_either.keys().filter_map(difference).collect()
    }

    /// Removes the checkpoints that are neither among the latest nor the best, and those that `clear` set aside.
    fn prune(&mut self) -> Result<()> {
        let is_best = |step: u64| self.best.is_some_and(|best| best.step == step);
        let steps: Vec<u64> = self.steps.iter().rev().skip(self.keep).copied().filter(|&step| !is_best(step)).collect();
        let cleared = self.cleared.take();
        self.communicator.on_rank_0(|| {
            cleared.iter().try_for_each(|path| fs::remove_dir_all(path).map_err(|cause| Error::file(path, cause)))?;
            steps.iter().map(|&step| self.path(step)).try_for_each(|path| match fs::remove_file(&path) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::file(path, cause)),
                _ => Ok(()),
            })
        })?;
        self.steps.retain(|step| !steps.contains(step));
        Ok(())
    }
}

impl Drop for Checkpoints {
    /// Closing the file would not be enough while a child process that is being started has a copy of it.
    fn drop(&mut self) {
        self.lock.iter().for_each(|lock| _ = lock.unlock());
    }
}

fn other_data(saved: &BTreeMap<String, DataFingerprint>, state: &dyn Stateful) -> Vec<String> {
    let mut found = Vec::new();
    for_each_loader(state, &mut |name, data| {
        if let Some(fingerprint) = saved.get(name) {
            found.extend(fingerprint.differences(if name.is_empty() { "the loader" } else { name }, data));
        }
    });
    found
}

fn refusal(path: &Path, mut differences: Vec<String>, advice: &[String]) -> Error {
    if differences.len() > MAX_DIFFERENCES {
        let more = differences.split_off(MAX_DIFFERENCES).len();
        differences.push(format!("and {more} more"));
    }
    let advice: String = advice.iter().flat_map(|line| ["\n", line]).collect();
    Error::file(path, format!("it is of another run: {}{advice}", differences.join("; ")))
}
