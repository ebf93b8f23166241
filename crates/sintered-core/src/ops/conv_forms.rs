//! Convolutions of other ranks, transposed ones, and patches as columns. All run on the 2-D primitives.

use sintered_ir::op::{ConvInputGrad, MAX_WINDOW, ProductInputs};
use sintered_ir::{Layout, Number};
use smallvec::smallvec;

use super::conv::{convolve, four};
use super::unfold::ImageWindows;
use super::window::extent;
use crate::dispatch::try_apply_named;
use crate::error::{InOp, OrPanic, require};
use crate::{ConvOptions, Pair, Result, Tensor};

type Planar = fn(&Tensor, &Tensor, Option<&Tensor>, ConvOptions) -> Result<Tensor>;

impl Tensor {
    /// As [`conv2d`](Self::conv2d), for `[batch, channels, length]` and filters `[outputs, channels / groups, taps]`.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let y = Tensor::ones([8, 3, 50]).conv1d(&Tensor::ones([16, 3, 5]), None, ConvOptions::new().same_padding());
    /// assert_eq!(y.shape(), [8, 16, 50]);
    /// ```
    #[track_caller]
    pub fn conv1d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions<1>) -> Self {
        self.on_batch(1, |x| as_one_row(convolve, x, weight, bias, options)).in_op("conv1d").or_panic()
    }

    /// As [`conv2d`](Self::conv2d), for `[batch, channels, depth, height, width]` and filters with a depth too.
    ///
    /// It copies the input once for each tap along the depth.
    #[track_caller]
    pub fn conv3d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions<3>) -> Self {
        self.on_batch(3, |x| convolve_volumes(x, weight, bias, options)).in_op("conv3d").or_panic()
    }

    /// As [`conv_transpose2d`](Self::conv_transpose2d), for `[batch, channels, length]`.
    #[track_caller]
    pub fn conv_transpose1d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions<1>) -> Self {
        self.on_batch(1, |x| as_one_row(convolve_transposed, x, weight, bias, options))
            .in_op("conv_transpose1d")
            .or_panic()
    }

    /// The gradient of [`conv2d`](Self::conv2d) with respect to its images, as an op of its own. Filters are
    /// `[channels, outputs / groups, height, width]`.
    ///
    /// Each side becomes `(side - 1) · stride - 2 · padding + dilation · (kernel - 1) + output_padding + 1`.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let doubling = ConvOptions::new().stride(2).padding(1).output_padding(1);
    /// let y = Tensor::ones([8, 16, 7, 7]).conv_transpose2d(&Tensor::ones([16, 3, 3, 3]), None, doubling);
    /// assert_eq!(y.shape(), [8, 3, 14, 14]);
    /// ```
    #[track_caller]
    pub fn conv_transpose2d(&self, weight: &Self, bias: Option<&Self>, options: ConvOptions) -> Self {
        self.on_batch(2, |x| convolve_transposed(x, weight, bias, options)).in_op("conv_transpose2d").or_panic()
    }

    /// Each window that a convolution would read, as a column: `[batch, channels, height, width]` gives
    /// `[batch, channels · taps, windows]`. The batch axis may be left out, and groups make no difference.
    ///
    /// ```
    /// # use sintered::prelude::*;
    /// let patches = Tensor::ones([8, 3, 32, 32]).unfold(4, ConvOptions::new().stride(4));
    /// assert_eq!(patches.shape(), [8, 48, 64]);
    /// assert_eq!(patches.fold(32, 4, ConvOptions::new().stride(4)).shape(), [8, 3, 32, 32]);
    /// ```
    #[track_caller]
    pub fn unfold(&self, kernel: impl Pair, options: ConvOptions) -> Self {
        let columns = |x: &Self| {
            let [height, width] = kernel.pair();
            let conv = options.groups(1).primitive([height, width], x.dtype())?;
            ImageWindows::new(&conv, four(x.shape()), [height, width])?.unfold(x)
        };
        self.on_batch(2, columns).in_op("unfold").or_panic()
    }

    /// The reverse of [`unfold`](Self::unfold), into images of this height and width. Where windows overlap they add
    /// up.
    #[track_caller]
    pub fn fold(&self, size: impl Pair, kernel: impl Pair, options: ConvOptions) -> Self {
        let images = |x: &Self| {
            let ([height, width], kernel, shape) = (size.pair(), kernel.pair(), x.shape());
            let taps = kernel[0].saturating_mul(kernel[1]);
            require!(taps > 0 && shape[1] % taps == 0, "fold", "{} rows are not channels of {kernel:?} taps", shape[1]);
            let images = [shape[0], shape[1] / taps, height, width];
            Layout::contiguous(&images).in_op("fold")?;
            let conv = options.groups(1).primitive(kernel, x.dtype())?;
            let windows = ImageWindows::new(&conv, images, kernel)?;
            let [down, across] = windows.counts;
            require!(
                down * across == shape[2],
                "fold",
                "there are {down} by {across} windows, but {} columns",
                shape[2]
            );
            windows.fold(x)
        };
        self.on_batch(1, images).in_op("fold").or_panic()
    }
}

