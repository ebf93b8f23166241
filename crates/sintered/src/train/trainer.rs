//! The trainer's settings.

use std::fmt::{self, Display};
use std::path::PathBuf;

use super::fit::{Fit, Run, Status};
use super::step::Learner;
use super::{Loader, Metric, Metrics, Outcome, RunState, Scores};
use crate::distributed::Group;
use crate::module::Parameters;
use crate::optim::{Ema, LossScaler, Optimizer, Schedule, Scheduler};
use crate::{Module, Precision, Result, Stateful, Tensors};

static SOLO: Group = Group::solo();

pub(super) type Callback<'a> = Box<dyn FnMut(&Status<'_>) -> Result<()> + 'a>;

/// Runs a training loop: a compiled step, validation, metrics, checkpoints and logs.
///
/// A *step* is one update of the weights. A *review* validates, prints a line, decides whether the model is the best so
/// far and saves a checkpoint. There is one after each epoch, or [as often as you choose](Self::review_every), and one
/// at the end.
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
    pub(super) learner: Learner<'a, B>,
    pub(super) validation: Option<&'a dyn Loader<B>>,
    pub(super) options: Options<'a>,
    pub(super) on_step: Vec<Callback<'a>>,
    pub(super) on_review: Vec<Callback<'a>>,
}

