"""The `gpt`, `vit` and `text` workloads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Batch


def attend(qkv: Tensor, heads: int, is_causal: bool) -> Tensor:
    """Self-attention, from `[batch, length, 3 * width]` to `[batch, length, width]`."""
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(1, 2).flatten(2)


class Block(nn.Module):
    """A pre-norm block. A decoder's has causal attention and GPT-2's approximation of GELU."""

    def __init__(self, width: int, heads: int, is_decoder: bool) -> None:
        super().__init__()
        self.heads, self.is_decoder = heads, is_decoder
        self.ln1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.ln2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.proj(attend(self.qkv(self.ln1(x)), self.heads, self.is_decoder))
        return x + self.down(F.gelu(self.up(self.ln2(x)), approximate="tanh" if self.is_decoder else "none"))


class Gpt(nn.Module):
    def __init__(self, vocab: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, is_decoder=True) for _ in range(layers)))
        self.ln = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)

    def batch(self, n: int) -> Batch:
        shape = (n, self.positions.num_embeddings)
        return {name: torch.randint(self.tokens.num_embeddings, shape) for name in "xy"}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        logits = self.head(self.ln(self.blocks(self.tokens(x) + self.positions.weight)))
        return F.cross_entropy(logits.flatten(0, 1), y.flatten())


class Vit(nn.Module):
    """A vision transformer with a class token."""

    def __init__(self, side: int, patch: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.side = side
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.class_token = nn.Parameter(torch.randn(1, 1, width) * 0.02)
        self.positions = nn.Parameter(torch.randn((side // patch) ** 2 + 1, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width, heads, is_decoder=False) for _ in range(layers)))
        self.ln = nn.LayerNorm(width)
        self.head = nn.Linear(width, 10)

    def batch(self, n: int) -> Batch:
        return {"x": torch.randn(n, 3, self.side, self.side), "y": torch.randint(10, (n,))}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        patches = self.patches(x).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(len(x), -1, -1), patches], 1) + self.positions
        return F.cross_entropy(self.head(self.ln(self.blocks(tokens)[:, 0])), y)


class Text(nn.Module):
    """Classifies texts by the mean of their encoded tokens. A batch is padded with token 0 to its longest text."""

    def __init__(self, vocab: int, shortest: int, longest: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.shortest = shortest
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(longest, width)
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, 10)

    def batch(self, n: int) -> Batch:
        length = int(torch.randint(self.shortest, self.positions.num_embeddings + 1, ()))
        lengths = torch.randint((length + 1) // 2, length + 1, (n, 1))
        lengths[0] = length
        ids = torch.randint(1, self.tokens.num_embeddings, (n, length))
        return {"x": ids.masked_fill(torch.arange(length) >= lengths, 0), "y": torch.randint(10, (n,))}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        padding = x == 0
        encoded = self.encoder(self.tokens(x) + self.positions.weight[: x.size(1)], src_key_padding_mask=padding)
        present = (~padding).to(encoded.dtype).unsqueeze(-1)
        return F.cross_entropy(self.head((encoded * present).sum(1) / present.sum(1)), y)
