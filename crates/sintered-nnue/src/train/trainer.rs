//! The trainer's settings. The loop that follows them is in `run`.

use std::fmt;
use std::ops::ControlFlow;
use std::path::Path;

use sintered::Result;
use sintered::prelude::*;

use super::{Curve, Output, Status, Time};
use crate::error::ensure;
use crate::{Data, Encoder, Inputs, Network};

const MAX_SUPERBATCHES: u64 = 1_000_000;
const MAX_BATCHES: u64 = 1 << 32;

pub(super) type Loss<'a> = Box<dyn Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'a>;
type Callback<'a, T, R> = Box<dyn FnMut(&T) -> R + 'a>;

/// Trains a network in superbatches, as one compiled step, on the device that its weights are on.
///
/// By default it follows bullet's simple example: 40 superbatches of 6,104 batches of 16,384 positions, a learning rate
/// of 0.001 that is cut tenfold every 18, and a blend of 0.75. The [crate's page](crate) has an example.
pub struct Trainer<'a, I: Inputs> {
    pub(super) network: &'a dyn Network,
    pub(super) optimizer: &'a dyn Optimizer,
    pub(super) encoder: Encoder<I>,
    pub(super) length: Length,
    pub(super) batch_size: usize,
    pub(super) lr: Curve,
    pub(super) wdl: Curve,
    pub(super) loss: Loss<'a>,
    pub(super) validation: Vec<I::Position>,
    pub(super) seed: u64,
    pub(super) workers: Option<usize>,
    pub(super) output: Option<Output>,
    pub(super) quiet: bool,
    pub(super) on_batch: Callback<'a, Status, ControlFlow<()>>,
    pub(super) on_superbatch: Callback<'a, Status, Result<()>>,
    pub(super) on_export: Callback<'a, Path, Result<()>>,
}

/// Which superbatches a run has, and how many batches each.
#[derive(Clone, Copy)]
pub(super) struct Length {
    pub first: u64,
    pub last: u64,
    pub batches: u64,
}

impl Length {
    /// When the batch with this number is trained on. Those of the superbatches before the first count too.
    pub fn time(self, step: u64) -> Time {
        Time { superbatch: step / self.batches + 1, batch: step % self.batches, last: self.last }
    }
}

impl<'a, I: Inputs> Trainer<'a, I> {
    /// With the defaults, no validation, and no files.
    pub fn new(network: &'a dyn Network, optimizer: &'a dyn Optimizer, encoder: Encoder<I>) -> Self {
        Self {
            network,
            optimizer,
            encoder,
            length: Length { first: 1, last: 40, batches: 6104 },
            batch_size: 16_384,
            lr: Curve::step(0.001, 0.1, 18),
            wdl: Curve::constant(0.75),
            loss: Box::new(usual_loss),
            validation: Vec::new(),
            seed: 0,
            workers: None,
            output: None,
            quiet: false,
            on_batch: Box::new(|_| ControlFlow::Continue(())),
            on_superbatch: Box::new(|_| Ok(())),
            on_export: Box::new(|_| Ok(())),
        }
    }

    /// The number of the last superbatch, up to a million.
    #[must_use]
    pub fn superbatches(self, last: u64) -> Self {
        Self { length: Length { last, ..self.length }, ..self }
    }

    /// Starts the schedules at this superbatch, as after [loading](crate::export::load_weights) the one before. Files
    /// of fixed records are entered about where that run left them, and others at their start.
    #[must_use]
    pub fn first_superbatch(self, first: u64) -> Self {
        Self { length: Length { first, ..self.length }, ..self }
    }

    /// How many batches a superbatch has.
    #[must_use]
    pub fn batches_per_superbatch(self, batches: u64) -> Self {
        Self { length: Length { batches, ..self.length }, ..self }
    }

    /// How many positions a batch has, up to 2²⁴.
    #[must_use]
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    /// The learning rate.
    #[must_use]
    pub fn lr(self, lr: impl Into<Curve>) -> Self {
        Self { lr: lr.into(), ..self }
    }

    /// The outcome's share of the target, from 0 to 1. The rest is the score's.
    #[must_use]
    pub fn wdl(self, wdl: impl Into<Curve>) -> Self {
        Self { wdl: wdl.into(), ..self }
    }

