"""The `mobilenet` workload: MobileNetV3-Small (Howard et al., 2019), without dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Batch

# For each block: its filter's size, its hidden and output channels, its stride, the channels that
# squeeze-and-excitation squeezes to (0 for none), and its activation.
BLOCKS = [
    (3, 16, 16, 2, 8, nn.ReLU),
    (3, 72, 24, 2, 0, nn.ReLU),
    (3, 88, 24, 1, 0, nn.ReLU),
    (5, 96, 40, 2, 24, nn.Hardswish),
    (5, 240, 40, 1, 64, nn.Hardswish),
    (5, 240, 40, 1, 64, nn.Hardswish),
    (5, 120, 48, 1, 32, nn.Hardswish),
    (5, 144, 48, 1, 40, nn.Hardswish),
    (5, 288, 96, 2, 72, nn.Hardswish),
    (5, 576, 96, 1, 144, nn.Hardswish),
    (5, 576, 96, 1, 144, nn.Hardswish),
]


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, squeezed: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(channels, squeezed, 1)
        self.fc2 = nn.Conv2d(squeezed, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.fc2(self.fc1(F.adaptive_avg_pool2d(x, 1)).relu()))


class InvertedResidual(nn.Module):
    def __init__(
        self, inputs: int, size: int, hidden: int, outputs: int, stride: int, squeezed: int, activation: type[nn.Module]
    ) -> None:
        super().__init__()
        self.is_residual = stride == 1 and inputs == outputs
        self.layers = nn.Sequential()
        if hidden != inputs:
            self.layers.append(conv_norm(inputs, hidden, 1).append(activation(inplace=True)))
        self.layers.append(conv_norm(hidden, hidden, size, stride, groups=hidden).append(activation(inplace=True)))
        if squeezed:
            self.layers.append(SqueezeExcite(hidden, squeezed))
        self.layers.append(conv_norm(hidden, outputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x) if self.is_residual else self.layers(x)


class MobileNet(nn.Module):
    def __init__(self, side: int, classes: int) -> None:
        super().__init__()
        self.side, self.classes = side, classes
        self.features = nn.Sequential(conv_norm(3, 16, 3, 2).append(nn.Hardswish(inplace=True)))
        inputs = 16
        for size, hidden, outputs, stride, squeezed, activation in BLOCKS:
            self.features.append(InvertedResidual(inputs, size, hidden, outputs, stride, squeezed, activation))
            inputs = outputs
        self.features.append(conv_norm(inputs, 576, 1).append(nn.Hardswish(inplace=True)))
        self.head = nn.Sequential(nn.Linear(576, 1024), nn.Hardswish(), nn.Linear(1024, classes))

    def batch(self, n: int) -> Batch:
        return {"x": torch.randn(n, 3, self.side, self.side), "y": torch.randint(self.classes, (n,))}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.head(F.adaptive_avg_pool2d(self.features(x), 1).flatten(1)), y)
