//! Feeds the training loader's batches to the train step, and finds where each epoch ends.
//!
//! Every rank must take every step, because a step all-reduces the gradients. The shards of a `DataLoader` have equally
//! many batches, so that needs no agreement. The shards of a stream may differ in length. There the ranks agree before
//! each batch on whether any of them has one, and a rank whose shard has run out joins in with a padding batch of
//! weight 0, until the longest shard ends the epoch.

use sintered_core::internal::require;

use super::batch_runner::{BatchRunner, MicroBatch, RunnerFactory};
use super::options::{Options, StepOptions};
use super::train_step::TrainStep;
use crate::train::Metrics;
use crate::train::loader::sealed::AnyLoader;
use crate::{Error, Result};

pub(super) struct TrainingEpochs<'r> {
    options: &'r StepOptions<'r>,
    loader: &'r dyn AnyLoader,
    runner: Box<dyn BatchRunner + 'r>,
    shard: ShardState,
}

/// How far this rank is through its shard of the epoch.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ShardState {
    BetweenEpochs,
    Reading,
    /// The shard has run out before the others, and the runner holds the padding batch.
    Padding,
}

/// What came of trying to take a step. It is the same on every rank.
pub(super) enum StepResult {
    Stepped,
    /// The step took the epoch's last batch.
    SteppedAndEpochEnded,
    /// The epoch had no batch left, which a stream shows only when it is asked for one.
    EpochEnded,
    /// Every rank failed to read the step's first batch. Nothing has changed, so the run could still be saved.
    DataFailed(Error),
}

enum NextBatch {
    Own,
    OnlyOnOtherRanks,
    EndOfEpoch,
    FailedOnEveryRank(Error),
}

impl<'r> TrainingEpochs<'r> {
    /// Each step adds to `metrics`.
    pub fn new(options: &'r Options<'r>, source: &'r dyn RunnerFactory, metrics: &'r Metrics) -> Result<Self> {
        let loader = source.loader();
        let step = TrainStep::new(options, loader.weight().clone(), metrics)?;
        let step = Box::new(move |forward: Option<&dyn Fn() -> _>, micro_batch| step.run(forward, micro_batch));
        let runner = source.runner(step, options.execution());
        Ok(Self { options: &options.step, loader, runner, shard: ShardState::BetweenEpochs })
    }

    /// Takes one step on the next `accumulate` batches, or on as many as the epoch has left.
    pub fn train_step(&mut self) -> Result<StepResult> {
        if self.shard == ShardState::BetweenEpochs {
            self.open_epoch()?;
        }
        let result = self.run_micro_batches()?;
        if matches!(result, StepResult::SteppedAndEpochEnded | StepResult::EpochEnded) {
            self.close_epoch();
        }
        Ok(result)
    }

    fn run_micro_batches(&mut self) -> Result<StepResult> {
        let count = self.options.accumulate;
        for index in 0..count {
            let micro_batch = MicroBatch { is_first: index == 0, is_last: index + 1 == count };
            match self.fetch()? {
                NextBatch::Own => self.runner.run(micro_batch)?,
                NextBatch::OnlyOnOtherRanks => self.run_padding(micro_batch)?,
                NextBatch::EndOfEpoch if micro_batch.is_first => return Ok(StepResult::EpochEnded),
                NextBatch::EndOfEpoch => {
                    // The weights are updated from the gradients of the micro-batches that there were.
                    self.runner.drop_batch();
                    self.runner.run(MicroBatch { is_first: false, is_last: true })?;
                    return Ok(StepResult::SteppedAndEpochEnded);
                }
                NextBatch::FailedOnEveryRank(error) if micro_batch.is_first => {
                    return Ok(StepResult::DataFailed(error));
                }
                NextBatch::FailedOnEveryRank(error) => return Err(error),
            }
        }
        let took_last_batch = !self.is_stream() && self.runner.is_exhausted();
        Ok(if took_last_batch { StepResult::SteppedAndEpochEnded } else { StepResult::Stepped })
    }

    fn is_stream(&self) -> bool {
        self.loader.batch_count().is_none()
    }

    /// This is a collective.
    fn open_epoch(&mut self) -> Result<()> {
        // If a rank's shard of a stream had run out when the run was saved, its loader is already at the next epoch.
        // Its epoch is then above the mean of all ranks, and it must read nothing until the others have caught up.
        let group = self.options.group;
        let own_epoch = self.loader.next_epoch() as f64;
        let mut sum_of_epochs = [own_epoch];
        group.sum(&mut sum_of_epochs)?;
        let is_ahead = self.is_stream() && own_epoch * group.size() as f64 > sum_of_epochs[0];
        if !is_ahead {
            self.runner.open_next_epoch();
        }
        self.shard = ShardState::Reading;
        Ok(())
    }

    fn close_epoch(&mut self) {
        // A checkpoint from here on must have the start of the next epoch as its position, however this one ended.
        self.loader.set_epoch(self.loader.next_epoch());
        self.runner.close_epoch();
        self.runner.drop_batch();
        self.shard = ShardState::BetweenEpochs;
    }

    /// Has the runner hold this rank's next batch. For a stream this is a collective.
    fn fetch(&mut self) -> Result<NextBatch> {
        let fetched = if self.shard == ShardState::Padding { Ok(false) } else { self.runner.fetch() };
        if !self.is_stream() {
            return Ok(if fetched? { NextBatch::Own } else { NextBatch::EndOfEpoch });
        }
        let group = self.options.group;
        let mut counts = [matches!(fetched, Ok(true)), fetched.is_err()].map(f64::from);
        group.sum(&mut counts)?;
        let [ranks_with_a_batch, ranks_that_failed] = counts.map(|count| count as usize);
        match fetched {
            Err(error) if ranks_that_failed == group.size() => Ok(NextBatch::FailedOnEveryRank(error)),
            // The other ranks get this error from their next collective.
            Err(error) => Err(error),
            Ok(true) => Ok(NextBatch::Own),
            Ok(false) if ranks_with_a_batch > 0 => Ok(NextBatch::OnlyOnOtherRanks),
            Ok(false) => Ok(NextBatch::EndOfEpoch),
        }
    }

    /// Takes part in the other ranks' step with the shard's first batch, at a weight of 0.
    fn run_padding(&mut self, micro_batch: MicroBatch) -> Result<()> {
        if self.shard != ShardState::Padding {
            self.runner.open_first_epoch();
            let has_batch = self.runner.fetch()?;
            self.runner.close_epoch();
            let rank = self.options.group.rank();
            require!(has_batch, "Trainer", "the stream has nothing for rank {rank}; use fewer ranks, or more shards");
            self.shard = ShardState::Padding;
        }
        self.loader.weight().set(0.0);

        // The weight keeps the batch out of the gradients and the metrics, but not out of batch norm's statistics.
        let buffers = self.options.model.named_buffers();
        let values_before: Vec<_> = buffers.iter().map(|(_, buffer)| buffer.tensor()).collect();
        let outcome = self.runner.run(micro_batch);
        buffers.iter().zip(values_before).for_each(|((_, buffer), value)| buffer.set(value));
        outcome
    }
}
