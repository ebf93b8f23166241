//! Ops that scale values by a statistic of their group: softmax, cross-entropy and normalisation, with their gradients.

use super::operands::operands;
use super::{Cut, Operands, Primitive, common_float, exactly};
use crate::{AxisSet, DType, Invalid, Kind, Layout, Number, Spec, ensure};

/// The sizes of a contiguous matrix.
fn matrix(spec: &Spec) -> Result<[usize; 2], Invalid> {
    ensure!(spec.rank() == 2 && spec.is_contiguous(), "expected a contiguous matrix, not {spec}");
    Ok([spec.shape()[0], spec.shape()[1]])
}

/// The shape of a contiguous matrix, or of a contiguous batch of them.
fn matrices(spec: &Spec) -> Result<&[usize], Invalid> {
    ensure!(matches!(spec.rank(), 2 | 3) && spec.is_contiguous(), "expected contiguous matrices, not {spec}");
    Ok(spec.shape())
}

/// What statistics of `dtype` values are kept in.
fn wide(dtype: DType) -> DType {
    Kind::of(dtype).dtype()
}

/// The softmax along axis 1: of each row of a contiguous matrix, or of each column in a contiguous batch of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Softmax {
    /// Whether the result is the logarithm of the softmax.
    pub log: bool,
}

impl Primitive for Softmax {
    fn name(&self) -> &'static str {
        if self.log { "log_softmax" } else { "softmax" }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let [x] = exactly(inputs)?;
        Ok(vec![Spec::contiguous(common_float([x])?, matrices(x)?)?])
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        Cut::rows(1, 1)
    }
}

/// The gradient of a [`Softmax`]'s input, from [`SoftmaxGradInputs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SoftmaxGrad {
    /// The forward op.
    pub softmax: Softmax,
}

operands! {
    /// The inputs of a [`SoftmaxGrad`], both contiguous.
    pub struct SoftmaxGradInputs {
        /// The gradient of the forward op's result.
        gradient,
        /// That result.
        y,
    }
}

impl Primitive for SoftmaxGrad {
    fn name(&self) -> &'static str {
        "softmax_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let SoftmaxGradInputs { gradient, y } = SoftmaxGradInputs::checked(inputs)?;
        ensure!(matrices(gradient)? == matrices(y)?, "the gradient {gradient} does not fit {y}");
        Ok(vec![Spec::contiguous(common_float(inputs)?, y.shape())?])
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        Cut::rows(2, 1)
    }
}

/// `-log softmax(row)[class]` for each row, from [`CrossEntropyInputs`] to [`CrossEntropyOutputs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CrossEntropy {
    /// A class whose rows have loss 0 and gradient 0. Any other class outside `0..c` is a fault.
    pub ignore: Option<i64>,
}

operands! {
    /// The inputs of a [`CrossEntropy`], both contiguous.
    pub struct CrossEntropyInputs {
        /// `[n, c]`.
        logits,
        /// The class of each row, `i64[n]`.
        classes,
    }
}

operands! {
    /// The outputs of a [`CrossEntropy`].
    pub struct CrossEntropyOutputs {
        /// `[n]`.
        losses,
        /// `[n, 2]` and at least `f32`: each row's maximum and the logarithm of the sum of `exp(logit - maximum)`. With
        /// these the gradient needs no stored softmax.
        statistics,
    }
}

impl CrossEntropyInputs<&Spec> {
    fn outputs(self) -> Result<CrossEntropyOutputs<Spec>, Invalid> {
        let Self { logits, classes } = self;
        let ([rows, _], dtype) = (matrix(logits)?, common_float([logits])?);
        let one_class_for_each_row = *classes == Spec::contiguous(DType::I64, &[rows])?;
        ensure!(one_class_for_each_row, "logits {logits} need {rows} classes, not {classes}");
        Ok(CrossEntropyOutputs {
            losses: Spec::contiguous(dtype, &[rows])?,
            statistics: Spec::contiguous(wide(dtype), &[rows, 2])?,
        })
    }
}

impl Primitive for CrossEntropy {
    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        Ok(CrossEntropyInputs::checked(inputs)?.outputs()?.in_order().collect())
    }

    fn can_fail(&self) -> bool {
        true
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        Cut::rows(2, 2)
    }
}

/// The gradient of a [`CrossEntropy`]'s logits, from [`CrossEntropyGradInputs`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CrossEntropyGrad {
    /// The forward op.
    pub loss: CrossEntropy,
}

operands! {
    /// The inputs of a [`CrossEntropyGrad`].
    pub struct CrossEntropyGradInputs {
        /// The gradient of the losses, with any stride.
        gradient,
        /// The forward op's logits, which the output may overwrite.
        logits,
        /// The forward op's classes.
        classes,
        /// The statistics that the forward op gave.
        statistics,
    }
}

