//! Scores the model on a loader's batches, in evaluation mode and without gradients.

use std::sync::Arc;

use sintered_core::internal::require;

use super::batch_runner::{BatchRunner, MicroBatch, RunnerFactory};
use super::options::{Options, StepOptions};
use crate::train::{Metrics, Outcome, Scores};
use crate::{Generator, Result, evaluating, no_grad, with_generator, with_precision};

pub(super) struct Validator<'r> {
    options: &'r StepOptions<'r>,
    runner: Box<dyn BatchRunner + 'r>,
    metrics: Arc<Metrics>,
}

impl<'r> Validator<'r> {
    pub fn new(options: &'r Options<'r>, source: &'r dyn RunnerFactory) -> Result<Self> {
        let metrics = Arc::new(options.step.metrics_on_device()?);
        let (sums, items, precision) = (metrics.clone(), source.loader().weight().clone(), options.step.precision);
        let validation_step = move |forward: Option<&dyn Fn() -> Outcome>, _| {
            let forward = forward.expect("validation runs only on batches");
            let outcome = no_grad(|| evaluating(|| with_precision(precision, forward)));
            sums.update(&outcome, &items);
            Ok(())
        };
        let runner = source.runner(Box::new(validation_step), options.execution());
        Ok(Self { options: &options.step, runner, metrics })
    }

    /// The scores over the loader's epoch 0 on all ranks, or `None` if `is_interrupted` turned true on any of them.
    /// With a moving average of the weights, it is the average that is scored.
    ///
    /// Each rank goes through its shard alone. Then they agree on the interruption, and add up their metrics.
    pub fn run(&mut self, is_interrupted: &dyn Fn() -> bool) -> Result<Option<Scores>> {
        let group = self.options.group;
        self.metrics.reset();
        self.runner.open_first_epoch();
        let outcome = match self.options.ema {
            Some(ema) => ema.averaged(|| self.run_batches(is_interrupted)),
            None => self.run_batches(is_interrupted),
        };
        self.runner.close_epoch();
        outcome?;

        if group.any(is_interrupted())? {
            return Ok(None);
        }
        let sums = self.metrics.sums(group)?;
        require!(sums.weight() > 0.0, "Trainer", "the loader to be scored has no batches");
        Ok(Some(self.metrics.score(&sums)))
    }

    fn run_batches(&mut self, is_interrupted: &dyn Fn() -> bool) -> Result<()> {
        // A generator of its own keeps validation from changing the random numbers that training draws.
        with_generator(&Generator::new(self.options.group.rank() as u64), || {
            while self.runner.fetch()? && !is_interrupted() {
                self.runner.run(MicroBatch::ONLY)?;
            }
            Ok(())
        })
    }
}
