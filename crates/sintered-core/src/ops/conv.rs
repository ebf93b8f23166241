//! Convolution. It and its two gradients are bilinear, and each one's derivative is made of the other two.

use sintered_ir::op::{Conv, ConvInputGrad, ConvWeightGrad, Operands, ProductInputs};
use sintered_ir::{Layout, Number};
use smallvec::smallvec;

use super::matmul::saves_other_factor;
use super::window::{Taps, extent};
use crate::autograd::{BackwardStep, Gradients, Rules, Saves};
use crate::dispatch::{Outputs, apply_named, try_apply_named};
use crate::error::{InOp, OrPanic, require};
use crate::{DType, PerAxis, Precision, Result, Tensor};

/// The settings of a convolution over `N` axes, such as [`Tensor::conv2d`]. Each size is one number for all of them, or
/// one for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct ConvOptions<const N: usize = 2> {
    pub(super) stride: [usize; N],
    /// `None` keeps the size of the input.
    padding: Option<[usize; N]>,
    pub(super) output_padding: [usize; N],
    pub(super) dilation: [usize; N],
    groups: usize,
}

impl<const N: usize> ConvOptions<N> {
    /// Stride 1, no padding, no dilation and one group.
    pub fn new() -> Self {
        Self { stride: [1; N], padding: Some([0; N]), output_padding: [0; N], dilation: [1; N], groups: 1 }
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl PerAxis<N>) -> Self {
        Self { stride: stride.sizes(), ..self }
    }

    /// The zeros added on each side.
    pub fn padding(self, padding: impl PerAxis<N>) -> Self {
        Self { padding: Some(padding.sizes()), ..self }
    }

    /// Pads so that the result has the size of the input, with any odd zero at the end. The stride must be 1.
    pub fn same_padding(self) -> Self {
        Self { padding: None, ..self }
    }

    /// The places that a transposed convolution adds at the end of its result: fewer than the stride or the dilation.
    pub fn output_padding(self, output_padding: impl PerAxis<N>) -> Self {
        Self { output_padding: output_padding.sizes(), ..self }
    }

    /// The distance between the taps of a window.
    pub fn dilation(self, dilation: impl PerAxis<N>) -> Self {
        Self { dilation: dilation.sizes(), ..self }
    }

    /// Splits the input and output channels into this many separate convolutions.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The settings of two of the axes. An axis that there is not has the defaults.
    pub(super) fn along(self, axes: [usize; 2]) -> ConvOptions {
        let pick = |sizes: [usize; N], default| axes.map(|axis| sizes.get(axis).copied().unwrap_or(default));
        ConvOptions {
            stride: pick(self.stride, 1),
            padding: self.padding.map(|padding| pick(padding, 0)),
            output_padding: pick(self.output_padding, 0),
            dilation: pick(self.dilation, 1),
            groups: self.groups,
        }
    }
}

impl ConvOptions {
    pub(super) fn primitive(self, kernel: [usize; 2], dtype: DType) -> Result<Conv> {
        let Self { stride, padding, output_padding, dilation, groups } = self;
        require!(padding.is_some() || stride == [1; 2], "conv", "same padding needs a stride of 1, not {stride:?}");
        require!(output_padding == [0; 2], "conv", "only a transposed convolution has output padding");
        let padding = [0, 1].map(|axis| {
            let lost = kernel[axis].saturating_sub(1).saturating_mul(dilation[axis]);
            padding.map_or([lost / 2, lost.div_ceil(2)], |padding| [padding[axis]; 2])
        });
        Ok(Conv { stride, padding, dilation, groups, precision: Precision::current().formats(dtype) })
    }
}

impl<const N: usize> Default for ConvOptions<N> {
    fn default() -> Self {
        Self::new()
    }
}

impl Tensor {
    /// Slides filters `[outputs, channels / groups, height, width]` over images `[batch, channels, height, width]`, and
    /// adds a bias `[outputs]`. The batch axis may be left out. As in PyTorch, the filters are not flipped.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let (images, filters) = (Tensor::ones([8, 3, 32, 32]), Tensor::ones([16, 3, 3, 3]));
    /// let y = images.conv2d(&filters, None, ConvOptions::new().stride(2).padding(1));
    /// assert_eq!((y.shape(), y.max().item()), (&[8, 16, 16, 16][..], 27.0));
    /// ```
    #[track_caller]
    pub fn conv2d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions) -> Self {
        self.on_batch(2, |x| convolve(x, weight, bias, options)).in_op("conv2d").or_panic()
    }
}

