//! The builder of a run.

use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;

use sintered::distributed::Group;
use sintered::optim::Optimizer;
use sintered::train::{self as general, StopSignal};
use sintered::{Result, Stateful, Tensor};

use super::run_files::DataDescription;
use super::settings::{Callbacks, Settings};
use super::{Curve, Output, Status, fit, validation};
use crate::data::{PositionLoader, checksum_of_labels, resume_format_1};
use crate::net::device_of;
use crate::{Data, Encoder, Inputs, Loader, Network, PositionBatch};

/// Trains a network in superbatches, on the device that its weights are on. The work is done by
/// [Sintered's general trainer](sintered::train::Trainer).
///
/// By default it follows bullet's simple example: 40 superbatches of 6,104 batches of 16,384 positions, a learning rate
/// of 0.001 that is cut tenfold every 18, and a blend of 0.75. The [crate's page](crate) has an example.
pub struct Trainer<'a, I: Inputs> {
    settings: Settings<'a>,
    callbacks: Callbacks<'a>,
    encoder: Encoder<I>,
    validation: Vec<I::Position>,
}

impl<'a, I: Inputs> Trainer<'a, I> {
    /// With the defaults, no validation, and no files.
    pub fn new(network: &'a dyn Network, optimizer: &'a dyn Optimizer, encoder: Encoder<I>) -> Self {
        Self {
            settings: Settings::new(network, optimizer),
            callbacks: Callbacks::default(),
            encoder,
            validation: Vec::new(),
        }
    }

    /// The number of the last superbatch, up to a million.
    #[must_use]
    pub fn superbatches(mut self, last: u64) -> Self {
        self.settings.timeline.last = last;
        self
    }

    /// Starts the schedules at this superbatch, as after [loading](crate::export::load_weights) the one before. Files
    /// of fixed records are entered about where that run left them, and others at their start.
    #[must_use]
    pub fn first_superbatch(mut self, first: u64) -> Self {
        self.settings.timeline.first = first;
        self
    }

    /// How many batches a superbatch has.
    #[must_use]
    pub fn batches_per_superbatch(mut self, batches: u64) -> Self {
        self.settings.timeline.batches = batches;
        self
    }

    /// How many positions a batch has, up to 2²⁴.
    #[must_use]
    pub fn batch_size(mut self, batch_size: usize) -> Self {
        self.settings.batch_size = batch_size;
        self
    }

    /// The learning rate.
    #[must_use]
    pub fn lr(mut self, lr: impl Into<Curve>) -> Self {
        self.settings.lr = lr.into();
        self
    }

    /// The outcome's share of the target, from 0 to 1. The rest is the score's.
    #[must_use]
    pub fn wdl(mut self, wdl: impl Into<Curve>) -> Self {
        self.settings.wdl = wdl.into();
        self
    }

    /// The loss of each position, `[rows, 1]`, from the network's outputs and the targets.
    ///
    /// By default it is `(sigmoid(output) - target)²` or, for three outputs, the cross-entropy.
    #[must_use]
    pub fn loss(mut self, loss: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'a) -> Self {
        self.settings.loss = Box::new(loss);
        self
    }

    /// Makes the loss `|sigmoid(output) - target|` to this power.
    #[must_use]
    pub fn power(self, power: f64) -> Self {
        self.loss(move |outputs, targets| (outputs.sigmoid() - targets).abs().pow(power))
    }

    /// Positions whose loss is measured after each superbatch. Their targets have the blend that the run ends with, so
    /// that the losses can be compared. The checkpoint with the lowest is kept.
    #[must_use]
    pub fn validation(mut self, positions: Vec<I::Position>) -> Self {
        self.validation = positions;
        self
    }

    /// Seeds the shuffling. The weights follow [`manual_seed`](sintered::manual_seed).
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// See [`Loader::workers`](crate::Loader::workers). It does not change the result.
    #[must_use]
    pub fn workers(mut self, workers: usize) -> Self {
        self.settings.workers = Some(workers);
        self
    }

