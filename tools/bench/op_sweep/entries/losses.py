"""Losses, with their default settings. Each function covers the struct that it builds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from op_sweep.catalogue import Family
from op_sweep.draws import BINARY, NORMAL, POSITIVE, PROBABILITY, SIGNS, Call, Draw, Fill, ids

LOSSES = Family("losses")


def loss(name: str, struct: str, draw: Callable[[Draw], Call], twin: Callable[..., Any], **options: Any) -> None:
    LOSSES.function(name, draw, twin, covers=[struct], **options)


def elementwise(*fills: Fill, targets: tuple[int, ...] = (1,)) -> Callable[[Draw], Call]:
    """Tensors of one shape. Those at the positions `targets` get no gradient."""

    def draw(d: Draw) -> Call:
        shape = d.shape()
        return Call(*[d.tensor(shape, fill, position not in targets) for position, fill in enumerate(fills)])

    return draw


def classes(d: Draw, weighted: bool = False) -> Call:
    """Rows of logits, or an image of them."""
    shape = d.shape(4 if d.layout == "channels-last" else 2, short=1)
    weights = [d.weight(shape[1:2], POSITIVE, gradient=False)] * weighted
    return Call(d.tensor(shape), ids([shape[0], *shape[2:]], shape[1]), *weights)


def embeddings(d: Draw, count: int = 2, labels: Fill | None = None) -> Call:
    shape = d.shape(2)
    return Call(*[d.tensor(shape)] * count, *([d.weight(shape[:1], labels, gradient=False)] if labels else []))


def queries_and_keys(d: Draw) -> Call:
    rows, width = d.shape(2, shrink=4)
    rows = min(rows, 1024 * d.scale)
    return Call(*[d.tensor([rows, width])] * 2, flops=2 * rows * rows * width)


def contrastive(a: Tensor, b: Tensor, similar: Tensor) -> Tensor:
    distance = torch.linalg.vector_norm(a - b, dim=-1)
    return torch.where(similar > 0, distance, (1 - distance).relu()).square().mean() / 2


def dice(x: Tensor, target: Tensor) -> Tensor:
    axes = list(range(1, x.dim()))
    return (1 - (2 * (x * target).sum(axes) + 1) / (x.sum(axes) + target.sum(axes) + 1)).mean()


def focal(x: Tensor, target: Tensor) -> Tensor:
    entropy = F.binary_cross_entropy_with_logits(x, target, reduction="none")
    return ((0.75 - 0.5 * target) * entropy * (x.sigmoid() - target).square()).mean()


def info_nce(queries: Tensor, keys: Tensor) -> Tensor:
    return F.cross_entropy(F.normalize(queries) / 0.07 @ F.normalize(keys).T, torch.arange(len(queries)))


pair, binary = elementwise(NORMAL, NORMAL), elementwise(NORMAL, BINARY)
loss("mse_loss", "MseLoss", pair, F.mse_loss)
loss("l1_loss", "L1Loss", pair, F.l1_loss)
loss("huber_loss", "HuberLoss", pair, F.huber_loss)
loss("smooth_l1_loss", "SmoothL1Loss", pair, F.smooth_l1_loss)
loss("power_error_loss", "PowerErrorLoss", pair, lambda x, target: (x - target).abs().pow(2.5).mean())
loss("binary_cross_entropy", "BceLoss", elementwise(PROBABILITY, BINARY), F.binary_cross_entropy)
loss("binary_cross_entropy_with_logits", "BceWithLogitsLoss", binary, F.binary_cross_entropy_with_logits)
loss("focal_loss", "FocalLoss", binary, focal)
loss("dice_loss", "DiceLoss", elementwise(PROBABILITY, BINARY), dice)
loss("kl_div", "KlDivLoss", elementwise(NORMAL, PROBABILITY), partial(F.kl_div, reduction="batchmean"))
loss("poisson_nll_loss", "PoissonNllLoss", elementwise(NORMAL, POSITIVE), F.poisson_nll_loss)
loss("gaussian_nll_loss", "GaussianNllLoss", elementwise(NORMAL, NORMAL, POSITIVE), F.gaussian_nll_loss)
loss(
    "margin_ranking_loss", "MarginRankingLoss", elementwise(NORMAL, NORMAL, SIGNS, targets=(2,)), F.margin_ranking_loss
)
loss("cross_entropy", "CrossEntropyLoss", classes, F.cross_entropy)
LOSSES.function(
    "cross_entropy/smoothed", partial(classes, weighted=True), partial(F.cross_entropy, label_smoothing=0.1)
)
LOSSES.function("cross_entropy/soft", elementwise(NORMAL, PROBABILITY), F.cross_entropy)
loss("nll_loss", "NllLoss", classes, F.nll_loss)
loss("contrastive_loss", "ContrastiveLoss", partial(embeddings, labels=BINARY), contrastive)
loss("cosine_embedding_loss", "CosineEmbeddingLoss", partial(embeddings, labels=SIGNS), F.cosine_embedding_loss)
loss("triplet_margin_loss", "TripletMarginLoss", partial(embeddings, count=3), F.triplet_margin_loss)
loss("info_nce_loss", "InfoNceLoss", queries_and_keys, info_nce, product=True)
