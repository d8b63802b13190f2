"""Tries each thing that Abele needs of a machine, and says what to do about any that is missing."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import abele
from abele import devices
from abele.base import settings, system
from abele.errors import AbeleError

_OP = """#include <abele/op.h>
static abele::Tensor twice(abele::Tensor x) { return abele::map([](auto v) { return v + v; }, x); }
ABELE_OP("abele.doctor", "Twice(Tensor x) -> Tensor", twice);
"""
_SPEED_FEATURES = ("avx2", "fma3", "avx512_f", "avx512_bf16", "neon")


class Outcome(NamedTuple):
    state: Literal["ok", "note", "problem"]
    text: str


def examine() -> Iterator[tuple[str, Outcome]]:
    """Each subject and its outcome, as soon as it is known."""
    subjects: dict[str, Callable[[], Outcome]] = {
        "Abele": _installation,
        "PyTorch": _torch,
        "Settings": _settings,
        "Processor": _processor,
        "Devices": _devices,
        "Cache": _cache,
        "Compiler": _compiler,
        "Native": _native_code,
        "C++ ops": _op_builder,
    }
    for subject, probe in subjects.items():
        try:
            yield subject, probe()
        except (AbeleError, OSError) as error:
            yield subject, Outcome("problem", str(error))
        except ImportError as error:
            yield subject, Outcome("problem", f"{error}. Install Abele again with pip.")


def _installation() -> Outcome:
    home = Path(abele.__file__).parents[1]
    for package in ("poptorch", "popart", "popdist"):
        spec = importlib.util.find_spec(package)
        if spec is None or Path(spec.origin or "").parent != home / package:
            return Outcome(
                "problem",
                f"`import {package}` finds {spec.origin if spec else 'nothing'}, not Abele's. "
                "Take Graphcore's SDK off PYTHONPATH, or install Abele in a fresh environment.",
            )
    return Outcome("ok", f"{abele.__version__} in {home}, on Python {platform.python_version()}")


def _torch() -> Outcome:
    import torch

    wanted = next((r for r in importlib.metadata.requires("abele") or () if r[:5] == "torch"), "")
    bounds = dict(re.findall(r"(>=|<)([\d.]+)", wanted))
    version = torch.__version__  # It compares as a version, not as text.
    if bounds and not bounds[">="] <= version < bounds["<"]:
        return Outcome("problem", f"{version} is not supported. Run: pip install '{wanted}'")
    return Outcome("ok", str(version))


def _settings() -> Outcome:
    settings.debugging(settings.TIMINGS)
    text = f"backend {settings.backend()}, products in {settings.products()}"
    if settings.backend() == "replay":
        return Outcome("note", f"{text}. Unset ABELE_BACKEND to run on native code.")
    return Outcome("ok", text)


def _processor() -> Outcome:
    import torch

    from abele.rules import bfloat16

    known = torch.cpu.get_capabilities()
    features = [name for name in _SPEED_FEATURES if known.get(name)]
    text = (
        f"{known.get('cpu_name') or platform.machine()}, {_counted(system.cores(), 'core')}, "
        f"with {', '.join(features) or 'no wide vectors'}"
    )
    if not features:
        return Outcome("note", f"{text}. Native code is slow without AVX2 or NEON.")
    if settings.products() == "bfloat16" and not bfloat16.is_fast():
        return Outcome("note", f"{text}. ABELE_PRODUCTS needs an AMD processor with avx512_bf16.")
    return Outcome("ok", text)


def _devices() -> Outcome:
    import torch

    names, gpus = devices.device_names(), torch.cuda.device_count()
    if not names:
        return Outcome("note", "The pool is empty. Unset ABELE_DEVICES to have devices.")
    for name in names:
        if name != "cpu" and torch.device(name).index >= gpus:
            return Outcome(
                "problem",
                f"ABELE_DEVICES lists {name}, but PyTorch sees {gpus} GPU(s). Correct the "
                "variable, or install a build of PyTorch for CUDA.",
            )
    free = devices.holders().count(None)
    text = f"{free} of {len(names)} free, on {', '.join(dict.fromkeys(names))}"
    if not free:
        return Outcome("note", f"{text}. `abele devices` shows who holds them.")
    if gpus and set(names) == {"cpu"}:
        return Outcome("note", f"{text}. Set ABELE_DEVICES=cuda:0 to use a GPU.")
    return Outcome("ok", text)


def _cache() -> Outcome:
    from abele.backends.native import cache

    folder, files, size = cache.usage()
    with tempfile.TemporaryDirectory(prefix="abele-") as scratch:
        (sample := Path(scratch, "sample.o")).touch()
        kept = cache.keep(cache.checksum(os.urandom(16)), sample)
    kept.unlink()
    if kept.parent != cache.folder():
        return Outcome(
            "problem",
            f"{cache.folder()} cannot be written, or others can write to it, so every run compiles "
            "again. Set ABELE_CACHE_DIR to a folder that only you can write to.",
        )
    return Outcome("ok", f"{folder}: {_counted(files, 'file')}, {size / 1e6:.1f} MB")


def _compiler() -> Outcome:
    from abele.backends.native import toolchain

    command = toolchain.compiler()
    if not (version := toolchain.version()):
        return Outcome("problem", f"{command[0]} gives no version. Name another compiler in CXX.")
    return Outcome("ok", f"{' '.join(command)}: {version}")


def _native_code() -> Outcome:
    with tempfile.TemporaryDirectory(prefix="abele-") as folder:
        steering = ("ABELE_", "POPTORCH_", "OMPI_")
        variables = {key: text for key, text in os.environ.items() if not key.startswith(steering)}
        variables |= {"ABELE_BACKEND": "native", "ABELE_CACHE_DIR": folder}
        command = [sys.executable, "-P", "-m", "abele_tools.trial"]
        done = subprocess.run(
            command, env=variables, capture_output=True, text=True, errors="replace"
        )
    if done.returncode:
        crash = f"It ended with status {done.returncode}. Name another compiler in CXX."
        return Outcome("problem", f"A trial failed. {done.stderr.strip() or crash}")
    instruction_set, asked, threads = json.loads(done.stdout.splitlines()[-1])
    text = f"{instruction_set} on {_counted(threads, 'thread')}; a training step matches PyTorch's"
    if threads < asked:
        return Outcome(
            "note",
            f"{text}. It asked for {asked} threads. Unset OMP_THREAD_LIMIT and "
            "OMP_DYNAMIC, or try again on an idle machine.",
        )
    if threads > system.cores():
        return Outcome(
            "note",
            f"{text}. This process may use only {_counted(system.cores(), 'core')}, so the "
            "threads wait for each other. Lower OMP_NUM_THREADS.",
        )
    return Outcome("ok", text)


def _op_builder() -> Outcome:
    from abele.custom_ops import build

    with tempfile.TemporaryDirectory(prefix="abele-") as folder:
        source = Path(folder, "op.cpp")
        source.write_text(_OP)
        try:
            build.build([source], source.with_suffix(".so"))
        except (AbeleError, FileNotFoundError) as error:
            reason = str(error).partition("\n")[0]
            return Outcome("note", f"Only ops in C++ are affected. They need C++20. {reason}")
    return Outcome("ok", "`abele build-op` built an op")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
