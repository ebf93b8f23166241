//! Metrics as sums, which add up over batches and ranks with every item counted once.

use std::fmt;
use std::sync::Arc;

use sintered_core::internal::formula;

use super::outcome::as_f64_scalar;
use super::{Outcome, Scores};
use crate::distributed::Group;
use crate::module::{Detail, Visitor};
use crate::{Buffer, DType, Module, Operand, Result, Stateful, Tensor, no_grad};

/// A measure of predictions that follows from a few sums over the items.
///
/// ```
/// use sintered::prelude::*;
///
/// struct Rmse;
///
/// impl Metric for Rmse {
///     fn sum_count(&self) -> usize {
///         2
///     }
///
///     fn sums(&self, outputs: &Tensor, targets: &Tensor) -> Tensor {
///         Tensor::stack(&[(outputs - targets).square().sum(), targets.ones_like().sum()], 0)
///     }
///
///     fn score(&self, sums: &[f64], scores: &mut Scores) {
///         scores.set("rmse", (sums[0] / sums[1]).sqrt());
///     }
/// }
///
/// let metrics = sintered::train::Metrics::new().with(Rmse);
/// let (outputs, targets) = (Tensor::full([4], 3.0), Tensor::ones([4]));
/// metrics.update(&Outcome::new(mse_loss(&outputs, &targets)).predictions(&outputs, &targets), 4);
/// assert_eq!(metrics.scores()?.get("rmse"), Some(2.0));
/// # Ok::<(), sintered::Error>(())
/// ```
pub trait Metric: Send + Sync {
    /// How many sums it needs.
    fn sum_count(&self) -> usize;

    /// The sums over one batch, as a vector of any dtype. It is written in tensor ops, so that it can be compiled.
    fn sums(&self, outputs: &Tensor, targets: &Tensor) -> Tensor;

    /// Sets its scores from the sums over all batches.
    fn score(&self, sums: &[f64], scores: &mut Scores);
}

/// The mean of `|output - target|` over all elements, as `mae`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct MeanAbsoluteError;

impl MeanAbsoluteError {
    /// Outputs and targets must have equally many elements.
    pub fn new() -> Self {
        Self
    }
}

impl Metric for MeanAbsoluteError {
    fn sum_count(&self) -> usize {
        2
    }

    fn sums(&self, outputs: &Tensor, targets: &Tensor) -> Tensor {
        let errors = (outputs.cast(DType::F32) - targets.cast(DType::F32).reshape(outputs.shape())).abs().sum();
        Tensor::stack(&[errors.clone(), errors.full_like(outputs.numel() as f64)], 0)
    }

    fn score(&self, sums: &[f64], scores: &mut Scores) {
        scores.set("mae", sums[0] / sums[1]);
    }
}

/// The running sums of the loss and of any metrics.
///
/// Updating reads nothing on the host, so it can be part of a compiled step. The sums are state: they are saved, and
/// [`to_device`](Module::to_device) moves them to where the model is.
///
/// ```
/// use sintered::prelude::*;
/// use sintered::train::Metrics;
///
/// let metrics = Metrics::new().with(Accuracy::new());
/// for (logits, labels) in [(Tensor::eye(3), Tensor::new([0i64, 1, 0])), (Tensor::eye(1), Tensor::new([1i64]))] {
///     metrics.update(&Outcome::new(logits.mean()).predictions(&logits, &labels), labels.numel() as f64);
/// }
/// assert_eq!(metrics.scores()?.to_string(), "loss 0.5000  accuracy 0.7500");
/// # Ok::<(), sintered::Error>(())
/// ```
pub struct Metrics {
    /// The sum of each batch's loss times its weight, and the sum of the weights.
    loss: Buffer,
    others: Vec<(Arc<dyn Metric>, Buffer)>,
}

/// The sums of some [`Metrics`] on the host: the two of the loss, and then those of each metric.
pub(super) struct Sums(Vec<f64>);

impl Sums {
    /// The sums of metrics that have only the loss.
    pub fn of_loss(weighted_loss: f64, weight: f64) -> Self {
        Self(vec![weighted_loss, weight])
    }

    /// The sum of each batch's loss times its weight.
    pub fn loss(&self) -> f64 {
        self.0[0]
    }

    /// The sum of the batches' weights.
    pub fn weight(&self) -> f64 {
        self.0[1]
    }
}

