"""Reductions, softmax, norms, scans and sorting."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from op_sweep.catalogue import NUMBERS, Family
from op_sweep.draws import BINARY, FLOATS, NEAR_ONE, NORMAL, SORTED, Call, Draw, Fill, Input, ids
from op_sweep.entries.pointwise import masked, unary

REDUCTIONS, NORMS, SEQUENCES = Family("reductions"), Family("norms"), Family("sequences")

EPS = 1e-5
# Sorts get a quarter of the elements, since each costs tens of times as much as in a sum.
SORT = 4


def along_axis(d: Draw, fill: Fill = NORMAL, shrink: float = 1, **choices: Any) -> Call:
    """One tensor and an axis, and a value drawn from each list of `choices`."""
    shape, axis = d.shape_and_axis(shrink)
    return Call(d.tensor(shape, fill), axis=axis, **{name: d.choice(values) for name, values in choices.items()})


def over_axes(d: Draw, **choices: Any) -> Call:
    """One axis, or a third of the time several."""
    call = along_axis(d, **choices)
    axis, rank = call.settings.pop("axis"), len(call.inputs[0].shape)
    more = [d.choice(range(rank)) for _ in range(rank - 2)]
    return Call(*call.inputs, axes=sorted({axis, *d.choice([[], [], more])}), **call.settings)


def pair_along_axis(d: Draw) -> Call:
    call = along_axis(d)
    return Call(*call.inputs * 2, **call.settings)


def point_sets(d: Draw) -> Call:
    n, m, width = d.factors(8 * d.elements(), 3)
    n, m, p = n * d.scale, m * d.scale, d.in_turn([2, 1, 2, 2, 3, 2])
    return Call(d.tensor([n, width]), d.tensor([m, width]), p=p, flops=2 * n * m * width)


function = REDUCTIONS.function
for name in ("all", "any"):
    reduce = getattr(torch, name)
    function(name, unary, reduce, dtypes=["bool"])
    function(f"{name}_axis", over_axes, lambda x, axes, reduce=reduce: reduce(x, axes), dtypes=["bool"])
for name in ("mean", "std", "var"):
    reduce = getattr(torch, name)
    function(name, unary, reduce)
    function(f"{name}_axis", over_axes, lambda x, axes, reduce=reduce: reduce(x, axes))
function("sum", unary, torch.sum, dtypes=NUMBERS)
function("sum_axis", over_axes, lambda x, axes: x.sum(axes), dtypes=NUMBERS)
function("max", unary, torch.amax, dtypes=NUMBERS)
function("min", unary, torch.amin, dtypes=NUMBERS)
function("max_axis", over_axes, lambda x, axes: x.amax(axes), dtypes=NUMBERS)
function("min_axis", over_axes, lambda x, axes: x.amin(axes), dtypes=NUMBERS)
function("prod", partial(unary, fill=NEAR_ONE), torch.prod, dtypes=["f32", "f64"])
function("prod_axis", partial(along_axis, fill=NEAR_ONE), lambda x, axis: x.prod(axis))
function("logsumexp", unary, lambda x: x.logsumexp(list(range(x.dim()))))
function("logsumexp_axis", over_axes, lambda x, axes: x.logsumexp(axes))
function("std_with", over_axes, lambda x, axes: x.std(axes, correction=0))
function("var_with", over_axes, lambda x, axes: x.var(axes, correction=0))
function("norm", unary, torch.linalg.vector_norm)
function("vector_norm", partial(over_axes, p=[2, 2, 1, 3]), lambda x, axes, p: torch.linalg.vector_norm(x, p, axes))
function("cosine_similarity", pair_along_axis, lambda x, y, axis: F.cosine_similarity(x, y, axis))
function("cosine_similarity_with", pair_along_axis, lambda x, y, axis: F.cosine_similarity(x, y, axis, 1e-4))
function("cdist", point_sets, torch.cdist, dtypes=["f32", "f64"], product=True)


def last_axis_norm(d: Draw, weights: int) -> Call:
    shape = d.shape()
    return Call(d.tensor(shape), *[d.weight(shape[-1:])] * weights, width=shape[-1])


def channel_norm(d: Draw, rank: int | None = None, weights: int = 0) -> Call:
    shape = d.shape(rank or d.choice([3, 4, 4]), short=1)
    return Call(d.tensor(shape), *[d.weight(shape[1:2])] * weights, channels=shape[1])


def group_norm(d: Draw, weights: int = 0) -> Call:
    shape = d.shape(d.choice([3, 4, 4]), short=1)
    group = min(d.choice([1, 2, 4, 8, 16]), shape[1])
    shape[1] -= shape[1] % group
    return Call(d.tensor(shape), *[d.weight(shape[1:2])] * weights, channels=shape[1], groups=shape[1] // group)


function = NORMS.function
function("softmax Softmax", along_axis, lambda x, axis: x.softmax(axis))
function("log_softmax LogSoftmax", along_axis, lambda x, axis: x.log_softmax(axis))
function("normalize", along_axis, lambda x, axis: F.normalize(x, dim=axis))
function("normalize_with", along_axis, lambda x, axis: F.normalize(x, 1, axis, 1e-4))
function("layer_norm", partial(last_axis_norm, weights=2), lambda x, w, b, width: F.layer_norm(x, [width], w, b))
function("rms_norm", partial(last_axis_norm, weights=1), lambda x, w, width: F.rms_norm(x, [width], w, EPS))
function("group_norm", partial(group_norm, weights=2), lambda x, w, b, channels, groups: F.group_norm(x, groups, w, b))
affine = partial(channel_norm, weights=2)
function("instance_norm", affine, lambda x, w, b, channels: F.instance_norm(x, weight=w, bias=b))
function("batch_norm", affine, lambda x, w, b, channels: F.batch_norm(x, None, None, w, b, training=True))
NORMS.layer("LayerNorm", partial(last_axis_norm, weights=0), lambda width: nn.LayerNorm(width))
NORMS.layer("RmsNorm", partial(last_axis_norm, weights=0), lambda width: nn.RMSNorm(width, EPS))
NORMS.layer("GroupNorm", group_norm, lambda channels, groups: nn.GroupNorm(groups, channels))
NORMS.layer("BatchNorm2d/eval", partial(channel_norm, rank=4), lambda channels: nn.BatchNorm2d(channels).eval())
NORMS.layer("BatchNorm1d", lambda d: channel_norm(d, d.in_turn([2, 3])), lambda channels: nn.BatchNorm1d(channels))
for name in ("BatchNorm2d", "BatchNorm3d", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"):
    draw, kind = partial(channel_norm, rank=2 + int(name[-2])), getattr(nn, name)
    NORMS.layer(name, draw, lambda channels, kind=kind: kind(channels))


def selection(d: Draw) -> Call:
    shape, axis = d.shape_and_axis()
    return Call(d.tensor(shape), axis=axis, k=min(d.choice([1, 2, 5, 10, 50, 1000]), max(shape[axis] // 2, 1)))


def search(d: Draw) -> Call:
    """In one sorted list, or in one for each row."""
    rows, length = d.shape(2, shrink=SORT)
    sorted_shape = d.in_turn([[d.between(8, 100_000)], [rows, d.between(2, 2 * length)]])
    return Call(d.weight(sorted_shape, SORTED, False), d.tensor([rows, length], gradient=False))


def repeated(d: Draw) -> Call:
    shape = d.shape(shrink=SORT)
    distinct = d.between(2, 200 if d.dtype in ("u8", "bf16", "f16") else math.prod(shape))
    return Call(d.tensor(shape, ("integers", 0, distinct), gradient=False))


def bins(d: Draw) -> Call:
    shape = d.shape(1)
    weights = [Input(tuple(shape), d.dtype)] if d.dtype in FLOATS else []
    return Call(ids(shape, d.between(2, shape[0])), *weights)


def unique_with_counts(x: Tensor) -> Any:
    return x.unique(return_inverse=True, return_counts=True)


function = SEQUENCES.function
sorting = partial(along_axis, shrink=SORT)
function("argmax", along_axis, lambda x, axis: x.argmax(axis), dtypes=NUMBERS)
function("argmin", along_axis, lambda x, axis: x.argmin(axis), dtypes=NUMBERS)
function("max_with_indices", along_axis, lambda x, axis: x.max(axis), dtypes=NUMBERS)
function("min_with_indices", along_axis, lambda x, axis: x.min(axis), dtypes=NUMBERS)
function("cumsum", along_axis, lambda x, axis: x.cumsum(axis), dtypes=NUMBERS)
function("cumprod", partial(along_axis, fill=NEAR_ONE), lambda x, axis: x.cumprod(axis))
function("sort", sorting, lambda x, axis: x.sort(dim=axis, stable=True), dtypes=NUMBERS)
function("sort_descending", sorting, lambda x, axis: x.sort(dim=axis, descending=True, stable=True), dtypes=NUMBERS)
function("argsort", sorting, lambda x, axis: x.argsort(dim=axis, stable=True), dtypes=NUMBERS)
function(
    "argsort_descending", sorting, lambda x, axis: x.argsort(dim=axis, descending=True, stable=True), dtypes=NUMBERS
)
function("topk", selection, lambda x, axis, k: x.topk(k, axis), dtypes=NUMBERS, compare="first")
function("bottomk", selection, lambda x, axis, k: x.topk(k, axis, largest=False), dtypes=NUMBERS, compare="first")
function("median", sorting, lambda x, axis: x.median(axis).values, dtypes=NUMBERS, compare="first")
quantiles = partial(sorting, q=[0.1, 0.5, 0.99])
function("quantile", quantiles, lambda x, axis, q: x.quantile(q, axis), dtypes=["f32", "f64"], compare="first")
function("searchsorted", search, torch.searchsorted, dtypes=NUMBERS)
function("searchsorted_right", search, partial(torch.searchsorted, right=True), dtypes=NUMBERS)
function("nonzero", partial(unary, fill=BINARY), torch.nonzero, dtypes=[*NUMBERS, "bool"], compiles=False)
function(
    "nonzero_static",
    partial(unary, fill=BINARY),
    lambda x: x.nonzero_static(size=x.numel() // 2),
    dtypes=[*NUMBERS, "bool"],
)
function("masked_select", partial(masked, operands=1), torch.masked_select, dtypes=NUMBERS, compiles=False)
function("unique", repeated, torch.unique, dtypes=NUMBERS, compiles=False)
function("unique_with_counts", repeated, unique_with_counts, dtypes=NUMBERS, compiles=False)
function("bincount", bins, torch.bincount, dtypes=["i64", "f32", "f64"], compiles=False)