    /// Writes checkpoints and exports, and resumes. Ctrl-C and SIGTERM then save the run and stop it.
    #[must_use]
    pub fn output(mut self, output: Output) -> Self {
        self.settings.output = Some(output);
        self
    }

    /// Trains together with the other ranks of `group`, which must all do the same with a network of their own. The batch
    /// size is that of all ranks together, so they learn what one rank would. They start from rank 0's weights, but an
    /// optimiser's state must be loaded on each. Only rank 0 prints, writes files and calls `on_export`.
    #[must_use]
    pub fn group(mut self, group: &'a Group) -> Self {
        self.settings.group = group;
        self
    }

    /// Shows no bar, and prints nothing.
    #[must_use]
    pub fn quiet(mut self, quiet: bool) -> Self {
        self.settings.quiet = quiet;
        self
    }

    /// Calls `callback` after each batch. `Break` stops the run as Ctrl-C does.
    ///
    /// The status has the loss so far, so the host then waits for a GPU at each batch. In a group, either every rank
    /// has this callback or none does.
    #[must_use]
    pub fn on_batch(mut self, callback: impl FnMut(&Status) -> ControlFlow<()> + 'a) -> Self {
        self.callbacks.on_batch = Some(Box::new(callback));
        self
    }

    /// Calls `callback` after each superbatch, before its checkpoint, which therefore holds any change to the optimiser.
    #[must_use]
    pub fn on_superbatch(mut self, callback: impl FnMut(&Status) -> Result<()> + 'a) -> Self {
        self.callbacks.on_superbatch = Some(Box::new(callback));
        self
    }

    /// Calls `callback` with the folder of each export.
    #[must_use]
    pub fn on_export(mut self, callback: impl FnMut(&Path) -> Result<()> + 'a) -> Self {
        self.callbacks.on_export = Some(Box::new(callback));
        self
    }

    /// Trains until the last superbatch is done or the run is stopped, and says where it then stands.
    ///
    /// # Errors
    /// If a setting is out of range, the data is corrupt, the loss is not finite, a checkpoint or an export is of
    /// another run, or a file cannot be written. If the data or an export fails, the run has been saved first.
    ///
    /// # Panics
    /// If the network's outputs do not have the shape of the targets.
    pub fn fit(self, data: &Data<I::Position>) -> Result<Status> {
        let Self { settings, mut callbacks, encoder, validation } = self;
        settings.check()?;
        StopSignal::check()?;
        let training = training_loader(data, &encoder, &settings)?;
        let description = DataDescription {
            files: data.fingerprint(),
            target: format!("{:?}", encoder.target),
            read_checksums: &|| data.checksums(),
            validation_checksum: (!validation.is_empty()).then(|| checksum_of_labels(&validation)),
            convert_position: &|step, place| resume_format_1(&training, step, place).map(|()| training.state_dict()),
        };
        let validation = validation::loader(validation, encoder, &settings)?;
        let validation = validation.as_ref().map(|loader| loader as &dyn general::Loader<PositionBatch>);
        fit::fit(&settings, &mut callbacks, &training, validation, &description)
    }
}

fn training_loader<I: Inputs>(
    data: &Data<I::Position>,
    encoder: &Encoder<I>,
    settings: &Settings<'_>,
) -> Result<PositionLoader<I::Position>> {
    let wdl = settings.timeline.schedule(&settings.wdl);
    let mut loader = Loader::new(data.clone(), encoder.clone(), settings.batch_size)
        .blend(move |step| wdl(step as usize) as f32)
        .seed(settings.seed)
        .first_batch(settings.timeline.first_step())
        .shard(settings.group.rank(), settings.group.size())
        .device(device_of(settings.network));
    if let Some(workers) = settings.workers {
        loader = loader.workers(workers);
    }
    loader.build()
}

impl<I: Inputs> fmt::Debug for Trainer<'_, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("encoder", &self.encoder)
            .field("output", &self.settings.output)
            .finish_non_exhaustive()
    }
}
