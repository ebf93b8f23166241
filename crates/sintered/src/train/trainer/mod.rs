//! The [`Trainer`]. This file is its builder; read `training_loop` to see what a run does.
//!
//! | Module | Job |
//! |---|---|
//! | `setup` | gives the ranks the same state, resumes, and starts the loop |
//! | `training_loop` | chooses between training, validating, saving and ending |
//! | `epochs`, `train_step` | feed batches to the train step, and do its arithmetic |
//! | `validator` | scores the model |
//! | `batch_runner` | compiles either step, and hides the type of the batches from all of the above |
//! | `run_folder`, `recipe`, `schedule_samples` | keep the checkpoints and the log, and refuse to resume another program's run |
//! | `console`, `callbacks`, `fit` | tell the user how the run goes and how it ended |
//! | `counters`, `options`, `frontend` | hold how far the run has come, and its settings |

mod batch_runner;
mod callbacks;
mod console;
mod counters;
mod epochs;
mod fit;
mod frontend;
mod options;
mod recipe;
mod run_folder;
mod schedule_samples;
mod setup;
mod train_step;
mod training_loop;
mod validator;

use std::fmt::{self, Display};
use std::path::PathBuf;

use self::batch_runner::{Forward, LoaderAndForward, RunnerFactory};
pub use self::callbacks::Status;
use self::callbacks::{Callbacks, Event};
pub use self::fit::{Ending, Fit};
pub use self::frontend::{Conventions, Frontend, LossSum, Migration};
use self::options::Options;
pub use self::schedule_samples::ScheduleSamples;
use super::{Loader, Metric, Outcome, Scores};
use crate::distributed::Group;
use crate::module::Parameters;
use crate::optim::{Ema, Optimizer, Schedule, Scheduler};
use crate::{Module, Precision, Result, Stateful, Tensors};

/// Runs a training loop: a compiled step, validation, metrics, checkpoints and logs.
///
/// A *step* is one update of the weights. A *validation* scores the model, prints a line, decides whether the model is
/// the best so far, and saves a checkpoint. There is one after each epoch or [at an interval](Self::review_every), and
/// one at the end. Without [validation data](Self::validation), it goes by the training scores.
///
/// ```
/// use sintered::prelude::*;
///
/// # let folder = tempfile::tempdir().unwrap();
/// let points = |count: usize| {
///     let x = Tensor::randn([count, 4]);
///     TensorDataset::new(x.clone(), x.argmax(-1))
/// };
/// let (train, held_out) = (DataLoader::new(points(512)?, 32).shuffle(true), DataLoader::new(points(128)?, 128));
/// let model = Linear::new(4, 4);
/// let opt = AdamW::new(model.parameters(), 0.05);
///
/// let fit = Trainer::new(&model, &opt, |batch: &Batch| {
///     let logits = model.forward(&batch.inputs);
///     Outcome::new(cross_entropy(&logits, &batch.targets)).predictions(&logits, &batch.targets)
/// })
/// .epochs(10)
/// .validation(&held_out)
/// .metric(Accuracy::new())
/// .folder(folder.path())
/// .fit(&train)?;
/// assert!(fit.scores().get("val_accuracy").unwrap() > 0.8);
/// # Ok::<(), sintered::Error>(())
/// ```
#[must_use = "nothing is trained until `fit` is called"]
pub struct Trainer<'a, B> {
    forward: Box<Forward<'a, B>>,
    validation: Option<&'a dyn Loader<B>>,
    options: Options<'a>,
    callbacks: Callbacks<'a>,
}

#[track_caller]
fn at_least_one(name: &str, count: usize) -> u64 {
    assert!(count > 0, "Trainer: {name} must be at least 1");
    count as u64
}

impl<'a, B: Tensors> Trainer<'a, B> {
    /// Trains `model` to lower what `forward` gives: a batch's mean loss, or an [`Outcome`].
    ///
    /// `forward` serves validation too, where layers are in evaluation mode. The step is [compiled](crate::compile), but
    /// [traced anew each time](crate::Compiled::trace_every_call), so `forward` may read whatever it likes.
    pub fn new<O: Into<Outcome>>(
        model: &'a dyn Module,
        optimizer: &'a dyn Optimizer,
        forward: impl Fn(&B) -> O + Send + Sync + 'a,
    ) -> Self {
        Self {
            forward: Box::new(move |batch| forward(batch).into()),
            validation: None,
            options: Options::new(model, optimizer),
            callbacks: Callbacks::default(),
        }
    }

    /// Ends after this many epochs. With neither this nor [`steps`](Self::steps), there is one.
    pub fn epochs(mut self, epochs: usize) -> Self {
        self.options.epochs = Some(epochs as u64);
        self
    }

