//! Views, copies and constructors.

use sintered::prelude::*;

use super::Entry;
use crate::args::Args;

pub const TABLES: &[&[Entry]] = &[PLAIN, ALONG_AXIS, OTHERS, LAYERS];

functions!(PLAIN, |a| a[0], [contiguous diagonal flatten ones_like squeeze_all t zeros_like] ());

functions!(ALONG_AXIS, |a| a[0], [flatten_from unbind unsqueeze] (a.axis()));

functions! { OTHERS, |a|
    "reshape" => a[0].reshape((-1, a[0].size(0))),
    "flatten_axes" => a[0].flatten_axes(0, 1),
    "unflatten" => a[0].unflatten(a.axis(), (2, -1)),
    "squeeze" => a[0].squeeze(a.axes()),
    "permute" => a[0].permute(a.axes()),
    "permute/copy" => a[0].permute(a.axes()).contiguous(),
    "transpose" => a[0].transpose(0, -1),
    "expand" => a[0].expand(a.ints("shape")),
    "narrow" => a[0].narrow(a.axis(), 1, a[0].size(a.axis()) / 2),
    "select" => a[0].select(a.axis(), 1),
    "select/loop" => (0..a[0].size(a.axis())).map(|index| a[0].select(a.axis(), index)).collect::<Vec<_>>(),
    "slice" => a[0].slice((1.., ..-1)),
    "slice_axis" => a[0].slice_axis(a.axis(), 1.., 2),
    "chunk" => a[0].chunk(3, a.axis()),
    "split" => a[0].split(a[0].size(a.axis()).div_ceil(8), a.axis()),
    "split_sizes" => a[0].split_sizes((1, a[0].size(a.axis()) - 1), a.axis()),
    "cat" => Tensor::cat(a.tensors, a.axis()),
    "stack" => Tensor::stack(a.tensors, a.axis()),
    "flip" => a[0].flip(a.axes()),
    "roll" => a[0].roll([1], [a.axis()]),
    "repeat" => a[0].repeat(a.ints("counts")),
    "repeat_interleave" => a[0].repeat_interleave(3, a.axis()),
    "repeat_each" => a[0].repeat_each(&a[1], a.axis()),
    "tril" => a[0].tril(0),
    "triu" => a[0].triu(1),
    "pad" => a[0].pad(a.ints("amounts"), pad_mode(a)),
    "zeros" => Tensor::zeros(a.ints("shape")),
    "ones" => Tensor::ones(a.ints("shape")),
    "full" => Tensor::full(a.ints("shape"), 2.5f32),
    "full_like" => a[0].full_like(2),
    "new_zeros" => a[0].new_zeros(a[0].shape()),
    "new_ones" => a[0].new_ones(a[0].shape()),
    "new_full" => a[0].new_full(a[0].shape(), 2),
    "arange" => Tensor::arange(a.int("count")),
    "linspace" => Tensor::linspace(0.0, 1.0, a.size("count")),
    "eye" => Tensor::eye(a.size("count").isqrt()),
}

layers! { LAYERS, |a|
    "Flatten" => Flatten,
    "FlattenAxes" => FlattenAxes::new(0, 1),
    "Reshape" => Reshape::new([-1]),
    "Pad" => Pad::new(a.ints("amounts"), pad_mode(a)),
}

fn pad_mode(a: &Args) -> PadMode {
    use PadMode::{Circular, Constant, Reflect, Replicate};
    let constant = Constant(0.0);
    a.choice("mode", &[("constant", constant), ("reflect", Reflect), ("replicate", Replicate), ("circular", Circular)])
}
