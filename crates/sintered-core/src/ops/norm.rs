//! Normalisation by the mean and variance of a group of elements.

use sintered_ir::op::{Fold, Norm, NormGrad, Reduction};
use sintered_ir::{AxisSet, Dims, Kind, Number};
use smallvec::smallvec;

use super::map::broadcast_axes;
use crate::autograd::{Gradients, Rules, Saves, Step};
use crate::dispatch::{Outputs, try_apply};
use crate::error::{InOp, OrPanic, require};
use crate::formula::formula;
use crate::state::{Master, widened};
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
    /// than one value for each channel. Unlike PyTorch's, they take nothing from a batch in which their channel's mean or
    /// variance is not finite, so a step that is skipped does not spoil them.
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

        match (statistics.transpose()?, training) {
            (Some([mean, variance]), false) => {
                let wide = Kind::of(self.dtype()).dtype();
                return normalise(self, &mean.cast(wide), &variance.cast(wide), &weight, &bias, eps);
            }
            (None, false) => return Err(crate::Error::invalid(OP, "evaluating needs running statistics")),
            (_, true) => {}
        }
        require!(count != 1, OP, "training needs more than one value for each channel, but the input is {shape:?}");
        let outputs = try_apply(OP, Norm { axes, eps: Number::F64(eps), centred: true }, &[self, &weight, &bias])?;
        if let Some((mean, variance)) = running.filter(|_| count > 0) {
            let unbias = count as f64 / (count - 1) as f64;
            track([mean, variance], [&outputs[1].flatten(), &outputs[2].flatten()], momentum, unbias);
        }
        Ok(outputs[0].clone())
    }
}

/// Moves the running mean and variance towards a batch's. Those of 16 bits move through `f32` masters, since a step is
/// often smaller than their spacing.
#[track_caller]
fn track([mean, variance]: [&Buffer; 2], [batch_mean, batch_variance]: [&Tensor; 2], momentum: f64, unbias: f64) {
    let dtype = mean.dtype();
    // Only `f16` has a smaller range than the dtype in which it is updated.
    let formula = if dtype == DType::F16 {
        formula!("batch_norm", |mean, variance, batch_mean, batch_variance, momentum, unbias| => {
            tracked([mean, variance], [batch_mean, batch_variance], momentum, unbias, DType::F16)
        })
    } else {
        formula!("batch_norm", |mean, variance, batch_mean, batch_variance, momentum, unbias| => {
            tracked([mean, variance], [batch_mean, batch_variance], momentum, unbias, mean.dtype())
        })
    };
    let update = |mean: &dyn State, variance: &dyn State| {
        formula.update(&[mean, variance], &[batch_mean, batch_variance, &momentum, &unbias]);
    };
    if widened(dtype) == dtype {
        return update(mean, variance);
    }
    Master::of(mean).update(mean, |mean| Master::of(variance).update(variance, |variance| update(mean, variance)));
}

/// The running mean and variance after a batch. They stay as they are unless both would be finite as `stored`.
fn tracked<'a>(
    [mean, variance]: [Term<'a>; 2],
    [batch_mean, batch_variance]: [Term<'a>; 2],
    momentum: Term<'a>,
    unbias: Term<'a>,
    stored: DType,
) -> [Term<'a>; 2] {
    let new_mean = moved_towards(mean, batch_mean, momentum);
    let new_variance = moved_towards(variance, batch_variance * unbias, momentum);
    let fits = |x: Term<'a>| is_finite(if x.dtype() == stored { x } else { x.cast(stored) });
    let sound = fits(new_mean) & fits(new_variance);
    [sound.select(new_mean, mean), sound.select(new_variance, variance)]
}

/// A running statistic after a batch. One that was loaded as NaN starts again from the batch's.
fn moved_towards<'a>(running: Term<'a>, batch: Term<'a>, momentum: Term<'a>) -> Term<'a> {
    let blend = running.cast(batch.dtype()) * (1.0 - momentum) + batch * momentum;
    is_finite(running).select(blend, batch).cast(running.dtype())
}

