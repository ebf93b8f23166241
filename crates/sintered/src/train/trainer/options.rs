//! The trainer's settings that do not depend on the type of the batches.

use std::path::PathBuf;

use super::frontend::{Conventions, Frontend, NoFrontend};
use crate::distributed::Group;
use crate::optim::{Ema, LossScaler, Optimizer, Scheduler};
use crate::train::{Metrics, RunState};
use crate::{Device, Module, Precision, Result};

static SOLO: Group = Group::solo();

/// When a run ends, validates, logs and saves.
pub(super) struct Options<'a> {
    pub step: StepOptions<'a>,
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
    /// In steps. Without it, the model is validated after each epoch.
    pub validate_every: Option<u64>,
    pub log_every: u64,
    pub checkpoint_every: u64,
    pub keep_last: usize,
    pub scheduler: Option<Scheduler>,
    /// The name of the score that decides which validation is the best, if the user has chosen one.
    pub monitor: Option<String>,
    pub maximize: bool,
    pub patience: Option<u64>,
    pub restore_best: bool,
    pub folder: Option<PathBuf>,
    pub resume: bool,
    pub quiet: bool,
    pub settings: Vec<(String, String)>,
    /// The user's own state, which is saved beside the model.
    pub state: RunState<'a>,
    pub frontend: &'a dyn Frontend,
    pub conventions: Conventions,
}

/// The model and how one train step updates it. Compiled functions borrow these options, so they are `Sync`.
pub(super) struct StepOptions<'a> {
    pub model: &'a dyn Module,
    pub optimizer: &'a dyn Optimizer,
    pub group: &'a Group,
    /// Says which metrics there are. Its sums stay at zero, since each use takes a copy.
    pub metrics: Metrics,
    /// How many batches one step accumulates the gradients of.
    pub accumulate: u64,
    pub clip_norm: Option<f64>,
    pub clip_value: Option<f64>,
    pub precision: Precision,
    scaler: LossScaler,
    pub ema: Option<&'a Ema>,
    pub eager: bool,
}

/// How the train step and the validation step are run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Execution {
    Eager,
    /// Compiled, and traced again on every call, so that it does what it would do eagerly whatever the user's function
    /// reads. This is the default, because the user has not asked for anything to be compiled.
    TracedEveryCall,
    /// As [`Compiled::call`](crate::Compiled::call) runs a function: traced again now and then, and queued on a GPU
    /// without waiting to learn whether a kernel has failed.
    Queued,
}

impl<'a> Options<'a> {
    pub fn new(model: &'a dyn Module, optimizer: &'a dyn Optimizer) -> Self {
        let step = StepOptions {
            model,
            optimizer,
            group: &SOLO,
            metrics: Metrics::new(),
            accumulate: 1,
            clip_norm: None,
            clip_value: None,
            precision: Precision::current(),
            scaler: LossScaler::new(),
            ema: None,
            eager: false,
        };
        Self {
            step,
            epochs: None,
            steps: None,
            validate_every: None,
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
            frontend: &NoFrontend,
            conventions: Conventions::default(),
        }
    }

    /// The number of epochs after which the run ends. A run without any limit has one epoch.
    pub fn epoch_limit(&self) -> Option<u64> {
        match (self.epochs, self.steps) {
            (None, None) => Some(1),
            (epochs, _) => epochs,
        }
    }

    pub fn execution(&self) -> Execution {
        if self.step.eager {
            Execution::Eager
        } else if self.conventions.queues_steps {
            Execution::Queued
        } else {
            Execution::TracedEveryCall
        }
    }

    /// The model and the user's state, which between them hold every parameter that is trained.
    pub fn model_and_state(&self) -> RunState<'_> {
        RunState::new().with(self.conventions.model_name, self.step.model).with("state", &self.state)
    }
}

impl StepOptions<'_> {
    /// Only `f16` has so small a range that its gradients need loss scaling.
    pub fn scaler(&self) -> Option<&LossScaler> {
        (self.precision == Precision::F16).then_some(&self.scaler)
    }

    /// New sums for the metrics on the model's device, where a step can add to them without a transfer.
    pub fn metrics_on_device(&self) -> Result<Metrics> {
        let device = self.model.parameters().iter().next().map_or(Device::cpu(), |(_, param)| param.device());
        let metrics = self.metrics.fresh();
        metrics.to_device(device)?;
        Ok(metrics)
    }
}
