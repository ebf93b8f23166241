//! Pooling and its gradients, for images and windows of fewer than 2²⁹ pixels.

use sintered_ir::Spec;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::{AvgPool, MaxPool, MaxPoolGradInputs, MaxPoolOutputs, PoolAxis};

use super::common::{as_ints, source, vectors_in};
use crate::recipe::{Args, Launch, Selection, accept};

pub fn select_max<'a>(op: &MaxPool, x: &Spec, outputs: &[Spec]) -> Selection<'a> {
    Pooling::new(op.axes, false, x, MaxPoolOutputs::of(outputs).values)?.accept("max_pool")
}

pub fn select_max_grad<'a>(op: &MaxPool, inputs: &[Spec], dx: &Spec) -> Selection<'a> {
    Pooling::new(op.axes, false, dx, MaxPoolGradInputs::of(inputs).gradient)?.accept("max_pool_grad")
}

pub fn select_avg<'a>(op: &AvgPool, x: &Spec, means: &Spec) -> Selection<'a> {
    Pooling::new(op.axes, op.count_padding, x, means)?.accept("avg_pool")
}

pub fn select_avg_grad<'a>(op: &AvgPool, gradient: &Spec, dx: &Spec) -> Selection<'a> {
    Pooling::new(op.axes, op.count_padding, dx, gradient)?.accept("avg_pool_grad")
}

/// The windows along one axis. A size of 0 stands for adaptive ones.
struct Windows {
    size: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

/// The `Pooling` of `pooling.cu`. Pairs are down and across.
struct Pooling {
    batch: usize,
    channels: usize,
    image: [i32; 2],
    windows: [i32; 2],
    size: [i32; 2],
    stride: [i32; 2],
    padding: [i32; 2],
    dilation: [i32; 2],
    counts_padding: bool,
}

impl Pooling {
    fn new(axes: [PoolAxis; 2], counts_padding: bool, images: &Spec, pooled: &Spec) -> Result<Self, NoKernel> {
        let [down, across] = axes.map(|axis| match axis {
            PoolAxis::Sliding { size, stride, padding, dilation, .. } => Windows { size, stride, padding, dilation },
            PoolAxis::Adaptive(_) => Windows { size: 0, stride: 1, padding: 0, dilation: 1 },
        });
        let [image, windows] = [images, pooled].map(|spec| [spec.shape()[2], spec.shape()[3]]);
        // The kernels also count the pixels of an image, and the extent of a window, in `int`s.
        as_ints([image[0] * image[1], windows[0] * windows[1]])?;
        as_ints([down.size * down.dilation, across.size * across.dilation])?;
        Ok(Self {
            batch: images.shape()[0],
            channels: images.shape()[1],
            image: as_ints(image)?,
            windows: as_ints(windows)?,
            size: as_ints([down.size, across.size])?,
            stride: as_ints([down.stride, across.stride])?,
            padding: as_ints([down.padding, across.padding])?,
            dilation: as_ints([down.dilation, across.dilation])?,
            counts_padding,
        })
    }

    /// Each kernel takes its op's inputs and outputs in order, and has a thread for each vector of its first output.
    fn accept<'a>(self, name: &'static str) -> Selection<'a> {
        accept(move |recipe, inputs, outputs| {
            let Self { batch, channels, image, windows, size, stride, padding, dilation, counts_padding } = self;
            let pairs = [image, windows, size, stride, padding, dilation];
            let sizes = Args::default().with([batch, channels]).with(pairs).with(counts_padding);
            let result = &outputs[0];
            let mut launch = Launch::new(source(result.dtype, &[include_str!("pooling.cu")], &[]), name);
            for array in inputs.iter().chain(outputs) {
                launch = launch.arg(recipe.aligned(array).ptr);
            }
            recipe.launch(launch.threads(result.numel() / channels * vectors_in(channels)).arg(sizes));
        })
    }
}
