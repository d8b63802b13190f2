"""Training speed beside eager PyTorch, torch.compile and, if it is installed, JAX.

With ABELE_DEVICES=cuda:0, every contender runs on that GPU.
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from arena import Call, Result, compete, describe_machine, print_table
from limits import measure_limits, work_of_update
from workloads import FURTHER, MAIN, WORKLOADS

import poptorch
from abele.devices import device_names
from abele.rules import bfloat16

CHECKED_UPDATES = 10
ROUNDED = {"half": "a half-precision model", "bfloat16": "bfloat16 products"}
LARGE_PRODUCTS = ("encoder-128", "encoder-512")


def on_cpu() -> bool:
    return device_names()[0] == "cpu"


def abele(name: str, backend: str | None, products: str = "float32", half: bool = False) -> Call:
    os.environ["ABELE_PRODUCTS"] = products
    os.environ.pop("ABELE_BACKEND", None)
    os.environ.update({"ABELE_BACKEND": backend} if backend else {})
    workload = WORKLOADS[name]
    model, (x, labels) = workload.model(), workload.batch()
    if half:
        model, x = model.half(), x.half() if x.is_floating_point() else x
    options = poptorch.Options().deviceIterations(workload.iterations)
    options.outputMode(poptorch.OutputMode.All).showCompilationProgressBar(False)
    trainer = poptorch.trainingModel(model, options, workload.make_optimizer(model))
    return partial(trainer, x, labels)


def pytorch(name: str, compiled: bool) -> Call:
    workload, device = WORKLOADS[name], device_names()[0]
    model = workload.model().to(device)
    optimizer = workload.make_optimizer(model, fused=True)
    mode = "default" if device == "cpu" else "reduce-overhead"
    forward = torch.compile(model, mode=mode) if compiled else model
    tensors = workload.batch()

    def call() -> torch.Tensor:
        losses = []
        for batch in zip(*(x.to(device).split(workload.micro_batch) for x in tensors), strict=True):
            optimizer.zero_grad()
            loss = forward(*batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach().clone())
        return torch.stack(losses).cpu()

    return call


def jax(name: str, scan: bool) -> Call:
    from jax_peer import jax_call

    return jax_call(WORKLOADS[name], scan)


def measure(name: str, rounds: int, with_jax: bool) -> dict[str, Result]:
    entries = {
        "eager": partial(pytorch, name, False),
        "compile": partial(pytorch, name, True),
        "Abele": partial(abele, name, "native"),
    }
    if name in LARGE_PRODUCTS and bfloat16.is_fast() and on_cpu():
        entries["bfloat16"] = partial(abele, name, "native", "bfloat16")
    if name in MAIN:
        entries["half"] = partial(abele, name, "native", half=True)
    if with_jax:
        entries |= {"jit": partial(jax, name, False), "scan": partial(jax, name, True)}
    results = compete({"auto": partial(abele, name, None)}, 0, 0) | compete(entries, rounds, 0.2)
    expected = results["eager"].first_value[:CHECKED_UPDATES]
    for contender, result in results.items():
        losses = result.first_value[:CHECKED_UPDATES]
        if not np.allclose(losses, expected, rtol=2e-2 if contender in ROUNDED else 5e-3, atol=0):
            sys.exit(f"{name}: {contender}'s losses {losses} are not eager's {expected}")
    return results


def best(results: dict[str, Result], *contenders: str) -> float:
    return min(results[name].seconds for name in contenders)


def speed_up(results: dict[str, Result]) -> float:
    return best(results, "eager", "compile") / results["Abele"].seconds


def report_speed(measured: dict[str, dict[str, Result]], with_jax: bool) -> None:
    limits = measure_limits() if on_cpu() else None
    rows = [["Workload", "Eager", "torch.compile", "Abele", "Speed-up"]]
    rows[0] += ["Share of limit"] * bool(limits)
    rows[0] += ["JAX", "Over JAX"] * with_jax
    for name, results in measured.items():
        count, ours = WORKLOADS[name].iterations, results["Abele"].seconds
        times = [
            f"{best(results, key) / count * 1e6:,.1f}" for key in ("eager", "compile", "Abele")
        ]
        rows.append([name, *times, f"{speed_up(results):.2f}x"])
        if limits:
            rows[-1].append(limits.share(work_of_update(WORKLOADS[name]), ours / count))
        if with_jax:
            theirs = best(results, "jit", "scan")
            rows[-1] += [f"{theirs / count * 1e6:,.1f}", f"{theirs / ours:.2f}x"]
    print_table("Microseconds per update, and the speed-up over the faster PyTorch", rows)
    if limits:
        print(f"\nLimits: {limits.flops / 1e9:.0f} GFLOP/s, {limits.bandwidth / 1e9:.0f} GB/s.")
    if main := [speed_up(measured[name]) for name in MAIN if name in measured]:
        names = ", ".join(name for name in MAIN if name in measured)
        print(f"Geometric mean over {names}: {statistics.geometric_mean(main):.2f}x.")


def report_precisions(measured: dict[str, dict[str, Result]]) -> None:
    rows = [["Workload", "With", "Microseconds", "Over float32"]]
    for key, label in ROUNDED.items():
        for name, results in measured.items():
            if key in results:
                seconds = best(results, key)
                each = f"{seconds / WORKLOADS[name].iterations * 1e6:,.1f}"
                rows.append([name, label, each, f"{best(results, 'Abele') / seconds:.2f}x"])
    print_table("An update at lower precision", rows)


def report_costs(measured: dict[str, dict[str, Result]]) -> None:
    rows = [["Workload", "Eager", "torch.compile", "Abele (default)", "Abele (native)"]]
    for name, results in measured.items():
        keys = ("eager", "compile", "auto", "Abele")
        rows.append([name, *(f"{results[key].first_seconds:.2f}" for key in keys)])
    print_table("Seconds to the first call's result, with empty caches", rows)
    rows = [["Workload", "Eager", "torch.compile", "Abele", "Abele / eager"]]
    for name, results in measured.items():
        peaks = [results[key].peak_bytes for key in ("eager", "compile", "Abele")]
        if all(peaks):
            megabytes = [f"{peak / 1e6:.0f}" for peak in peaks]
            rows.append([name, *megabytes, f"{peaks[2] / peaks[0]:.2f}"])
    print_table("Peak resident memory once compiled, in MB", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    further = ", ".join(FURTHER)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(MAIN)}, {further} (default: all)")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-jax", action="store_true")
    parser.add_argument("--json", type=Path, help="also save each speed-up, for chart.py")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    with_jax = not arguments.no_jax and importlib.util.find_spec("jax") is not None
    print(describe_machine())
    if not on_cpu():
        print(f"All on {torch.cuda.get_device_name(device_names()[0])}")
    measured = {}
    try:
        for name in arguments.names or WORKLOADS:
            measured[name] = measure(name, arguments.rounds, with_jax)
            print(f"{name}: the losses agree; {speed_up(measured[name]):.2f}x", flush=True)
    except KeyboardInterrupt:
        print("Interrupted. These are the workloads that finished.")
    report_speed(measured, with_jax)
    report_precisions(measured)
    report_costs(measured)
    if arguments.json:
        arguments.json.write_text(json.dumps({name: speed_up(r) for name, r in measured.items()}))


if __name__ == "__main__":
    main()
