//! The settings of a [`Trainer`](super::Trainer) that do not depend on the game.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::Path;

use sintered::distributed::Group;
use sintered::optim::Optimizer;
use sintered::{Keep, Result, Tensor};

use super::curve::{Curve, Time};
use super::output::Output;
use super::status::Status;
use super::timeline::Timeline;
use crate::error::ensure;
use crate::{Network, PositionBatch};

static SOLO: Group = Group::solo();

/// The loss of each position, from the network's outputs and the targets.
type Loss<'a> = Box<dyn Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'a>;
type Callback<'a, T, R> = Box<dyn FnMut(&T) -> R + 'a>;

pub(super) struct Settings<'a> {
    pub network: &'a dyn Network,
    pub optimizer: &'a dyn Optimizer,
    pub group: &'a Group,
    pub timeline: Timeline,
    pub batch_size: usize,
    pub lr: Curve,
    pub wdl: Curve,
    pub loss: Loss<'a>,
    pub seed: u64,
    pub workers: Option<usize>,
    pub output: Option<Output>,
    pub quiet: bool,
}

#[derive(Default)]
pub(super) struct Callbacks<'a> {
    pub on_batch: Option<Callback<'a, Status, ControlFlow<()>>>,
    pub on_superbatch: Option<Callback<'a, Status, Result<()>>>,
    pub on_export: Option<Callback<'a, Path, Result<()>>>,
}

/// What the two schedules give for one batch.
pub(super) struct Rates {
    pub lr: f64,
    pub wdl: f64,
}

impl<'a> Settings<'a> {
    /// Those of bullet's simple example.
    pub fn new(network: &'a dyn Network, optimizer: &'a dyn Optimizer) -> Self {
        Self {
            network,
            optimizer,
            group: &SOLO,
            timeline: Timeline { first: 1, last: 40, batches: 6104 },
            batch_size: 16_384,
            lr: Curve::step(0.001, 0.1, 18),
            wdl: Curve::constant(0.75),
            loss: Box::new(usual_loss),
            seed: 0,
            workers: None,
            output: None,
            quiet: false,
        }
    }

    /// Checks the length of the run and, so that a mistake shows early, the rates at the end of each superbatch.
    pub fn check(&self) -> Result<()> {
        self.timeline.check()?;
        for superbatch in self.timeline.first..=self.timeline.last {
            self.rates(superbatch * self.timeline.batches - 1)?;
        }
        Ok(())
    }

    /// The rates of the batch that follows `step` steps, or an error if one is out of range.
    pub fn rates(&self, step: u64) -> Result<Rates> {
        let time @ Time { superbatch, .. } = self.timeline.time(step);
        let (lr, wdl) = (self.lr.at(time), self.wdl.at(time));
        ensure!(
            is_valid_lr(lr),
            "the learning rate must be finite and at least 0, but is {lr} in superbatch {superbatch}"
        );
        ensure!(
            (0.0..=1.0).contains(&wdl),
            "the wdl blend must be from 0 to 1, but is {wdl} in superbatch {superbatch}"
        );
        Ok(Rates { lr, wdl })
    }

    /// The function that gives a batch's mean loss.
    pub fn mean_loss(&self) -> impl Fn(&PositionBatch) -> Tensor + Send + Sync {
        let (network, loss) = (self.network, &self.loss);
        move |batch| {
            let losses = loss(&network.forward(batch), &batch.targets);
            match &batch.weights {
                Some(weights) => (losses.reshape(weights.shape()) * weights).mean(),
                None => losses.mean(),
            }
        }
    }

    /// Prints a line on rank 0, unless the run is quiet. A run outlives whatever reads its output, so a closed pipe is
    /// no error.
    pub fn println(&self, line: impl Display) {
        if !self.quiet && self.group.rank() == 0 {
            let _ = writeln!(io::stdout(), "{line}");
        }
    }
}

pub(super) fn is_valid_lr(lr: f64) -> bool {
    lr >= 0.0 && lr.is_finite()
}

/// The squared error of the predicted points or, for three outputs, the cross-entropy of the game's result.
fn usual_loss(outputs: &Tensor, targets: &Tensor) -> Tensor {
    let (got, want) = (outputs.shape(), targets.shape());
    assert!(got == want, "Trainer: the network's outputs are {got:?}, but the targets are {want:?}");
    match want[1] {
        1 => (outputs.sigmoid() - targets).square(),
        _ => -(outputs.log_softmax(1) * targets).sum_axis(Keep(1)),
    }
}
