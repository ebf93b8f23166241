//! The squared error.

use sintered_ir::op;

use super::Reduction;
use crate::error::{OrPanic, require};
use crate::formula::formula;
use crate::tensor::Argument;
use crate::{Result, Tensor};

/// The mean of `(input - target)²`. [`MseLoss`] has the options.
///
/// Either may be broadcast to the shape of the other. Unlike PyTorch, this refuses to broadcast both, because comparing
/// `[n, 1]` with `[n]` would set every input against every target.
///
/// ```
/// # use sintered::prelude::*;
/// assert_eq!(mse_loss(&Tensor::new([1.0f32, 5.0]), &Tensor::new([2.0f32, 2.0])).item(), 5.0);
/// ```
#[track_caller]
pub fn mse_loss(input: &Tensor, target: &Tensor) -> Tensor {
    MseLoss::new().forward(input, target)
}

/// [`mse_loss`] with options.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct MseLoss {
    reduction: Reduction,
}

impl MseLoss {
    /// The mean over all elements.
    pub fn new() -> Self {
        Self::default()
    }

    /// What becomes of the elements' losses.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction }
    }

    /// The loss of `input` against `target`. Gradients flow to both.
    #[track_caller]
    pub fn forward(&self, input: &Tensor, target: &Tensor) -> Tensor {
        self.try_forward(input, target).or_panic()
    }

    fn try_forward(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        const OP: &str = "mse_loss";
        let (got, want) = (input.shape(), target.shape());
        let fits = got == want || target.spec().expand(got).is_ok() || input.spec().expand(want).is_ok();
        require!(fits, OP, "the input has shape {got:?}, but the target has {want:?}");
        require!(input.dtype().is_float(), OP, "needs a float tensor, not {}; convert it with `cast`", input.dtype());
        let squared = formula!(OP, |input, target| (input - target) * (input - target));
        match self.reduction {
            Reduction::Mean => squared.try_total(&[input, target], op::Reduction::Mean),
            Reduction::Sum => squared.try_total(&[input, target], op::Reduction::Sum),
            Reduction::None => squared.try_op([input, target].map(Argument::Tensor)),
        }
    }
}
