//! The convolution layer.

use super::Layer;
use super::init::{Stream, replacement};
use crate::{ConvOptions, Module, Pair, Param, Tensor};

/// Height, width, input channel, output channel: the order in which the kernels read weights without a copy.
const MEMORY_ORDER: [usize; 4] = [2, 3, 1, 0];

/// A 2-D convolution: maps `[n, inputs, h, w]` to `[n, outputs, h', w']`. See [`Tensor::conv2d`].
///
/// `weight` is `[outputs, inputs / groups, kernel height, kernel width]` and `bias` is `[outputs]`. Both start uniform
/// within `±1/√fan_in`. Sizes are one number for both axes, or a height and a width.
///
/// ```
/// use sintered::prelude::*;
///
/// let conv = Conv2d::new(3, 16, 3).stride(2).padding(1).without_bias();
/// assert_eq!(conv.forward(&Tensor::ones([8, 3, 32, 32])).shape(), [8, 16, 16, 16]);
/// ```
#[derive(Debug, Module)]
pub struct Conv2d {
    weight: Param,
    bias: Option<Param>,
    inputs: usize,
    options: ConvOptions,
    /// Draws the weights again when the groups change their shape. Gone once the user has given any.
    #[module(skip)]
    stream: Option<Stream>,
}

impl Conv2d {
    /// A layer with a bias, a stride of 1 and no padding.
    ///
    /// # Panics
    /// If a side of the kernel is 0.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, kernel: impl Pair) -> Self {
        let [height, width] = kernel.pair();
        assert!(height > 0 && width > 0, "Conv2d: the kernel must not be empty, but is {height} by {width}");
        let stream = Stream::reserve();
        let (weight, bias) = draw(&stream, [outputs, inputs, height, width]);
        Self { weight, bias: Some(bias), inputs, options: ConvOptions::new(), stream: Some(stream) }
    }

    /// The step from one output to the next.
    #[must_use]
    #[track_caller]
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { options: self.options.stride(stride), ..self }
    }

    /// The zeros added on each side.
    #[must_use]
    #[track_caller]
    pub fn padding(self, padding: impl Pair) -> Self {
        Self { options: self.options.padding(padding), ..self }
    }

    /// Pads so that the output has the input's height and width. See [`ConvOptions::same_padding`].
    #[must_use]
    pub fn same_padding(self) -> Self {
        Self { options: self.options.same_padding(), ..self }
    }

    /// The step between the kernel's taps.
    #[must_use]
    #[track_caller]
    pub fn dilation(self, dilation: impl Pair) -> Self {
        Self { options: self.options.dilation(dilation), ..self }
    }

    /// Splits the channels into independent groups. As many groups as inputs is a depthwise convolution.
    ///
    /// # Panics
    /// If `groups` does not divide both channel counts, or if it follows `with_weight` or `with_bias`.
    #[must_use]
    #[track_caller]
    pub fn groups(self, groups: usize) -> Self {
        let (shape, inputs) = (self.weight.shape(), self.inputs);
        let outputs = shape[0];
        assert!(
            groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
            "Conv2d: {groups} groups do not divide both {inputs} input and {outputs} output channels"
        );
        let stream = self.stream.as_ref().expect("Conv2d: set `groups` before `with_weight` and `with_bias`");
        let (weight, bias) = draw(stream, [outputs, inputs / groups, shape[2], shape[3]]);
        Self { weight, bias: self.bias.and(Some(bias)), options: self.options.groups(groups), ..self }
    }

    /// Leaves the bias out, as is usual before batch norm.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }

    /// Uses `weight`, which may be shared with another layer.
    ///
    /// # Panics
    /// If its shape differs from that of the layer's own.
    #[must_use]
    #[track_caller]
    pub fn with_weight(self, weight: Param) -> Self {
        Self { weight: replacement("Conv2d::with_weight", weight, &self.weight.shape()), stream: None, ..self }
    }

    /// Uses `bias`, which may be shared with another layer.
    ///
    /// # Panics
    /// If its shape is not `[outputs]`.
    #[must_use]
    #[track_caller]
    pub fn with_bias(self, bias: Param) -> Self {
        Self { bias: Some(replacement("Conv2d::with_bias", bias, &self.weight.shape()[..1])), stream: None, ..self }
    }

    /// The weight, `[outputs, inputs / groups, kernel height, kernel width]`.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The bias, `[outputs]`, if there is one.
    pub fn bias(&self) -> Option<&Param> {
        self.bias.as_ref()
    }
}

#[track_caller]
fn draw(stream: &Stream, shape: [usize; 4]) -> (Param, Param) {
    let fan_in = shape[1].saturating_mul(shape[2]).saturating_mul(shape[3]);
    (stream.uniform(0, &shape, fan_in).stored_in_order(MEMORY_ORDER), stream.uniform(1, &shape[..1], fan_in))
}

impl Layer for Conv2d {
    fn forward(&self, x: &Tensor) -> Tensor {
        x.conv2d(&self.weight.tensor(), self.bias.as_ref().map(Param::tensor).as_ref(), self.options)
    }
}
