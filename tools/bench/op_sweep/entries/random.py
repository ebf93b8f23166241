"""Random tensors, dropout, distributions and sampling. PyTorch's distributions do not validate their arguments here."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, distributions

from op_sweep.catalogue import Family
from op_sweep.draws import BINARY, NORMAL, POSITIVE, PROBABILITY, Call, Draw, ids
from op_sweep.entries.losses import elementwise
from op_sweep.entries.pointwise import unary
from op_sweep.entries.shapes import only_count, only_shape

RANDOM = Family("random")
function, sampled = RANDOM.function, partial(RANDOM.function, compare="moments")

normal = partial(distributions.Normal, validate_args=False)
bernoulli = partial(distributions.Bernoulli, None, validate_args=False)
categorical = partial(distributions.Categorical, None, validate_args=False)


def weights(d: Draw) -> Call:
    shape = d.shape(2)
    count, replacement = min(d.choice([1, 1, 8]), shape[1]), d.in_turn([True, False])
    return Call(d.tensor(shape, PROBABILITY, gradient=False), count=count, replacement=replacement)


def with_classes(d: Draw) -> Call:
    shape = d.shape()
    return Call(d.tensor(shape), ids(shape[:-1], shape[-1]))


def logits(d: Draw) -> Call:
    shape = d.shape(2, shrink=4)
    return Call(d.tensor(shape, gradient=False), k=min(50, shape[1] // 2))


def with_history(d: Draw) -> Call:
    rows, tokens = d.shape(2)
    return Call(d.tensor([rows, tokens], gradient=False), ids([rows, min(tokens, 100)], tokens))


def sample_top_k(x: Tensor, k: int) -> Tensor:
    top, tokens = x.topk(k)
    return tokens.gather(1, top.softmax(1).multinomial(1))[:, 0]


def sample_top_p(x: Tensor, k: int) -> Tensor:
    probabilities, tokens = x.softmax(1).sort(descending=True)
    kept = probabilities * (probabilities.cumsum(1) - probabilities < 0.9)
    return tokens.gather(1, kept.multinomial(1))[:, 0]


def penalize(x: Tensor, history: Tensor) -> Tensor:
    seen = x.gather(1, history)
    return x.scatter(1, history, torch.where(seen < 0, seen * 1.5, seen / 1.5))


sampled("rand", only_shape, lambda shape: torch.rand(shape), dtypes=["f32"])
sampled("randn", only_shape, lambda shape: torch.randn(shape), dtypes=["f32"])
sampled("uniform", only_shape, lambda shape: torch.empty(shape).uniform_(-1, 2), dtypes=["f32"])
sampled("randint", only_shape, lambda shape: torch.randint(1000, shape), dtypes=["i64"])
sampled("randperm", only_count, lambda count: torch.randperm(count), dtypes=["i64"])
sampled("rand_like", unary, torch.rand_like, backward=False)
sampled("randn_like", unary, torch.randn_like, backward=False)
sampled("bernoulli", partial(unary, fill=PROBABILITY), torch.bernoulli, backward=False)
sampled("multinomial", weights, lambda x, count, replacement: x.multinomial(count, replacement))
sampled("dropout Dropout", unary, partial(F.dropout, p=0.1))


def of_rank(d: Draw, rank: int) -> Call:
    return Call(d.tensor(d.shape(rank)))


for dims in (1, 2, 3):
    # Whole channels are dropped, and there may be few of them.
    twin = partial(getattr(F, f"dropout{dims}d"), p=0.1)
    function(f"Dropout{dims}d", partial(of_rank, rank=dims + 2), twin, compare="shapes")

gaussian, two = elementwise(NORMAL, POSITIVE, targets=()), elementwise(NORMAL, NORMAL, targets=())
sampled("Normal::sample", gaussian, lambda mean, std: normal(mean, std).sample(), backward=False)
sampled("Normal::rsample", gaussian, lambda mean, std: normal(mean, std).rsample())
function("Normal::entropy", gaussian, lambda mean, std: normal(mean, std).entropy())
function(
    "Normal::log_prob",
    elementwise(NORMAL, POSITIVE, NORMAL, targets=(2,)),
    lambda mean, std, x: normal(mean, std).log_prob(x),
)
function(
    "Normal::kl",
    elementwise(NORMAL, POSITIVE, NORMAL, POSITIVE, targets=()),
    lambda *xs: distributions.kl_divergence(normal(*xs[:2]), normal(*xs[2:])),
)
for name, make in [("Bernoulli", bernoulli), ("Categorical", categorical)]:
    sampled(f"{name}::sample", unary, lambda x, make=make: make(x).sample(), backward=False)
    function(f"{name}::probs", unary, lambda x, make=make: make(x).probs)
    function(f"{name}::entropy", unary, lambda x, make=make: make(x).entropy())
    function(f"{name}::kl", two, lambda x, y, make=make: distributions.kl_divergence(make(x), make(y)))
function("Bernoulli::log_prob", elementwise(NORMAL, BINARY), lambda x, y: bernoulli(x).log_prob(y))
function("Categorical::log_prob", with_classes, lambda x, classes: categorical(x).log_prob(classes))
function("Categorical::logits", unary, lambda x: categorical(x).logits)
function("Categorical::mode", unary, lambda x: categorical(x).mode, dtypes=["f32", "f64"], backward=False)
sampled("Sampler::sample", logits, sample_top_k)
sampled("Sampler::sample/top_p", logits, sample_top_p)
function("Sampler::penalize", with_history, penalize)
