//! The arithmetic of one train step: forward, backward, gradient accumulation, the all-reduce of the gradients,
//! clipping and the optimiser's update. This is the function that the trainer compiles.

use std::collections::HashSet;

use sintered_core::internal::{formula, require, trace};

use super::batch_runner::MicroBatch;
use super::options::{Execution, Options, StepOptions};
use crate::distributed::DataParallel;
use crate::module::Parameters;
use crate::optim::{ParamGroup, clip_grad_norm, clip_grad_value, multiply_gradients};
use crate::train::outcome::as_f64_scalar;
use crate::train::{Metrics, Outcome};
use crate::{Buffer, Hyper, Param, Result, Tensor, with_precision};

pub(super) struct TrainStep<'r> {
    options: &'r StepOptions<'r>,
    /// Every parameter of the model and of the user's state.
    all_params: Parameters,
    /// Those of them that the optimiser updates.
    trained_params: Parameters,
    parallel: DataParallel,
    metrics: &'r Metrics,
    /// How many items the current batch has. The loader sets it.
    items: Hyper,
    /// The total weight of the micro-batches whose gradients have been accumulated so far in this step.
    accumulated_weight: Buffer,
    /// Whether the trace of a step may end after the forward pass, if that is the same as before.
    may_end_trace_early: bool,
}

impl<'r> TrainStep<'r> {
    /// The step adds each batch's loss and predictions to `metrics`. In a group, this constructor is a collective.
    pub fn new(options: &'r Options<'r>, items: Hyper, metrics: &'r Metrics) -> Result<Self> {
        let StepOptions { optimizer, group, .. } = options.step;
        let optimised: HashSet<_> = optimizer.groups().iter().flat_map(ParamGroup::params).map(Param::id).collect();
        let all_params = Parameters::of(&options.model_and_state());
        let trained_params = all_params.clone().filter(|_, param| optimised.contains(&param.id()));
        let unsaved = optimised.len() - trained_params.len();
        let remedy = "give what holds them to `state`, so that they are saved";
        require!(unsaved == 0, "Trainer", "{unsaved} of the optimiser's parameters are not the model's; {remedy}");
        Ok(Self {
            options: &options.step,
            parallel: DataParallel::over(&group.communicator, trained_params.clone())?,
            all_params,
            trained_params,
            metrics,
            items,
            accumulated_weight: Buffer::new(Tensor::new(0.0f64)),
            may_end_trace_early: options.execution() == Execution::TracedEveryCall && optimizer.reads_only_state(),
        })
    }

    /// Runs one micro-batch. There is no `forward` when the epoch has ended in mid-step, so only the update is left.
    pub fn run(&self, forward: Option<&dyn Fn() -> Outcome>, micro_batch: MicroBatch) -> Result<()> {
        // A batch's weight is what its loss is the mean of: its items, unless the outcome says otherwise.
        let mut total_weight = None;
        if micro_batch.is_first {
            self.zero_gradients();
        } else {
            total_weight = Some(self.accumulated_weight.tensor());
        }

        if let Some(forward) = forward {
            let outcome = with_precision(self.options.precision, forward);
            self.metrics.update(&outcome, &self.items);
            let weight = outcome.batch_weight(&as_f64_scalar(&self.items));
            // The rest of this function is the library's own code and follows from the forward pass. So if a plan
            // exists for this forward pass, tracing can stop here, and the whole of that plan runs.
            if self.may_end_trace_early && trace::rest_is_known(&[&outcome.loss, &weight]) {
                return Ok(());
            }
            total_weight = Some(self.accumulate_gradients(&outcome.loss, weight, total_weight));
        }

        let total_weight = total_weight.expect("a step's first micro-batch has a forward pass");
        if micro_batch.is_last {
            self.parallel.try_average_gradients(&total_weight)?;
            self.update_weights();
            self.zero_gradients();
        } else {
            self.accumulated_weight.set(total_weight);
        }
        Ok(())
    }

    fn zero_gradients(&self) {
        self.all_params.iter().for_each(|(_, param)| param.zero_grad());
    }

    /// Makes the gradients the weighted mean of those so far and those of `loss`, and gives the weight of both together.
    /// A mean, unlike a sum, stays in the range that the loss scale was found for.
    fn accumulate_gradients(&self, loss: &Tensor, weight: Tensor, earlier_weight: Option<Tensor>) -> Tensor {
        let Some(earlier_weight) = earlier_weight else {
            self.backward(loss);
            return weight;
        };
        let shares = formula!("accumulate", |earlier, own| => {
            let own_share = own.eq(0.0).select(0.0, own / (earlier + own));
            [earlier + own, own_share, 1.0 - own_share]
        });
        let [total_weight, own_share, earlier_share] = &shares.apply_all(&[&earlier_weight, &weight])[..] else {
            unreachable!("the formula has three results")
        };
        multiply_gradients(&self.trained_params, earlier_share);
        self.backward(&(loss * own_share.cast(loss.dtype())));
        total_weight.clone()
    }

    fn backward(&self, loss: &Tensor) {
        match self.options.scaler() {
            Some(scaler) => scaler.scale(loss).backward(),
            None => loss.backward(),
        }
    }

    fn update_weights(&self) {
        let StepOptions { optimizer, clip_value, clip_norm, ema, .. } = *self.options;
        let update = || {
            if let Some(limit) = clip_value {
                clip_grad_value(&self.trained_params, limit);
            }
            if let Some(limit) = clip_norm {
                clip_grad_norm(&self.trained_params, limit);
            }
            optimizer.step();
            if let Some(ema) = ema {
                ema.update();
            }
        };
        match self.options.scaler() {
            // The scaler unscales the gradients first, and skips the update if one has overflowed.
            Some(scaler) => _ = scaler.step_with(&self.trained_params, update),
            None => update(),
        }
    }
}
