"""The `gnn` workloads: message passing over a list of edges, to classify the nodes of one graph."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Batch

CLASSES = 16
HEADS = 4


def sum_by_target(messages: Tensor, targets: Tensor, nodes: int) -> Tensor:
    index = targets.view(-1, *[1] * (messages.ndim - 1)).expand_as(messages)
    return messages.new_zeros(nodes, *messages.shape[1:]).scatter_add_(0, index, messages)


def max_by_target(messages: Tensor, targets: Tensor, nodes: int) -> Tensor:
    """A node that gets no message has zeros."""
    index = targets[:, None].expand_as(messages)
    return messages.new_zeros(nodes, messages.size(1)).scatter_reduce_(0, index, messages, "amax", include_self=False)


def mean_by_target(messages: Tensor, targets: Tensor, nodes: int) -> Tensor:
    degrees = sum_by_target(messages.new_ones(len(targets)), targets, nodes)
    return sum_by_target(messages, targets, nodes) / degrees.clamp(min=1)[:, None]


class Sage(nn.Module):
    """A layer of GraphSAGE (Hamilton et al., 2017)."""

    def __init__(self, width: int, aggregate: Callable[[Tensor, Tensor, int], Tensor]) -> None:
        super().__init__()
        self.aggregate = aggregate
        self.neighbours = nn.Linear(width, width)
        self.root = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        return self.neighbours(self.aggregate(x.index_select(0, sources), targets, len(x))) + self.root(x)


class GraphAttention(nn.Module):
    """A layer of a graph attention network (Veličković et al., 2018)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)
        self.source_weight = nn.Parameter(torch.randn(HEADS, width // HEADS) * 0.3)
        self.target_weight = nn.Parameter(torch.randn(HEADS, width // HEADS) * 0.3)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        nodes, h = len(x), self.linear(x).unflatten(1, (HEADS, -1))
        from_source = (h * self.source_weight).sum(-1).index_select(0, sources)
        from_target = (h * self.target_weight).sum(-1).index_select(0, targets)
        scores = F.leaky_relu(from_source + from_target, 0.2)
        # The softmax over the edges into each node.
        weights = (scores - max_by_target(scores.detach(), targets, nodes).index_select(0, targets)).exp()
        weights = weights / sum_by_target(weights, targets, nodes).index_select(0, targets)
        messages = h.index_select(0, sources) * weights.unsqueeze(-1)
        return sum_by_target(messages, targets, nodes).flatten(1) + self.bias


class Gnn(nn.Module):
    def __init__(self, layer: Callable[[int], nn.Module], edges: int, width: int, layers: int) -> None:
        super().__init__()
        self.edges = edges
        self.stem = nn.Linear(width, width)
        self.layers = nn.ModuleList(layer(width) for _ in range(layers))
        self.head = nn.Linear(width, CLASSES)

    def batch(self, nodes: int) -> Batch:
        x, edges = torch.randn(nodes, self.stem.in_features), torch.randint(nodes, (2, self.edges))
        # The class depends on the neighbours, so that wrong messages or gradients show in the losses.
        return {"x": x, "edges": edges, "y": sum_by_target(x[edges[0], :CLASSES], edges[1], nodes).argmax(1)}

    def forward(self, x: Tensor, edges: Tensor, y: Tensor) -> Tensor:
        x = self.stem(x).relu()
        for layer in self.layers:
            x = layer(x, edges[0], edges[1]).relu()
        return F.cross_entropy(self.head(x), y)


MeanGnn = partial(Gnn, partial(Sage, aggregate=mean_by_target))
MaxGnn = partial(Gnn, partial(Sage, aggregate=max_by_target))
AttentionGnn = partial(Gnn, GraphAttention)
