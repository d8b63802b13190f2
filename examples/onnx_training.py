"""Train an ONNX classifier of handwritten digits with `popart`, then export it.

    python examples/onnx_training.py --output digits.onnx

The data comes with scikit-learn. The exported file is standard ONNX, without the loss.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import popart

BATCH, BATCHES_PER_EPOCH, CLASSES = 16, 90, 10


def build(builder: popart.Builder, random: np.random.Generator) -> tuple[str, str]:
    """Add a small convolutional network. Returns the ids of its images and its probabilities."""

    def weight(name: str, shape: tuple[int, ...], fan_in: int) -> str:
        values = random.normal(0, (2 / fan_in) ** 0.5, shape).astype(np.float32)
        return builder.addInitializedInputTensor(values, name)

    ops = builder.aiOnnx
    images = builder.addInputTensor("FLOAT", [BATCH, 1, 8, 8], "images")
    x = ops.relu([ops.conv([images, weight("filters", (16, 1, 3, 3), 9)], pads=[1, 1, 1, 1])])
    [x] = ops.maxpool([x], num_outputs=1, kernel_shape=[2, 2], strides=[2, 2])
    bias = builder.addInitializedInputTensor(np.zeros(CLASSES, np.float32), "bias")
    logits = ops.gemm([ops.flatten([x]), weight("dense", (256, CLASSES), 256), bias])
    return images, ops.softmax([logits])


def accuracy(model: Path, output: str, images: np.ndarray, labels: np.ndarray) -> float:
    """Run the exported file on whole batches of `images`."""
    batches = len(images) // BATCH
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(model, popart.DataFlow(batches, [output]), device)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({"images": images[: batches * BATCH]}, anchors))
    return float(np.mean(anchors[output].argmax(-1).ravel() == labels[: batches * BATCH]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train and export an ONNX digit classifier.")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("digits.onnx"))
    arguments = parser.parse_args()

    random, digits = np.random.default_rng(0), load_digits()
    order = random.permutation(len(digits.target))
    training, held_out = np.split(order, [BATCH * BATCHES_PER_EPOCH])
    pixels, targets = (digits.images / 16).astype(np.float32), digits.target.astype(np.int32)

    builder = popart.Builder(opsets={"ai.onnx": 11})
    images, probabilities = build(builder, random)
    labels = builder.addInputTensor("INT32", [BATCH], "labels")
    loss = builder.aiGraphcore.nllloss([probabilities, labels])

    with popart.DeviceManager().acquireAvailableDevice() as device:
        session = popart.TrainingSession(
            builder.getModelProto(),
            dataFlow=popart.DataFlow(BATCHES_PER_EPOCH, [loss]),
            loss=loss,
            optimizer=popart.Adam({"defaultLearningRate": (0.01, False)}),
            deviceInfo=device,
        )
        session.prepareDevice()
        session.weightsFromHost()
        anchors = session.initAnchorArrays()
        for epoch in range(arguments.epochs):
            rows = random.permutation(training)
            session.run(popart.PyStepIO({images: pixels[rows], labels: targets[rows]}, anchors))
            print(f"epoch {epoch + 1}: loss {anchors[loss].mean():.4f}")
            rate = 0.01 * 0.8 ** (epoch + 1)
            session.updateOptimizerFromHost(popart.Adam({"defaultLearningRate": (rate, False)}))
        session.modelToHost(arguments.output, outputs=[probabilities])

    score = accuracy(arguments.output, probabilities, pixels[held_out], targets[held_out])
    print(f"{arguments.output}: {score:.1%} of held-out digits are right")


if __name__ == "__main__":
    main()
