//! The windows of images as columns (im2col), and back. Each axis is cut into windows by itself.

use sintered_ir::op::{Conv, Resample, ResampledAxis, Sampling};
use sintered_ir::{Layout, Number};
use smallvec::smallvec;

use crate::dispatch::try_apply;
use crate::error::InOp;
use crate::{Result, Tensor};

/// The windows that a convolution reads in a batch of images.
pub(super) struct ImageWindows {
    images: [usize; 4],
    padded: [usize; 4],
    /// The padding above the images, and on their left.
    before: [usize; 2],
    taps: [usize; 2],
    /// How many windows there are down an image, and across it.
    pub counts: [usize; 2],
    axes: Vec<ResampledAxis>,
}

impl ImageWindows {
    pub fn new(conv: &Conv, images: [usize; 4], taps: [usize; 2]) -> Result<Self> {
        let [.., down, across] = conv.output_shape(images, [1, images[1], taps[0], taps[1]]).in_op("unfold")?;
        let (counts, mut padded, mut axes) = ([down, across], images, Vec::new());
        Layout::contiguous(&[images[0], images[1], taps[0], down, taps[1], across]).in_op("unfold")?;
        for side in [1, 0] {
            let (axis, count) = (2 + side, counts[side]);
            padded[axis] += conv.padding[side][0] + conv.padding[side][1];
            let sampling = Sampling::Windows { count, stride: conv.stride[side], dilation: conv.dilation[side] };
            axes.push(ResampledAxis { axis, old: padded[axis], new: taps[side] * count, sampling });
        }
        Ok(Self { images, padded, before: conv.padding.map(|[before, _]| before), taps, counts, axes })
    }

    /// `[batch, channels, height, width]` gives `[batch, channels · taps, windows]`.
    pub fn unfold(&self, x: &Tensor) -> Result<Tensor> {
        let ([batch, channels, ..], [tall, wide], [down, across]) = (self.images, self.taps, self.counts);
        let starts = smallvec![0, 0, self.before[0], self.before[1]];
        let padded = x.try_embed(&self.padded, starts, smallvec![1; 4], Number::I64(0).cast(x.dtype()))?;
        let windows = padded
            .try_resample("unfold", self.axes.clone())?
            .try_reshape([batch, channels, tall, down, wide, across])?;
        let by_tap = windows.permute([0, 1, 2, 4, 3, 5]);
        by_tap.try_reshape([batch, channels * tall * wide, down * across])
    }

    /// The transpose of [`ImageWindows::unfold`].
    pub fn fold(&self, columns: &Tensor) -> Result<Tensor> {
        let ([batch, channels, height, width], [tall, wide], [down, across]) = (self.images, self.taps, self.counts);
        let by_axis = columns.try_reshape([batch, channels, tall, wide, down, across])?.permute([0, 1, 2, 4, 3, 5]);
        let windows = by_axis.try_reshape([batch, channels, tall * down, wide * across])?;
        let padded = try_apply("fold", Resample { axes: self.axes.clone(), transposed: true }, &[&windows])?;
        padded[0].try_slice(2, self.before[0], height, 1)?.try_slice(3, self.before[1], width, 1)
    }
}