pub(super) fn convolve(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Result<Tensor> {
    let shape = weight.shape();
    require!(shape.len() == 4, "conv2d", "the weight must be [outputs, inputs, height, width], not {shape:?}");
    require!(shape[0] > 0, "conv2d", "the weight {shape:?} must have at least one output channel");
    let conv = options.primitive(extent(shape), x.dtype())?;
    let (x, weight) = (x.channels_last()?, weight.try_ordered(&Layout::FILTERS_LAST)?);
    let bias = bias.map(Tensor::contiguous);
    let inputs = ProductInputs { first: &x, second: &weight, bias: bias.as_ref() };
    Ok(try_apply_named("conv2d", conv, inputs)?.swap_remove(0))
}

fn forward(conv: &Conv, x: &Tensor, weight: &Tensor) -> Tensor {
    apply_named("backward", conv.clone(), ProductInputs { first: x, second: weight, bias: None })
}

fn input_grad(conv: &Conv, g: &Tensor, weight: &Tensor, images: &[usize]) -> Tensor {
    let op = ConvInputGrad { conv: conv.clone(), size: extent(images) };
    apply_named("backward", op, ProductInputs { first: g, second: weight, bias: None })
}

fn weight_grad(conv: &Conv, g: &Tensor, x: &Tensor, filters: &[usize]) -> Tensor {
    let op = ConvWeightGrad { conv: conv.clone(), size: extent(filters) };
    apply_named("backward", op, ProductInputs { first: g, second: x, bias: None })
}

impl Rules for Conv {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        Some(saves_other_factor(wanted))
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let ProductInputs { first: x, second: weight, bias } = ProductInputs::of(step.inputs());
        let g = step.g().channels_last().or_panic();
        let gradients = ProductInputs {
            bias: bias.map(|bias| bias.gradient(|| g.sum_axis([0, 2, 3]))),
            second: weight.gradient(|| weight_grad(self, &g, x.tensor(), weight.spec.shape())),
            // This is computed last, so that it is still in cache for the op that reads it next.
            first: x.gradient(|| input_grad(self, &g, weight.tensor(), x.spec.shape())),
        };
        gradients.in_order().collect()
    }

    /// `y = patches · filters + bias`, in each group.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let ProductInputs { first: x, second: weight, bias } = ProductInputs::of(inputs.iter().copied());
        let im2col = Im2col::new(self, four(x.shape()), four(weight.shape()))?;
        let y = im2col.patches(x)?.try_matmul(&im2col.filters(weight)?.t())?;
        let [n, outputs, height, width] = im2col.result;
        let y = y.transpose(0, 1).try_reshape([n, height, width, outputs])?;
        let y = bias.map_or(Ok(y.clone()), |bias| y.try_add(bias))?;
        Ok(smallvec![y.permute([0, 3, 1, 2])])
    }
}

impl Rules for ConvInputGrad {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        Some(saves_other_factor(wanted))
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let ProductInputs { first: g, second: weight, .. } = ProductInputs::of(step.inputs());
        let x = step.g().channels_last().or_panic();
        let gradients = ProductInputs {
            first: g.gradient(|| forward(&self.conv, &x, weight.tensor())),
            second: weight.gradient(|| weight_grad(&self.conv, g.tensor(), &x, weight.spec.shape())),
            bias: None,
        };
        gradients.in_order().collect()
    }

    /// `∂patches = g · filtersᵀ`, and each pixel sums its copies.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let ProductInputs { first: g, second: weight, .. } = ProductInputs::of(inputs.iter().copied());
        let images = [g.shape()[0], weight.shape()[1] * self.conv.groups, self.size[0], self.size[1]];
        let im2col = Im2col::new(&self.conv, images, four(weight.shape()))?;
        Ok(smallvec![im2col.images(&im2col.pixels(g)?.try_matmul(&im2col.filters(weight)?)?)?])
    }
}

impl Rules for ConvWeightGrad {
    fn saves(&self, wanted: &[bool]) -> Option<Saves> {
        Some(saves_other_factor(wanted))
    }

