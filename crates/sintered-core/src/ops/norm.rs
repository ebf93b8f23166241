//! Normalisation by the mean and variance of a group of elements.

use sintered_ir::op::{Fold, Norm, NormGrad, NormGradInputs, NormInputs, NormOutputs, Operands, Reduction};
use sintered_ir::{AxisSet, Kind, Number};

use super::map::into_array;
use super::reduce::broadcast_axes;
use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, try_apply_named};
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::state::{MasterWeight, widened};
use crate::{Buffer, DType, Result, State, Tensor, Term, is_grad_enabled};

/// The settings of [`Tensor::batch_norm`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct BatchNormOptions {
    training: bool,
    momentum: f64,
    eps: f64,
}

impl BatchNormOptions {
    /// PyTorch's defaults: evaluating, with momentum 0.1 and `eps` 1e-5.
    pub fn new() -> Self {
        Self { training: false, momentum: 0.1, eps: 1e-5 }
    }

    /// Whether to use the batch's own statistics, and to move the running ones towards them.
    pub fn training(self, training: bool) -> Self {
        Self { training, ..self }
    }

    /// How far one batch moves the running statistics.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// What is added to the variance.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }
}

impl Default for BatchNormOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl Tensor {
    /// Normalises each channel of `[batch, channels, ..]`, then scales it by `weight` and shifts it by `bias`.
    ///
    /// `running` holds each channel's mean and variance. Evaluating uses them; training updates them, and needs more
    /// than one value for each channel. Unlike PyTorch's, they take nothing from a batch in which their channel's mean
    /// or variance is not finite, so a step that is skipped does not spoil them.
    #[track_caller]
    pub fn batch_norm(
        &self,
        running: Option<(&Buffer, &Buffer)>,
        weight: Option<&Self>,
        bias: Option<&Self>,
        options: BatchNormOptions,
    ) -> Self {
        self.try_batch_norm(running, weight, bias, options).in_op("batch_norm").or_panic()
    }

    fn try_batch_norm(
        &self,
        running: Option<(&Buffer, &Buffer)>,
        weight: Option<&Self>,
        bias: Option<&Self>,
        BatchNormOptions { training, momentum, eps }: BatchNormOptions,
    ) -> Result<Self> {
        const OP: &str = "batch_norm";
        let shape = self.shape();
        // As in PyTorch, an empty vector passes for a batch without samples.
        if shape == [0] {
            return Ok(self.clone());
        }
        require!(self.rank() >= 2, OP, "expected shape [batch, channels, ..], not {shape:?}");
        require!(eps > 0.0 || (eps == 0.0 && !training), OP, "eps must be positive, not {eps}");
        require!(momentum.is_finite(), OP, "momentum must be finite, not {momentum}");
        let axes: AxisSet = (0..self.rank()).filter(|&axis| axis != 1).collect();
        let (channels, count, per_channel) = (shape[1], axes.count(shape), axes.collapse(shape));
        let channelwise = |name: &str, x: &Self| {
            require!(
                x.shape() == [channels],
                OP,
                "the input {shape:?} has {channels} channels, but the {name} is {x:?}"
            );
            if x.dtype() != self.dtype() {
                return Err(sintered_ir::mixed_dtypes(self.dtype(), x.dtype())).in_op(OP);
            }
            x.try_reshape(&per_channel[..])
        };
        let or_constant = |name, x: Option<&Self>, value: i32| match x {
            Some(x) => channelwise(name, x),
            None => Ok(self.new_full(&per_channel[..], value)),
        };
        let (weight, bias) = (or_constant("weight", weight, 1)?, or_constant("bias", bias, 0)?);
        let statistics = running.map(|(mean, variance)| {
            Ok::<_, crate::Error>([
                channelwise("running mean", &mean.tensor())?,
                channelwise("running variance", &variance.tensor())?,
            ])
        });

        let inputs = NormInputs { x: self, weight: &weight, bias: &bias };
        match (statistics.transpose()?, training) {
            (Some([mean, variance]), false) => {
                let wide = Kind::of(self.dtype()).dtype();
                return normalise(inputs, &Moments { mean: mean.cast(wide), variance: variance.cast(wide) }, eps);
            }
            (None, false) => return Err(crate::Error::invalid(OP, "evaluating needs running statistics")),
            (_, true) => {}
        }
        require!(count != 1, OP, "training needs more than one value for each channel, but the input is {shape:?}");
        let op = Norm { axes, eps: Number::F64(eps), centred: true };
        let batch = NormOutputs::of(try_apply_named(OP, op, inputs)?);
        if let Some((mean, variance)) = running.filter(|_| count > 0) {
            let unbias = count as f64 / (count - 1) as f64;
            update_running([mean, variance], [&batch.mean.flatten(), &batch.variance.flatten()], momentum, unbias);
        }
        Ok(batch.y)
    }
}