    /// The loss of each position, `[rows, 1]`, from the network's outputs and the targets.
    ///
    /// By default it is `(sigmoid(output) - target)²` or, for three outputs, the cross-entropy.
    #[must_use]
    pub fn loss(self, loss: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'a) -> Self {
        Self { loss: Box::new(loss), ..self }
    }

    /// Makes the loss `|sigmoid(output) - target|` to this power.
    #[must_use]
    pub fn power(self, power: f64) -> Self {
        self.loss(move |outputs, targets| (outputs.sigmoid() - targets).abs().pow(power))
    }

    /// Positions whose loss is measured after each superbatch. Their targets have the blend that the run ends with, so
    /// that the losses can be compared. The checkpoint with the lowest is kept.
    #[must_use]
    pub fn validation(self, positions: Vec<I::Position>) -> Self {
        Self { validation: positions, ..self }
    }

    /// Seeds the shuffling. The weights follow [`manual_seed`].
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// See [`Loader::workers`](crate::Loader::workers). It does not change the result.
    #[must_use]
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Writes checkpoints and exports, and resumes. Ctrl-C and SIGTERM then save the run and stop it.
    #[must_use]
    pub fn output(self, output: Output) -> Self {
        Self { output: Some(output), ..self }
    }

    /// Shows no bar, and prints nothing.
    #[must_use]
    pub fn quiet(self, quiet: bool) -> Self {
        Self { quiet, ..self }
    }

    /// Is called after each batch. `Break` stops the run as Ctrl-C does.
    #[must_use]
    pub fn on_batch(self, callback: impl FnMut(&Status) -> ControlFlow<()> + 'a) -> Self {
        Self { on_batch: Box::new(callback), ..self }
    }

    /// Is called after each superbatch, before its checkpoint, which therefore holds any change to the optimiser.
    #[must_use]
    pub fn on_superbatch(self, callback: impl FnMut(&Status) -> Result<()> + 'a) -> Self {
        Self { on_superbatch: Box::new(callback), ..self }
    }

    /// Is called with the folder of each export.
    #[must_use]
    pub fn on_export(self, callback: impl FnMut(&Path) -> Result<()> + 'a) -> Self {
        Self { on_export: Box::new(callback), ..self }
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
        let Length { first, last, batches } = self.length;
        ensure!((1..=MAX_SUPERBATCHES).contains(&last), "a run has 1 to {MAX_SUPERBATCHES} superbatches, not {last}");
        ensure!((1..=last).contains(&first), "the first superbatch must be from 1 to {last}, not {first}");
        ensure!((1..=MAX_BATCHES).contains(&batches), "a superbatch has 1 to {MAX_BATCHES} batches, not {batches}");
        (first..=last).try_for_each(|superbatch| self.rates(superbatch * batches - 1).map(drop))?;
        super::run::run(self, data)
    }

    /// The learning rate and the blend of a batch.
    pub(super) fn rates(&self, step: u64) -> Result<(f64, f64)> {
        let time @ Time { superbatch, .. } = self.length.time(step);
        let (lr, wdl) = (self.lr.at(time), self.wdl.at(time));
        ensure!(
            lr >= 0.0 && lr.is_finite(),
            "the learning rate must be finite and at least 0, but is {lr} in superbatch {superbatch}"
        );
        ensure!(
            (0.0..=1.0).contains(&wdl),
            "the wdl blend must be from 0 to 1, but is {wdl} in superbatch {superbatch}"
        );
        Ok((lr, wdl))
    }
}

fn usual_loss(outputs: &Tensor, targets: &Tensor) -> Tensor {
    let (got, want) = (outputs.shape(), targets.shape());
    assert!(got == want, "Trainer: the network's outputs are {got:?}, but the targets are {want:?}");
    match want[1] {
        1 => (outputs.sigmoid() - targets).square(),
        _ => -(outputs.log_softmax(1) * targets).sum_axis(Keep(1)),
    }
}

impl<I: Inputs> fmt::Debug for Trainer<'_, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer").field("encoder", &self.encoder).field("output", &self.output).finish_non_exhaustive()
    }
}
