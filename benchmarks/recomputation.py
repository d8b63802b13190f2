"""What `poptorch.recomputationCheckpoint` saves and costs on a 12-layer encoder.

    python benchmarks/recomputation.py [--backend native]

Each case runs in a process of its own. Memory is how far the peak resident size rose while the
model was compiled and trained.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from workloads import CLASSES, VOCABULARY, Encoder, WithLoss

import poptorch

LAYERS, WIDTH, BATCH, TOKENS = 12, 128, 32, 128


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(checkpoints: bool, updates: int) -> tuple[float, float, float]:
    """The megabytes used, the seconds that an update takes, and the last loss."""
    torch.manual_seed(0)
    encoder = Encoder(WIDTH, LAYERS)
    for layer in encoder.layers if checkpoints else ():
        layer.register_forward_hook(lambda _, __, x: poptorch.recomputationCheckpoint(x))
    model = WithLoss(encoder)
    options = poptorch.Options().showCompilationProgressBar(False)
    executor = poptorch.trainingModel(model, options, poptorch.optim.AdamW(model.parameters()))
    batch = torch.randint(VOCABULARY, (BATCH, TOKENS)), torch.randint(CLASSES, (BATCH,))
    before = peak_megabytes()
    loss, seconds = executor(*batch), []
    for _ in range(updates):
        start = time.perf_counter()
        loss = executor(*batch)
        seconds.append(time.perf_counter() - start)
    return peak_megabytes() - before, statistics.median(seconds), loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["native", "replay"], default="native")
    parser.add_argument("--updates", type=int, default=3, help="how many updates to time")
    args = parser.parse_args()
    os.environ["ABELE_BACKEND"] = args.backend
    print(f"{LAYERS} layers of width {WIDTH}, {BATCH} x {TOKENS} tokens, {args.backend} backend")
    print(f"{'checkpoints':<18}{'memory (MB)':>12}{'update (ms)':>13}{'loss':>10}")
    for name, checkpoints in (("none", False), ("after each layer", True)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            memory, seconds, loss = pool.submit(measure, checkpoints, args.updates).result()
        print(f"{name:<18}{memory:>12.0f}{seconds * 1000:>13.0f}{loss:>10.5f}")


if __name__ == "__main__":
    main()
