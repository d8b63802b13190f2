"""Run an example's training twice from one seed, with Abele and eagerly, and print both times."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypeVar
from unittest import mock

import torch

import abele

Step = Callable[..., Any]
Decorator = Callable[[Step], Step]
Result = TypeVar("Result")


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--cached", action="store_true", help="keep native code, and reuse that of earlier runs"
    )
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def compare(train: Callable[[Decorator], Result], arguments: argparse.Namespace) -> Result:
    """`train` is given the decorator for its steps. Returns its result with Abele."""
    steps: list[Step] = []

    def compiled(step: Step) -> Step:
        steps.append(abele.compile(step, strict=True))
        return steps[-1]

    def timed(title: str, decorator: Decorator) -> tuple[Result, float]:
        print(title, flush=True)
        torch.manual_seed(arguments.seed)
        start = time.perf_counter()
        return train(decorator), time.perf_counter() - start

    # The first optimizer imports much of torch, which neither run should pay for.
    torch.optim.Adam([torch.zeros(1)]).step()
    with tempfile.TemporaryDirectory() as empty:
        cache = {} if arguments.cached else {"ABELE_CACHE_DIR": empty}
        with mock.patch.dict(os.environ, cache):
            result, seconds = timed("With Abele", compiled)
            reports = [abele.explain(step) for step in steps]
    _, eager_seconds = timed("Eagerly", lambda step: step)

    compiling = sum(report.capture_seconds + report.compile_seconds for report in reports)
    source = "with the cache" if arguments.cached else "from an empty cache"
    print(f"\nEager {eager_seconds:.1f} s, Abele {seconds:.1f} s, each for the whole run.")
    print(f"Abele's time includes {compiling:.1f} s of capturing and compiling, {source}.")
    for step, report in zip(steps, reports, strict=True):
        print(f"{step.__name__}: {report.compiled_calls} compiled, {report.eager_calls} eager")
    return result
