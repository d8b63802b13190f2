"""Train a CIFAR-10 classifier with octave convolutions.

An octave convolution keeps a share `alpha` of its channels at half the resolution, which saves
memory and arithmetic. See Chen et al. 2019, "Drop an Octave" (arXiv:1904.05049).

    python octconv_example.py --conv-mode octave --epochs 10
    python octconv_example.py --conv-mode octave --profile-dir profiles
"""

import argparse
import hashlib
import shutil
import sys
import tarfile
import tempfile
import time
import urllib.request
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import poptorch

CONV_MODES = ("vanilla", "octave", "multi-octave")

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
FOLDER = "cifar-10-batches-bin"
TRAIN_FILES = [f"data_batch_{number}.bin" for number in range(1, 6)]
TEST_FILES = ["test_batch.bin"]
IMAGE = (3, 32, 32)
CLASSES = 10

Features = tuple[Tensor, ...]
"""The high-frequency maps, then the low-frequency ones if there are any."""


def split(channels: int, alpha: float) -> list[int]:
    """The numbers of high-frequency and, if there are any, of low-frequency channels."""
    low = int(channels * alpha)
    if not 0 <= low < channels:
        raise ValueError(f"alpha must be at least 0 and less than 1, but it is {alpha}.")
    return [channels - low, low] if low else [channels]


class OctConv(nn.Module):
    """A 3x3 convolution from each frequency to each. `alphas` are the input's and the output's."""

    def __init__(
        self, in_channels: int, out_channels: int, alphas: tuple[float, float], use_multi: bool
    ):
        super().__init__()
        self.use_multi = use_multi
        self.paths = nn.ModuleDict(
            (f"{source}_to_{target}", nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
            for source, inputs in zip(("high", "low"), split(in_channels, alphas[0]), strict=False)
            for target, outputs in zip(
                ("high", "low"), split(out_channels, alphas[1]), strict=False
            )
        )

    def forward(self, high: Tensor, low: Tensor | None = None) -> Features:
        sources = {"high_to_high": high, "low_to_high": low, "low_to_low": low}
        if "high_to_low" in self.paths:
            sources["high_to_low"] = functional.avg_pool2d(high, 2)
        with poptorch.MultiConv() if self.use_multi else nullcontext():
            y = {name: conv(sources[name]) for name, conv in self.paths.items()}
        high = y["high_to_high"]
        if "low_to_high" in y:
            high = high + functional.interpolate(y["low_to_high"], scale_factor=2)
        if "high_to_low" not in y:
            return (high,)
        return high, y["high_to_low"] + y["low_to_low"] if "low_to_low" in y else y["high_to_low"]


class OctConvBlock(nn.Module):
    """An octave convolution, then batch normalisation, ReLU and pooling of each frequency.

    With both alphas zero it is an ordinary convolutional block.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        alphas: tuple[float, float],
        use_multi: bool = False,
    ):
        super().__init__()
        self.conv = OctConv(in_channels, out_channels, alphas, use_multi)
        self.norms = nn.ModuleList(map(nn.BatchNorm2d, split(out_channels, alphas[1])))

    def forward(self, *features: Tensor) -> Features:
        return tuple(
            functional.max_pool2d(norm(x).relu(), 2)
            for norm, x in zip(self.norms, self.conv(*features), strict=True)
        )


class ClassificationModel(nn.Module):
    """Three blocks and a linear layer. Given labels, it returns the loss beside the logits."""

    def __init__(self, conv_mode: str = "octave", alpha: float = 0.5, width: int = 32):
        super().__init__()
        if conv_mode not in CONV_MODES:
            raise ValueError(f"conv_mode must be one of {CONV_MODES}, but it is {conv_mode!r}.")
        alpha = 0.0 if conv_mode == "vanilla" else alpha
        use_multi = conv_mode == "multi-octave"
        self.block1 = OctConvBlock(3, width, (0.0, alpha), use_multi)
        self.block2 = OctConvBlock(width, 2 * width, (alpha, alpha), use_multi)
        self.block3 = OctConvBlock(2 * width, 2 * width, (alpha, 0.0), use_multi)
        self.classifier = nn.Linear(2 * width * 4 * 4, CLASSES)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor | Features:
        (features,) = self.block3(*self.block2(*self.block1(images)))
        logits = self.classifier(features.flatten(1))
        return logits if labels is None else (logits, functional.cross_entropy(logits, labels))


def download(data_dir: Path) -> None:
    """Fetch CIFAR-10's binary version. Its folder appears only once it is whole and checked."""
    print(f"Downloading {URL}")
    data_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data_dir) as scratch:
        archive, unpacked = Path(scratch, "archive"), Path(scratch, FOLDER)
        try:
            with urllib.request.urlopen(URL, timeout=60) as response, archive.open("wb") as file:
                shutil.copyfileobj(response, file)
        except OSError as error:
            sys.exit(f"Cannot download CIFAR-10: {error}. Unpack {URL} in {data_dir} by hand.")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"The download from {URL} has the wrong checksum. Try again.")
        unpacked.mkdir()
        with tarfile.open(archive) as tar:
            for name in TRAIN_FILES + TEST_FILES:
                (unpacked / name).write_bytes(tar.extractfile(f"{FOLDER}/{name}").read())
        unpacked.rename(data_dir / FOLDER)