    /// Ends after this many steps, however many epochs that takes.
    pub fn steps(mut self, steps: usize) -> Self {
        self.options.steps = Some(steps as u64);
        self
    }

    /// Scores these batches at each validation, under names that start with `val_`. Each time they are the loader's
    /// epoch 0.
    pub fn validation(mut self, loader: &'a dyn Loader<B>) -> Self {
        self.validation = Some(loader);
        self
    }

    /// Sets the validation interval: validates after this many steps, and not after each epoch.
    ///
    /// # Panics
    /// This and the other methods that take a count panic if it is 0.
    #[track_caller]
    #[doc(alias = "validate_every")]
    pub fn review_every(mut self, steps: usize) -> Self {
        self.options.validate_every = Some(at_least_one("review_every", steps));
        self
    }

    /// Measures training and validation by this metric, beside the loss.
    pub fn metric(mut self, metric: impl Metric + 'static) -> Self {
        self.options.step.metrics = self.options.step.metrics.with(metric);
        self
    }

    /// Sets gradient accumulation: each step takes the gradient of this many batches, as if they were one. An epoch's
    /// last step may have fewer.
    #[track_caller]
    pub fn accumulate(mut self, batches: usize) -> Self {
        self.options.step.accumulate = at_least_one("accumulate", batches);
        self
    }

    /// Applies [`clip_grad_norm`](crate::optim::clip_grad_norm) before each update.
    pub fn clip_grad_norm(mut self, max_norm: f64) -> Self {
        self.options.step.clip_norm = Some(max_norm);
        self
    }

    /// Applies [`clip_grad_value`](crate::optim::clip_grad_value) before each update, and before clipping the norm.
    pub fn clip_grad_value(mut self, limit: f64) -> Self {
        self.options.step.clip_value = Some(limit);
        self
    }

    /// Runs the model [`with_precision`](crate::with_precision). `F16` brings a [`LossScaler`](crate::optim::LossScaler).
    pub fn precision(mut self, precision: Precision) -> Self {
        self.options.step.precision = precision;
        self
    }

    /// Sets the optimiser's rate by `schedule`, which counts steps.
    #[track_caller]
    pub fn schedule(mut self, schedule: impl Schedule + 'static) -> Self {
        self.options.scheduler = Some(Scheduler::new(self.options.step.optimizer, schedule));
        self
    }

    /// Updates this average after each step, saves it, and validates with it. The model keeps its own weights, unless
    /// [`restore_best`](Self::restore_best) gives it the average that scored best.
    pub fn ema(mut self, ema: &'a Ema) -> Self {
        self.options.step.ema = Some(ema);
        self
    }

    /// Monitors the score of this name, and takes the validation with its lowest value for the best. By default the
    /// monitored score is `val_loss`, or `loss` without validation data.
    pub fn minimize(mut self, score: impl Into<String>) -> Self {
        (self.options.monitor, self.options.maximize) = (Some(score.into()), false);
        self
    }

    /// Monitors the score of this name, such as `val_accuracy`, and takes its highest value for the best.
    pub fn maximize(mut self, score: impl Into<String>) -> Self {
        (self.options.monitor, self.options.maximize) = (Some(score.into()), true);
        self
    }

    /// Turns on early stopping: the run ends once this many validations in a row have not beaten the best.
    #[track_caller]
    pub fn patience(mut self, validations: usize) -> Self {
        self.options.patience = Some(at_least_one("patience", validations));
        self
    }

    /// Whether a run that finishes or stops early leaves the model as it was at the best validation. It needs a
    /// folder. With an [`ema`](Self::ema), the model gets the average that was scored. Parameters in
    /// [`state`](Self::state) are restored too.
    pub fn restore_best(mut self, restore: bool) -> Self {
        self.options.restore_best = restore;
        self
    }

