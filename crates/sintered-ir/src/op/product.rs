//! Sums of products: matmul, and convolution with its two gradients.
//!
//! Images are [`Layout::CHANNELS_LAST`] and filters [`Layout::FILTERS_LAST`], both without gaps, going in and coming
//! out.

use super::operands::operands;
use super::{Cut, Join, MAX_WINDOW, Op, Precision, Primitive, Reduction};
use super::{common_dtype, common_float, exactly, images, mixed_dtypes, new_images};
use crate::{DType, Dims, Invalid, Layout, Spec, ensure};

operands! {
    /// The inputs of a [`Matmul`], a [`Conv`] or one of its gradients. [`ConvDirection::arrays`] says which array of a
    /// convolution each factor is.
    pub struct ProductInputs {
        /// The first factor.
        first,
        /// The second factor, which is usually a weight, and may be packed ahead of time.
        second,
    }
    optional {
        /// A contiguous vector with an element for each column or output channel. The gradients take none.
        bias,
    }
}

/// `first·second + bias`, for inputs `[.., m, k]`, `[.., k, n]` and optionally `[n]`.
///
/// The leading axes must be equal. The factors may have any strides; the bias and the result are contiguous.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    /// The number formats.
    pub precision: Precision,
}

impl Primitive for Matmul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let ProductInputs { first: a, second: b, bias } = ProductInputs::checked(inputs)?;
        ensure!(common_dtype([a, b])? != DType::Bool, "cannot multiply bool matrices; convert them with `cast`");
        let (&[ref left @ .., m, k], &[ref right @ .., inner, n]) = (a.shape(), b.shape()) else {
            return Err(Invalid(format!("cannot multiply {:?} by {:?}: both need two axes", a.shape(), b.shape())));
        };
        ensure!(k == inner && left == right, "cannot multiply {:?} by {:?}", a.shape(), b.shape());
        check_bias(bias, self.precision, n)?;
        let shape: Dims = left.iter().copied().chain([m, n]).collect();
        Ok(vec![Spec::contiguous(self.precision.output, &shape)?])
    }

    fn flops(&self, inputs: &[Spec], outputs: &[Spec]) -> f64 {
        let first = ProductInputs::of(inputs).first;
        2.0 * outputs[0].numel() as f64 * first.shape()[first.rank() - 1] as f64
    }

    fn cuts(&self, inputs: &[Spec]) -> Vec<Cut> {
        let ProductInputs { first, bias, .. } = ProductInputs::of(inputs);
        if first.rank() > 2 {
            return vec![Cut::product(inputs.len(), [Some(0); 2], Join::Along(0))];
        }
        let mut cuts = vec![Cut::product(inputs.len(), [Some(0), None], Join::Along(0))];
        // Along the inner axis, each tile would add the bias again.
        if bias.is_none() {
            cuts.push(Cut::product(2, [Some(1), Some(0)], Join::Reduce(Reduction::Sum)));
        }
        cuts
    }
}

/// 2-D cross-correlation of images `[n, c, h, w]` with filters `[o, c / groups, kh, kw]`, plus an optional bias `[o]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    /// The distance between windows, down and across.
    pub stride: [usize; 2],
    /// For each of those axes, the zeros added before and after.
    pub padding: [[usize; 2]; 2],
    /// The distance between the taps of a window.
    pub dilation: [usize; 2],
    /// How many separate convolutions the channels are split into.
    pub groups: usize,
    /// The number formats.
    pub precision: Precision,
}

/// Which of its three arrays a convolution op computes from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvDirection {
    /// A [`Conv`] computes the result from the images and the filters.
    Forward,
    /// A [`ConvInputGrad`] computes the images' gradient from the result's gradient and the filters.
    InputGradient,
    /// A [`ConvWeightGrad`] computes the filters' gradient from the result's gradient and the images.
    WeightGradient,
}

/// The three arrays of the forward convolution. In a backward op, two of them stand for their gradients.
#[derive(Clone, Copy, Debug)]
pub struct ConvArrays<T> {
    /// `[n, c, h, w]`.
    pub images: T,
    /// `[o, c / groups, kh, kw]`.
    pub filters: T,
    /// `[n, o, windows down, windows across]`.
    pub result: T,
}

impl ConvDirection {
    /// Names an op's two factors and its output by their parts in the forward convolution.
    pub fn arrays<T>(self, ProductInputs { first, second, .. }: ProductInputs<T>, output: T) -> ConvArrays<T> {
        match self {
            Self::Forward => ConvArrays { images: first, filters: second, result: output },
            Self::InputGradient => ConvArrays { result: first, filters: second, images: output },
            Self::WeightGradient => ConvArrays { result: first, images: second, filters: output },
        }
    }

    fn flops(self, inputs: &[Spec], outputs: &[Spec]) -> f64 {
        let ConvArrays { filters, result, .. } = self.arrays(ProductInputs::of(inputs), &outputs[0]);
        2.0 * result.numel() as f64 * filters.shape()[1..].iter().product::<usize>() as f64
    }
}

impl Op {
    /// The forward convolution and what is computed of it, if this is a convolution or one of its gradients.
    pub fn as_conv(&self) -> Option<(&Conv, ConvDirection)> {
        match self {
            Self::Conv(conv) => Some((conv, ConvDirection::Forward)),
            Self::ConvInputGrad(op) => Some((&op.conv, ConvDirection::InputGradient)),
            Self::ConvWeightGrad(op) => Some((&op.conv, ConvDirection::WeightGradient)),
            _ => None,
        }
    }
}

