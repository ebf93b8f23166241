"""The `moe` workload: a language model whose feed-forward layers are mixtures of experts, as in Mixtral."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Batch
from .transformers import attend

EPS = 1e-5


class Experts(nn.Module):
    def __init__(self, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(experts, 2 * hidden, width) / width**0.5)
        self.down_proj = nn.Parameter(torch.randn(experts, width, hidden) / hidden**0.5)

    # The sizes differ in every step, and `torch.compile` would have to break its graph at each of them.
    @torch.compiler.disable
    def forward(self, rows: Tensor, sizes: Tensor) -> Tensor:
        """Each expert takes the next `sizes[expert]` rows."""
        results = []
        for group, gate_up, down in zip(rows.split(sizes.tolist()), self.gate_up_proj, self.down_proj, strict=True):
            gate, up = F.linear(group, gate_up).chunk(2, -1)
            results.append(F.linear(F.silu(gate) * up, down))
        return torch.cat(results)


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.gate = nn.Linear(width, experts, bias=False)
        self.experts = Experts(width, hidden, experts)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        weights, chosen = self.gate(rows).softmax(-1).topk(self.top_k)
        weights = weights / weights.sum(-1, keepdim=True)
        order = chosen.flatten().argsort(stable=True)
        tokens, sizes = order // self.top_k, F.one_hot(chosen, self.gate.out_features).sum((0, 1))
        results = self.experts(rows.index_select(0, tokens), sizes) * weights.flatten().index_select(0, order)[:, None]
        return results.new_zeros(rows.shape).index_add_(0, tokens, results).view_as(x)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, experts: int, top_k: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.RMSNorm(width, EPS)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width, bias=False)
        self.norm2 = nn.RMSNorm(width, EPS)
        self.mixture = MixtureOfExperts(width, hidden, experts, top_k)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.proj(attend(self.qkv(self.norm1(x)), self.heads, is_causal=True))
        return x + self.mixture(self.norm2(x))


class Moe(nn.Module):
    def __init__(self, vocab: int, context: int, width: int, layers: int, **block: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, **block) for _ in range(layers)))
        self.norm = nn.RMSNorm(width, EPS)
        self.head = nn.Linear(width, vocab, bias=False)

    def batch(self, n: int) -> Batch:
        shape = (n, self.positions.num_embeddings)
        return {name: torch.randint(self.tokens.num_embeddings, shape) for name in "xy"}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(self.tokens(x) + self.positions.weight)))
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())
