//! Views, and copies that join or tile tensors.

use sintered::{PadMode, Tensor};

use crate::args::Args;

family! { |a|
    "reshape" => a.input().reshape(a.ints("shape")),
    "flatten" => a.input().flatten_axes(a.int("start_dim"), a.int("end_dim")),
    "squeeze" => a.input().squeeze(a.ints("dim")),
    "unsqueeze" => a.input().unsqueeze(a.int("dim")),
    "permute" => a.input().permute(a.ints("dims")),
    "transpose" => a.input().transpose(a.int("dim0"), a.int("dim1")),
    "expand" => a.input().expand(a.ints("size")),
    "repeat" => a.input().repeat(a.ints("repeats")),
    "narrow" => a.input().narrow(a.int("dim"), a.int("start"), a.size("length")),
    "select" => a.input().select(a.int("dim"), a.int("index")),
    "cat" => Tensor::cat(a.list("tensors"), a.int("dim")),
    "stack" => Tensor::stack(a.list("tensors"), a.int("dim")),
    "unbind" => a.input().unbind(a.int("dim")),
    "split" => a.input().split(a.size("split_size"), a.int("dim")),
    "split_with_sizes" => a.input().split_sizes(a.ints("split_sizes"), a.int("dim")),
    "chunk" => a.input().chunk(a.size("chunks"), a.int("dim")),
    "slice" => a.input().slice_axis(a.int("dim"), a.int("start")..a.int("end"), a.size("step")),
    "flip" => a.input().flip(a.ints("dims")),
    "roll" => a.input().roll(a.ints("shifts"), a.ints("dims")),
    "tril" => a.input().tril(a.int("diagonal")),
    "triu" => a.input().triu(a.int("diagonal")),
    "F.pad" => a.input().pad(a.ints("pad"), pad_mode(a)),
    "repeat_interleave" => match a.is_null("dim") {
        true => a.input().flatten().repeat_interleave(a.size("repeats"), 0),
        false => a.input().repeat_interleave(a.size("repeats"), a.int("dim")),
    },
}

fn pad_mode(a: &Args) -> PadMode {
    use PadMode::{Circular, Constant, Reflect, Replicate};
    let constant = Constant(a.number("value"));
    a.choice("mode", &[("constant", constant), ("reflect", Reflect), ("replicate", Replicate), ("circular", Circular)])
}
