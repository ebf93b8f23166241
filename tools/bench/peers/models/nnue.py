"""The `nnue` workload."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Batch


class Nnue(nn.Module):
    """Two sparse views through one shared layer. An input row is 32 feature ids, padded with -1."""

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(features, hidden) * 0.05)
        self.bias = nn.Parameter(torch.full((hidden,), 0.25))
        self.out = nn.Linear(2 * hidden, 1)

    def batch(self, n: int) -> Batch:
        padding = torch.arange(32) >= torch.randint(8, 33, (n, 1))
        views = {name: torch.rand(n, len(self.table)).topk(32).indices for name in ("us", "them")}
        return {name: ids.masked_fill(padding, -1).int() for name, ids in views.items()} | {"y": torch.rand(n, 1)}

    def forward(self, us: Tensor, them: Tensor, y: Tensor) -> Tensor:
        hidden = torch.cat([self.accumulate(us), self.accumulate(them)], 1).clamp(0, 1).square()
        return F.mse_loss(self.out(hidden).sigmoid(), y)

    def accumulate(self, ids: Tensor) -> Tensor:
        # Zero weights for padding keep PyTorch on its fast kernel; `padding_idx` does not.
        present = (ids >= 0).to(self.table.dtype)
        return F.embedding_bag(ids.clamp(min=0), self.table, mode="sum", per_sample_weights=present) + self.bias
