"""The `tiny`, `mlp`, `cnn`, `resnet` and `lstm` workloads."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Batch


class Tiny(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, hidden)
        self.fc2 = nn.Linear(hidden, hidden)
        self.fc3 = nn.Linear(hidden, outputs)

    def batch(self, n: int) -> Batch:
        return {"x": torch.randn(n, self.fc1.in_features), "y": torch.randn(n, self.fc3.out_features)}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.fc3(self.fc2(self.fc1(x).tanh()).tanh()), y)


class Mlp(Tiny):
    def batch(self, n: int) -> Batch:
        return {"x": torch.randn(n, self.fc1.in_features), "y": torch.randint(self.fc3.out_features, (n,))}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.fc3(self.fc2(self.fc1(x).relu()).relu()), y)


class Cnn(nn.Module):
    def __init__(self, side: int, width: int, hidden: int) -> None:
        super().__init__()
        self.side = side
        self.conv1 = nn.Conv2d(1, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, 2 * width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(2 * width)
        self.fc1 = nn.Linear(2 * width * (side // 4) ** 2, hidden)
        self.fc2 = nn.Linear(hidden, 10)

    def batch(self, n: int) -> Batch:
        return {"x": torch.randn(n, 1, self.side, self.side), "y": torch.randint(10, (n,))}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu(), 2)
        x = F.max_pool2d(self.bn2(self.conv2(x)).relu(), 2)
        return F.cross_entropy(self.fc2(self.fc1(x.flatten(1)).relu()), y)


class ResBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet(nn.Module):
    """ResNet-18 for small images: a 3x3 stem and no stem pooling."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.conv1 = nn.Conv2d(3, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        widths = [width * k for k in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
        self.blocks = nn.Sequential(*(ResBlock(a, b, b // a) for a, b in pairwise(widths)))
        self.fc = nn.Linear(widths[-1], 10)

    def batch(self, n: int) -> Batch:
        return {"x": torch.randn(n, 3, self.side, self.side), "y": torch.randint(10, (n,))}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.fc(self.blocks(self.bn1(self.conv1(x)).relu()).mean((2, 3))), y)


class Lstm(nn.Module):
    def __init__(self, vocab: int, context: int, width: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocab, width)
        self.lstm = nn.LSTM(width, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden, vocab)

    def batch(self, n: int) -> Batch:
        return {name: torch.randint(self.tokens.num_embeddings, (n, self.context)) for name in "xy"}

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.lstm(self.tokens(x))[0]).flatten(0, 1), y.flatten())
