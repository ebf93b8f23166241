"""Optimiser steps, and the other updates of parameters. PyTorch's are fused where it has that, or else `foreach`."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn, optim

from op_sweep.catalogue import Family, Step
from op_sweep.draws import Call, Draw

OPTIMIZERS = Family("optimizers")

# So high that one step changes the weights by far more than the comparison's tolerance.
LR = 0.5

Update = Callable[[], Any]


def parameters(d: Draw, shrink: float = 1) -> Call:
    """Some matrices, and then their gradients."""
    number = d.choice([1, 4, 20])
    matrices = [d.weight(d.shape(2, shrink=number * shrink), gradient=False) for _ in range(number)]
    return Call(*matrices * 2)


def add(name: str, build: Callable[[list[Tensor]], Update], changes: bool = True, **options: Any) -> None:
    def twin(inputs: list[Tensor], _: dict[str, Any]) -> Step:
        params = [value.clone() for value in inputs[: len(inputs) // 2]]
        for param, gradient in zip(params, inputs[len(params) :], strict=True):
            param.grad = gradient.clone()
        update = build(params)

        def run(*_: Tensor) -> Any:
            result = update()
            return None if changes else result

        return Step(run, updated=params if changes else ())

    OPTIMIZERS.add(name, options.pop("draw", parameters), twin, **{"dtypes": ["f32", "f64", "bf16"]} | options)


def gradients(params: list[Tensor]) -> list[Any]:
    return [param.grad for param in params]


def lion(params: list[Tensor]) -> Update:
    averages, grads = [torch.zeros_like(param) for param in params], gradients(params)

    def step() -> None:
        blends = torch._foreach_lerp(averages, grads, 0.1)
        torch._foreach_sign_(blends)
        torch._foreach_add_(params, blends, alpha=-LR)
        torch._foreach_lerp_(averages, grads, 0.01)

    return step


def lookahead(params: list[Tensor], inner: Any) -> Update:
    """Moves the slow weights at every fifth step, which the fastest batch of a large case leaves out."""
    slow, steps = [param.clone() for param in params], count(1)

    def step() -> None:
        inner.step()
        if next(steps) % 5 == 0:
            torch._foreach_lerp_(slow, params, 0.5)
            torch._foreach_copy_(params, slow)

    return step


def ema(params: list[Tensor]) -> Update:
    return partial(torch._foreach_lerp_, [param.clone() for param in params], params, 0.01)


def loss_scaler(params: list[Tensor]) -> Update:
    scaler, sgd = torch.amp.GradScaler("cpu", 1.0, growth_interval=1 << 24), optim.SGD(params, LR, fused=True)
    scaler.scale(torch.zeros(()))
    return lambda: (scaler.step(sgd), scaler.update())


def grads_are_finite(params: list[Tensor]) -> Update:
    return lambda: torch.stack([grad.sum() for grad in gradients(params)]).isfinite().all()


add("Sgd", lambda params: optim.SGD(params, LR, momentum=0.9, fused=True).step)
add("Adam", lambda params: optim.Adam(params, LR, fused=True).step)
add("AdamW", lambda params: optim.AdamW(params, LR, fused=True).step)
add("Adagrad", lambda params: optim.Adagrad(params, LR, fused=True).step)
add("RAdam", lambda params: optim.RAdam(params, LR, foreach=True).step)
add("RmsProp", lambda params: optim.RMSprop(params, LR, foreach=True).step)
add("Adadelta", lambda params: optim.Adadelta(params, LR, foreach=True).step)
add("Lion", lion)
# PyTorch's Muon always iterates in `bf16`.
add("Muon", lambda params: optim.Muon(params, LR).step, draw=partial(parameters, shrink=8), compare="moments")
add("Ranger", lambda params: lookahead(params, optim.RAdam(params, LR, foreach=True)))
add("Lookahead", lambda params: lookahead(params, optim.SGD(params, LR, momentum=0.9, fused=True)))
add("Ema", ema)
add("LossScaler", loss_scaler, dtypes=["f32"])
add("clip_grad_norm", lambda params: partial(nn.utils.clip_grad_norm_, params, 1.0, foreach=True))
add("clip_grad_value", lambda params: partial(nn.utils.clip_grad_value_, params, 0.5, foreach=True))
add("grads_are_finite", grads_are_finite, changes=False)
