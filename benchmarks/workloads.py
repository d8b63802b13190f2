"""The models that the benchmarks train: float32, with cross-entropy over 10 classes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

CLASSES = 10
VOCABULARY = 1000


class WithLoss(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network(x), labels)


def mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], CLASSES))


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 16)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 4 * 4, CLASSES))


class Encoder(nn.Module):
    def __init__(self, width: int, depth: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True)
                for _ in range(depth)
            )
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.embedding(tokens)).mean(1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(64, 128, num_layers=2, batch_first=True)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def normalised(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            normalised(inputs, outputs, 3, stride), nn.ReLU(), normalised(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else normalised(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.path(x) + self.shortcut(x))


def pooled_head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)]


def resnet18() -> nn.Module:
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = [normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *pooled_head(512))


def depthwise() -> nn.Module:
    """The first blocks of a MobileNet."""
    layers = [normalised(3, 32, 3, 2), nn.ReLU6()]
    for inputs, outputs, stride in ((32, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2)):
        layers += [normalised(inputs, inputs, 3, stride, groups=inputs), nn.ReLU6()]
        layers += [normalised(inputs, outputs, 1), nn.ReLU6()]
    return nn.Sequential(*layers, *pooled_head(256))


@dataclass(frozen=True)
class Workload:
    network: Callable[[], nn.Module]
    sample: tuple[int, ...]
    micro_batch: int
    iterations: int
    optimizer: str
    tokens: bool = False

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return WithLoss(self.network())

    def batch(self) -> tuple[Tensor, Tensor]:
        """The inputs and labels of one call."""
        random = torch.Generator().manual_seed(1)
        shape = (self.micro_batch * self.iterations, *self.sample)
        if self.tokens:
            x = torch.randint(VOCABULARY, shape, generator=random)
        else:
            x = torch.randn(shape, generator=random)
        return x, torch.randint(CLASSES, shape[:1], generator=random)

    def make_optimizer(self, model: nn.Module, fused: bool = False) -> torch.optim.Optimizer:
        if self.optimizer == "SGD":
            return torch.optim.SGD(model.parameters(), lr=0.01, fused=fused)
        return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)


MAIN = {
    "tiny": Workload(lambda: mlp(64, 64), (64,), 8, 50, "SGD"),
    "mlp": Workload(lambda: mlp(784, 256, 128), (784,), 16, 50, "AdamW"),
    "cnn": Workload(cnn, (3, 32, 32), 8, 50, "SGD"),
    "encoder-128": Workload(lambda: Encoder(128), (64,), 4, 20, "AdamW", tokens=True),
    "encoder-512": Workload(lambda: Encoder(512), (128,), 4, 3, "AdamW", tokens=True),
}
FURTHER = {
    "lstm": Workload(Recurrent, (32, 64), 16, 20, "AdamW"),
    "resnet-18": Workload(resnet18, (3, 64, 64), 8, 3, "SGD"),
    "depthwise": Workload(depthwise, (3, 64, 64), 8, 10, "SGD"),
}
WORKLOADS = MAIN | FURTHER
