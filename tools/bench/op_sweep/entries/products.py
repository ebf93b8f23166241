"""Matrix products, attention, transformers and recurrent layers."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from op_sweep.catalogue import Family, Step
from op_sweep.draws import Call, Draw, Fill, Input, ids
from op_sweep.entries.indexing import select_block

PRODUCTS, TRANSFORMERS, RECURRENT = Family("products"), Family("transformers"), Family("recurrent")

SMALL: Fill = ("uniform", -0.5, 0.5)


def multiply_adds(d: Draw) -> int:
    """Thin and short products do few for each element of their factors."""
    return d.elements() * {"tiny": 4, "everyday": 100, "large": 200}.get(d.size, 4)


def sides(d: Draw) -> list[int]:
    """The rows, the inner size and the columns of a product."""
    m, k, n = d.factors(multiply_adds(d), 3, short=d.in_turn(range(3)))
    return [m * d.scale, k, n]


def matrices(d: Draw) -> Call:
    m, k, n = sides(d)
    return Call(d.tensor([m, k]), d.choice([d.tensor, d.weight])([k, n]), flops=2 * m * k * n)


def batches(d: Draw) -> Call:
    longest = 8 if d.size in ("tiny", "thin", "short") else 128
    m, k, n = (d.between(max(longest // 8, 2), longest) for _ in range(3))
    batch = max(d.elements() // (m * k + k * n + m * n), 2) * d.scale
    return Call(d.tensor([batch, m, k]), d.weight([batch, k, n]), flops=2 * batch * m * k * n)


def with_vector(d: Draw) -> Call:
    m, n = d.shape(2)
    operands = d.in_turn([([m, n], [n]), ([m], [m, n]), ([m * n], [m * n])])
    return Call(*map(d.tensor, operands), flops=2 * m * n)


def affine(d: Draw) -> Call:
    m, k, n = sides(d)
    return Call(d.tensor([m, k]), d.weight([n, k]), d.weight([n]), flops=2 * m * k * n)


def linear(d: Draw) -> Call:
    m, k, n = sides(d)
    return Call(d.tensor([m, k]), inputs=k, outputs=n, flops=2 * m * k * n)


def bucketed(d: Draw) -> Call:
    m, k, n = sides(d)
    n = max(n // 8, 1)
    return Call(d.tensor([m, k]), ids([m], 8), inputs=k, outputs=8 * n, blocks=8, flops=2 * m * k * n)


def quantized(d: Draw) -> Call:
    m, k, n = sides(d)
    k = 32 * max(k // 32, 1)
    return Call(d.tensor([m, k]), d.weight([n, k], ("signs",)), flops=2 * m * k * n)


def groups(d: Draw) -> Call:
    (m, k, n), count = sides(d), d.choice([2, 8, 32])
    sizes = Input((count,), "i64", fill=("sizes", m))
    return Call(d.tensor([m, k]), d.weight([count, k, max(n // 4, 2)]), sizes, flops=2 * m * k * max(n // 4, 2))


def grouped_matmul(x: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([rows @ matrix for rows, matrix in zip(x.split(sizes.tolist()), matrices.unbind(), strict=True)])


def contraction(d: Draw) -> Call:
    """PyTorch multiplies from left to right unless `opt_einsum` is installed, so each equation has a good order."""
    equations = [
        "bhqd,bhkd->bhqk",
        "ia,ab,jb->ij",
        "bij,bj->bi",
        "ij,ij->i",
        "abc,cd->abd",
        "ij,jk,k->i",
        "abc,acd->db",
    ]
    equation = d.in_turn(equations)
    terms = equation.split("->")[0].split(",")
    letters = sorted(set("".join(terms)))
    work = d.elements() * (1 if len(letters) <= len(terms[0]) else 8)
    lengths = dict(zip(letters, d.factors(work, len(letters)), strict=True))
    lengths[terms[0][0]] *= d.scale
    return Call(*[d.tensor([lengths[letter] for letter in term], SMALL) for term in terms], equation=equation)


class Bucketed(nn.Linear):
    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__(inputs, outputs)
        self.blocks = blocks


function, layer = partial(PRODUCTS.function, product=True), partial(PRODUCTS.layer, product=True)
function("matmul", matrices, torch.matmul)
function("matmul/batched", batches, torch.matmul)
function("matmul/vector", with_vector, torch.matmul)
function("grouped_matmul", groups, grouped_matmul)
function("linear", affine, F.linear)
function("einsum", contraction, lambda *operands, equation: torch.einsum(equation, *operands))
function("QuantizedWeight", quantized, F.linear, dtypes=["f32"], backward=False)
PRODUCTS.function("outer", lambda d: Call(*[d.tensor([length]) for length in d.shape(2)]), torch.outer)
layer("Linear", linear, lambda inputs, outputs: nn.Linear(inputs, outputs))
layer("Linear::forward_block", bucketed, Bucketed, lambda layer, x, index: select_block(layer(x), index, layer.blocks))


def attention_shape(d: Draw, shrink: float) -> list[int]:
    """Batch, heads, length and the width of a head. Thin cases have long sequences, and short ones many short ones."""
    if d.size == "tiny":
        return [d.between(1, 3) * d.scale, d.between(1, 2), d.between(2, 8), d.choice([4, 8])]
    heads, width = d.choice([1, 4, 8]), d.choice([16, 32, 64])
    tokens = max(d.elements() / shrink / heads / width, 4)
    length = {"thin": round(min(tokens, 1024)), "short": d.between(2, 8)}.get(d.size) or d.between(4, min(tokens, 256))
    batch = max(round(tokens / length), 1)
    return d.choice([[batch * d.scale, heads, length, width], [batch, heads, length * d.scale, width]])


def attention(d: Draw) -> Call:
    shape, causal = attention_shape(d, shrink=2), d.in_turn([False, True])
    return Call(*[d.tensor(shape)] * 3, causal=causal, flops=(2 if causal else 4) * math.prod(shape) * shape[2])


def decoding(d: Draw) -> Call:
    """A query, a key and a value for one token, and the keys and values that are in the cache."""
    shape = attention_shape(d, shrink=1)
    return Call(*[d.weight([*shape[:2], 1, shape[3]])] * 3, *[d.weight(shape)] * 2, flops=4 * math.prod(shape))


def cached_attention(inputs: list[Tensor], _: dict[str, Any]) -> Step:
    keys, values = (F.pad(past, (0, 0, 0, 1)) for past in inputs[3:])

    def run(query: Tensor, key: Tensor, value: Tensor, *_: Tensor) -> Tensor:
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return F.scaled_dot_product_attention(query, keys, values)

    return Step(run)


def sequences(d: Draw, count: int = 1, products: int = 4) -> Call:
    """`count` sequences, for a layer that multiplies each token by `products` square matrices."""
    batch, heads, length, width = attention_shape(d, shrink=2 * products)
    x = d.tensor([batch, length, heads * width])
    flops = 2 * math.prod(x.shape) * products * (heads * width + length / 3)
    return Call(*[x] * count, width=heads * width, heads=heads, flops=flops)


def positions(d: Draw) -> Call:
    shape = attention_shape(d, shrink=1)
    return Call(d.tensor(shape), length=shape[2], width=shape[3])


def angles(length: int, width: int) -> Tensor:
    return torch.arange(length)[:, None] / 10000 ** (torch.arange(0, width, 2).double() / width)


def sinusoidal(inputs: list[Tensor], settings: dict[str, Any]) -> Step:
    table = torch.stack([angles(**settings).sin(), angles(**settings).cos()], -1).flatten(1).to(inputs[0].dtype)
    return Step(lambda x: x + table)


def rotary(inputs: list[Tensor], settings: dict[str, Any]) -> Step:
    cos, sin = (f(angles(**settings)).to(inputs[0].dtype) for f in (torch.cos, torch.sin))

    def run(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    return Step(run)


def routed(d: Draw) -> Call:
    call = sequences(d, products=12)
    x, width = call.inputs[0], call.settings["width"]
    return Call(x, width=width, hidden=2 * width, experts=d.choice([4, 8, 16]), flops=24 * math.prod(x.shape) * width)


class MixtureOfExperts(nn.Module):
    """Each token runs its two best experts."""

    def __init__(self, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, experts, bias=False)
        shapes = {"gate_up_proj": (2 * hidden, width), "down_proj": (width, hidden)}
        self.experts = nn.ParameterDict({name: torch.randn(experts, *shapes[name]) / width**0.5 for name in shapes})

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        scores, chosen = self.gate(tokens).topk(2)
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=self.gate.out_features)
        gate, up = grouped_matmul(tokens.index_select(0, order // 2), self.experts.gate_up_proj.mT, counts).chunk(2, -1)
        outputs = grouped_matmul(F.silu(gate) * up, self.experts.down_proj.mT, counts)
        weighted = outputs * scores.softmax(-1).flatten()[order, None]
        return torch.zeros_like(tokens).index_add_(0, order // 2, weighted).view(x.shape)


def multihead(width: int, heads: int) -> nn.Module:
    return nn.MultiheadAttention(width, heads, batch_first=True)


def block(kind: Any, width: int, heads: int, **more: int) -> Any:
    return kind(width, heads, dim_feedforward=2 * width, dropout=0.0, batch_first=True, **more)


def causal_mask(x: Tensor) -> Tensor:
    return nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype)


def attend_causally(layer: nn.Module, x: Tensor) -> Any:
    return layer(x, x, x, need_weights=False, attn_mask=causal_mask(x), is_causal=True)[0]


def decode(layer: nn.Module, x: Tensor, memory: Tensor) -> Any:
    return layer(x, memory, tgt_mask=causal_mask(x), tgt_is_causal=True)


function, layer = partial(TRANSFORMERS.function, product=True), partial(TRANSFORMERS.layer, product=True)
function(
    "scaled_dot_product_attention",
    attention,
    lambda q, k, v, causal: F.scaled_dot_product_attention(q, k, v, is_causal=causal),
)
TRANSFORMERS.add("KvCache::attend", decoding, cached_attention, backward=False, product=True)
TRANSFORMERS.add("SinusoidalPositions", positions, sinusoidal)
TRANSFORMERS.add("RotaryPositions", positions, rotary)
TRANSFORMERS.layer(
    "LearnedPositions", positions, lambda length, width: nn.Embedding(length, width), lambda layer, x: x + layer.weight
)
# In 16 bits, scores tie, and the two sides may choose different experts.
layer("MixtureOfExperts", routed, MixtureOfExperts, dtypes=["f32", "f64"])
pair = partial(sequences, count=2)
layer("MultiheadAttention", sequences, multihead, lambda layer, x: layer(x, x, x, need_weights=False)[0])
layer("MultiheadAttention::forward_masked", sequences, multihead, attend_causally)
layer("MultiheadAttention::forward_cross", pair, multihead, lambda layer, x, y: layer(x, y, y, need_weights=False)[0])
layer("MultiheadAttention::weights", pair, multihead, lambda layer, x, y: layer(x, y, y, average_attn_weights=False)[1])
encoder, decoder = partial(block, nn.TransformerEncoderLayer), partial(block, nn.TransformerDecoderLayer)
layer("TransformerEncoderLayer", partial(sequences, products=8), encoder)
layer("TransformerEncoder", partial(sequences, products=16), lambda **s: nn.TransformerEncoder(encoder(**s), 2))
layer("TransformerDecoderLayer", partial(pair, products=12), decoder, decode)
layer("TransformerDecoder", partial(pair, products=24), lambda **s: nn.TransformerDecoder(decoder(**s), 2), decode)
layer(
    "Transformer",
    partial(pair, products=20),
    partial(block, nn.Transformer, num_encoder_layers=1, num_decoder_layers=1),
    lambda layer, x, source: layer(source, x, tgt_mask=causal_mask(x), tgt_is_causal=True),
)


def recurrence(d: Draw, gates: int) -> Call:
    """Thin cases have one long sequence, and short ones a narrow state."""
    hidden = d.between(2, 8) if d.size in ("tiny", "short") else d.choice([32, 50, 64, 128, 256])
    inputs, layers, bidirectional = d.between(hidden / 2, hidden), d.choice([1, 1, 2]), d.choice([False, False, True])
    tokens = max(d.elements() / 8 / hidden / layers / (1 + bidirectional), 2)
    length = round(min(tokens, 500)) if d.size == "thin" else d.between(2, min(tokens, 100))
    batch, batch_first = 1 if d.size == "thin" else max(round(tokens / length), 1), d.choice([False, True])
    length *= d.scale
    x = d.tensor([batch, length, inputs] if batch_first else [length, batch, inputs])
    flops = 2 * batch * length * gates * hidden * (inputs + hidden) * layers * (1 + bidirectional)
    settings = {"layers": layers, "bidirectional": bidirectional, "batch_first": batch_first}
    return Call(x, flops=flops, inputs=inputs, hidden=hidden, **settings)


def one_step(d: Draw, gates: int) -> Call:
    hidden = d.between(2, 8) if d.size in ("tiny", "short") else d.choice([32, 50, 64, 128, 256])
    batch = max(d.elements() // 16 // hidden, 1) * d.scale
    states = [d.weight([1, batch, hidden])] * (2 if gates == 4 else 1)
    return Call(d.tensor([batch, hidden]), *states, inputs=hidden, hidden=hidden, flops=4 * batch * gates * hidden**2)


def build_recurrent(kind: Any, inputs: int, hidden: int, layers: int = 1, **settings: bool) -> Any:
    return kind(inputs, hidden, layers, **settings)


def step_cell(cell: Any, layer: Any, x: Tensor, *states: Tensor) -> Any:
    """PyTorch's function for one step, which `nn.LSTMCell` and its kin call, on the weights of a whole layer."""
    if len(states) == 1:
        return cell(x, states[0][0], *layer.all_weights[0])
    return cell(x, [state[0] for state in states], *layer.all_weights[0])[0]


for name, kind, cell, gates in [
    ("Rnn", nn.RNN, torch.rnn_tanh_cell, 1),
    ("Gru", nn.GRU, torch.gru_cell, 3),
    ("Lstm", nn.LSTM, torch.lstm_cell, 4),
]:
    build = partial(build_recurrent, kind)
    RECURRENT.layer(name, partial(recurrence, gates=gates), build, product=True)
    RECURRENT.layer(f"{name}::step", partial(one_step, gates=gates), build, partial(step_cell, cell), product=True)
