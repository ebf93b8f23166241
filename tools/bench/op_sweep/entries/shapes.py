"""Views, copies and constructors."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from op_sweep.catalogue import NUMBERS, Family
from op_sweep.draws import Call, Draw, Input, replaced
from op_sweep.entries.pointwise import unary
from op_sweep.entries.reductions import along_axis, over_axes

VIEWS, COPIES = Family("views"), Family("copies")


def permuted(d: Draw) -> Call:
    shape = d.shape()
    axes = list(range(len(shape)))
    while axes == sorted(axes):
        d.rng.shuffle(axes)
    return Call(d.tensor(shape), axes=axes)


def with_unit_axis(d: Draw) -> Call:
    shape, axis = d.shape_and_axis()
    return Call(d.tensor([*shape[:axis], 1, *shape[axis:]]), axes=[axis])


def expanded(d: Draw) -> Call:
    shape, axis = d.shape_and_axis()
    return Call(d.tensor(replaced(shape, axis, 1)), shape=shape)


def even_axis(d: Draw) -> Call:
    shape, axis = d.shape_and_axis()
    return Call(d.tensor(replaced(shape, axis, shape[axis] + shape[axis] % 2)), axis=axis)


def pieces(d: Draw) -> Call:
    """An axis that is short enough to take apart, and that grows with the scale."""
    rank = d.rank()
    axis = d.in_turn(range(rank))
    shape = d.factors(d.elements() / 4, rank, axis)
    return Call(d.tensor(replaced(shape, axis, min(shape[axis], 48) * d.scale)), axis=axis)


function = partial(VIEWS.function, dtypes=NUMBERS)
function("t", unary, lambda x: x.mT)
function("transpose", unary, lambda x: x.transpose(0, -1))
function("permute", permuted, lambda x, axes: x.permute(axes))
function("diagonal", unary, lambda x: x.diagonal(0, -2, -1))
function("reshape", unary, lambda x: x.reshape(-1, x.shape[0]))
function("flatten", unary, torch.flatten)
function("Flatten Reshape", unary, lambda x: x.flatten(1))
function("flatten_from", along_axis, lambda x, axis: x.flatten(axis))
function("flatten_axes FlattenAxes", unary, lambda x: x.flatten(0, 1))
function("unflatten", even_axis, lambda x, axis: x.unflatten(axis, (2, -1)))
function("unsqueeze", along_axis, lambda x, axis: x.unsqueeze(axis))
function("squeeze", with_unit_axis, lambda x, axes: x.squeeze(axes))
function("squeeze_all", with_unit_axis, lambda x, axes: x.squeeze())
function("expand", expanded, lambda x, shape: x.expand(shape))
function("narrow", along_axis, lambda x, axis: x.narrow(axis, 1, x.shape[axis] // 2))
function("select", along_axis, lambda x, axis: x.select(axis, 1))
function("select/loop", pieces, lambda x, axis: [x.select(axis, index) for index in range(x.shape[axis])])
function("unbind", pieces, lambda x, axis: x.unbind(axis))
function("slice", unary, lambda x: x[1:, :-1])
function("slice_axis", along_axis, lambda x, axis: x[(slice(None),) * axis + (slice(1, None, 2),)])
function("chunk", along_axis, lambda x, axis: x.chunk(3, axis))
function("split", along_axis, lambda x, axis: x.split(-(x.shape[axis] // -8), axis))
function("split_sizes", along_axis, lambda x, axis: x.split([1, x.shape[axis] - 1], axis))


def parts(d: Draw) -> Call:
    count = d.choice([2, 2, 3, 16])
    shape, axis = d.shape_and_axis(shrink=count)
    return Call(*[d.tensor(shape)] * count, axis=axis)


def tiled(d: Draw) -> Call:
    shape, axis = d.shape_and_axis(shrink=3)
    return Call(d.tensor(shape), counts=replaced([1] * len(shape), axis, 3))


def with_counts(d: Draw) -> Call:
    shape, axis = d.shape_and_axis(shrink=2)
    return Call(d.tensor(shape), Input((shape[axis],), "i64", fill=("integers", 1, 4)), axis=axis)


def padded(d: Draw) -> Call:
    shape = d.shape(d.choice([3, 4, 4]))
    amounts = [min(d.between(1, 4), length - 1) for length in reversed(shape[2:]) for _ in range(2)]
    return Call(d.tensor(shape), amounts=amounts, mode=d.in_turn(["constant", "reflect", "replicate", "circular"]))


def only_shape(d: Draw) -> Call:
    return Call(shape=d.shape())


def only_count(d: Draw) -> Call:
    return Call(count=d.shape(1)[0])


function = partial(COPIES.function, dtypes=NUMBERS)
function("contiguous", unary, lambda x: x.contiguous())
function("permute/copy", permuted, lambda x, axes: x.permute(axes).contiguous())
function("cat", parts, lambda *xs, axis: torch.cat(xs, axis))
function("stack", parts, lambda *xs, axis: torch.stack(xs, axis))
function("flip", over_axes, lambda x, axes: x.flip(axes))
function("roll", along_axis, lambda x, axis: x.roll(1, axis))
function("repeat", tiled, lambda x, counts: x.repeat(counts))
function("repeat_interleave", partial(along_axis, shrink=3), lambda x, axis: x.repeat_interleave(3, axis))
function("repeat_each", with_counts, lambda x, counts, axis: x.repeat_interleave(counts, axis), compiles=False)
function("tril", unary, torch.tril)
function("triu", unary, lambda x: x.triu(1))
COPIES.function("pad Pad", padded, lambda x, amounts, mode: F.pad(x, amounts, mode))

function = partial(COPIES.function, dtypes=NUMBERS, backward=False)
function("zeros_like", unary, torch.zeros_like)
function("ones_like", unary, torch.ones_like)
function("full_like", unary, lambda x: torch.full_like(x, 2))
function("new_zeros", unary, lambda x: x.new_zeros(x.shape))
function("new_ones", unary, lambda x: x.new_ones(x.shape))
function("new_full", unary, lambda x: x.new_full(x.shape, 2))
function("zeros", only_shape, lambda shape: torch.zeros(shape), dtypes=["f32"])
function("ones", only_shape, lambda shape: torch.ones(shape), dtypes=["f32"])
function("full", only_shape, lambda shape: torch.full(shape, 2.5), dtypes=["f32"])
function("arange", only_count, lambda count: torch.arange(count), dtypes=["i64"])
function("linspace", only_count, lambda count: torch.linspace(0, 1, count), dtypes=["f32"])
function("eye", only_count, lambda count: torch.eye(math.isqrt(count)), dtypes=["f32"])
