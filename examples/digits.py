"""Train a small convolutional network on handwritten digits, with Abele and with plain PyTorch.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak), so nothing
is downloaded.
"""

import copy
import os
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import poptorch

EPOCHS = 20
MICRO_BATCH = 16
UPDATES_PER_EPOCH = 84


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


def train_with_abele(model: nn.Module, data: TensorDataset) -> float:
    """Train `model`, and return the seconds that it took once compiled."""
    options = poptorch.Options().deviceIterations(UPDATES_PER_EPOCH).randomSeed(0)
    options.outputMode(poptorch.OutputMode.Sum)
    trainer = poptorch.trainingModel(model, options, torch.optim.AdamW(model.parameters()))

    print("Compiling...", flush=True)
    start = time.perf_counter()
    trainer.compile(*shuffled(data))
    print(f"Compiled in {time.perf_counter() - start:.1f} s")

    start = time.perf_counter()
    for epoch in range(1, EPOCHS + 1):
        loss = trainer(*shuffled(data)) / UPDATES_PER_EPOCH
        print(f"Epoch {epoch:2}/{EPOCHS}  loss {loss:.4f}", flush=True)
    return time.perf_counter() - start


def train_with_pytorch(model: nn.Module, data: TensorDataset) -> float:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    start = time.perf_counter()
    for _ in range(EPOCHS):
        images, labels = shuffled(data)
        for batch in zip(images.split(MICRO_BATCH), labels.split(MICRO_BATCH), strict=True):
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    backend = os.environ.setdefault("ABELE_BACKEND", "native")
    torch.manual_seed(0)
    train, test = load()
    model = Classifier()
    twin = copy.deepcopy(model)

    ours = train_with_abele(model, train)
    images, labels = test.tensors
    guesses = poptorch.inferenceModel(model.eval())(images).argmax(1)
    print(f"Test accuracy: {(guesses == labels).float().mean():.1%}")

    print("Timing the same loop in plain PyTorch...", flush=True)
    theirs = train_with_pytorch(twin, train)
    samples = EPOCHS * UPDATES_PER_EPOCH * MICRO_BATCH
    print(
        f"Training speed: Abele ({backend}) {samples / ours:,.0f} samples/s, "
        f"PyTorch {samples / theirs:,.0f} samples/s ({theirs / ours:.1f}x)"
    )


if __name__ == "__main__":
    main()