/// Runs a 2-D convolution on sequences, as images of one row.
fn as_one_row(
    f: Planar,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    options: ConvOptions<1>,
) -> Result<Tensor> {
    require!(weight.rank() == 3, "conv", "the weight must have 3 axes, not shape {:?}", weight.shape());
    Ok(f(&x.unsqueeze(2), &weight.unsqueeze(2), bias, options.along([1, 0]))?.squeeze(2))
}

/// Each place along the result's depth becomes an image of the batch, and the taps along the depth become channels.
/// Each tap brings all of a group's channels together, so the copy is in long runs.
fn convolve_volumes(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions<3>) -> Result<Tensor> {
    const OP: &str = "conv3d";
    let (shape, filters) = (x.shape(), weight.shape());
    require!(filters.len() == 5, OP, "the weight must be [outputs, inputs, depth, height, width], not {filters:?}");
    let ([n, channels, depth, height], width, taps) = (four(shape), shape[4], filters[2]);
    let along = options.along([0, 0]).primitive([taps; 2], x.dtype())?;
    let [.., places, _] =
        along.output_shape([n, channels, depth, depth], [filters[0], filters[1], taps, taps]).in_op(OP)?;

    let [before, after] = along.padding[0];
    let (groups, inputs) = (along.groups, filters[1]);
    let voxels = x.permute([0, 2, 3, 4, 1]).contiguous().try_reshape([n, depth, height, width, groups, inputs])?;
    let padded = [n, before + depth + after, height, width, groups, inputs];
    let padded = voxels.try_embed(&padded, smallvec![0, before, 0, 0, 0, 0], smallvec![1; 6], Number::I64(0))?;
    let read_by = |tap: usize| padded.try_slice(1, tap * along.dilation[0], places, along.stride[0]);
    let pixels = Tensor::try_cat(&(0..taps).map(read_by).collect::<Result<Vec<_>>>()?, 5)?;
    let images = pixels.try_reshape([n * places, height, width, taps * channels])?.permute([0, 3, 1, 2]);
    let y = convolve(&images, &weight.transpose(1, 2).flatten_axes(1, 2), bias, options.along([1, 2]))?;
    Ok(y.unflatten(0, [n, places]).transpose(1, 2))
}

fn convolve_transposed(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Result<Tensor> {
    const OP: &str = "conv_transpose";
    let (ConvOptions { stride, output_padding, dilation, .. }, shape) = (options, weight.shape());
    require!(shape.len() == 4, OP, "the weight must be [inputs, outputs, height, width], not {shape:?}");
    require!(shape[0] == x.size(1), OP, "the input has {} channels, but the weight expects {}", x.size(1), shape[0]);
    require!(shape[0] > 0 && shape[1] > 0, OP, "the weight {shape:?} must have input and output channels");
    let conv = options.output_padding(0).primitive(extent(shape), x.dtype())?;
    let (mut size, mut grown) = ([0; 2], four(x.shape()));
    for axis in 0..2 {
        let (len, extra, [before, after]) = (grown[2 + axis], output_padding[axis], conv.padding[axis]);
        let (stride, dilation, taps) = (stride[axis], dilation[axis], shape[2 + axis]);
        for (name, value) in [("stride", stride), ("dilation", dilation), ("kernel size", taps), ("input size", len)] {
            require!((1..=MAX_WINDOW).contains(&value), OP, "the {name} must be from 1 to 2^30, not {value}");
        }
        let limit = stride.max(dilation);
        require!(extra < limit, OP, "the output padding {extra} must be less than the stride or dilation, {limit}");
        let full = (len - 1) * stride + dilation * (taps - 1) + extra + 1;
        require!(full > before.saturating_add(after), OP, "a padding of {before} leaves nothing of a side of {full}");
        size[axis] = full - before - after;
        // A whole stride of output padding makes room for another window, which must be there to contribute nothing.
        grown[2 + axis] += extra / stride;
    }
    let x = x.try_embed(&grown, smallvec![0; 4], smallvec![1; 4], Number::I64(0))?.channels_last()?;
    let inputs = ProductInputs { first: &x, second: &weight.try_ordered(&Layout::FILTERS_LAST)?, bias: None };
    let y = try_apply_named(OP, ConvInputGrad { conv, size }, inputs)?.swap_remove(0);
    let Some(bias) = bias else { return Ok(y) };
    require!(
        bias.shape() == [y.size(1)],
        OP,
        "the bias has shape {:?}, but there are {} outputs",
        bias.shape(),
        y.size(1)
    );
    y.try_add(bias.reshape([y.size(1), 1, 1]))
}
