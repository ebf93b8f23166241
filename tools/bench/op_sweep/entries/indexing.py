"""Gathers, scatters, embeddings and sparse products."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from op_sweep.catalogue import NUMBERS, Family
from op_sweep.draws import NORMAL, PERMUTATION, Call, Draw, Fill, Input, ids, replaced

INDEXING = Family("indexing")
function = INDEXING.function

REDUCE = ["sum", "amax", "mean", "amin", "prod"]
# Products of a few of these neither overflow nor vanish.
FACTORS: Fill = ("uniform", 0.9, 1.1)


def other_length(d: Draw, length: int) -> int:
    return max(round(length * d.choice([0.1, 0.5, 1, 2])), 2)


def selected(d: Draw) -> Call:
    shape, axis = d.shape_and_axis()
    length = other_length(d, shape[axis])
    return Call(d.tensor(replaced(shape, axis, length)), ids([shape[axis]], length), axis=axis)


def added(d: Draw) -> Call:
    shape, axis = d.shape_and_axis()
    length = other_length(d, shape[axis])
    return Call(d.tensor(replaced(shape, axis, length)), ids([shape[axis]], length), d.tensor(shape), axis=axis)


def put(d: Draw) -> Call:
    """Rows that are all different, or accumulated elements of a matrix."""
    if d.in_turn([True, False]):
        shape = d.shape()
        return Call(d.tensor(shape), d.tensor(shape), Input((shape[0],), "i64", fill=PERMUTATION), accumulate=False)
    rows, columns = d.shape(2)
    count = [rows * columns // 4]
    return Call(d.tensor([rows, columns]), d.tensor(count), ids(count, rows), ids(count, columns), accumulate=True)


def gathered(d: Draw) -> Call:
    shape, axis = d.shape_and_axis()
    return Call(d.tensor(shape), ids(replaced(shape, axis, other_length(d, shape[axis])), shape[axis]), axis=axis)


def permuted(d: Draw) -> Call:
    """No index is repeated, since PyTorch leaves open which value is then stored."""
    shape, axis = d.shape_and_axis(shrink=2)
    return Call(d.tensor(shape), Input(tuple(shape), "i64", fill=(*PERMUTATION, axis)), d.tensor(shape), axis=axis)


def scattered(d: Draw, fill: Fill = NORMAL, **settings: Any) -> Call:
    shape, axis = d.shape_and_axis(shrink=2)
    length = other_length(d, shape[axis])
    x = d.tensor(replaced(shape, axis, length), fill)
    return Call(x, ids(shape, length), d.tensor(shape, fill), axis=axis, **settings)


def reduced(d: Draw) -> Call:
    reduce = d.choice(REDUCE)
    return scattered(d, FACTORS if reduce == "prod" else NORMAL, reduce=reduce)


def rows_and_width(d: Draw) -> tuple[int, int]:
    """Many rows of a width that tables have, or of a short one."""
    width = d.between(1, 8) if d.size in ("tiny", "short", "thin") else d.choice([16, 32, 50, 64, 128, 300, 768])
    return max(d.elements() // width, 2) * d.scale, width


def messages(d: Draw) -> Call:
    edges, width = rows_and_width(d)
    nodes = max(edges // d.between(2, 30), 2)
    inputs = d.tensor([nodes, width]), ids([edges], nodes), d.tensor([edges, width])
    return Call(*inputs, reduce=d.in_turn(REDUCE[:4]))


def labels(d: Draw) -> Call:
    rows, classes = d.shape(2)
    return Call(ids([rows], classes), classes=classes)


def blocks(d: Draw) -> Call:
    count = d.choice([2, 8])
    rows, width = d.shape(2, shrink=count)
    return Call(d.tensor([rows, count * width]), ids([rows], count), blocks=count)


def lookups(d: Draw, table: bool = False, weighted: bool = False, **choices: list[str]) -> Call:
    """Bags of ids, which may be followed by the table and by a weight for each id."""
    rows, width = rows_and_width(d)
    count, bag = d.between(2, min(4 * rows, 4_000_000 // width)), d.between(1, 32)
    shape = [max(rows // bag, 1), bag]
    inputs = [ids(shape, count), *[d.weight([count, width])] * table, *[d.weight(shape)] * weighted]
    return Call(*inputs, flops=0, count=count, width=width, **{name: d.in_turn(of) for name, of in choices.items()})


def scatter_rows(x: Tensor, index: Tensor, values: Tensor, reduce: str) -> Tensor:
    return x.scatter_reduce(0, index[:, None].expand_as(values), values, reduce)


def select_block(x: Tensor, buckets: Tensor, blocks: int) -> Tensor:
    return x.unflatten(1, (blocks, -1))[torch.arange(len(x)), buckets]


def to_dense(index: Tensor, count: int, **_: Any) -> Tensor:
    return torch.zeros(len(index), count).scatter_add_(1, index, torch.ones(index.shape))


def sparse_rows(d: Draw) -> Call:
    rows, count = d.shape(2)
    return Call(ids([rows, min(count, 16)], count), count=count, sparse=d.in_turn(FORMATS))


class SparseLinear(nn.Module):
    def __init__(self, count: int, width: int, sparse: str) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(count, width)), nn.Parameter(torch.randn(width))

    def forward(self, index: Tensor) -> Tensor:
        return F.embedding_bag(index, self.weight, mode="sum") + self.bias


MODES, FORMATS = ["sum", "mean", "max"], ["padded", "csr"]

function("index_select", selected, lambda x, index, axis: x.index_select(axis, index), dtypes=NUMBERS)
function("index_add", added, lambda x, index, y, axis: x.index_add(axis, index, y), dtypes=NUMBERS)
function("index_put", put, lambda x, y, *index, accumulate: x.index_put(index, y, accumulate), dtypes=NUMBERS)
function("gather", gathered, lambda x, index, axis: x.gather(axis, index), dtypes=NUMBERS)
function("scatter", permuted, lambda x, index, y, axis: x.scatter(axis, index, y), dtypes=NUMBERS)
function("scatter_add", scattered, lambda x, index, y, axis: x.scatter_add(axis, index, y), dtypes=NUMBERS)
function("scatter_reduce", reduced, lambda x, index, y, axis, reduce: x.scatter_reduce(axis, index, y, reduce))
function("scatter_reduce/rows", messages, scatter_rows)
function("one_hot", labels, lambda index, classes: F.one_hot(index, classes), dtypes=["i64"])
function("select_block", blocks, select_block)
function("embedding", partial(lookups, table=True), lambda index, table, **_: F.embedding(index, table))
bags = partial(lookups, table=True, mode=MODES)
function("embedding_bag", bags, lambda index, table, mode, **_: F.embedding_bag(index, table, mode=mode))
products = partial(lookups, table=True, sparse=FORMATS)
function("SparseTensor::matmul", products, lambda index, table, **_: F.embedding_bag(index, table, mode="sum"))
function("SparseTensor::to_dense", sparse_rows, to_dense, dtypes=["f32"])
INDEXING.layer("Embedding", lookups, lambda count, width: nn.Embedding(count, width))
INDEXING.layer(
    "EmbeddingBag", partial(lookups, mode=MODES), lambda count, width, mode: nn.EmbeddingBag(count, width, mode=mode)
)
INDEXING.layer(
    "EmbeddingBag::forward_weighted",
    partial(lookups, weighted=True),
    lambda count, width: nn.EmbeddingBag(count, width, mode="sum"),
    lambda layer, index, weights: layer(index, per_sample_weights=weights),
)
INDEXING.layer("SparseLinear", partial(lookups, sparse=FORMATS), SparseLinear)
