"""Checks that the two sides computed the same, so that a twin which does other work is caught."""

import math
from collections.abc import Callable

import torch

from op_sweep import files

# The largest relative error, in the Euclidean norm. These only tell one op from another.
TOLERANCES = {"f64": 1e-6, "f32": 1e-3, "f16": 1e-2, "bf16": 4e-2}
# A long result is compared at about this many evenly spaced places.
SAMPLES = 100_000


def sample(stored: files.Stored) -> torch.Tensor:
    flat = files.read(stored).view(-1)
    return flat[:: flat.numel() // SAMPLES | 1].double().nan_to_num(1e30, 1e30, -1e30)


def error(x: torch.Tensor, reference: torch.Tensor) -> float:
    return float((x - reference).norm() / reference.norm().clamp(min=1e-30))


def moments_agree(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether the mean magnitudes are within six standard errors, or 2%. Few draws say nothing."""
    if x.numel() < 1000:
        return True
    x, y = x.abs(), y.abs()
    spread = float(x.std() + y.std()) / math.sqrt(x.numel())
    return abs(float(x.mean() - y.mean())) <= 6 * spread + 0.02 * float(y.mean())


def disagreement(
    ours: list[files.Stored], theirs: list[files.Stored], how: str, dtype: str, exact: Callable[[], list[files.Stored]]
) -> str | None:
    """How the results differ, if they do. `exact` gives PyTorch's results in `f64`.

    A result that cancels or ties has a large error on both sides. So it passes if it is about as near to the exact one
    as PyTorch's is.
    """
    if len(ours) != len(theirs):
        return f"{len(ours)} results, and PyTorch has {len(theirs)}"
    for position, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        if mine["shape"] != other["shape"]:
            return f"result {position} has the shape {mine['shape']}, and PyTorch's {other['shape']}"
        if how == "shapes" or (how == "first" and position > 0):
            continue
        x, y = sample(mine), sample(other)
        if how == "moments":
            if not moments_agree(x, y):
                return f"result {position} has another distribution than PyTorch's"
            continue
        tolerance = max(TOLERANCES.get(name, 1e-6) for name in (dtype, other["dtype"]))
        if error(x, y) > tolerance:
            reference = sample(exact()[position])
            if error(x, reference) > tolerance + 8 * error(y, reference):
                return f"result {position} differs from PyTorch's by {error(x, y):.2g}"
    return None
