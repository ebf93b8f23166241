//! Cross-entropy between logits and classes, or probabilities of classes.

use sintered_core::internal::{InOp, OrPanic, formula, require};
use sintered_ir::mixed_dtypes;
use sintered_ir::op::{self, Fold};
use sintered_ir::{AxisSet, Kind};

use super::Reduction;
use crate::{DType, Result, Tensor};

const OP: &str = "cross_entropy";

/// The mean of `-log softmax(logits)[class]` over a batch. [`CrossEntropyLoss`] has the options.
///
/// `logits` is `[batch, classes]`, `[batch, classes, ..]` or `[classes]`. `targets` holds integer classes, in that
/// shape without the class axis, or else probabilities, in the shape and dtype of the logits. Samples of class -100 are
/// left out; any other class that is out of range panics.
///
/// ```
/// # use sintered::prelude::*;
/// let loss = cross_entropy(&Tensor::zeros([2, 4]), &Tensor::new([3i64, 0]));
/// assert!((loss.item() - 4f64.ln()).abs() < 1e-6);
/// ```
#[track_caller]
pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Tensor {
    CrossEntropyLoss::new().forward(logits, targets)
}

/// [`cross_entropy`] with options.
///
/// ```
/// # use sintered::prelude::*;
/// let loss = CrossEntropyLoss::new().label_smoothing(0.1).ignore_index(0).reduction(Reduction::None);
/// let losses = loss.forward(&Tensor::zeros([2, 4]), &Tensor::new([3i64, 0]));
/// assert_eq!(losses.gt(0).to_vec::<bool>(), [true, false]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropyLoss {
    weight: Option<Tensor>,
    ignore_index: i64,
    label_smoothing: f64,
    reduction: Reduction,
}

impl Default for CrossEntropyLoss {
    fn default() -> Self {
        Self::new()
    }
}

impl CrossEntropyLoss {
    /// PyTorch's defaults: the mean, with equal weights, no smoothing, and class -100 left out.
    pub fn new() -> Self {
        Self { weight: None, ignore_index: -100, label_smoothing: 0.0, reduction: Reduction::Mean }
    }

    /// A weight for each class. With integer targets, the mean divides by the sum of their weights.
    pub fn weight(self, weight: impl std::borrow::Borrow<Tensor>) -> Self {
        Self { weight: Some(weight.borrow().clone()), ..self }
    }

    /// The class whose samples have no loss and no gradient, and do not count in the mean.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }

