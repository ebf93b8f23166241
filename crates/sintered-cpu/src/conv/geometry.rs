//! The sizes of a convolution, and which input positions its taps read.

use std::ops::Range;

use sintered_ir::op::{Conv, ConvDirection};

/// The height or the width of a convolution.
#[derive(Clone, Copy, Debug)]
pub(super) struct ConvAxis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The zeros before the input.
    pub padding: usize,
}

impl ConvAxis {
    /// The input position that `tap` reads for `output`. It may lie in the padding.
    #[inline(always)]
    pub fn source(&self, output: usize, tap: usize) -> isize {
        (output * self.stride + tap * self.dilation) as isize - self.padding as isize
    }

    /// The first output reads position `shift · stride + phase` through `tap`, and each further one a stride further on.
    pub fn phase_and_shift(&self, tap: usize) -> (usize, isize) {
        let (position, stride) = (self.source(0, tap), self.stride as isize);
        (position.rem_euclid(stride) as usize, position.div_euclid(stride))
    }

    /// The outputs for which `tap` reads one of `inputs`.
    pub fn readers(&self, tap: usize, inputs: Range<usize>) -> Range<usize> {
        let first = |input: usize| (input + self.padding).saturating_sub(tap * self.dilation).div_ceil(self.stride);
        first(inputs.start).min(self.output)..first(inputs.end).min(self.output)
    }

    /// Whether each output reads just the input at its own position.
    pub fn is_pointwise(&self) -> bool {
        self.taps == 1 && self.padding == 0 && self.input == self.output && (self.stride == 1 || self.input == 1)
    }
}

/// The forward convolution, whichever of its three directions is being computed.
#[derive(Clone, Copy, Debug)]
pub(super) struct ConvGeometry {
    pub batch: usize,
    pub y: ConvAxis,
    pub x: ConvAxis,
    pub groups: usize,
    /// The channels of one group, going in and coming out.
    pub inputs: usize,
    pub outputs: usize,
}

impl ConvGeometry {
    /// From the logical shapes of the images, the filters and the result.
    pub fn new(conv: &Conv, images: &[usize], filters: &[usize], result: &[usize]) -> Self {
        let [y, x] = [0, 1].map(|axis| ConvAxis {
            input: images[2 + axis],
            output: result[2 + axis],
            taps: filters[2 + axis],
            stride: conv.stride[axis],
            dilation: conv.dilation[axis],
            padding: conv.padding[axis][0],
        });
        Self { batch: images[0], y, x, groups: conv.groups, inputs: filters[1], outputs: filters[0] / conv.groups }
    }

    pub fn taps(&self) -> usize {
        self.y.taps * self.x.taps
    }

    pub fn input_pixels(&self) -> usize {
        self.batch * self.y.input * self.x.input
    }

    pub fn output_pixels(&self) -> usize {
        self.batch * self.y.output * self.x.output
    }

    pub fn input_channels(&self) -> usize {
        self.groups * self.inputs
    }

    pub fn output_channels(&self) -> usize {
        self.groups * self.outputs
    }

    /// The elements of the images, the filters and the result.
    pub fn lens(&self) -> [usize; 3] {
        let filters = self.taps() * self.inputs * self.output_channels();
        [self.input_pixels() * self.input_channels(), filters, self.output_pixels() * self.output_channels()]
    }

    /// The elements of the two factors of one direction, and of what it computes.
    pub fn lens_in_order(&self, direction: ConvDirection) -> [usize; 3] {
        let [images, filters, result] = self.lens();
        match direction {
            ConvDirection::Forward => [images, filters, result],
            ConvDirection::InputGradient => [result, filters, images],
            ConvDirection::WeightGradient => [result, images, filters],
        }
    }

    /// The channels of a group that one direction sums over, and those that it writes. The weight gradient counts as the
    /// forward pass.
    pub fn read_and_written(&self, direction: ConvDirection) -> (usize, usize) {
        if direction == ConvDirection::InputGradient {
            (self.outputs, self.inputs)
        } else {
            (self.inputs, self.outputs)
        }
    }

    /// The most copies of the filters' gradient that a sum may be cut into, for merging them to cost little beside reading
    /// the factors.
    pub fn affordable_slots(&self) -> usize {
        let [images, filters, result] = self.lens();
        ((images + result) / filters.max(1) / 2).max(1)
    }

    /// The multiply-adds of the direct method.
    pub fn work(&self) -> f64 {
        self.output_pixels() as f64 * self.lens()[1] as f64
    }

    pub fn is_pointwise(&self) -> bool {
        self.y.is_pointwise() && self.x.is_pointwise()
    }
}
