"""Times contenders against each other: each in a process of its own, in alternating rounds."""

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

Call = Callable[[], Any]
Entry = Callable[[], Call]
"""Sets a contender up, in its own process, and returns what to time. It must be picklable."""


@dataclass
class Result:
    first_seconds: float
    """How long the first call took, with empty caches."""
    first_value: Any
    rounds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    """The process's peak resident memory after the first call. Only Linux reports it."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)


def compete(entries: Mapping[str, Entry], rounds: int, seconds: float) -> dict[str, Result]:
    """Start each contender alone, then give each `seconds` of calls in turn, `rounds` times."""
    with ExitStack() as stack:
        pipes, results = {}, {}
        for name, entry in entries.items():
            pipes[name] = stack.enter_context(_worker(entry))
            results[name] = Result(*pipes[name].recv())
        for _ in range(rounds):
            for name, pipe in pipes.items():
                time.sleep(0.08)  # The last contender's threads stop spinning.
                pipe.send(seconds)
                taken, results[name].peak_bytes = pipe.recv()
                results[name].rounds.append(taken)
    return results


@contextmanager
def _worker(entry: Entry) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_serve, args=(entry, theirs, folder))
        process.start()
        theirs.close()
        try:
            yield ours
        finally:
            ours.close()
            process.join()


def _serve(entry: Entry, pipe: Connection, folder: str) -> None:
    os.environ["ABELE_CACHE_DIR"] = os.path.join(folder, "abele")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
    call = entry()
    start = time.perf_counter()
    value = call()
    pipe.send((time.perf_counter() - start, torch.as_tensor(value).detach().numpy()))
    _forget_peak()
    try:
        while True:
            pipe.send((_median_call(call, pipe.recv()), peak_memory()))
    except EOFError:
        return


def _median_call(call: Call, seconds: float) -> float:
    """The first call warms the caches up, and counts only if it is so long that they do not."""
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def _forget_peak() -> None:
    if (path := Path("/proc/self/clear_refs")).exists():
        path.write_text("5")


def peak_memory() -> int | None:
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = found[1] if found else "unknown processor"
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_table(title: str, rows: list[list[str]]) -> None:
    """Print a Markdown table whose first row is its heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title}\n")
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        print(f"| {' | '.join(cells)} |")
