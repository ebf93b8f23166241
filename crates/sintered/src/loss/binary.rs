//! Losses for binary labels, with one label for each element.

use sintered_core::internal::{InOp, formula, require};

use super::builder::{OP, loss, require_floats, require_same_shape};
use crate::{IntoTerm, Operand, Result, Tensor, Term};

/// `log(1 + eˣ)`, which is `-log sigmoid(-x)`. It is written so that its first two derivatives are also right at
/// exactly 0, where a new model's logits often are.
pub(crate) fn softplus(x: Term<'_>) -> Term<'_> {
    let positive = x.gt(0.0);
    positive.select(x, 0.0) + positive.select(-x, x).exp().log1p()
}

/// A weight that broadcasts to the input's shape, or 1.
fn weight_or_one<'a>(weight: &'a Option<Tensor>, input: &Tensor) -> Result<&'a dyn Operand> {
    let Some(weight) = weight else { return Ok(&1.0) };
    weight.spec().expand(input.shape()).in_op(OP)?;
    Ok(weight)
}

loss! {
    /// `-(target · log input + (1 - target) · log(1 - input))`, for probabilities of one shape. Each logarithm is
    /// clamped to at least -100. [`binary_cross_entropy_with_logits`] is more accurate.
    fn binary_cross_entropy(input, target);
    struct BceLoss {
        [
            /// A weight for each element, broadcast to the input's shape.
            weight
        ]
    }
}

impl BceLoss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        require_same_shape(input, target)?;
        require_floats(&[input, target])?;
        [input, target].iter().try_for_each(|x| x.check_probabilities(OP))?;
        let entropy = formula!(OP, |p, y, weight| {
            // The derivative (p - y) / (p · (1 - p)) is infinite at 0 and 1, so as in PyTorch its divisor is at least
            // 1e-12. Near those edges, the gradient comes from the last term, whose value is 0.
            let (is_at_edge, constant_p) = ((p * (1.0 - p)).lt(1e-12), p.detach());
            let inner = is_at_edge.select(constant_p, p);
            let value = (y - 1.0) * (-inner).log1p().maximum(-100.0) - y * inner.log().maximum(-100.0);
            (value + is_at_edge.select((p - constant_p) * (constant_p - y) * 1e12, 0.0)) * weight
        });
        self.reduction.reduce_formula(entropy, &[input, target], &[weight_or_one(&self.weight, input)?])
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
            /// A weight for each element, broadcast to the shape of the logits.
            weight
        ]
        [
            /// A further weight for the positive term of each loss, broadcast in the same way.
            pos_weight
        ]
    }
}

/// `(1 - y) · x + factor · softplus(-x)`.
///
/// The two large terms cancel for a confident, correct answer, so they are added before the small one is. The small one
/// is computed first so that the derivative, which runs in reverse, also adds it last.
fn entropy_of_logit<'a>(x: Term<'a>, y: Term<'a>, factor: impl IntoTerm<'a> + Copy) -> Term<'a> {
    let positive = x.gt(0.0);
    let small = positive.select(-x, x).exp().log1p();
    ((1.0 - y) * x + positive.select(0.0, -x) * factor) + small * factor
}

impl BceWithLogitsLoss {
    fn compute(&self, logits: &Tensor, target: &Tensor) -> Result<Tensor> {
        require_same_shape(logits, target)?;
        let entropy = match self.pos_weight {
            None => formula!(OP, |x, y, weight, _positive| entropy_of_logit(x, y, 1.0) * weight),
            Some(_) => {
                formula!(OP, |x, y, weight, positive| { entropy_of_logit(x, y, (positive - 1.0) * y + 1.0) * weight })
            }
        };
        let weights = [weight_or_one(&self.weight, logits)?, weight_or_one(&self.pos_weight, logits)?];
        self.reduction.reduce_formula(entropy, &[logits, target], &weights)
    }
}

loss! {
    /// [`binary_cross_entropy_with_logits`] times `(1 - p)^gamma`, where `p` is the probability given to the right
    /// answer, so that easy elements count for little. It is torchvision's `sigmoid_focal_loss`.
    ///
    /// See Lin et al., "Focal Loss for Dense Object Detection" (2017).
    fn focal_loss(logits, target);
    struct FocalLoss {
        /// The weight of positive elements. The others get `1 - alpha`. If it is negative, no weights are applied.
        alpha: f64 = 0.25 where alpha <= 1.0, "at most 1";
        /// How strongly easy elements are discounted.
        gamma: f64 = 2.0 where gamma >= 0.0, "at least 0";
    }
}

/// The loss of a logit `x` with the target `y`. `focus` gives its factor from the probability of the wrong answer.
fn focal_term<'a>(
    [x, y]: [Term<'a>; 2],
    [positive_weight, negative_weight]: [Term<'a>; 2],
    focus: impl Fn(Term<'a>) -> Term<'a>,
) -> Term<'a> {
    let p_wrong = y * (-x).sigmoid() + (1.0 - y) * x.sigmoid();
    let weight = y * positive_weight + (1.0 - y) * negative_weight;
    ((1.0 - y) * softplus(x) + y * softplus(-x)) * focus(p_wrong) * weight
}

impl FocalLoss {
    fn compute(&self, logits: &Tensor, target: &Tensor) -> Result<Tensor> {
        require_same_shape(logits, target)?;
        // The usual power is a product, which is several times as fast.
        let focal = if self.gamma == 2.0 {
            formula!(OP, |x, y, positive, negative, _gamma| focal_term([x, y], [positive, negative], |p| p * p))
        } else {
            formula!(OP, |x, y, positive, negative, gamma| {
                // For a gamma below 1, the derivative at 0 would be infinite.
                focal_term([x, y], [positive, negative], |p| p.lt(1e-30).select(p.detach(), p).pow(gamma))
            })
        };
        let (positive_weight, negative_weight) =
            if self.alpha < 0.0 { (1.0, 1.0) } else { (self.alpha, 1.0 - self.alpha) };
        self.reduction.reduce_formula(focal, &[logits, target], &[&positive_weight, &negative_weight, &self.gamma])
    }
}

loss! {
    /// `1 - (2 Σ input · target + smooth) / (Σ input + Σ target + smooth)` for each sample: how little a predicted mask
    /// overlaps the true one. Both are probabilities of one shape, `[batch, ..]`.
    ///
    /// See Milletari, Navab and Ahmadi, "V-Net: Fully Convolutional Neural Networks for Volumetric Medical Image
    /// Segmentation" (2016).
    fn dice_loss(input, target);
    struct DiceLoss {
        /// The number that is added to the numerator and the denominator, so that two empty masks have no loss.
        smooth: f64 = 1.0 where smooth >= 0.0, "at least 0";
    }
}

impl DiceLoss {
    fn compute(&self, input: &Tensor, target: &Tensor) -> Result<Tensor> {
        require_same_shape(input, target)?;
        require_floats(&[input, target])?;
        require!(input.rank() >= 2, OP, "the masks must be [batch, ..], not shape {:?}", input.shape());
        // A sum over an image could overflow a 16-bit float.
        let [x, y] = [input, target].map(|x| x.cast(sintered_ir::Kind::of(x.dtype()).dtype()).flatten_from(1));
        let dice = formula!(OP, |both, total, smooth| 1.0 - (both * 2.0 + smooth) / (total + smooth));
        let sums = [&(&x * &y).sum_axis(1), &(x + y).sum_axis(1)];
        Ok(self.reduction.reduce_formula(dice, &sums, &[&self.smooth])?.cast(input.dtype()))
    }
}