    /// The fraction of each target, from 0 to 1, that is spread evenly over all classes. See Szegedy et al.,
    /// "Rethinking the Inception Architecture for Computer Vision" (2015).
    #[track_caller]
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        assert!((0.0..=1.0).contains(&label_smoothing), "{OP}: the smoothing {label_smoothing} is not from 0 to 1");
        Self { label_smoothing, ..self }
    }

    /// How the samples' losses are reduced.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The loss of `logits` against `targets`, in the shapes that [`cross_entropy`] describes.
    #[track_caller]
    pub fn forward(&self, logits: &Tensor, targets: &Tensor) -> Tensor {
        self.try_forward(logits, targets).or_panic()
    }

    /// As [`forward`](Self::forward), with an error in place of a panic. Use it for labels that may be invalid.
    pub fn try_forward(&self, logits: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let (shape, dtype) = (logits.shape(), logits.dtype());
        require!(dtype.is_float(), OP, "the logits must be floats, not {dtype}; are the arguments swapped?");
        require!(logits.rank() > 0, OP, "the logits need an axis of classes, but have shape []");
        let axis = 1.min(logits.rank() - 1);
        let classes = shape[axis];
        if let Some(weight) = &self.weight {
            require!(weight.shape() == [classes], OP, "there are {classes} classes, but the weight is {weight:?}");
        }
        // A sum over a batch could overflow a 16-bit float.
        let widen = |x: &Tensor| match x.dtype() {
            other if other == dtype => Ok(x.cast(Kind::of(dtype).dtype())),
            other => Err(mixed_dtypes(dtype, other)).in_op(OP),
        };
        let classes_last = |x: Tensor| (axis..x.rank() - 1).fold(x, |x, axis| x.transpose(axis, axis + 1));
        let (logits, weight) = (classes_last(widen(logits)?), self.weight.as_ref().map(widen).transpose()?);

        let samples = &logits.shape()[..logits.rank() - 1];
        let loss = if targets.dtype().is_integer() && targets.shape() == samples {
            self.of_classes(&logits, targets, weight.as_ref())
        } else {
            require!(
                targets.dtype().is_float() && targets.shape() == shape,
                OP,
                "logits of shape {shape:?} need integer classes of shape {samples:?}, or probabilities of their own \
                 shape, but the targets are {}{:?}",
                targets.dtype(),
                targets.shape()
            );
            require!(self.ignore_index < 0, OP, "class {} cannot be ignored among probabilities", self.ignore_index);
            self.of_probabilities(&logits, &classes_last(widen(targets)?), weight.as_ref())
        };
        Ok(loss.in_op(OP)?.cast(dtype))
    }

    /// The classes are the last axis of `logits`.
    fn of_classes(&self, logits: &Tensor, classes: &Tensor, weight: Option<&Tensor>) -> Result<Tensor> {
        let classes = classes.cast(DType::I64);
        let mut losses = logits.try_class_losses(&classes, self.ignore_index)?.try_reshape(classes.shape())?;
        let kept = || classes.ne(self.ignore_index);
        let mut total_weight = None;
        if let Some(weight) = weight {
            let factors = weight.try_index_select(0, &kept().where_cond(&classes, 0).flatten())?;
            let factors = kept().where_cond(factors.reshape(classes.shape()), 0);
            losses = losses.try_mul(&factors)?;
            total_weight = Some(factors.sum());
        }
        if self.label_smoothing > 0.0 {
            let uniform_loss = -weighted(logits.log_softmax(-1), weight)?.mean_axis(-1);
            losses = losses * (1.0 - self.label_smoothing) + kept().where_cond(uniform_loss, 0) * self.label_smoothing;
        }
        match (self.reduction, total_weight) {
            (Reduction::Mean, Some(total)) => losses.sum().try_div(total),
            (Reduction::Mean, None) => self.mean_of_kept(&losses, &classes),
            _ => Ok(self.reduction.reduce(losses)),
        }
    }

    /// The mean of the losses whose class is not ignored, in two small ops and without reading a count on the host.
    fn mean_of_kept(&self, losses: &Tensor, classes: &Tensor) -> Result<Tensor> {
        let mean = [Some(Fold { reduction: op::Reduction::Mean, axes: AxisSet::all(classes.rank()) })];
        let kept = formula!(OP, |class, ignored| class.ne(ignored).cast(DType::F64));
        let fraction_kept = kept.try_fold(&[classes, &self.ignore_index], &mean)?[0].try_reshape(())?;
        formula!(OP, |loss, fraction_kept| loss / fraction_kept).try_fold(&[losses, &fraction_kept], &mean)?[0]
            .try_reshape(())
    }

    /// The classes are the last axis of `logits` and of `targets`.
    fn of_probabilities(&self, logits: &Tensor, targets: &Tensor, weight: Option<&Tensor>) -> Result<Tensor> {
        let term = formula!(OP, |log_p, target, smoothing, classes| {
            -log_p * (target * (1.0 - smoothing) + smoothing / classes)
        });
        let classes = logits.size(-1) as f64;
        let terms = term.try_apply_all(&[&logits.log_softmax(-1), targets, &self.label_smoothing, &classes])?;
        Ok(self.reduction.reduce(weighted(terms[0].clone(), weight)?.sum_axis(-1)))
    }
}

fn weighted(terms: Tensor, weight: Option<&Tensor>) -> Result<Tensor> {
    match weight {
        Some(weight) => terms.try_mul(weight),
        None => Ok(terms),
    }
}
