//! What a model made of one batch.

use sintered_core::internal::formula;

use crate::{DType, Operand, Tensor};

/// A batch's mean loss, and what metrics need. A bare loss converts into one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Outcome {
    pub(super) loss: Tensor,
    pub(super) predictions: Option<(Tensor, Tensor)>,
    weight: Option<Tensor>,
}

impl Outcome {
    /// `loss` is the mean over the batch's items.
    ///
    /// # Panics
    /// Unless it is one float.
    #[track_caller]
    pub fn new(loss: Tensor) -> Self {
        let single = loss.numel() == 1 && loss.dtype().is_float();
        assert!(single, "Outcome: the loss must be one float, not {loss:?}; reduce it with `mean`");
        Self { loss: loss.reshape(()), predictions: None, weight: None }
    }

    /// Gives metrics the model's outputs, and the targets to compare them with.
    pub fn predictions(self, outputs: &Tensor, targets: &Tensor) -> Self {
        Self { predictions: Some((outputs.detach(), targets.detach())), ..self }
    }

    /// How many things the loss is the mean of, where those are not the batch's items: tokens that are not padding, say.
    /// Batches count in this proportion in the reported loss, in accumulation and between ranks.
    #[track_caller]
    pub fn weight(self, weight: impl Operand) -> Self {
        Self { weight: Some(as_f64_scalar(&weight)), ..self }
    }

    /// The weight of a batch of `items` items, as an `f64` of rank 0. A padding batch has no items, and so no weight.
    pub(super) fn batch_weight(&self, items: &Tensor) -> Tensor {
        let Some(weight) = &self.weight else { return items.clone() };
        formula!("weigh_batch", |weight, items| items.eq(0.0).select(0.0, weight)).apply(&[weight, items])
    }
}

impl From<Tensor> for Outcome {
    #[track_caller]
    fn from(loss: Tensor) -> Self {
        Self::new(loss)
    }
}

/// One number as an `f64` of rank 0.
#[track_caller]
pub(super) fn as_f64_scalar(value: &impl Operand) -> Tensor {
    value.argument().into_tensor().detach().cast(DType::F64).reshape(())
}
