"""What compiling costs: how its time grows, how `auto` compares, and whether memory stays flat."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from arena import describe_machine, peak_memory, print_table
from workloads import WORKLOADS, Encoder, Workload

import poptorch

SHORT, SHORT_RUNS = 10.0, 5


def in_new_process(function: Callable[..., Any], backend: str, cache: str, *args: Any) -> Any:
    os.environ.update(ABELE_BACKEND=backend, ABELE_CACHE_DIR=cache)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def trainer_for(workload: Workload, replicas: int = 1) -> tuple[poptorch.PoplarExecutor, Any]:
    model = workload.model()
    options = poptorch.Options().deviceIterations(workload.iterations).replicationFactor(replicas)
    options.showCompilationProgressBar(False)
    batch = replace(workload, micro_batch=workload.micro_batch * replicas).batch()
    return poptorch.trainingModel(model, options, workload.make_optimizer(model)), batch


def compile_seconds(layers: int, iterations: int, replicas: int) -> float:
    network = partial(Encoder, 128, layers)
    workload = replace(WORKLOADS["encoder-128"], network=network, iterations=iterations)
    trainer, batch = trainer_for(workload, replicas)
    start = time.perf_counter()
    trainer.compile(*batch)
    return time.perf_counter() - start


def seconds_to_native(name: str) -> float:
    trainer, batch = trainer_for(WORKLOADS[name])
    start = time.perf_counter()
    while not trainer.isCompiled() or trainer._executable.session.backend != "native":
        trainer(*batch)
    return time.perf_counter() - start


def call_ends(name: str, calls: int, limit: float) -> list[float]:
    """The time at which each call ends, for `calls` calls or until `limit` seconds have passed."""
    trainer, batch = trainer_for(WORKLOADS[name])
    start, ends = time.perf_counter(), [0.0]
    while len(ends) <= calls and ends[-1] < limit:
        trainer(*batch)
        ends.append(time.perf_counter() - start)
    return ends[1:]


def memory_growth(updates: int) -> list[int | None]:
    workload = WORKLOADS["tiny"]
    trainer, batch = trainer_for(workload)
    peaks = []
    for count in (1000, updates):
        for _ in range(count // workload.iterations):
            trainer(*batch)
        peaks.append(peak_memory())
    return peaks


def cold(function: Callable[..., Any], backend: str, *args: Any) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process(function, backend, cache, *args)


def report_growth() -> None:
    shapes = [(2, 20, 2), (2, 200, 2), (2, 20, 20), (20, 20, 2)]
    rows = [
        [*map(str, shape), f"{cold(compile_seconds, 'native', *shape):.1f}"] for shape in shapes
    ]
    heading = ["Layers", "Iterations", "Replicas", "Seconds"]
    print_table("Compiling encoder-128 with an empty cache", [heading, *rows])


def report_warm_start(name: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        first, second = (in_new_process(seconds_to_native, "auto", cache, name) for _ in range(2))
    print(f"\n{name} is on native code after {first:.1f} s, or {second:.1f} s with a warm cache.")


def auto_races(name: str, lengths: list[float]) -> list[tuple[float, float]]:
    """For each length, the seconds of the better of replay and native, and those of auto.

    One run of each setting serves every length, since a shorter run is the start of a longer.
    Replay runs only until native has overtaken it.
    """
    native = cold(call_ends, "native", name, 10**9, max(lengths))
    others = native, cold(call_ends, "replay", name, 10**9, min(max(lengths), 3 * native[0]))
    counts = [
        max(1, *(sum(end <= length for end in ends) for ends in others)) for length in lengths
    ]
    auto = cold(call_ends, "auto", name, max(counts), 10 * max(lengths))
    return [
        (min(ends[count - 1] for ends in others if len(ends) >= count), auto[count - 1])
        for count in counts
    ]


def report_auto(name: str, lengths: list[float]) -> None:
    """Short runs are noisy, so each is the median of several."""
    races = {
        length: [race] for length, race in zip(lengths, auto_races(name, lengths), strict=True)
    }
    short = [length for length in lengths if length <= SHORT]
    for _ in range(SHORT_RUNS - 1 if short else 0):
        for length, race in zip(short, auto_races(name, short), strict=True):
            races[length].append(race)
    rows = [["The better of replay and native", "auto", "Ratio"]]
    for pairs in races.values():
        best, ours = sorted(pairs, key=lambda pair: pair[1] / pair[0])[len(pairs) // 2]
        rows.append([f"{best:.1f}", f"{ours:.1f}", f"{ours / best:.2f}"])
    print_table(f"Seconds to train {name} with an empty cache", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="cnn")
    parser.add_argument(
        "--lengths", type=float, nargs="+", default=[1, 5, 60, 300], metavar="SECONDS"
    )
    arguments = parser.parse_args()
    print(describe_machine())
    report_growth()
    report_warm_start(arguments.workload)
    report_auto(arguments.workload, arguments.lengths)
    before, after = cold(memory_growth, "native", 100_000)
    if before:
        print(
            f"\nPeak memory grows by {(after - before) / 1e3:.0f} kB over 100,000 updates of tiny."
        )


if __name__ == "__main__":
    main()
