//! Losses for yes-or-no labels, one for each element.

use sintered_core::internal::{InOp, formula, require};

use super::builder::{OP, floats, loss, same_shape};
use crate::{IntoTerm, Operand, Result, Tensor, Term};

/// `log(1 + eˣ)`, which is `-log sigmoid(-x)`. Both derivatives are right at 0, where a fresh model's logits are.
pub(crate) fn softplus(x: Term<'_>) -> Term<'_> {
    let positive = x.gt(0.0);
    positive.select(x, 0.0) + positive.select(-x, x).exp().log1p()
}

/// A weight that broadcasts to the input's shape, or 1.
fn factor<'a>(weight: &'a Option<Tensor>, input: &Tensor) -> Result<&'a dyn Operand> {
    let Some(weight) = weight else { return Ok(&1.0) };
    weight.spec().expand(input.shape()).in_op(OP)?;
    Ok(weight)
}

loss! {
    /// `-(target · log input + (1 - target) · log(1 - input))`, for probabilities of one shape. Each logarithm counts
    /// as at least -100. [`binary_cross_entropy_with_logits`] is more accurate.
    fn binary_cross_entropy(input, target);
    struct BceLoss {
        [
            /// A factor for each element, broadcast to the input's shape.
            weight
        ]
    }
}

impl BceLoss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        same_shape(input, target)?;
        floats(&[input, target])?;
        [input, target].iter().try_for_each(|x| x.check_probabilities(OP))?;
        let entropy = formula!(OP, |p, y, weight| {
            // At 0 and 1 the slope (p - y) / (p · (1 - p)) is infinite, so as in PyTorch its divisor stops at 1e-12.
            let (edge, fixed) = ((p * (1.0 - p)).lt(1e-12), p.detach());
            let inner = edge.select(fixed, p);
            let value = (y - 1.0) * (-inner).log1p().maximum(-100.0) - y * inner.log().maximum(-100.0);
            (value + edge.select((p - fixed) * (fixed - y) * 1e12, 0.0)) * weight
        });
        self.reduction.of_formula(entropy, &[input, target], &[factor(&self.weight, input)?])
    }
}

loss! {
    /// [`binary_cross_entropy`] of `sigmoid(logits)`, accurate for logits of any size.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let loss = binary_cross_entropy_with_logits(&Tensor::new([-200.0f32]), &Tensor::ones([1]));
    /// assert_eq!(loss.item(), 200.0);
    /// ```
    fn binary_cross_entropy_with_logits(logits, target);
    struct BceWithLogitsLoss {
        [
            /// A factor for each element, broadcast to the shape of the logits.
            weight
        ]
        [
            /// A further factor on the positive part of each loss, broadcast likewise.
            pos_weight
        ]
    }
}

/// `(1 - y) · x + factor · softplus(-x)`. The two large terms, which cancel for a confident and right answer, meet
/// before the small one joins them. It is written first, so that the derivative adds it last too.
fn entropy_of_logit<'a>(x: Term<'a>, y: Term<'a>, factor: impl IntoTerm<'a> + Copy) -> Term<'a> {
    let positive = x.gt(0.0);
    let small = positive.select(-x, x).exp().log1p();
    ((1.0 - y) * x + positive.select(0.0, -x) * factor) + small * factor
}

impl BceWithLogitsLoss {
    fn compute(&self, logits: &Tensor, target: &Tensor) -> Result<Tensor> {
        same_shape(logits, target)?;
        let entropy = match self.pos_weight {
            None => formula!(OP, |x, y, weight, _positive| entropy_of_logit(x, y, 1.0) * weight),
            Some(_) => {
                formula!(OP, |x, y, weight, positive| { entropy_of_logit(x, y, (positive - 1.0) * y + 1.0) * weight })
            }
        };
        let weights = [factor(&self.weight, logits)?, factor(&self.pos_weight, logits)?];
        self.reduction.of_formula(entropy, &[logits, target], &weights)
    }
}

loss! {
    /// [`binary_cross_entropy_with_logits`] times `(1 - p)^gamma`, where `p` is the probability given to the right
    /// answer, so that easy elements count for little. It is torchvision's `sigmoid_focal_loss`.
    fn focal_loss(logits, target);
    struct FocalLoss {
        /// The factor on positive elements; the others get `1 - alpha`. If it is negative, neither gets one.
        alpha: f64 = 0.25 where alpha <= 1.0, "at most 1";
        /// How strongly easy elements are discounted.
        gamma: f64 = 2.0 where gamma >= 0.0, "at least 0";
    }
}

impl FocalLoss {
    fn compute(&self, logits: &Tensor, target: &Tensor) -> Result<Tensor> {
        same_shape(logits, target)?;
        let focal = formula!(OP, |x, y, yes, no, gamma| {
            let miss = y * (-x).sigmoid() + (1.0 - y) * x.sigmoid();
            // Below a gamma of 1, the slope at a miss of 0 is infinite.
            let focus = miss.lt(1e-30).select(miss.detach(), miss).pow(gamma);
            ((1.0 - y) * softplus(x) + y * softplus(-x)) * focus * (y * yes + (1.0 - y) * no)
        });
        let (yes, no) = if self.alpha < 0.0 { (1.0, 1.0) } else { (self.alpha, 1.0 - self.alpha) };
        self.reduction.of_formula(focal, &[logits, target], &[&yes, &no, &self.gamma])
    }
}

loss! {
    /// `1 - (2 Σ input · target + smooth) / (Σ input + Σ target + smooth)` for each sample: how little a predicted mask
    /// overlaps the true one. Both are probabilities of one shape, `[batch, ..]`.
    fn dice_loss(input, target);
    struct DiceLoss {
        /// What is added above and below, so that two empty masks agree.
        smooth: f64 = 1.0 where smooth >= 0.0, "at least 0";
    }
}

impl DiceLoss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        same_shape(input, target)?;
        floats(&[input, target])?;
        require!(input.rank() >= 2, OP, "the masks must be [batch, ..], not shape {:?}", input.shape());
        // Sums over an image outgrow 16-bit floats.
        let [x, y] = [input, target].map(|x| x.cast(sintered_ir::Kind::of(x.dtype()).dtype()).flatten_from(1));
        let dice = formula!(OP, |both, total, smooth| 1.0 - (both * 2.0 + smooth) / (total + smooth));
        let sums = [&(&x * &y).sum_axis(1), &(x + y).sum_axis(1)];
        Ok(self.reduction.of_formula(dice, &sums, &[&self.smooth])?.cast(input.dtype()))
    }
}
