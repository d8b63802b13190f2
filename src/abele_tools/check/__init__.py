"""Reads a program without running it, and says what will work and what needs a port."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from abele_tools import poplar
from abele_tools.check import sources, values
from abele_tools.check.custom_ops import CustomOps
from abele_tools.check.findings import Finding, Place, Verdict, report
from abele_tools.check.names import Names
from abele_tools.check.uses import Uses

__all__ = ["Finding", "Verdict", "check", "report"]


def check(paths: Sequence[Path], ops: Sequence[Path] = ()) -> tuple[list[Finding], int]:
    """The findings, and the number of files read. `ops` are as for `abele run --ops`.

    A folder stands for every source in it, and a script for itself and the modules beside it that
    it imports.
    """
    scripts, cpp_files = _gather([*paths, *ops])
    custom = CustomOps(replaced=bool(ops))
    for file in cpp_files:
        custom.learn_cpp(file)
    named = [(script, Names(script.tree)) for script in scripts]
    for script, names in named:
        with suppress(RecursionError):  # Judging the script reports it.
            custom.learn(script, names)
    findings = [finding for file in cpp_files for finding in custom.judge_cpp(file)]
    attributes = {name for _, names in named for name in names.attributes()}
    for script, names in named:
        findings += _judge(script, names, custom, attributes)
    return findings, len(scripts) + len(cpp_files)


def _gather(paths: Sequence[Path]) -> tuple[list[sources.Script], list[Path]]:
    scripts, cpp_files, seen = [], [], set()
    for path in paths:
        files = list(sources.files_under(path)) if path.is_dir() else [path]
        for file in files:
            if (real := os.path.realpath(file)) in seen:
                continue
            seen.add(real)
            if file.suffix in poplar.SOURCE_SUFFIXES:
                cpp_files.append(file)
                continue
            scripts.append(sources.parse(file))
            if not path.is_dir():
                files += sources.imported_files(scripts[-1], path.parent)
    return scripts, cpp_files


def _judge(
    script: sources.Script, names: Names, custom: CustomOps, attributes: set[str]
) -> Iterator[Finding]:
    yield from script.faults
    try:
        yield from Uses(script, names, attributes).findings()
        yield from custom.judge(script, names)
        yield from values.findings(script, names)
    except RecursionError:
        text = "An expression is nested too deeply, so part of this file was not checked."
        yield Finding(Place(script.file), Verdict.UNSURE, text)
