"""Convolution, pooling and resampling."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from op_sweep.catalogue import Family
from op_sweep.draws import FLOATS, Call, Draw

CONVOLUTIONS, POOLS, RESAMPLING = Family("convolutions"), Family("pools"), Family("resampling")

# The most multiply-adds of a convolution for each element of its size class, which keeps the sweep to minutes.
WORK_PER_ELEMENT = 300


def image(d: Draw, dims: int, channels: int | None = None, shrink: float = 1, least: int = 4) -> list[int]:
    """`[batch, channels, ..]` with `dims` more axes, each at least `least` long."""
    few = d.size in ("tiny", "short")
    channels = channels or (d.between(1, 8) if few else d.choice([3, 16, 24, 32, 64, 128, 256]))
    pixels = max(d.elements() / shrink / channels, 1)
    batch = d.between(1, min(64, pixels / 4**dims))
    side = (pixels / batch) ** (1 / dims)
    sides = d.factors(pixels / batch, dims) if d.size == "thin" else [round(side)] * dims
    return [batch * d.scale, channels, *(max(length, least) for length in sides)]


def convolution(d: Draw, dims: int, transposed: bool = False, layer: bool = False) -> Call:
    widths = [1, 2, 3, 4, 8] if d.size == "tiny" else [16, 24, 32, 64, 128, 256]
    inputs, outputs = d.choice(widths), d.choice(widths)
    few = d.between(1, 6)
    if d.size == "short":
        inputs, outputs = d.choice([(few, outputs), (inputs, few)])
    # Dense, depthwise, or in narrow groups.
    groups = d.choice([1, 1, 1, 1, inputs, math.gcd(inputs, outputs, max(inputs // 8, 1))])
    outputs = inputs if groups == inputs > 1 else outputs
    kernel, stride = d.choice([(1, 1), (3, 1), (3, 1), (3, 2), (5, 1), (2, 2), (4, 2), (7, 2)][: 4 if dims == 3 else 8])

    per_element = outputs // groups * kernel**dims / (1 if transposed else stride**dims)
    growth = outputs / inputs * stride ** (dims if transposed else -dims)
    x = d.tensor(image(d, dims, inputs, max(per_element / WORK_PER_ELEMENT, growth, 1), least=max(kernel, 4)))
    settings = {"stride": stride, "padding": (kernel - 1) // 2, "groups": groups}
    flops = 2 * math.prod(x.shape) * per_element
    if layer:
        return Call(x, flops=flops, inputs=inputs, outputs=outputs, kernel=kernel, **settings)
    channels = [inputs, outputs // groups] if transposed else [outputs, inputs // groups]
    filters = d.weight([*channels, *[kernel] * dims], ("uniform", -0.1, 0.1))
    filters = replace(filters, layout=d.layout) if d.layout == "channels-last" else filters
    return Call(x, filters, d.weight([outputs]), flops=flops, **settings)


def build_convolution(layer: Callable[..., Any], inputs: int, outputs: int, kernel: int, **settings: int) -> Any:
    return layer(inputs, outputs, kernel, **settings)


for dims, transposed in [(1, False), (2, False), (3, False), (1, True), (2, True)]:
    draw = partial(convolution, dims=dims, transposed=transposed)
    name, layer = f"conv{'_transpose' * transposed}{dims}d", f"Conv{'Transpose' * transposed}{dims}d"
    CONVOLUTIONS.function(name, draw, getattr(F, name), product=True)
    CONVOLUTIONS.layer(layer, partial(draw, layer=True), partial(build_convolution, getattr(nn, layer)), product=True)


def windows(d: Draw, dims: int, shrink: float = 1) -> Call:
    kernel, stride, padding = d.in_turn([(2, 2, 0), (3, 2, 1), (3, 1, 1), (4, 4, 0)])
    return Call(d.tensor(image(d, dims, shrink=shrink)), kernel=kernel, stride=stride, padding=padding)


def adaptive(d: Draw, dims: int) -> Call:
    return Call(d.tensor(image(d, dims)), size=d.in_turn([1, 7, 1, 2]))


for dims in (1, 2, 3):
    for kind in ("avg", "max"):
        name, layer = f"{kind}_pool{dims}d", f"{kind.title()}Pool{dims}d"
        POOLS.function(
            f"{name} {layer}",
            partial(windows, dims=dims),
            lambda x, kernel, stride, padding, name=name: getattr(F, name)(x, kernel, stride, padding),
            dtypes=["f32", "f64"] if name == "avg_pool3d" else FLOATS,
        )
        POOLS.function(
            f"adaptive_{name} Adaptive{layer}",
            partial(adaptive, dims=dims),
            lambda x, size, name=name: getattr(F, f"adaptive_{name}")(x, size),
        )


def resized(d: Draw) -> Call:
    mode, dims = d.in_turn([("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("linear", 1), ("trilinear", 3)])
    factor = d.choice([2, 2, 4, 0.5] if mode == "nearest" else [2, 2, 1.5, 0.5])
    shape = image(d, dims, shrink=max(factor, 1) ** dims)
    return Call(d.tensor(shape), size=[int(length * factor) for length in shape[2:]], mode=mode)


def shuffled(d: Draw) -> Call:
    factor = d.in_turn([2, 3, 2, 4])
    return Call(d.tensor(image(d, 2, factor**2 * d.choice([1, 3, 16, 64]))), factor=factor)


def columns(d: Draw) -> Call:
    call = windows(d, 2, shrink=4)
    batch, channels, *sides = call.inputs[0].shape
    kernel, stride, padding = call.settings.values()
    places = math.prod((side + 2 * padding - kernel) // stride + 1 for side in sides)
    return Call(d.tensor([batch, channels * kernel**2, places]), height=sides[0], width=sides[1], **call.settings)


def fold(x: Tensor, height: int, width: int, kernel: int, **settings: Any) -> Tensor:
    return F.fold(x, (height, width), kernel, **settings)


RESAMPLING.function("interpolate Upsample", resized, F.interpolate)
RESAMPLING.function("pixel_shuffle", shuffled, lambda x, factor: F.pixel_shuffle(x, factor))
RESAMPLING.function("unfold", partial(windows, dims=2, shrink=4), lambda x, kernel, **rest: F.unfold(x, kernel, **rest))
RESAMPLING.function("fold", columns, fold)
