"""Check two real ONNX models: they give ONNX Runtime's outputs, and training lowers a loss.

    python benchmarks/onnx_models.py [--minilm PATH]

ResNet-18 is exported from PyTorch with random weights, by the default exporter if `onnxscript` is
installed and otherwise by the TorchScript one. Without a PATH, `huggingface_hub` downloads
all-MiniLM-L6-v2. The exit status is 1 if a check fails.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

import popart

TOLERANCE = 1e-4
STEPS = 6
LEARNING_RATE = 1e-4

Feed = dict[str, np.ndarray]


@dataclass
class Case:
    name: str
    path: str
    feed: Feed
    add_loss: Callable[[popart.Builder, str], tuple[str, Feed]]
    """Adds a loss of the model's output, and returns it with the further inputs that it takes."""


class Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *normed_conv(before, after, 3, stride), nn.ReLU(), *normed_conv(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*(normed_conv(before, after, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def normed_conv(before: int, after: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


def resnet18(folder: Path) -> Case:
    layers = [*normed_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for before, after in [(64, 64), (64, 128), (128, 256), (256, 512)]:
        layers += [Block(before, after, after // before), Block(after, after, 1)]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000), nn.LogSoftmax(1)]
    model, images = nn.Sequential(*layers).eval(), torch.randn(2, 3, 224, 224)
    path, dynamo = str(folder / "resnet18.onnx"), bool(importlib.util.find_spec("onnxscript"))
    torch.onnx.export(
        model,
        (images,),
        path,
        input_names=["images"],
        dynamo=dynamo,
        external_data=False,
        verbose=False,
    )

    def add_loss(builder: popart.Builder, output: str) -> tuple[str, Feed]:
        labels = builder.addInputTensor("INT32", [2])
        loss = builder.aiGraphcore.nllloss([output, labels], inputIsLogProbability=True)
        return loss, {labels: np.array([3, 7], np.int32)}

    return Case("ResNet-18", path, {"images": images.numpy()}, add_loss)


def minilm(path: str | None, shape: tuple[int, int] = (2, 16)) -> Case:
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokens = torch.randint(1000, 30000, shape).numpy()
    mask = np.ones(shape, np.int64)
    mask[1:, -5:] = 0

    def add_loss(builder: popart.Builder, output: str) -> tuple[str, Feed]:
        target = builder.addInputTensor("FLOAT", [*shape, 384])
        error = builder.aiGraphcore.scaledadd([output, target], 1.0, -1.0)
        return builder.aiGraphcore.l1loss([error], 1.0), {target: torch.randn(*shape, 384).numpy()}

    feed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
    return Case("all-MiniLM-L6-v2", path, feed, add_loss)


def shapes_of(feed: Feed) -> popart.InputShapeInfo:
    shapes = popart.InputShapeInfo()
    for name, array in feed.items():
        shapes.add(name, popart.TensorInfo(array))
    return shapes


def run(session: popart.Session, feed: Feed, anchor: str) -> np.ndarray:
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(feed, anchors))
    return anchors[anchor]


def check(case: Case) -> bool:
    start = time.perf_counter()
    device = popart.DeviceManager().createCpuDevice()
    reference = onnxruntime.InferenceSession(case.path)
    output, shapes = reference.get_outputs()[0].name, shapes_of(case.feed)
    inference = popart.InferenceSession(case.path, popart.DataFlow(1, [output]), device, shapes)
    inference.prepareDevice()
    (expected,) = reference.run([output], case.feed)
    difference = np.abs(run(inference, case.feed, output) - expected).max()

    builder = popart.Builder(case.path)
    loss, extra = case.add_loss(builder, output)
    optimizer = popart.Adam({"defaultLearningRate": (LEARNING_RATE, True)})
    training = popart.TrainingSession(
        builder.getModelProto(), popart.DataFlow(1, [loss]), loss, optimizer, device, shapes
    )
    training.prepareDevice()
    training.weightsFromHost()
    losses = [float(run(training, case.feed | extra, loss)) for _ in range(STEPS)]
    print(
        f"{case.name}: differs from ONNX Runtime by {difference:.1e}; loss {losses[0]:.4f} to "
        f"{losses[-1]:.4f} in {STEPS} steps; {time.perf_counter() - start:.0f} s"
    )
    return bool(difference <= TOLERANCE) and losses[-1] < losses[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minilm", metavar="PATH", help="all-MiniLM-L6-v2 as an ONNX file")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        passed = [check(resnet18(Path(folder))), check(minilm(arguments.minilm))]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
