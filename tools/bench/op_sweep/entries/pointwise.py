"""Pointwise ops, and the activation layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from op_sweep.catalogue import NUMBERS, Family
from op_sweep.draws import FLOATS, NORMAL, POSITIVE, Call, Draw, Fill, Input, replaced
from op_sweep.files import DTYPES

POINTWISE = Family("pointwise")
function = POINTWISE.function

SIGNED = (*FLOATS, "i64", "i32")
DIVISOR: Fill = ("uniform", 1, 9)


def unary(d: Draw, fill: Fill = NORMAL) -> Call:
    return Call(d.tensor(d.shape(), fill))


positive = partial(unary, fill=POSITIVE)


def broadcast(d: Draw, shape: list[int]) -> list[int]:
    """The shape itself, or one that is broadcast along one axis or along all the others."""
    axis = d.in_turn(range(len(shape)))
    return d.choice([shape, shape, replaced(shape, axis, 1), replaced([1] * len(shape), axis, shape[axis])])


def binary(d: Draw, left: Fill = NORMAL, right: Fill = NORMAL) -> Call:
    """The second operand is contiguous half of the time, so that the two layouts can differ."""
    shape = d.shape()
    return Call(d.tensor(shape, left), d.choice([d.tensor, d.weight])(broadcast(d, shape), right))


def masked(d: Draw, operands: int) -> Call:
    shape = d.shape()
    return Call(*[d.tensor(shape)] * operands, d.mask(broadcast(d, shape)))


def halves(d: Draw) -> Call:
    shape, axis = d.shape_and_axis(shrink=2)
    return Call(d.tensor(replaced(shape, axis, 2 * shape[axis])), axis=axis)


def last_halves(d: Draw) -> Call:
    shape = d.shape(shrink=2)
    return Call(d.tensor(replaced(shape, -1, 2 * shape[-1])))


def cast(d: Draw) -> Call:
    x = d.tensor(d.shape(), ("uniform", 0, 100))
    to = d.choice([dtype for dtype in (*FLOATS, *NUMBERS) if dtype != d.dtype])
    return Call(replace(x, gradient=x.gradient and to in FLOATS), to=to)


def channels(d: Draw) -> Call:
    x: Input = d.tensor(d.shape())
    return Call(x, channels=x.shape[1])


def straight_through(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: x + (forward(x) - x).detach() if x.requires_grad else forward(x)


for name in ("cos", "cosh", "erf", "exp", "expm1", "sin", "sinh", "ceil", "floor", "round", "trunc"):
    function(name, unary, getattr(torch, name))
for name in ("log", "log10", "log1p", "log2", "reciprocal", "rsqrt", "sqrt"):
    function(name, positive, getattr(torch, name))
for name in ("abs", "neg", "sign", "square"):
    function(name, unary, getattr(torch, name), dtypes=SIGNED)
function("tan", partial(unary, fill=("uniform", -1.4, 1.4)), torch.tan)
function("is_finite", unary, torch.isfinite)
function("is_inf", unary, torch.isinf)
function("is_nan", unary, torch.isnan)

for name in ("add", "sub", "mul", "maximum", "minimum", "eq", "ne", "ge", "gt", "le", "lt"):
    function(name, binary, getattr(torch, name), dtypes=NUMBERS)
for name in ("logical_and", "logical_or", "logical_xor"):
    function(name, binary, getattr(torch, name), dtypes=["bool"])
function("logical_not", unary, torch.logical_not, dtypes=["bool"])
division = partial(binary, right=DIVISOR)
function("div", division, torch.div)
function("div_floor", division, lambda x, y: x.div(y, rounding_mode="floor"), dtypes=NUMBERS, backward=False)
function("div_trunc", division, lambda x, y: x.div(y, rounding_mode="trunc"), dtypes=NUMBERS, backward=False)
function("remainder", division, torch.remainder, dtypes=NUMBERS)
function("mul/scalar", unary, lambda x: x * 3, dtypes=NUMBERS)
function("pow", partial(binary, left=POSITIVE), torch.pow)
function("pow/scalar", lambda d: Call(*positive(d).inputs, exponent=d.in_turn([2, 3, 0.5, 1.7, -1])), torch.pow)
function("lerp", binary, lambda x, y: x.lerp(y, 0.25))
function("is_close", binary, lambda x, y: x.isclose(y, 0.25, 0.125))
function("allclose", binary, lambda x, y: torch.tensor(x.allclose(y, 0.25, 100)), compiles=False)
function("masked_fill", partial(masked, operands=1), lambda x, mask: x.masked_fill(mask, 2), dtypes=NUMBERS)
function("where_cond", partial(masked, operands=2), lambda x, y, mask: torch.where(mask, x, y), dtypes=NUMBERS)
function("cast", cast, lambda x, to: x.to(DTYPES[to]), dtypes=NUMBERS)
function("clamp", unary, lambda x: x.clamp(0, 1), dtypes=NUMBERS)
function("clamp_max", unary, lambda x: x.clamp_max(1), dtypes=NUMBERS)
function("clamp_min", unary, lambda x: x.clamp_min(0), dtypes=NUMBERS)
function("clamp_straight_through", unary, straight_through(lambda x: x.clamp(0, 1)))
function("fake_quantize", unary, straight_through(lambda x: (x * 16).round() / 16))
function("pairwise_product", last_halves, lambda x: torch.mul(*x.chunk(2, -1)))

function("clipped_relu ClippedRelu", unary, lambda x: F.hardtanh(x, 0, 1))
function("squared_clipped_relu SquaredClippedRelu", unary, lambda x: F.hardtanh(x, 0, 1).square())
function("elu Elu", unary, F.elu)
function("gelu Gelu", unary, F.gelu)
function("gelu_tanh", unary, partial(F.gelu, approximate="tanh"))
function("glu Glu", halves, lambda x, axis: F.glu(x, axis))
function("hardsigmoid Hardsigmoid", unary, F.hardsigmoid)
function("hardswish Hardswish", unary, F.hardswish)
function("hardtanh Hardtanh", unary, F.hardtanh)
function("leaky_relu LeakyRelu", unary, lambda x: F.leaky_relu(x, 0.1))
function("log_sigmoid LogSigmoid", unary, F.logsigmoid)
function("mish Mish", unary, F.mish)
function("relu Relu", unary, torch.relu)
function("relu6 Relu6", unary, F.relu6)
function("sigmoid Sigmoid", unary, torch.sigmoid)
function("silu Silu", unary, F.silu)
function("softplus Softplus", unary, F.softplus)
function("softplus_with", unary, lambda x: F.softplus(x, 2, 10))
function("tanh Tanh", unary, torch.tanh)
POINTWISE.layer("PRelu", channels, lambda channels: nn.PReLU(channels))