def load(data_dir: Path, names: list[str]) -> TensorDataset:
    """Images between -1 and 1, and labels. A record is a label byte, then R, G and B planes."""
    if not (data_dir / FOLDER).exists():
        download(data_dir)
    length, parts = 1 + np.prod(IMAGE), []
    for path in (data_dir / FOLDER / name for name in names):
        data = np.fromfile(path, np.uint8) if path.is_file() else np.empty(0)
        if not data.size or data.size % length or data[::length].max() >= CLASSES:
            sys.exit(f"{path} is missing or damaged. Delete its folder to download it again.")
        parts.append(data.reshape(-1, length))
    records = torch.from_numpy(np.concatenate(parts))
    return TensorDataset(records[:, 1:].reshape(-1, *IMAGE) / 127.5 - 1, records[:, 0].long())


def wrap_for_training(
    model: nn.Module, options: poptorch.Options, args: argparse.Namespace
) -> poptorch.PoplarExecutor:
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    options.deviceIterations(args.device_iterations).outputMode(poptorch.OutputMode.All)
    return poptorch.trainingModel(model.train(), options, optimizer)


def train(model: nn.Module, dataset: TensorDataset, args: argparse.Namespace) -> None:
    if len(dataset) < args.batch_size * args.device_iterations:
        sys.exit(f"{len(dataset)} images fill no call. Lower --batch-size or --device-iterations.")
    trainer = wrap_for_training(model, poptorch.Options(), args)
    loader = poptorch.DataLoader(trainer.options, dataset, args.batch_size, shuffle=True)
    for epoch in range(1, args.epochs + 1):
        start = time.perf_counter()
        losses = [trainer(images, labels)[1].mean() for images, labels in loader]
        seconds = time.perf_counter() - start
        print(f"Epoch {epoch}: mean loss {torch.stack(losses).mean():.3f} in {seconds:.1f} s")
    trainer.destroy()


def accuracy(model: nn.Module, dataset: TensorDataset, batch_size: int) -> float:
    """The share of all the images that get their label. The last batch is padded."""
    classify = poptorch.inferenceModel(model.eval())
    images, labels = dataset.tensors
    padding = images.new_zeros(-len(images) % batch_size, *IMAGE)
    batches = torch.cat([images, padding]).split(batch_size)
    guesses = torch.cat([classify(batch).argmax(1) for batch in batches])[: len(labels)]
    return (guesses == labels).float().mean().item()


def profile(model: nn.Module, args: argparse.Namespace) -> None:
    options = poptorch.Options().enableProfiling(args.profile_dir).modelName(args.conv_mode)
    trainer = wrap_for_training(model, options, args)
    rows = args.batch_size * args.device_iterations
    images, labels = torch.randn(rows, *IMAGE), torch.randint(CLASSES, (rows,))
    for _ in range(3):
        trainer(images, labels)
    trainer.destroy()
    print(f"Open {args.profile_dir / args.conv_mode / 'profile.html'}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--conv-mode", choices=CONV_MODES, default="octave")
    parser.add_argument("--alpha", type=float, default=0.5, help="the low-frequency share")
    parser.add_argument("--epochs", type=positive, default=10)
    parser.add_argument("--batch-size", type=positive, default=32, help="images in an update")
    parser.add_argument("--device-iterations", type=positive, default=10, help="updates in a call")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data-dir", type=Path, default="data", help=f"where {FOLDER} is kept")
    parser.add_argument("--profile-dir", type=Path, help="only profile training, on random images")
    args = parser.parse_args(argv)
    if not 0 <= args.alpha < 1:
        parser.error("--alpha must be at least 0 and less than 1")

    torch.manual_seed(args.seed)
    model = ClassificationModel(args.conv_mode, args.alpha)
    if args.profile_dir:
        profile(model, args)
        return
    training_set, test_set = load(args.data_dir, TRAIN_FILES), load(args.data_dir, TEST_FILES)
    train(model, training_set, args)
    print(f"Accuracy on test set: {accuracy(model, test_set, args.batch_size):.2%}")


if __name__ == "__main__":
    main()
