"""Tensors in files of raw bytes, through which the sides get the same data and compare their results.

A *stored* tensor is the JSON that `tools/sweep/src/files.rs` defines: a contiguous array, and a view of it.
"""

import math
from functools import cache
from typing import Any

import torch

from op_sweep.draws import FLOATS, Input

Stored = dict[str, Any]

DTYPES = {
    "f32": torch.float32,
    "f64": torch.float64,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "i64": torch.int64,
    "i32": torch.int32,
    "u8": torch.uint8,
    "bool": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Inputs are cut from one list of random numbers, which is much quicker than drawing each. Its length is prime.
POOL = 4_194_301


def write(tensor: torch.Tensor, path: str) -> Stored:
    flat = tensor.detach().clone(memory_format=torch.contiguous_format) if 0 in tensor.stride() else tensor.detach()
    flat = flat.contiguous().view(-1).as_strided([tensor.numel()], [1])
    with open(path, "wb") as file:
        file.write(flat.view(torch.uint8).numpy().data)
    return {"path": path, "dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}


def read(stored: Stored) -> torch.Tensor:
    tensor = torch.empty(stored["shape"], dtype=DTYPES[stored["dtype"]])
    with open(stored["path"], "rb") as file:
        file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
    if stored.get("slice"):
        tensor = tensor[..., slice(*stored["slice"])]
    return tensor.permute(stored["permute"]) if stored.get("permute") else tensor


def size_in_bytes(shape: Any, dtype: str) -> int:
    return int(math.prod(shape) * DTYPES[dtype].itemsize)


@cache
def pool(normal: bool) -> torch.Tensor:
    """Its seed is not the one that PyTorch's side runs with, whose random results would then depend on the inputs."""
    generator = torch.Generator().manual_seed(1 + normal)
    return torch.randn(POOL, generator=generator) if normal else torch.rand(POOL, generator=generator)


def elements(spec: Input, position: int) -> torch.Tensor:
    """The elements of an input, which differ from those of the inputs at other positions."""
    kind, *bounds = spec.fill
    if kind == "normal" and spec.dtype not in FLOATS:
        kind, bounds = "integers", {"bool": [0, 2], "u8": [0, 256]}.get(spec.dtype, [-30_000, 30_000])
    count, start = math.prod(spec.shape), position * 104_729 % POOL
    x = pool(kind in ("normal", "sorted"))
    x = (x if start + count <= POOL else x.repeat((start + count) // POOL + 1))[start : start + count].view(spec.shape)
    match kind:
        case "uniform":
            x = x * (bounds[1] - bounds[0]) + bounds[0]
        case "integers":
            x = (x * (bounds[1] - bounds[0])).long().clamp_(max=bounds[1] - bounds[0] - 1) + bounds[0]
        case "signs":
            x = torch.where(x < 0.5, -1, 1)
        case "sorted":
            x = (x if spec.dtype in FLOATS else x.abs() * 40).sort(-1).values
        case "sizes":
            ends = (x.cumsum(0) / x.sum() * bounds[0]).round()
            x = ends.diff(prepend=ends.new_zeros(1))
        case "permutation":
            x = x.argsort(bounds[0] if bounds else -1)
    return x.to(DTYPES[spec.dtype])


def make(spec: Input, position: int, path: str) -> Stored:
    """Writes an input, in its layout."""
    x, rank = elements(spec, position), len(spec.shape)
    view: Stored = {"gradient": spec.gradient}
    if spec.layout == "sliced" and rank:
        # Rows of a wider array, or every other element of one.
        length = spec.shape[-1]
        start, step, width = (0, 2, 2 * length) if length % 3 == 0 else (1, 1, length + 3)
        view["slice"] = [start, start + step * length, step]
        wider = x.new_zeros([*spec.shape[:-1], width])
        wider[..., slice(*view["slice"])] = x
        x = wider
    elif spec.layout != "contiguous" and rank > 1:
        order = [0, *range(2, rank), 1] if spec.layout == "channels-last" else [*range(rank - 2), rank - 1, rank - 2]
        view["permute"] = [order.index(axis) for axis in range(rank)]
        x = x.permute(order)
    return write(x, path) | view
