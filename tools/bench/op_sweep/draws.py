"""Drawing the sizes, axes, layouts and dtypes of a case from a seed."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

FLOATS = ("f32", "f64", "bf16", "f16")
INTEGERS = ("i64", "i32", "u8")
LAYOUTS = ("contiguous", "channels-last", "transposed", "sliced")

# The least and the most elements of a case's main tensor. `thin` has one long axis, and `short` one of 2 to 8.
SIZES = {
    "tiny": (16, 1_000),
    "everyday": (20_000, 500_000),
    "large": (1_000_000, 4_000_000),
    "thin": (50_000, 1_000_000),
    "short": (50_000, 1_000_000),
}

# How elements are drawn: a distribution, and its bounds if it has any.
Fill = tuple[Any, ...]
NORMAL: Fill = ("normal",)
POSITIVE: Fill = ("uniform", 0.5, 2.0)
PROBABILITY: Fill = ("uniform", 0.05, 0.95)
NEAR_ONE: Fill = ("uniform", 0.999, 1.001)
BINARY: Fill = ("integers", 0, 2)
SIGNS: Fill = ("signs",)
SORTED: Fill = ("sorted",)
PERMUTATION: Fill = ("permutation",)


@dataclass(frozen=True)
class Input:
    """A tensor that is yet to be made."""

    shape: tuple[int, ...]
    dtype: str
    layout: str = "contiguous"
    fill: Fill = NORMAL
    gradient: bool = False


class Call:
    """The arguments of one call, and the floating-point operations of its forward pass if it is a product."""

    def __init__(self, *tensors: Input, flops: float = 0, **settings: Any) -> None:
        self.inputs, self.flops, self.settings = tensors, flops, settings


@dataclass
class Draw:
    """The choices of one case. What it draws does not depend on `scale`, which only lengthens some axes."""

    rng: random.Random
    size: str
    dtype: str
    layout: str
    # Consecutive draws of an op have consecutive turns, and so take each axis and each mode in turn.
    turn: int
    scale: int = 1

    def choice(self, choices: Sequence[T]) -> T:
        return choices[int(self.rng.random() * len(choices))]

    def in_turn(self, choices: Sequence[T]) -> T:
        return choices[self.turn % len(choices)]

    def between(self, low: float, high: float) -> int:
        """A number whose logarithm is uniform."""
        return round(low * (max(high, low) / low) ** self.rng.random())

    def elements(self) -> int:
        return self.between(*SIZES[self.size])

    def factors(self, product: float, count: int, short: int = -1) -> list[int]:
        """Lengths of at least 2 with about this product. Half of the time they are round numbers."""
        lengths = [0] * count
        if self.size == "thin":
            long = self.choice(range(count))
            lengths = [0 if axis == long else self.between(2, 64 ** (1 / max(count - 1, 2))) for axis in range(count)]
        elif self.size == "short" and count > 1:
            lengths[self.choice([short, -1])] = self.between(2, 8)
        left = max(product / math.prod(length for length in lengths if length), 1)
        shares = [0 if length else 0.5 + self.rng.random() for length in lengths]
        rounded = self.choice([False, True])
        for axis, share in enumerate(shares):
            if share:
                length = max(round(left ** (share / sum(shares))), 2)
                lengths[axis] = 2 ** round(math.log2(length)) if rounded else length
        return lengths

    def shape(self, rank: int | None = None, short: int = -1, shrink: float = 1) -> list[int]:
        """The shape of the main tensor. Ops that do much for each element `shrink` it by a factor."""
        shape = self.factors(self.elements() / shrink, rank or self.rank(), short)
        shape[self.choice(range(len(shape)))] *= self.scale
        return shape

    def rank(self) -> int:
        return 4 if self.layout == "channels-last" else self.choice([2, 2, 3, 4])

    def shape_and_axis(self, shrink: float = 1) -> tuple[list[int], int]:
        rank = self.rank()
        axis = self.in_turn(range(rank))
        return self.shape(rank, axis, shrink), axis

    def tensor(self, shape: Sequence[int], fill: Fill = NORMAL, gradient: bool = True) -> Input:
        """A tensor with the case's dtype and layout."""
        return Input(tuple(shape), self.dtype, self.layout, fill, gradient and self.dtype in FLOATS)

    def weight(self, shape: Sequence[int], fill: Fill = NORMAL, gradient: bool = True) -> Input:
        """A contiguous tensor with the case's dtype."""
        return Input(tuple(shape), self.dtype, "contiguous", fill, gradient and self.dtype in FLOATS)

    def mask(self, shape: Sequence[int]) -> Input:
        return Input(tuple(shape), "bool", self.layout, BINARY)


def ids(shape: Sequence[int], limit: int) -> Input:
    """Indices below `limit`."""
    return Input(tuple(shape), "i64", fill=("integers", 0, limit))


def replaced(shape: Sequence[int], axis: int, length: int) -> list[int]:
    lengths = list(shape)
    lengths[axis] = length
    return lengths
