"""Train a small convolutional network on handwritten digits, in three ways.

They are plain PyTorch, the same step under `abele.compile`, and a PopTorch program.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak), so nothing
is downloaded.
"""

import os
import time
from collections.abc import Callable
from functools import partial

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import abele
import poptorch

EPOCHS = 20
MICRO_BATCH = 16
UPDATES_PER_EPOCH = 84

Epoch = Callable[[Tensor, Tensor], float]


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * 4 * 4, 64),
            nn.ReLU(),
            nn.Dropout(0.2),
            nn.Linear(64, 10),
        )

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        scores = self.layers(images)
        return scores if labels is None else nn.functional.cross_entropy(scores, labels)


def load() -> tuple[TensorDataset, TensorDataset]:
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    everything = TensorDataset(images, torch.tensor(digits.target))
    parts = train_test_split(range(len(images)), random_state=0, stratify=digits.target)
    train, test = (TensorDataset(*everything[part]) for part in parts)
    return train, test


def shuffled(data: TensorDataset) -> tuple[Tensor, ...]:
    """One epoch, as one batch."""
    return data[torch.randperm(len(data))[: MICRO_BATCH * UPDATES_PER_EPOCH]]


def with_pytorch(model: nn.Module, compiled: bool) -> Epoch:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(images: Tensor, labels: Tensor) -> float:
        optimizer.zero_grad()
        loss = model(images, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    if compiled:
        step = abele.compile(step, strict=True)

    def epoch(images: Tensor, labels: Tensor) -> float:
        return sum(map(step, images.split(MICRO_BATCH), labels.split(MICRO_BATCH)))

    return epoch


def with_poptorch(model: nn.Module) -> Epoch:
    options = poptorch.Options().deviceIterations(UPDATES_PER_EPOCH).randomSeed(0)
    options.outputMode(poptorch.OutputMode.Sum)
    return poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters()))


def train(epoch: Epoch, data: TensorDataset) -> float:
    """Return the samples per second after the first epoch, which includes any compiling."""
    start = time.perf_counter()
    first = epoch(*shuffled(data)) / UPDATES_PER_EPOCH
    print(f"  Epoch 1: loss {first:.4f}, in {time.perf_counter() - start:.1f} s", flush=True)

    start = time.perf_counter()
    for _ in range(EPOCHS - 1):
        last = epoch(*shuffled(data)) / UPDATES_PER_EPOCH
    seconds = time.perf_counter() - start
    print(f"  Epochs 2 to {EPOCHS}: loss {last:.4f}, in {seconds:.1f} s")
    return (EPOCHS - 1) * UPDATES_PER_EPOCH * MICRO_BATCH / seconds


def main() -> None:
    backend = os.environ.setdefault("ABELE_BACKEND", "native")
    train_set, test_set = load()
    images, labels = test_set.tensors
    ways = {
        "PyTorch": partial(with_pytorch, compiled=False),
        "abele.compile": partial(with_pytorch, compiled=True),
        "poptorch": with_poptorch,
    }
    speeds = {}
    for name, prepare in ways.items():
        print(name if name == "PyTorch" else f"{name} (the first epoch compiles)", flush=True)
        torch.manual_seed(0)
        model = Classifier()
        speeds[name] = train(prepare(model), train_set)
        guesses = model.eval()(images).argmax(1)
        print(f"  Test accuracy: {(guesses == labels).float().mean():.1%}")

    print(f"\nTraining speed after the first epoch, with Abele's {backend} backend")
    for name, speed in speeds.items():
        print(f"  {name:14}{speed:9,.0f} samples/s {speed / speeds['PyTorch']:5.1f}x")


if __name__ == "__main__":
    main()
