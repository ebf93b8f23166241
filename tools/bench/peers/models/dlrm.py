"""The `dlrm` workload: a recommender with bags of embeddings and their pairwise dots (Naumov et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Batch

DENSE_FEATURES = 13


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    first, second, third = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden // 2), nn.Linear(hidden // 2, outputs)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)


class Dlrm(nn.Module):
    def __init__(self, tables: int, rows: int, width: int, bag: int, hidden: int) -> None:
        super().__init__()
        self.rows, self.bag = rows, bag
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum", sparse=True) for _ in range(tables))
        for table in self.tables.parameters():
            nn.init.normal_(table, std=0.2)
        self.bottom = mlp(DENSE_FEATURES, hidden, width).append(nn.ReLU())
        self.top = mlp(width + tables * (tables + 1) // 2, hidden, 1)
        first, second = torch.tril_indices(tables + 1, tables + 1, -1)
        self.pairs = nn.Buffer(first * (tables + 1) + second, persistent=False)

    def batch(self, n: int) -> Batch:
        ids = torch.randint(self.rows, (len(self.tables), n, self.bag))
        return {"x": torch.randn(n, DENSE_FEATURES), "ids": ids, "y": (torch.rand(n, 1) < 0.25).float()}

    def forward(self, x: Tensor, ids: Tensor, y: Tensor) -> Tensor:
        bags = look_up(self.tables, ids)
        dense = self.bottom(x)
        features = torch.stack([dense, *bags], 1)
        dots = (features @ features.mT).flatten(1).index_select(1, self.pairs)
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([dense, dots], 1)), y)


# `torch.compile` cannot make sparse gradients.
@torch.compiler.disable
def look_up(tables: nn.ModuleList, ids: Tensor) -> list[Tensor]:
    return [table(bags) for table, bags in zip(tables, ids, strict=True)]
