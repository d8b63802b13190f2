"""`abele.compile` on ordinary training steps, beside eager PyTorch and torch.compile."""

import argparse
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from arena import Call, Result, compete, describe_machine, peak_memory, print_table
from step_workloads import STEPS, Job, Step, make_job, plain_step
from workloads import WORKLOADS

import abele

LARGEST_DEVIATION = 0.05
ROUND_SECONDS = 0.2
SCANNED = ("tiny", "mlp", "cnn")
SHAPE_COUNTS = (100, 1000)


def wrap(step: Step, contender: str) -> Step:
    """`contender` is eager, torch.compile or one of Abele's backends."""
    if contender == "eager":
        return step
    if contender == "torch.compile":
        return torch.compile(step)
    os.environ["ABELE_BACKEND"] = contender
    return abele.compile(step)


def flat_weights(job: Job) -> torch.Tensor:
    return torch.cat([p.detach().flatten() for module in job.state for p in module.parameters()])


def progress(job: Job, loop: Iterator) -> torch.Tensor:
    """How the first calls move the weights, or their results if the step trains nothing."""
    if not job.state:
        return torch.cat(list(islice(loop, job.calls)))
    before = flat_weights(job)
    advance(loop, max(job.calls, 10))
    return flat_weights(job) - before


def advance(loop: Iterator, calls: int) -> None:
    for _ in islice(loop, calls):
        pass


def stepping(name: str, contender: str) -> Call:
    """The first call returns the job's progress, and each later one makes `job.calls` calls."""

    def turns() -> Iterator:
        try:
            yield progress(job, loop)
            while True:
                yield advance(loop, job.calls)
        except Exception as error:
            if contender != "torch.compile":
                raise
            print(f"{name}: torch.compile fails: {str(error).splitlines()[0]}", flush=True)
        while True:
            time.sleep(ROUND_SECONDS)
            yield math.nan

    job = make_job(name)
    loop = job.loop(wrap(job.step, contender))
    return partial(next, turns())


def deviation(name: str, expected: Result, found: Result) -> float:
    """The distance between two first values as a share of the first's size, which must be small."""
    gap = np.linalg.norm(found.first_value - expected.first_value)
    share = float(gap / np.linalg.norm(expected.first_value))
    if not share <= LARGEST_DEVIATION:
        sys.exit(f"{name}: Abele's results deviate by {share:.2g}")
    return share


@cache
def race(name: str, contenders: tuple[str, ...], rounds: int) -> dict[str, Result]:
    """Time eager and the contenders, of which Abele is the last."""
    entries = {key: partial(stepping, name, key) for key in ("eager", *contenders)}
    results = compete(entries, rounds, ROUND_SECONDS)
    deviation(name, results["eager"], results[contenders[-1]])
    print(f"{name}: agrees with eager", flush=True)
    return results


def microseconds(name: str, results: dict[str, Result]) -> dict[str, float]:
    """For one call of each contender that did not fail."""
    calls = make_job(name).calls
    working = {key: r for key, r in results.items() if not np.isnan(r.first_value).all()}
    return {key: result.seconds / calls * 1e6 for key, result in working.items()}


def peers(options: argparse.Namespace) -> tuple[str, ...]:
    return ("native",) if options.no_compile else ("torch.compile", "native")


def report_speed(options: argparse.Namespace) -> None:
    # It loads poptorch, which would count towards the contenders' memory.
    from limits import measure_limits, work_of_call

    rows = [["Step", "Eager", "torch.compile", "Abele", "Speed-up", "Share of limit", "Deviation"]]
    limits, gains = measure_limits(), {}
    for name in options.names:
        results = race(name, peers(options), options.rounds)
        times = microseconds(name, results)
        gains[name] = min(times["eager"], times.get("torch.compile", math.inf)) / times["native"]
        cells = [
            f"{times[key]:,.0f}" if key in times else "fails" if key in results else "-"
            for key in ("eager", "torch.compile", "native")
        ]
        apart = deviation(name, results["eager"], results["native"])
        share = limits.share(work_of_call(make_job(name)), times["native"] / 1e6)
        rows.append([name, *cells, f"{gains[name]:.2f}x", share, f"{apart:.0e}"])
    print_table("Microseconds per call, and the speed-up over the faster PyTorch", rows)
    mean, least = statistics.geometric_mean(gains.values()), min(gains.values())
    print(f"\nGeometric mean {mean:.2f}x, least {least:.2f}x.")
    print(f"Limits: {limits.flops / 1e9:.0f} GFLOP/s, {limits.bandwidth / 1e9:.0f} GB/s.")
    print("The deviation from eager's weights is a share of how far the first calls moved them.")
    if options.json:
        options.json.write_text(json.dumps(gains))


def report_call(options: argparse.Namespace) -> None:
    times = microseconds("tiny", race("tiny", ("native",), options.rounds))
    eager, ours = times["eager"], times["native"]
    rows = [["Step", "Eager", "Abele", "Speed-up"]]
    rows += [["tiny", f"{eager:.1f}", f"{ours:.1f}", f"{eager / ours:.1f}x"]]
    print_table("Microseconds for a whole call of a tiny step", rows)


