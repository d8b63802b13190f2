"""Inference speed beside ONNX Runtime, through `inferenceModel` and `popart.InferenceSession`.

all-MiniLM-L6-v2 is included if --minilm names its ONNX file, or `huggingface_hub` can fetch it.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import workloads
from arena import Call, compete, describe_machine, print_table
from onnx_models import Feed, minilm, shapes_of

import popart
import poptorch

NETWORKS = {
    "cnn": (workloads.cnn, (8, 3, 32, 32)),
    "resnet-18": (workloads.resnet18, (1, 3, 224, 224)),
}


def seeded(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    torch.manual_seed(0)
    return make().eval()


def onnx_runtime(path: str, feed: Feed) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, feed)[0]


def inference_session(path: str, feed: Feed) -> Call:
    os.environ["ABELE_BACKEND"] = "native"
    output = popart.Builder(path).getOutputTensorIds()[0]
    device = popart.DeviceManager().createCpuDevice()
    session = popart.InferenceSession(path, popart.DataFlow(1, [output]), device, shapes_of(feed))
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    stepio = popart.PyStepIO(feed, anchors)
    return lambda: session.run(stepio) or anchors[output]


def inference_model(name: str, feed: Feed) -> Call:
    os.environ["ABELE_BACKEND"] = "native"
    model = poptorch.inferenceModel(seeded(NETWORKS[name][0]))
    return partial(model, *map(torch.from_numpy, feed.values()))


def exported(name: str, folder: Path) -> tuple[str, Feed]:
    make, shape = NETWORKS[name]
    model, x, path = seeded(make), torch.randn(shape), str(folder / f"{name}.onnx")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
    return path, {"x": x.numpy()}


def row(name: str, path: str, feed: Feed, rounds: int) -> list[str]:
    entries = {
        "peer": partial(onnx_runtime, path, feed),
        "popart": partial(inference_session, path, feed),
    }
    if name in NETWORKS:
        entries["poptorch"] = partial(inference_model, name, feed)
    results = compete(entries, rounds, 0.15)
    peer = results.pop("peer")
    cells = [
        name,
        "x".join(map(str, next(iter(feed.values())).shape)),
        f"{peer.seconds * 1e6:,.0f}",
    ]
    for contender, result in results.items():
        if not np.allclose(result.first_value, peer.first_value, rtol=1e-4, atol=1e-4):
            sys.exit(f"{name}: {contender}'s outputs are not ONNX Runtime's")
        cells.append(f"{result.seconds * 1e6:,.0f} ({peer.seconds / result.seconds:.2f}x)")
    return cells + [""] * (name not in NETWORKS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minilm", metavar="PATH")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    print(describe_machine())
    rows = [["Model", "Input", "ONNX Runtime", "InferenceSession", "inferenceModel"]]
    with tempfile.TemporaryDirectory() as folder:
        for name in NETWORKS:
            rows.append(row(name, *exported(name, Path(folder)), arguments.rounds))
    if arguments.minilm or importlib.util.find_spec("huggingface_hub"):
        try:
            case = minilm(arguments.minilm, (1, 128))
        except OSError as error:
            print(f"all-MiniLM-L6-v2 is left out, since it cannot be fetched: {error}")
        else:
            rows.append(row(case.name, case.path, case.feed, arguments.rounds))
    print_table("Microseconds per call, and the speed-up over ONNX Runtime", rows)


if __name__ == "__main__":
    main()