/// The settings that do not depend on the type of the batches.
pub(super) struct Options<'a> {
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
    pub review_every: Option<u64>,
    pub log_every: u64,
    pub checkpoint_every: u64,
    pub keep_last: usize,
    pub scheduler: Option<Scheduler>,
    pub monitor: Option<String>,
    pub maximize: bool,
    pub patience: Option<u64>,
    pub restore_best: bool,
    pub folder: Option<PathBuf>,
    pub resume: bool,
    pub quiet: bool,
    pub settings: Vec<(String, String)>,
    pub state: RunState<'a>,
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
        let learner = Learner {
            model,
            optimizer,
            forward: Box::new(move |batch| forward(batch).into()),
            metrics: Metrics::new(),
            accumulate: 1,
            clip_norm: None,
            clip_value: None,
            precision: Precision::current(),
            scaler: LossScaler::new(),
            ema: None,
            eager: false,
            group: &SOLO,
        };
        let options = Options {
            epochs: None,
            steps: None,
            review_every: None,
            log_every: 10,
            checkpoint_every: 1000,
            keep_last: 3,
            scheduler: None,
            monitor: None,
            maximize: false,
            patience: None,
            restore_best: false,
            folder: None,
            resume: true,
            quiet: false,
            settings: Vec::new(),
            state: RunState::new(),
        };
        Self { learner, validation: None, options, on_step: Vec::new(), on_review: Vec::new() }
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

    /// Scores these batches at each review, under names that start with `val_`. It is the loader's epoch 0 each time.
    pub fn validation(mut self, loader: &'a dyn Loader<B>) -> Self {
        self.validation = Some(loader);
        self
    }

    /// Reviews after this many steps, and not after each epoch.
    ///
    /// # Panics
    /// This and the other methods that take a count panic if it is 0.
    #[track_caller]
    pub fn review_every(mut self, steps: usize) -> Self {
        self.options.review_every = Some(at_least_one("review_every", steps));
        self
    }

    /// Measures training and validation by this metric, beside the loss.
    pub fn metric(mut self, metric: impl Metric + 'static) -> Self {
        self.learner.metrics = self.learner.metrics.with(metric);
        self
    }

    /// Takes each step on the gradient of this many batches, as if they were one. An epoch's last step may have fewer.
    #[track_caller]
    pub fn accumulate(mut self, batches: usize) -> Self {
        self.learner.accumulate = at_least_one("accumulate", batches);
        self
    }

    /// Applies [`clip_grad_norm`](crate::optim::clip_grad_norm) before each update.
    pub fn clip_grad_norm(mut self, max_norm: f64) -> Self {
        self.learner.clip_norm = Some(max_norm);
        self
    }

    /// Applies [`clip_grad_value`](crate::optim::clip_grad_value) before each update, and before clipping the norm.
    pub fn clip_grad_value(mut self, limit: f64) -> Self {
        self.learner.clip_value = Some(limit);
        self
    }

    /// Runs the model [`with_precision`](crate::with_precision). `F16` brings a [`LossScaler`].
    pub fn precision(mut self, precision: Precision) -> Self {
        self.learner.precision = precision;
        self
    }

    /// Sets the optimiser's rate by `schedule`, which counts steps.
    #[track_caller]
    pub fn schedule(mut self, schedule: impl Schedule + 'static) -> Self {
        self.options.scheduler = Some(Scheduler::new(self.learner.optimizer, schedule));
        self
    }

    /// Updates this average after each step, saves it, and validates with it. The model keeps its own weights, unless
    /// [`restore_best`](Self::restore_best) gives it the best review's average.
    pub fn ema(mut self, ema: &'a Ema) -> Self {
        self.learner.ema = Some(ema);
        self
    }

    /// The best review is the one with the lowest score of this name. By default that is `val_loss`, or else `loss`.
    pub fn minimize(mut self, score: impl Into<String>) -> Self {
        (self.options.monitor, self.options.maximize) = (Some(score.into()), false);
        self
    }

    /// The best review is the one with the highest score of this name, such as `val_accuracy`.
    pub fn maximize(mut self, score: impl Into<String>) -> Self {
        (self.options.monitor, self.options.maximize) = (Some(score.into()), true);
        self
    }

    /// Stops early once this many reviews in a row have not beaten the best.
    #[track_caller]
    pub fn patience(mut self, reviews: usize) -> Self {
        self.options.patience = Some(at_least_one("patience", reviews));
        self
    }

    /// Whether a run that finishes or stops early leaves the model as it was at the best review. It needs a folder.
    /// With an [`ema`](Self::ema), that is the average that was scored. Parameters in [`state`](Self::state) come back too.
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

    /// Saves after this many steps, besides at each review; 1000 by default.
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
        self.learner.eager = eager;
        self
    }

    /// Trains together with the other ranks of `group`, which must all do the same. Each loader must be the rank's
    /// [`shard`](crate::data::DataLoader::shard). Only rank 0 prints and writes files.
    pub fn group(mut self, group: &'a Group) -> Self {
        self.learner.group = group;
        self
    }

    /// Calls `callback` after each step, on every rank. An error from it ends the run.
    pub fn on_step(mut self, callback: impl FnMut(&Status<'_>) -> Result<()> + 'a) -> Self {
        self.on_step.push(Box::new(callback));
        self
    }

    /// Calls `callback` with the scores of each review, on every rank, before the review's checkpoint is saved.
    pub fn on_review(mut self, callback: impl FnMut(&Status<'_>) -> Result<()> + 'a) -> Self {
        self.on_review.push(Box::new(callback));
        self
    }

    /// Trains on `loader`'s batches. Without a [`folder`](Self::folder), each call counts its steps and epochs from 0.
    ///
    /// # Errors
    /// If a batch, a step, a file, a callback or another rank fails, or the loss is not finite; if the folder holds
    /// another run; or if a [signal](super::StopSignal) has already asked the program to stop. The checkpoints from before
    /// stay.
    pub fn fit(&mut self, loader: &dyn Loader<B>) -> Result<Fit> {
        let group = self.learner.group;
        Run::fit(self, loader).inspect_err(|error| group.link.give_up(error))
    }

    /// The loss and the metrics over `loader`'s epoch 0, as validation finds them.
    ///
    /// # Errors
    /// If a batch, a step or another rank fails.
    pub fn evaluate(&self, loader: &dyn Loader<B>) -> Result<Scores> {
        let scored = self.learner.join(loader).and_then(|()| self.learner.judge(loader)?.run(&|| false));
        scored.map(Option::unwrap_or_default).inspect_err(|error| self.learner.group.link.give_up(error))
    }
}

impl<B> fmt::Debug for Trainer<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (params, Options { epochs, steps, folder, .. }) = (Parameters::of(self.learner.model), &self.options);
        let mut fields = f.debug_struct("Trainer");
        fields.field("parameters", &params.numel()).field("epochs", epochs).field("steps", steps);
        fields.field("folder", folder).finish_non_exhaustive()
    }
}