def scanning(name: str) -> Call:
    workload = WORKLOADS[name]
    model = workload.model()
    step = wrap(plain_step(model, workload.make_optimizer(model)), "native")
    return partial(
        step.scan, *(x.unflatten(0, (workload.iterations, -1)) for x in workload.batch())
    )


def iterating(name: str) -> Call:
    import train  # It loads poptorch, which would count towards the others' memory.

    return train.abele(name, "native")


def report_scan(options: argparse.Namespace) -> None:
    rows = [["Workload", "poptorch", ".scan", ".scan / poptorch"]]
    for name in SCANNED:
        entries = {"poptorch": partial(iterating, name), "scan": partial(scanning, name)}
        theirs, ours = compete(entries, options.rounds, ROUND_SECONDS).values()
        deviation(name, theirs, ours)
        times = [f"{r.seconds / WORKLOADS[name].iterations * 1e6:,.1f}" for r in (theirs, ours)]
        rows.append([name, *times, f"{ours.seconds / theirs.seconds:.2f}"])
    print_table("Microseconds per update in a native loop", rows)


def timed_run(name: str, contender: str, seconds: float, calls: float) -> Call:
    """Run until either limit. Gives the calls made, and the seconds for the first and for all."""
    job = make_job(name)

    def run() -> list[float]:
        start = time.perf_counter()
        loop = job.loop(wrap(job.step, contender))
        next(loop)
        made, first = 1, time.perf_counter() - start
        while made < calls and time.perf_counter() - start < seconds:
            next(loop)
            made += 1
        return [made, first, time.perf_counter() - start]

    return run


def alone(entry: partial) -> list[float]:
    return compete({"only": entry}, 0, 0)["only"].first_value.tolist()


def report_cold(options: argparse.Namespace) -> None:
    rows = [["Step", "Calls", "Eager", "Abele", "Abele / eager", "First: eager", "First: Abele"]]
    for name in options.names:
        for seconds in options.lengths:
            calls, first, eager = alone(partial(timed_run, name, "eager", seconds, math.inf))
            _, our_first, ours = alone(partial(timed_run, name, "auto", math.inf, calls))
            times = [f"{value:.2f}" for value in (eager, ours, ours / eager)]
            rows.append([name, f"{calls:,.0f}", *times, f"{first:.3f}", f"{our_first:.3f}"])
    print_table("Seconds for a run and for its first call: default backend, empty cache", rows)


def report_fallback(options: argparse.Namespace) -> None:
    rows = [["Step", "Eager", "Abele", "Abele / eager"]]
    for name, label in (("mixup", "cannot be compiled"), ("ragged", "shapes never repeat")):
        times = microseconds(name, race(name, ("auto",), options.rounds))
        eager, ours = times["eager"], times["auto"]
        rows.append([label, f"{eager:,.1f}", f"{ours:,.1f}", f"{ours / eager:.2f}"])
    print_table("Microseconds per call of a step that runs eagerly", rows)


def peaks_over_shapes(contender: str) -> Call:
    job = make_job("ragged-thrice")
    loop = job.loop(wrap(job.step, contender))

    def run() -> list[int]:
        peaks = []
        for count in np.diff(SHAPE_COUNTS, prepend=0).tolist():
            advance(loop, 3 * count)
            peaks.append(peak_memory())
        return peaks

    return run


def report_memory(options: argparse.Namespace) -> None:
    if peak_memory() is None:
        print("Only Linux reports peak memory.")
        return
    peaks = {}
    contenders = peers(options) if "speed" in options.parts else ("native",)
    for name in options.names:
        results = race(name, contenders, options.rounds)
        peaks[f"{name}, once compiled"] = results["eager"].peak_bytes, results["native"].peak_bytes
    runs = [alone(partial(peaks_over_shapes, contender)) for contender in ("eager", "auto")]
    for count, *pair in zip(SHAPE_COUNTS, *runs, strict=True):
        peaks[f"{count:,} shapes, three calls each"] = pair
    rows = [["Step", "Eager", "Abele", "Abele / eager"]]
    for label, (eager, ours) in peaks.items():
        rows.append([label, f"{eager / 1e6:.0f}", f"{ours / 1e6:.0f}", f"{ours / eager:.2f}"])
    print_table("Peak resident memory, in MB", rows)


PARTS = {
    "speed": report_speed,
    "call": report_call,
    "scan": report_scan,
    "cold": report_cold,
    "fallback": report_fallback,
    "memory": report_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS], help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help=f"of {ROUND_SECONDS} s each")
    parser.add_argument(
        "--lengths", nargs="+", type=float, default=[1], help="eager's seconds in the cold runs"
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", type=Path, help="also save each speed-up, for chart.py")
    options = parser.parse_args()
    if options.json and (options.no_compile or "speed" not in options.parts):
        parser.error("--json needs the part `speed`, with torch.compile, which the chart names")
    if unknown := set(options.names) - set(STEPS):
        parser.error(f"no such step: {', '.join(sorted(unknown))}")
    options.names = options.names or list(STEPS)
    print(describe_machine())
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