fn is_finite(x: Term<'_>) -> Term<'_> {
    x.abs().lt(f64::INFINITY)
}

/// The mean and the biased variance, in one pass.
fn moments(x: &Tensor, &Norm { axes, centred, .. }: &Norm) -> Result<Outputs> {
    if !centred {
        let square = formula!("norm", |x| {
            let x = x.cast(Kind::of(x.dtype()).dtype());
            x * x
        });
        let power = square.try_fold(&[x], &[Some(Fold { reduction: Reduction::Mean, axes })])?.swap_remove(0);
        return Ok(smallvec![Tensor::zero(power.spec(), power.device()), power]);
    }
    let folds = [Reduction::Mean, Reduction::Variance].map(|reduction| Some(Fold { reduction, axes }));
    formula!("norm", |x| => [x.cast(Kind::of(x.dtype()).dtype()); 2]).try_fold(&[x], &folds)
}

/// Whether one weight serves each whole group, as in batch norm, so that it can be merged with the group's statistics.
fn is_per_group(weight: &Tensor, statistic: &Tensor) -> bool {
    weight.spec().expand(statistic.shape()).is_ok()
}

/// The mean is subtracted before anything is scaled, so a large one costs no accuracy. The statistics are at least
/// `f32`.
fn normalise(x: &Tensor, mean: &Tensor, variance: &Tensor, weight: &Tensor, bias: &Tensor, eps: f64) -> Result<Tensor> {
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
        Some(Saves::NOTHING.input(0).input(1).output(1).output(2))
    }

    fn differentiable_outputs(&self) -> usize {
        1
    }

    fn vjp(&self, step: Step<'_>) -> Gradients {
        let row_wise = self.is_row_wise(&step.input_specs[0], &step.input_specs[1]);
        let g = if row_wise { step.g().contiguous() } else { step.g().clone() };
        let inputs = [&g, step.input(0), step.input(1), step.output(1), step.output(2)];
        try_apply("backward", NormGrad { norm: self.clone() }, &inputs).or_panic().into_iter().map(Some).collect()
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let mut outputs = moments(inputs[0], self)?;
        outputs.insert(0, normalise(inputs[0], &outputs[0], &outputs[1], inputs[1], inputs[2], self.eps.to_f64())?);
        Ok(outputs)
    }
}

impl Rules for NormGrad {
    /// With `r = 1 / √(variance + eps)`, `c = x - mean` and `h = g · weight`:
    /// `∂x = r · (h - mean(h) - c · r² · mean(h · c))`, `∂weight = Σ g · c · r` and `∂bias = Σ g`.
    /// Without centring, `mean(h)` is left out.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let (Norm { axes, eps, centred }, dtype) = (&self.norm, inputs[3].dtype());
        let [g, x, weight] = [0, 1, 2].map(|index| inputs[index].cast(dtype));
        // For a second derivative the statistics must be functions of `x`, which the saved ones are not.
        let tracked = x.requires_grad() && is_grad_enabled();
        let statistics =
            if tracked { moments(&x, &self.norm)? } else { smallvec![inputs[3].clone(), inputs[4].clone()] };
        let (mean, r) = (&statistics[0], inverse_deviation(&statistics[1], eps.to_f64()));
        let (count, shape) = (axes.count(x.shape()) as f64, Dims::from_slice(weight.shape()));
        let sum = |axes| Some(Fold { reduction: Reduction::Sum, axes });
        let level = |sum: &Tensor| if *centred { sum.clone() } else { Tensor::zero(sum.spec(), sum.device()) };

        if is_per_group(&weight, mean) {
            let sums =
                formula!("norm", |g, x, mean| => [g, g * (x - mean)]).try_fold(&[&g, &x, mean], &[sum(*axes); 2])?;
            let factors = formula!("norm", |sum, moment, r, weight, count| => {
                [r * weight, sum / count, moment * r * r / count, moment * r]
            });
            let factors = factors.try_apply_all(&[&level(&sums[0]), &sums[1], &r, &weight, &count])?;
            let slope = formula!("norm", |g, x, mean, scale, level, tilt| (g - level - (x - mean) * tilt) * scale);
            let slope = slope.apply(&[&g, &x, mean, &factors[0], &factors[1], &factors[2]]);
            return Ok(smallvec![slope, factors[3].sum_to(&shape), sums[0].sum_to(&shape)]);
        }
        let shared = sum(broadcast_axes(&shape, x.shape()));
        let sums = formula!("norm", |g, x, mean, r, weight| => {
            let scaled = (x - mean) * r;
            [g * weight, g * weight * scaled, g * scaled, g]
        });
        let sums = sums.try_fold(&[&g, &x, mean, &r, &weight], &[sum(*axes), sum(*axes), shared, shared])?;
        let slope = formula!("norm", |g, x, mean, r, weight, sum, moment, count| {
            (g * weight - (sum + (x - mean) * r * moment) * (1.0 / count)) * r
        });
        let slope = slope.apply(&[&g, &x, mean, &r, &weight, &level(&sums[0]), &sums[1], &count]);
        Ok(smallvec![slope, sums[2].reshape(&shape[..]), sums[3].reshape(&shape[..])])
    }
}
