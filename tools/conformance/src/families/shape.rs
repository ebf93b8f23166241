//! Views, and copies that join or tile tensors.

use sintered::Tensor;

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
}