/// Moves the running mean and variance towards a batch's. Those of 16 bits move through `f32` masters, since a step is
/// often smaller than their spacing.
#[track_caller]
fn update_running(
    [mean, variance]: [&Buffer; 2],
    [batch_mean, batch_variance]: [&Tensor; 2],
    momentum: f64,
    unbias: f64,
) {
    let dtype = mean.dtype();
    // Only `f16` has a smaller range than the dtype in which it is updated.
    let formula = if dtype == DType::F16 {
        formula!("batch_norm", |mean, variance, batch_mean, batch_variance, momentum, unbias| => {
            running_after_batch([mean, variance], [batch_mean, batch_variance], momentum, unbias, DType::F16)
        })
    } else {
        formula!("batch_norm", |mean, variance, batch_mean, batch_variance, momentum, unbias| => {
            running_after_batch([mean, variance], [batch_mean, batch_variance], momentum, unbias, mean.dtype())
        })
    };
    let update = |mean: &dyn State, variance: &dyn State| {
        formula.update(&[mean, variance], &[batch_mean, batch_variance, &momentum, &unbias]);
    };
    if widened(dtype) == dtype {
        return update(mean, variance);
    }
    MasterWeight::of(mean)
        .update(mean, |mean| MasterWeight::of(variance).update(variance, |variance| update(mean, variance)));
}

/// The running mean and variance after a batch. They stay as they are unless both would be finite as `stored`.
fn running_after_batch<'a>(
    [mean, variance]: [Term<'a>; 2],
    [batch_mean, batch_variance]: [Term<'a>; 2],
    momentum: Term<'a>,
    unbias: Term<'a>,
    stored: DType,
) -> [Term<'a>; 2] {
    let new_mean = moved_towards(mean, batch_mean, momentum);
    let new_variance = moved_towards(variance, batch_variance * unbias, momentum);
    let fits = |x: Term<'a>| is_finite(if x.dtype() == stored { x } else { x.cast(stored) });
    let both_finite = fits(new_mean) & fits(new_variance);
    [both_finite.select(new_mean, mean), both_finite.select(new_variance, variance)]
}

/// A running statistic after a batch. One that was loaded as NaN starts again from the batch's.
fn moved_towards<'a>(running: Term<'a>, batch: Term<'a>, momentum: Term<'a>) -> Term<'a> {
    let blend = running.cast(batch.dtype()) * (1.0 - momentum) + batch * momentum;
    is_finite(running).select(blend, batch).cast(running.dtype())
}

