"""The `decode` workload, defined in PyTorch: a Llama with random bf16 weights reads one token a step.

A case is a folder with `config.json` and `model.safetensors`, as Hugging Face keeps a Llama, and `case.json`, which has
the `prompt`, the `tokens` that follow it and the `losses` of the first steps. A step reads a token through the KV cache
and gives the cross-entropy of the next. The first tokens are the model's own favourites, so that a wrong model has
higher losses.

    python decoding.py decode:layers=2 FOLDER cpu
"""

import json
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from timing import CHECKED_STEPS, PROFILED_STEPS, parse_sizes

SIZES = {"vocab": 32000, "width": 2048, "heads": 16, "kv_heads": 4, "layers": 8, "prompt": 2048, "tokens": 128}
# Random queries would spread their attention so evenly that a fault in it could not be seen in the losses.
QUERY_GAIN = 2.5


class Attention(nn.Module):
    def __init__(self, config: dict[str, Any], capacity: int) -> None:
        super().__init__()
        width, kv_heads = config["hidden_size"], config["num_key_value_heads"]
        self.head_width = width // config["num_attention_heads"]
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, kv_heads * self.head_width, bias=False)
        self.v_proj = nn.Linear(width, kv_heads * self.head_width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.keys = nn.Buffer(torch.zeros(1, kv_heads, capacity, self.head_width), persistent=False)
        self.values = nn.Buffer(torch.zeros_like(self.keys), persistent=False)

    def forward(self, x: Tensor, positions: Tensor, angles: Tensor) -> Tensor:
        def heads(layer: nn.Module) -> Tensor:
            return layer(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2)

        def rotated(part: Tensor) -> Tensor:
            (a, b), cos, sin = part.chunk(2, -1), angles.cos(), angles.sin()
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        self.keys.index_copy_(2, positions, rotated(heads(self.k_proj)))
        self.values.index_copy_(2, positions, heads(self.v_proj))
        queries, (_, kv_heads, capacity, _) = rotated(heads(self.q_proj)), self.keys.shape
        # The heads that share their keys become rows of one head, so the cache is not copied for each.
        seen = (torch.arange(capacity, device=x.device) <= positions[:, None]).repeat(queries.size(1) // kv_heads, 1)
        mixed = F.scaled_dot_product_attention(
            queries.reshape(1, kv_heads, -1, self.head_width), self.keys, self.values, seen
        )
        return self.o_proj(mixed.reshape(queries.shape).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden, bias=False)
        self.up_proj = nn.Linear(width, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], capacity: int) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["rms_norm_eps"]
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.self_attn = Attention(config, capacity)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        self.mlp = Mlp(width, config["intermediate_size"])

    def forward(self, x: Tensor, positions: Tensor, angles: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, angles)
        return x + self.mlp(self.post_attention_layernorm(x))


class Trunk(nn.Module):
    def __init__(self, config: dict[str, Any], capacity: int) -> None:
        super().__init__()
        self.theta, self.head_width = config["rope_theta"], config["hidden_size"] // config["num_attention_heads"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.layers = nn.ModuleList(Block(config, capacity) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(config["hidden_size"], config["rms_norm_eps"])
        self.length = nn.Buffer(torch.zeros((), dtype=torch.int64), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        positions = self.length + torch.arange(ids.size(1), device=ids.device)
        rates = self.theta ** -(torch.arange(0, self.head_width, 2, device=ids.device) / self.head_width)
        x, angles = self.embed_tokens(ids), positions[:, None] * rates
        for layer in self.layers:
            x = layer(x, positions, angles)
        self.length.add_(ids.size(1))
        return self.norm(x)


class Llama(nn.Module):
    """Gives the logits after the last of `[1, length]` ids, which join its cache."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.model = Trunk(config, config["max_position_embeddings"])
        self.lm_head = nn.Linear(config["hidden_size"], config["vocab_size"], bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm_head(self.model(ids)[:, -1]).float()


@torch.no_grad()
def write_case(folder: Path, description: str, device: str) -> list[float]:
    """Write the case `decode` or `decode:size=value,...`, and give its losses, from float64 on `device`."""
    sizes = SIZES | parse_sizes(description)[1]
    config = {
        "model_type": "llama",
        "vocab_size": sizes["vocab"],
        "hidden_size": sizes["width"],
        "intermediate_size": 4 * sizes["width"],
        "num_attention_heads": sizes["heads"],
        "num_key_value_heads": sizes["kv_heads"],
        "num_hidden_layers": sizes["layers"],
        "max_position_embeddings": sizes["prompt"] + sizes["tokens"],
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
    }
    torch.manual_seed(0)
    with torch.device(device):
        model = Llama(config)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            layer.weight.normal_(std=(QUERY_GAIN if name.endswith("q_proj") else 1) * layer.in_features**-0.5)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: value.cpu() for name, value in model.bfloat16().state_dict().items()}, folder / "model.safetensors"
    )

    prompt, tokens = (torch.randint(sizes["vocab"], (sizes[part],)).tolist() for part in ("prompt", "tokens"))
    model.double()(torch.tensor([prompt], device=device))
    losses = []
    for step in range(CHECKED_STEPS):
        likelihood, favourite = model(torch.tensor([[tokens[step]]], device=device))[0].log_softmax(0).max(0)
        tokens[step + 1] = int(favourite)
        losses.append(-likelihood.item())
    (folder / "case.json").write_text(json.dumps({"prompt": prompt, "tokens": tokens, "losses": losses}))
    return losses


def stepper(folder: Path, device: str, optimise: Callable[[Any], Any]) -> tuple[Callable[[], float], int]:
    """Read the prompt. Give the step, whose work goes through `optimise`, and how many times it may be timed."""
    case = json.loads((folder / "case.json").read_text())
    with torch.device(device):
        model = Llama(json.loads((folder / "config.json").read_text())).bfloat16().requires_grad_(False)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    model(torch.tensor([case["prompt"]], device=device))
    loss = optimise(lambda pair: F.cross_entropy(model(pair[:, :1]), pair[:, 1]))
    pairs = pairwise(case["tokens"])

    @torch.no_grad()
    def step() -> float:
        return loss(torch.tensor([next(pairs)], device=device)).item()

    return step, len(case["tokens"]) - 1 - CHECKED_STEPS - PROFILED_STEPS


if __name__ == "__main__":
    print(json.dumps({"losses": write_case(Path(sys.argv[2]), sys.argv[1], sys.argv[3])}))