fn zeros(count: usize) -> Buffer {
    Buffer::new(Tensor::from_vec(vec![0.0f64; count], [count]))
}

impl Metrics {
    /// Has only the `loss`.
    pub fn new() -> Self {
        Self { loss: zeros(2), others: Vec::new() }
    }

    /// Adds a metric.
    #[must_use]
    pub fn with(mut self, metric: impl Metric + 'static) -> Self {
        let sums = zeros(metric.sum_count());
        self.others.push((Arc::new(metric), sums));
        self
    }

    /// Adds a batch of `items` items, such as a loader's [`weight`](crate::data::DataLoader::weight). With 0, nothing is
    /// added.
    ///
    /// # Panics
    /// If there is a metric and the outcome has no predictions, or they do not suit it.
    #[track_caller]
    pub fn update(&self, outcome: &Outcome, items: impl Operand) {
        let items = as_f64_scalar(&items);
        let (loss, weight) = (outcome.loss.detach().cast(DType::F64), outcome.batch_weight(&items));
        let weighted = formula!("sum_loss", |loss, weight| => [weight.eq(0.0).select(0.0, loss * weight), weight]);
        let add = formula!("sum_metric", |total, sum, items| total + items.eq(0.0).select(0.0, sum));
        add.update(&[&self.loss], &[&Tensor::stack(&weighted.apply_all(&[&loss, &weight]), 0), &items]);
        for (metric, total) in &self.others {
            let (outputs, targets) = outcome.predictions.as_ref().unwrap_or_else(|| {
                panic!("metrics need predictions: give `Outcome::new(loss).predictions(&outputs, &targets)`")
            });
            let sums = no_grad(|| metric.sums(outputs, targets));
            let (count, shape) = (metric.sum_count(), sums.shape());
            assert!(shape == [count], "Metric::sums must give the shape [{count}] of its `sum_count`, not {shape:?}");
            add.update(&[total], &[&sums.cast(DType::F64), &items]);
        }
    }

    /// The scores over the batches since the last [`reset`](Self::reset). With no batches they are NaN.
    ///
    /// # Errors
    /// If the device has failed.
    pub fn scores(&self) -> Result<Scores> {
        self.scores_in_group(&Group::solo())
    }

    /// As [`scores`](Self::scores), over the batches of all ranks. Every rank must call it.
    pub fn scores_in_group(&self, group: &Group) -> Result<Scores> {
        Ok(self.score(&self.sums(group)?))
    }

    /// Forgets all batches.
    pub fn reset(&self) {
        self.buffers().for_each(|sums| sums.set(sums.tensor().zeros_like()));
    }

    /// The same metrics with sums of their own, on the CPU.
    pub(super) fn fresh(&self) -> Self {
        let others = self.others.iter().map(|(metric, _)| (Arc::clone(metric), zeros(metric.sum_count())));
        Self { loss: zeros(2), others: others.collect() }
    }

    /// Reads the sums from the device, and all-reduces them.
    pub(super) fn sums(&self, group: &Group) -> Result<Sums> {
        let each = self.buffers().map(|sums| sums.tensor().try_to_vec::<f64>());
        let mut sums = each.collect::<Result<Vec<_>>>()?.concat();
        group.sum(&mut sums)?;
        Ok(Sums(sums))
    }

    /// Adds [`sums`](Self::sums) to those on the CPU.
    pub(super) fn add(&self, sums: &Sums) {
        let mut rest = &sums.0[..];
        for total in self.buffers() {
            let own = rest.split_off(..total.shape()[0]).expect("the sums are of the same metrics");
            total.set(total.tensor() + Tensor::from_slice(own, own.len()));
        }
    }

    pub(super) fn score(&self, sums: &Sums) -> Scores {
        let (mut scores, mut rest) = (Scores::new(), &sums.0[2..]);
        scores.set("loss", sums.loss() / sums.weight());
        for (metric, _) in &self.others {
            metric.score(rest.split_off(..metric.sum_count()).expect("the sums are of these metrics"), &mut scores);
        }
        scores
    }

    fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        [&self.loss].into_iter().chain(self.others.iter().map(|(_, sums)| sums))
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

impl Stateful for Metrics {
    fn visit_state(&self, visitor: &mut Visitor<'_>) {
        visitor.show(Detail::Scores);
        self.buffers().enumerate().for_each(|(index, sums)| visitor.child(index, sums));
    }
}

impl Module for Metrics {}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.buffers()).finish()
    }
}