    fn vjp(&self, step: BackwardStep<'_>) -> Gradients {
        let ProductInputs { first: g, second: x, .. } = ProductInputs::of(step.inputs());
        let weight = step.g().try_ordered(&Layout::FILTERS_LAST).or_panic();
        let gradients = ProductInputs {
            first: g.gradient(|| forward(&self.conv, x.tensor(), &weight)),
            second: x.gradient(|| input_grad(&self.conv, g.tensor(), &weight, x.spec.shape())),
            bias: None,
        };
        gradients.in_order().collect()
    }

    /// `∂filters = patchesᵀ · g`.
    fn decompose(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let ProductInputs { first: g, second: x, .. } = ProductInputs::of(inputs.iter().copied());
        let filters = [g.shape()[1], x.shape()[1] / self.conv.groups, self.size[0], self.size[1]];
        let im2col = Im2col::new(&self.conv, four(x.shape()), filters)?;
        Ok(smallvec![im2col.pixels(g)?.t().try_matmul(&im2col.patches(x)?)?.try_reshape(filters)?])
    }
}

pub(super) fn four(shape: &[usize]) -> [usize; 4] {
    std::array::from_fn(|axis| shape[axis])
}

/// A convolution as one matrix product for each group, with a row for each pixel of the result. This is
/// known as im2col.
pub(super) struct Im2col<'a> {
    conv: &'a Conv,
    images: [usize; 4],
    padded: [usize; 4],
    pub result: [usize; 4],
    taps: [Taps; 2],
    /// The sizes of the product: pixels, taps over all of a group's channels, and a group's outputs.
    sizes: [usize; 3],
}

impl<'a> Im2col<'a> {
    pub fn new(conv: &'a Conv, images: [usize; 4], filters: [usize; 4]) -> Result<Self> {
        let result = conv.output_shape(images, filters).in_op("conv")?;
        let [height, width] = [0, 1].map(|axis| images[2 + axis] + conv.padding[axis][0] + conv.padding[axis][1]);
        let taps = [0, 1].map(|axis| {
            let place = |window, tap| window * conv.stride[axis] + tap * conv.dilation[axis];
            Taps::new([result[2 + axis], filters[2 + axis]], place)
        });
        let sizes = [result[0] * result[2] * result[3], filters[1..].iter().product(), filters[0] / conv.groups];
        Ok(Self { conv, images, padded: [images[0], images[1], height, width], result, taps, sizes })
    }

    /// `[groups, pixels, taps]`, from images.
    pub fn patches(&self, x: &Tensor) -> Result<Tensor> {
        let starts = smallvec![0, 0, self.conv.padding[0][0], self.conv.padding[1][0]];
        let padded = x.try_embed(&self.padded, starts, smallvec![1; 4], Number::I64(0))?;
        let windows = self.taps[0].unfold(&self.taps[1].unfold(&padded, 3)?, 2)?;
        let rows = windows.permute([0, 2, 4, 1, 3, 5]).try_reshape([self.sizes[0], self.conv.groups, self.sizes[1]])?;
        Ok(rows.transpose(0, 1))
    }

    /// The reverse of [`Im2col::patches`].
    pub fn images(&self, patches: &Tensor) -> Result<Tensor> {
        let ([n, channels, height, width], [down, across]) = (self.images, &self.taps);
        let shape = [n, down.shape[0], across.shape[0], channels, down.shape[1], across.shape[1]];
        let windows = patches.transpose(0, 1).try_reshape(shape)?.permute([0, 3, 1, 4, 2, 5]);
        let padded = across.fold(&down.fold(&windows, 2, self.padded[2])?, 3, self.padded[3])?;
        padded.try_slice(2, self.conv.padding[0][0], height, 1)?.try_slice(3, self.conv.padding[1][0], width, 1)
    }

    /// `[groups, outputs, taps]`, from filters.
    fn filters(&self, weight: &Tensor) -> Result<Tensor> {
        weight.try_reshape([self.conv.groups, self.sizes[2], self.sizes[1]])
    }

    /// `[groups, pixels, outputs]`, from the gradient of the result.
    fn pixels(&self, g: &Tensor) -> Result<Tensor> {
        Ok(g.permute([0, 2, 3, 1]).try_reshape([self.sizes[0], self.conv.groups, self.sizes[2]])?.transpose(0, 1))
    }
}
