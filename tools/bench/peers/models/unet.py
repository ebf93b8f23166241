"""The `unet` workload: a U-Net predicts the noise in an image, as in denoising diffusion (Ho et al., 2020)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Batch
from .transformers import attend

GROUPS = 32
HEADS = 4


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


class Attention(nn.Module):
    """Residual self-attention among the pixels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(GROUPS, width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x).flatten(2).transpose(1, 2)
        return x + self.proj(attend(self.qkv(pixels), HEADS, is_causal=False)).transpose(1, 2).reshape(x.shape)


class Block(nn.Module):
    """A residual block that is told the time step, and then attention if it has any."""

    def __init__(self, inputs: int, outputs: int, time_width: int, has_attention: bool) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(GROUPS, inputs)
        self.conv1 = conv3x3(inputs, outputs)
        self.time = nn.Linear(time_width, outputs)
        self.norm2 = nn.GroupNorm(GROUPS, outputs)
        self.conv2 = conv3x3(outputs, outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        self.attention = Attention(outputs) if has_attention else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        return self.attention(self.conv2(F.silu(self.norm2(h))) + self.shortcut(x))


class UNet(nn.Module):
    """Three resolutions, with attention at the lower two."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side, self.width = side, width
        wide, time = 2 * width, 4 * width
        self.time = nn.Sequential(nn.Linear(width, time), nn.SiLU(), nn.Linear(time, time), nn.SiLU())
        self.stem = conv3x3(3, width)
        self.down = nn.ModuleList([Block(width, width, time, False), Block(width, wide, time, True)])
        self.downsample = nn.ModuleList([conv3x3(width, width, 2), conv3x3(wide, wide, 2)])
        self.middle = nn.ModuleList([Block(wide, wide, time, True), Block(wide, wide, time, False)])
        self.upsample = nn.ModuleList([conv3x3(wide, wide), conv3x3(wide, width)])
        self.up = nn.ModuleList([Block(2 * wide, wide, time, True), Block(2 * width, width, time, False)])
        self.head = nn.Sequential(nn.GroupNorm(GROUPS, width), nn.SiLU(), conv3x3(width, 3))

    def batch(self, n: int) -> Batch:
        image, noise = torch.randn(2, n, 3, self.side, self.side)
        return {"x": 0.6 * image + 0.8 * noise, "t": torch.randint(1000, (n,)), "y": noise.clone()}

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        half = self.width // 2
        rates = (torch.arange(half, dtype=x.dtype, device=x.device) * (-math.log(10000) / half)).exp()
        angles = t[:, None] * rates
        time = self.time(torch.cat([angles.sin(), angles.cos()], 1))

        x, skips = self.stem(x), []
        for block, downsample in zip(self.down, self.downsample, strict=True):
            skips.append(block(x, time))
            x = downsample(skips[-1])
        for block in self.middle:
            x = block(x, time)
        for block, upsample in zip(self.up, self.upsample, strict=True):
            x = block(torch.cat([upsample(F.interpolate(x, scale_factor=2)), skips.pop()], 1), time)
        return F.mse_loss(self.head(x), y)