impl Conv {
    /// The shape of the result, for images and filters of these shapes.
    pub fn output_shape(&self, images: [usize; 4], filters: [usize; 4]) -> Result<[usize; 4], Invalid> {
        let ([n, c, h, w], [o, per_group, kh, kw], groups) = (images, filters, self.groups);
        for (name, pair) in [("stride", self.stride), ("dilation", self.dilation), ("kernel size", [kh, kw])] {
            ensure!(pair.iter().all(|v| (1..=MAX_WINDOW).contains(v)), "the {name} {pair:?} must be from 1 to 2^30");
        }
        ensure!(self.padding.as_flattened().iter().all(|&p| p <= MAX_WINDOW), "the padding must be at most 2^30");
        ensure!(groups > 0 && o % groups == 0, "{o} output channels cannot be split into {groups} groups");
        ensure!(
            per_group.checked_mul(groups) == Some(c),
            "the input {images:?} has {c} channels, but the weight {filters:?} expects {per_group} in each of {groups} groups"
        );
        let size = |axis: usize, len: usize, taps: usize| {
            let padded = len + self.padding[axis][0] + self.padding[axis][1];
            let reach = self.dilation[axis] * (taps - 1) + 1;
            ensure!(
                reach <= padded,
                "a window that spans {reach} does not fit the input {images:?}, padded to {padded}"
            );
            Ok::<_, Invalid>((padded - reach) / self.stride[axis] + 1)
        };
        Ok([n, o, size(0, h, kh)?, size(1, w, kw)?])
    }

    fn check_gradient(&self, gradient: &Spec, input: [usize; 4], filters: [usize; 4]) -> Result<(), Invalid> {
        let (got, want) = (images(gradient)?, self.output_shape(input, filters)?);
        ensure!(got == want, "convolving {input:?} with {filters:?} gives {want:?}, not {got:?}");
        Ok(())
    }
}

impl Primitive for Conv {
    fn name(&self) -> &'static str {
        "conv"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let ProductInputs { first: x, second: weight, bias } = ProductInputs::checked(inputs)?;
        common_float([x, weight])?;
        let shape = self.output_shape(images(x)?, filters(weight)?)?;
        check_bias(bias, self.precision, shape[1])?;
        Ok(vec![new_images(self.precision.output, shape)?])
    }

    fn flops(&self, inputs: &[Spec], outputs: &[Spec]) -> f64 {
        ConvDirection::Forward.flops(inputs, outputs)
    }

    fn cuts(&self, inputs: &[Spec]) -> Vec<Cut> {
        vec![Cut::product(inputs.len(), [Some(0), None], Join::Along(0))]
    }
}

/// The gradient of a [`Conv`]'s images, from the gradient of its result and its filters: a transposed convolution.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvInputGrad {
    /// The forward op.
    pub conv: Conv,
    /// The height and width of its images.
    pub size: [usize; 2],
}

impl Primitive for ConvInputGrad {
    fn name(&self) -> &'static str {
        "conv_input_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let ProductInputs { first: gradient, second: weight, .. } = without_bias(inputs)?;
        common_float(inputs)?;
        let filters = filters(weight)?;
        let shape = [images(gradient)?[0], filters[1].saturating_mul(self.conv.groups), self.size[0], self.size[1]];
        let output = new_images(self.conv.precision.output, shape)?;
        self.conv.check_gradient(gradient, shape, filters)?;
        Ok(vec![output])
    }

    fn flops(&self, inputs: &[Spec], outputs: &[Spec]) -> f64 {
        ConvDirection::InputGradient.flops(inputs, outputs)
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        vec![Cut::product(2, [Some(0), None], Join::Along(0))]
    }
}

/// The gradient of a [`Conv`]'s filters, from the gradient of its result and its images.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConvWeightGrad {
    /// The forward op.
    pub conv: Conv,
    /// The height and width of its filters.
    pub size: [usize; 2],
}

impl Primitive for ConvWeightGrad {
    fn name(&self) -> &'static str {
        "conv_weight_grad"
    }

    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>, Invalid> {
        let ProductInputs { first: gradient, second: x, .. } = without_bias(inputs)?;
        common_float(inputs)?;
        let input = images(x)?;
        let shape = [images(gradient)?[1], input[1] / self.conv.groups.max(1), self.size[0], self.size[1]];
        self.conv.check_gradient(gradient, input, shape)?;
        Ok(vec![Spec::new(self.conv.precision.output, Layout::ordered(&shape, &Layout::FILTERS_LAST)?)])
    }

    fn flops(&self, inputs: &[Spec], outputs: &[Spec]) -> f64 {
        ConvDirection::WeightGradient.flops(inputs, outputs)
    }

    fn cuts(&self, _: &[Spec]) -> Vec<Cut> {
        vec![Cut::product(2, [Some(0); 2], Join::Reduce(Reduction::Sum))]
    }
}

fn without_bias(inputs: &[Spec]) -> Result<ProductInputs<&Spec>, Invalid> {
    exactly::<2>(inputs).map(ProductInputs::of)
}

pub(super) fn check_bias(bias: Option<&Spec>, precision: Precision, outputs: usize) -> Result<(), Invalid> {
    let Some(bias) = bias else { return Ok(()) };
    if bias.dtype != precision.output {
        return Err(mixed_dtypes(precision.output, bias.dtype));
    }
    ensure!(bias.shape() == [outputs], "the bias has shape {:?}, but there are {outputs} outputs", bias.shape());
    ensure!(bias.is_contiguous(), "the bias {bias} is not contiguous");
    Ok(())
}

fn filters(spec: &Spec) -> Result<[usize; 4], Invalid> {
    let shape = spec.shape();
    ensure!(shape.len() == 4, "expected a weight of shape [outputs, inputs, height, width], not {shape:?}");
    ensure!(spec.is_ordered(&Layout::FILTERS_LAST), "{spec} is not stored filters-last");
    Ok([shape[0], shape[1], shape[2], shape[3]])
}