    /// Writes `checkpoints/` and a [`RunLog`](super::RunLog) here, and resumes the run that the folder holds. Ctrl-C
    /// and SIGTERM then save and stop; see [`Fit`]. A run with other settings, rates or data is refused.
    pub fn folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.folder = Some(folder.into());
        self
    }

    /// With `false`, the run starts afresh. When it first has something to write, the folder's checkpoints and logs are
    /// moved to `earlier-1` inside it, or the next that is free.
    pub fn resume(mut self, resume: bool) -> Self {
        self.options.resume = resume;
        self
    }

    /// Saves after this many steps, besides at each validation; 1000 by default.
    #[track_caller]
    pub fn checkpoint_every(mut self, steps: usize) -> Self {
        self.options.checkpoint_every = at_least_one("checkpoint_every", steps);
        self
    }

    /// How many of the latest checkpoints stay, besides the best; 3 by default.
    #[track_caller]
    pub fn keep_last(mut self, count: usize) -> Self {
        self.options.keep_last = at_least_one("keep_last", count) as usize;
        self
    }

    /// Saves and resumes state of your own under `state.NAME`. It is needed for whatever a callback changes. In a
    /// group, it starts with the values of rank 0.
    pub fn state(mut self, name: impl Into<String>, part: &'a dyn Stateful) -> Self {
        self.options.state = self.options.state.with(name, part);
        self
    }

    /// Refuses to resume a run that had another value for this. See [`Checkpoints::setting`](super::Checkpoints::setting).
    pub fn setting(mut self, name: impl Into<String>, value: impl Display) -> Self {
        self.options.settings.push((name.into(), value.to_string()));
        self
    }

    /// Logs the training scores as means over this many steps; 10 by default. Between those, the host does not wait for
    /// a GPU's results.
    #[track_caller]
    pub fn log_every(mut self, steps: usize) -> Self {
        self.options.log_every = at_least_one("log_every", steps);
        self
    }

    /// Whether to print no progress. Logs are still written.
    pub fn quiet(mut self, quiet: bool) -> Self {
        self.options.quiet = quiet;
        self
    }

    /// Whether to run each op as it is called, instead of compiling: for debugging, or if the ops differ on most steps.
    pub fn eager(mut self, eager: bool) -> Self {
        self.options.step.eager = eager;
        self
    }

    /// Trains together with the other ranks of `group`, which must all do the same. Each loader must be the rank's
    /// [`shard`](crate::data::DataLoader::shard). Only rank 0 prints and writes files.
    pub fn group(mut self, group: &'a Group) -> Self {
        self.options.step.group = group;
        self
    }

    /// Calls `callback` before the first step of [`fit`](Self::fit), when any saved run has been loaded.
    ///
    /// This and the other callbacks run on every rank, and an error from one ends the run.
    pub fn on_start(mut self, callback: impl FnMut(&Status<'_>) -> Result<()> + 'a) -> Self {
        self.callbacks.add(Event::Start, Box::new(callback));
        self
    }

    /// Calls `callback` after each step.
    pub fn on_step(mut self, callback: impl FnMut(&Status<'_>) -> Result<()> + 'a) -> Self {
        self.callbacks.add(Event::Step, Box::new(callback));
        self
    }

    /// Calls `callback` with the scores of each validation, before its checkpoint is saved.
    #[doc(alias = "on_validation")]
    pub fn on_review(mut self, callback: impl FnMut(&Status<'_>) -> Result<()> + 'a) -> Self {
        self.callbacks.add(Event::Validation, Box::new(callback));
        self
    }

    /// Calls `callback` after each checkpoint has been saved. If that is a validation's, the callback gets its scores.
    pub fn on_checkpoint(mut self, callback: impl FnMut(&Status<'_>) -> Result<()> + 'a) -> Self {
        self.callbacks.add(Event::Checkpoint, Box::new(callback));
        self
    }

    /// For a crate that is built on the trainer: sets the names and habits in which it differs.
    #[doc(hidden)]
    pub fn conventions(mut self, conventions: Conventions) -> Self {
        self.options.conventions = conventions;
        self
    }

    /// For a crate that is built on the trainer: gives it a part in resuming and replacing the run in the folder.
    #[doc(hidden)]
    pub fn frontend(mut self, frontend: &'a dyn Frontend) -> Self {
        self.options.frontend = frontend;
        self
    }

    /// Trains on `loader`'s batches. Without a [`folder`](Self::folder), each call counts its steps and epochs from 0.
    ///
    /// # Errors
    /// If a batch, a step, a file, a callback or another rank fails, or the loss is not finite; if the folder holds
    /// another run; or if a [signal](super::StopSignal) has already asked the program to stop. The checkpoints from before
    /// stay.
    pub fn fit(&mut self, loader: &dyn Loader<B>) -> Result<Fit> {
        let forward = &*self.forward;
        let validation = self.validation.map(|loader| LoaderAndForward { loader, forward });
        let validation = validation.as_ref().map(|source| source as &dyn RunnerFactory);
        setup::fit(&self.options, &mut self.callbacks, &LoaderAndForward { loader, forward }, validation)
    }

    /// The loss and the metrics over `loader`'s epoch 0, as validation finds them.
    ///
    /// # Errors
    /// If a batch, a step or another rank fails.
    pub fn evaluate(&self, loader: &dyn Loader<B>) -> Result<Scores> {
        setup::evaluate(&self.options, &LoaderAndForward { loader, forward: &*self.forward })
    }
}

impl<B> fmt::Debug for Trainer<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Options { epochs, steps, folder, step, .. } = &self.options;
        let params = Parameters::of(step.model);
        let mut fields = f.debug_struct("Trainer");
        fields.field("parameters", &params.numel()).field("epochs", epochs).field("steps", steps);
        fields.field("folder", folder).finish_non_exhaustive()
    }
}
