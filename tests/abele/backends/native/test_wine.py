"""Code that Zig builds for Windows gives the host's results under Wine."""

import mmap
import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import native_targets
import numpy as np
import pytest
import torch
from native_models import MODELS, trained
from native_support import assert_matches_eager, run

from abele.backends.native import executable, fusion, toolchain, zig

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not zig.installed(), reason="The ziglang package is not installed."),
    pytest.mark.skipif(not shutil.which("wine"), reason="Wine is not installed."),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="Wine emulates no processor."),
]

TARGET = "x86_64-windows-gnu"
IMPORTS = {
    "kernel32": "CreateFileA CreateFileMappingA MapViewOfFile CreateThread WaitForSingleObject "
    "LoadLibraryA GetProcAddress ExitProcess",
    "msvcrt": "scanf printf fflush",
}


def build_guest(folder):
    jobs = []
    for name, functions in IMPORTS.items():
        (names := folder / f"{name}.def").write_text(f"LIBRARY {name}.dll\nEXPORTS\n{functions}\n")
        jobs.append(["dlltool", "-m", "i386:x86-64", "-d", names, "-l", names.with_suffix(".lib")])
    program = zig.installed()[:1]
    toolchain.run(jobs, folder, None, command=program)
    flags = ["-target", TARGET, "-O1", "-nostdlib", "-fno-builtin", "-fno-stack-protector"]
    files = [Path(__file__).with_name("wine_guest.c"), *(job[-1] for job in jobs)]
    flags += ["-Wl,--entry=mainCRTStartup", "-Wl,--subsystem=console", "-o", folder / "guest.exe"]
    toolchain.run([["cc", *flags, *files]], folder, None, command=program)


class Wine(native_targets._Emulator):
    def __init__(self, folder, variables):
        build_guest(folder)
        with (folder / "memory").open("w+b") as file:
            file.truncate(native_targets._SHARED_BYTES)
            self._memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(["wine", "guest.exe"], cwd=folder, env=variables, **pipes)
        self._base, self.parallel_for = map(int, self._process.stdout.readline().split())


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wine")
    # Wine is to offer no downloads, write no menus and start no debugger.
    unwanted = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe="
    variables = {"WINEPREFIX": str(folder / "prefix"), "WINEDLLOVERRIDES": unwanted}
    variables = os.environ | variables | {"WINEDEBUG": "-all", "DISPLAY": ""}
    try:
        yield Wine(folder, variables)
    finally:
        for option in ("--kill", "--wait"):
            subprocess.run(["wineserver", option], env=variables)
        shutil.rmtree(folder)


@pytest.fixture
def on_windows(wine, monkeypatch):
    """Calls a function whose native code runs under Wine, where three threads share small work."""
    monkeypatch.setenv("ABELE_BACKEND", "native")
    monkeypatch.setattr(fusion, "_SHARED_LOOP", 2000)
    monkeypatch.setattr(fusion, "_SHARED_CALL", 2000)

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setenv("CXX", shlex.join([*zig.installed(), "-target", TARGET]))
            patch.setattr(executable, "most_threads", lambda: 3)
            native_targets.run_in(patch, wine)
            return function(*arguments)

    return call


def test_training_gives_the_hosts_results(on_windows):
    # One test, so that only one of pytest's workers sets Wine up.
    for name in MODELS:
        tolerance = 4e-3 if name == "float16" else 2e-5
        ours, hosts = on_windows(trained, name), trained(name)
        torch.testing.assert_close(ours, hosts, rtol=tolerance, atol=tolerance)

    def wide(x, y):
        return x * y + (1 << 40), x // y, x.cumsum(0), x.sort().values, x.amax(), (x % 7).tan()

    integers = [torch.randint(1 << 50, (37,)), torch.randint(1, 1 << 12, (37,))]
    ((results, left),) = on_windows(run, [(wide, integers)])
    assert_matches_eager(results, wide, integers)
    assert not left