impl Primitive for CrossEntropyGrad {
    fn name(&self) -> &'static str {
        "cross_entropy_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let CrossEntropyGradInputs { gradient, logits, classes, statistics } = CrossEntropyGradInputs::checked(inputs)?;
        let forward = CrossEntropyInputs { logits, classes }.outputs()?;
        common_float([gradient, logits])?;
        let fits = gradient.shape() == forward.losses.shape() && *statistics == forward.statistics;
        ensure!(fits, "{inputs:?} do not fit together");
        Ok(vec![logits.clone()])
    }

    fn may_overwrite(&self, input: usize, _output: usize) -> bool {
        input == CrossEntropyGradInputs::positions().logits
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        Cut::rows(4, 1)
    }
}

/// `(x - mean) / √(variance + eps) · weight + bias`, with the mean and the biased variance taken over some axes.
///
/// It goes from [`NormInputs`] to [`NormOutputs`], and serves batch, layer, group, instance and RMS norm.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Norm {
    /// The axes that one mean spans.
    pub axes: AxisSet,
    /// Added to the variance.
    pub eps: Number,
    /// If not, as in RMS norm, the mean counts as zero, so the variance is the mean square.
    pub centred: bool,
}

operands! {
    /// The inputs of a [`Norm`].
    pub struct NormInputs {
        /// What is normalised.
        x,
        /// It broadcasts to `x`.
        weight,
        /// It broadcasts to `x`.
        bias,
    }
}

operands! {
    /// The outputs of a [`Norm`].
    pub struct NormOutputs {
        /// The result.
        y,
        /// The mean of each group, which is at least `f32` and has no gradient.
        mean,
        /// The biased variance of each group, likewise.
        variance,
    }
}

impl Norm {
    fn check_inputs(&self, NormInputs { x, weight, bias }: NormInputs<&Spec>) -> Result<NormOutputs<Spec>, Invalid> {
        let dtype = common_float([x, weight, bias])?;
        ensure!(self.axes.iter().all(|axis| axis < x.rank()), "axes {:?} are out of range for {x}", self.axes);
        weight.expand(x.shape())?;
        bias.expand(x.shape())?;
        let statistic = Spec::new(wide(dtype), Layout::ordered(&self.axes.collapse(x.shape()), &x.order())?);
        Ok(NormOutputs { y: Spec::new(dtype, x.packed()), mean: statistic.clone(), variance: statistic })
    }

    /// Whether each group is a row of the contiguous matrix `x`, and `weight` a contiguous vector along it.
    pub fn is_row_wise(&self, x: &Spec, weight: &Spec) -> bool {
        let along_rows = |[_, width]: [usize; 2]| weight.shape() == [width] && weight.is_contiguous();
        self.axes == AxisSet::from_iter([1]) && matrix(x).is_ok_and(along_rows)
    }
}

impl Primitive for Norm {
    fn name(&self) -> &'static str {
        if self.centred { "norm" } else { "rms_norm" }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        Ok(self.check_inputs(NormInputs::checked(inputs)?)?.in_order().collect())
    }
}

/// The gradient of a [`Norm`] whose bias has its weight's shape, from [`NormGradInputs`].
///
/// The outputs are the gradients of the forward op's inputs, so [`NormInputs`] names them too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NormGrad {
    /// The forward op.
    pub norm: Norm,
}

operands! {
    /// The inputs of a [`NormGrad`].
    pub struct NormGradInputs {
        /// The gradient of the forward op's result.
        gradient,
        /// What the forward op normalised.
        x,
        /// The forward op's weight.
        weight,
        /// The mean that the forward op gave.
        mean,
        /// The variance that the forward op gave.
        variance,
    }
}

impl Primitive for NormGrad {
    fn name(&self) -> &'static str {
        if self.norm.centred { "norm_grad" } else { "rms_norm_grad" }
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let NormGradInputs { gradient, x, weight, mean, variance } = NormGradInputs::checked(inputs)?;
        let forward = self.norm.check_inputs(NormInputs { x, weight, bias: weight })?;
        let alike = |a: &Spec, b: &Spec| a.dtype == b.dtype && a.shape() == b.shape();
        let fits = alike(gradient, &forward.y) && alike(mean, &forward.mean) && alike(variance, &forward.variance);
        ensure!(fits, "{inputs:?} do not fit together");
        let affine = Spec::contiguous(weight.dtype, weight.shape())?;
        Ok(NormInputs { x: forward.y, weight: affine.clone(), bias: affine }.in_order().collect())
    }
}