fn is_finite(x: Term<'_>) -> Term<'_> {
    x.abs().lt(f64::INFINITY)
}

/// The mean and the biased variance of each group. Both are at least `f32`.
struct Moments {
    mean: Tensor,
    variance: Tensor,
}

impl Moments {
    /// Finds both in one pass over `x`.
    fn of(x: &Tensor, &Norm { axes, centred, .. }: &Norm) -> Result<Self> {
        if !centred {
            let square = formula!("norm", |x| {
                let x = x.cast(Kind::of(x.dtype()).dtype());
                x * x
            });
            let mean_square = square.try_fold(&[x], &[Some(Fold { reduction: Reduction::Mean, axes })])?.swap_remove(0);
            return Ok(Self { mean: Tensor::zero(mean_square.spec(), mean_square.device()), variance: mean_square });
        }
        let folds = [Reduction::Mean, Reduction::Variance].map(|reduction| Some(Fold { reduction, axes }));
        let twice = formula!("norm", |x| => [x.cast(Kind::of(x.dtype()).dtype()); 2]);
        let [mean, variance] = into_array(twice.try_fold(&[x], &folds)?);
        Ok(Self { mean, variance })
    }
}

/// Whether one weight serves each whole group, as in batch norm, so that it can be merged with the group's statistics.
fn is_per_group(weight: &Tensor, statistic: &Tensor) -> bool {
    weight.spec().expand(statistic.shape()).is_ok()
}

/// The mean is subtracted before anything is scaled, so a large one costs no accuracy.
fn normalise(inputs: NormInputs<&Tensor>, Moments { mean, variance }: &Moments, eps: f64) -> Result<Tensor> {
    let NormInputs { x, weight, bias } = inputs;
    let mut outputs = if is_per_group(weight, variance) {
        let scale = formula!("norm", |variance, weight, eps| weight.cast(variance.dtype()) / (variance + eps).sqrt());
        let affine = formula!("norm", |x, mean, scale, bias| {
            ((x.cast(mean.dtype()) - mean) * scale + bias.cast(mean.dtype())).cast(x.dtype())
        });
        affine.try_apply_all(&[x, mean, &scale.apply(&[variance, weight, &eps]), bias])?
    } else {
        let affine = formula!("norm", |x, mean, scale, weight, bias| (x - mean) * scale * weight + bias);
        affine.try_apply_all(&[x, mean, &inverse_deviation(variance, eps), weight, bias])?
    };
    Ok(outputs.swap_remove(0))
}

fn inverse_deviation(variance: &Tensor, eps: f64) -> Tensor {
    formula!("norm", |variance, eps| 1.0 / (variance + eps).sqrt()).apply(&[variance, &eps])
}

impl Rules for Norm {
    fn saves(&self, _: &[bool]) -> Option<Saves> {
        let inputs = Saves::inputs(NormInputs { x: true, weight: true, bias: false });
        Some(inputs.and_outputs(NormOutputs { y: false, mean: true, variance: true }))
    }

    fn differentiable_outputs(&self) -> usize {
        1
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let NormInputs { x, weight, .. } = NormInputs::of(step.inputs());
        let NormOutputs { mean, variance, .. } = NormOutputs::of(step.outputs());
        let inputs = NormGradInputs {
            // The kernels for rows take only a contiguous gradient.
            gradient: &if self.is_row_wise(x.spec, weight.spec) { step.g().contiguous() } else { step.g().clone() },
            x: x.tensor(),
            weight: weight.tensor(),
            mean: mean.tensor(),
            variance: variance.tensor(),
        };
        try_apply_named("backward", NormGrad { norm: self.clone() }, inputs).or_panic().into_iter().map(Some).collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let inputs = NormInputs::of(inputs.iter().copied());
        let moments = Moments::of(inputs.x, self)?;
        let y = normalise(inputs, &moments, self.eps.to_f64())?;
        Ok(NormOutputs { y, mean: moments.mean, variance: moments.variance }.in_order().collect())
    }
}

impl Rules for NormGrad {
    /// With `r = 1 / √(variance + eps)`, `c = x - mean` and `h = g · weight`:
    /// `∂x = r · (h - mean(h) - c · r² · mean(h · c))`, `∂weight = Σ g · c · r` and `∂bias = Σ g`.
    /// Without centring, `mean(h)` is left out.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let Norm { axes, eps, centred } = self.norm;
        let inputs = NormGradInputs::of(inputs.iter().copied());
        let [g, x, weight] = [inputs.gradient, inputs.x, inputs.weight].map(|input| input.cast(inputs.mean.dtype()));
        // For a second derivative the statistics must be functions of `x`, which the saved ones are not.
        let Moments { mean, variance } = if x.requires_grad() && is_grad_enabled() {
            Moments::of(&x, &self.norm)?
        } else {
            Moments { mean: inputs.mean.clone(), variance: inputs.variance.clone() }
        };
        let r = inverse_deviation(&variance, eps.to_f64());
        let (count, weight_shape) = (axes.count(x.shape()) as f64, weight.shape());
        let sum_over = |axes| Some(Fold { reduction: Reduction::Sum, axes });
        let if_centred = |sum: &Tensor| if centred { sum.clone() } else { Tensor::zero(sum.spec(), sum.device()) };

        if is_per_group(&weight, &mean) {
            // The weight is constant within a group, so it can stay out of the sums.
            let terms = formula!("norm", |g, x, mean| => [g, g * (x - mean)]);
            let [sum_g, sum_gc] = into_array(terms.try_fold(&[&g, &x, &mean], &[sum_over(axes); 2])?);
            let per_group = formula!("norm", |sum_g, sum_gc, r, weight, count| => {
                [r * weight, sum_g / count, sum_gc * r * r / count, sum_gc * r]
            });
            let [scale, mean_g, along_c, d_weight] =
                into_array(per_group.try_apply_all(&[&if_centred(&sum_g), &sum_gc, &r, &weight, &count])?);
            let dx = formula!("norm", |g, x, mean, scale, mean_g, along_c| (g - mean_g - (x - mean) * along_c) * scale);
            let gradients = NormInputs {
                x: dx.apply(&[&g, &x, &mean, &scale, &mean_g, &along_c]),
                weight: d_weight.sum_to(weight_shape),
                bias: sum_g.sum_to(weight_shape),
            };
            return Ok(gradients.in_order().collect());
        }
        let terms = formula!("norm", |g, x, mean, r, weight| => {
            let normalised = (x - mean) * r;
            [g * weight, g * weight * normalised, g * normalised, g]
        });
        let (in_group, for_weight) = (sum_over(axes), sum_over(broadcast_axes(weight_shape, x.shape())));
        let [sum_h, sum_hcr, d_weight, d_bias] =
            into_array(terms.try_fold(&[&g, &x, &mean, &r, &weight], &[in_group, in_group, for_weight, for_weight])?);
        let dx = formula!("norm", |g, x, mean, r, weight, sum_h, sum_hcr, count| {
            (g * weight - (sum_h + (x - mean) * r * sum_hcr) * (1.0 / count)) * r
        });
        let gradients = NormInputs {
            x: dx.apply(&[&g, &x, &mean, &r, &weight, &if_centred(&sum_h), &sum_hcr, &count]),
            weight: d_weight.reshape(weight_shape),
            bias: d_bias.reshape(weight_shape),
        };
        Ok(gradients.in_order().collect())
    }
}
