"""The `pinn` workloads: a physics-informed network solves Poisson's equation, with zeros round the unit square."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Batch


class Pinn(nn.Module):
    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.net = nn.Sequential()
        for inputs in [2] + [hidden] * (layers - 1):
            self.net.extend([nn.Linear(inputs, hidden), nn.Tanh()])
        self.net.append(nn.Linear(hidden, 1))
        for weight in (weight for weight in self.parameters() if weight.ndim == 2):
            nn.init.xavier_normal_(weight, gain=nn.init.calculate_gain("tanh"))

    def batch(self, n: int) -> Batch:
        x, boundary = torch.rand(n, 2), torch.rand(n // 8 + 2, 2)
        boundary[0::2, 0].round_()
        boundary[1::2, 1].round_()
        return {"x": x, "boundary": boundary, "y": (torch.pi * x).sin().prod(1)}

    def forward(self, x: Tensor, boundary: Tensor, y: Tensor) -> Tensor:
        # `torch.compile` cannot differentiate through `autograd.grad`, but it can through `torch.func`.
        gradient = torch.func.grad(lambda points: self.net(points).sum())
        differentiate_again = torch.func.vjp(gradient, x)[1]
        axes = torch.eye(2, dtype=x.dtype, device=x.device)
        u_xx, u_yy = (differentiate_again(axes[axis].expand_as(x))[0][:, axis] for axis in range(2))
        return F.mse_loss(u_xx + u_yy, y) + self.net(boundary).square().mean()
