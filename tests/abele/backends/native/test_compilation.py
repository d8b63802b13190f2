"""The cache, and compilers that are missing, fail, hang or are killed."""

import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from native_support import plan, run
from waiting import eventually, is_running

from abele.backends import native
from abele.backends.native import cache, compilation, sharing, toolchain
from abele.backends.native.kernels import library
from abele.errors import CompilerError
from abele_tools.cli import main

KEY = "0" * 32


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "caché folder"))
    monkeypatch.setattr(cache, "_stand_ins", {})
    return cache.folder()


@pytest.fixture
def source():
    return native.generate(plan([(torch.neg, [torch.zeros(3)])])[0])


@pytest.fixture
def built(tmp_path):
    path = tmp_path / "built.so"
    path.write_bytes(b"code" * 25)
    return path


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Make CXX a shell script."""

    def install(script):
        path = tmp_path / "my compiler"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o700)
        monkeypatch.setenv("CXX", str(path))

    return install


@pytest.fixture
def hanging(compiler, tmp_path):
    """Make CXX hang in a child. Returns a function that lists the children that are alive."""
    record = tmp_path / "children"
    record.touch()
    compiler(f"sleep 300 & echo $! >> '{record}'; wait")

    return lambda: [pid for pid in record.read_text().split() if is_running(pid)]


def test_parts_of_the_library_that_are_begun_early_are_compiled_once(source, monkeypatch):
    files, original = [], toolchain.run

    def noting(jobs, *arguments, **options):
        files.extend(Path(job[-3]).name for job in jobs if "-c" in job)
        original(jobs, *arguments, **options)

    monkeypatch.setattr(toolchain, "run", noting)
    monkeypatch.setattr(compilation, "_MANY_NODES", 1)
    monkeypatch.setitem(library._SOURCES, "gemm", ("pack",))
    with native.library_begun(source.program, threading.Event()):
        path = native.build(source)
    with native.library_begun(source.program, threading.Event()):
        assert native.build(source) == path
    assert sorted(files) == ["pack.cpp", "program0.cpp", "runtime.cpp"]


def test_a_missing_compiler_is_reported_by_the_build_alone(source, monkeypatch):
    monkeypatch.setattr(compilation, "_MANY_NODES", 1)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with native.library_begun(source.program, threading.Event()), pytest.raises(CompilerError):
        native.build(source)


def test_a_warm_cache_needs_no_compiler_and_a_damaged_entry_is_rebuilt(source, monkeypatch):
    assert native.cached(source) is None
    path = native.build(source)
    whole = path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert native.build(source) == native.cached(source) == path
        patch.setattr(toolchain, "host_fingerprint", lambda: "another processor")
        assert native.cached(source) is None
    path.write_bytes(whole[:1000])
    assert native.cached(source) is None
    assert native.build(source).read_bytes() == whole


def test_code_in_several_files_has_each_function_once(source, monkeypatch):
    monkeypatch.setattr("abele.backends.native.source._LEAST_FILE", 1)
    files = source.files(3)
    assert len(files) == 3
    bodies = sharing.share(list(source.functions)).bodies
    assert all(sum(f"{{\n{body}\n}}" in file for file in files) == 1 for body in bodies)
    assert native.build(source).exists()


def test_the_cache_is_private(folder, built):
    assert cache.keep(KEY, built).stat().st_mode & 0o077 == folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    assert cache.find(KEY) is None
    assert cache.keep(KEY, built).parent != folder


def test_a_cache_that_cannot_be_written_is_bypassed(built, monkeypatch):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(built / "under a file"))
    assert cache.keep(KEY, built).read_bytes() == built.read_bytes()
    assert cache.find(KEY) is not None


def test_many_writers_leave_one_whole_entry(built):
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: cache.keep(KEY, built), range(64)))
    assert paths == {cache.find(KEY)}
    assert cache.usage().entries == 1


def test_the_entries_used_longest_ago_go_first(built, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 350)
    for age, digit in enumerate("123"):
        os.utime(cache.keep(digit * 32, built), (age, age))
    cache.find("1" * 32)
    cache.keep("4" * 32, built)
    assert [digit for digit in "1234" if cache.find(digit * 32)] == ["1", "3", "4"]


def test_the_command_shows_and_clears_only_the_cache(folder, built):
    cache.keep(KEY, built)
    (folder / "notes.txt").write_text("mine")
    shown = CliRunner().invoke(main, ["cache"]).output
    assert str(folder.parent) in shown and "1 file," in shown
    assert CliRunner().invoke(main, ["cache", "--clear"]).exit_code == 0
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_missing_compiler_is_named(source, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler --flag")
    with pytest.raises(CompilerError, match=r"no-such-compiler.*ABELE_BACKEND=replay"):
        native.build(source)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(toolchain.zig, "installed", lambda: None)
    with pytest.raises(CompilerError, match=r"No C\+\+ compiler.*\[compiler\]"):
        native.build(source)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo out of ideas; exit 3", r"(?s)status 3.*out of ideas"),
        ("kill -KILL $$", "killed by signal 9"),
        ("exit 0", "wrote no library"),
    ],
)
def test_a_failed_compilation_is_reported_and_not_kept(source, compiler, script, message):
    compiler(script)
    with pytest.raises(CompilerError, match=message):
        native.build(source)
    assert cache.usage().entries == 0


def test_a_hung_compiler_is_stopped(source, hanging, monkeypatch):
    monkeypatch.setattr(toolchain, "TIME_LIMIT", 0.3)
    with pytest.raises(CompilerError, match="did not finish"):
        native.build(source)
    eventually(lambda: not hanging())


def test_compilation_can_be_cancelled(source, hanging):
    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        building = pool.submit(native.build, source, cancel)
        eventually(hanging)
        cancel.set()
        with pytest.raises(CompilerError, match="cancelled"):
            building.result()
    eventually(lambda: not hanging())


def test_the_compiler_dies_with_a_killed_python(hanging, tmp_path):
    # The module is run from its file, since its package would spend a second importing torch.
    script = "import runpy, sys; runpy.run_path(sys.argv[1])['run']([[]], sys.argv[2], None)"
    with subprocess.Popen(
        [sys.executable, "-c", script, Path(toolchain.__file__), tmp_path]
    ) as child:
        try:
            eventually(hanging)
        finally:
            child.kill()
    eventually(lambda: not hanging())


def test_fast_math_in_cxx_is_undone_and_has_its_own_key(source, monkeypatch):
    plain, command = native.program_key(source), shlex.join(toolchain.compiler())
    monkeypatch.setenv("CXX", f"{command} -Ofast -ffast-math")
    assert native.program_key(source) != plain
    x = torch.tensor([1.3, 2.7, -0.6, torch.nan]).repeat(8)
    (outcome,) = run([(lambda x: [x.floor(), x.isnan()], [x])])
    torch.testing.assert_close(outcome.results, [x.floor(), x.isnan()], equal_nan=True)
    assert sys.float_info.min / 2 > 0


def test_a_compiler_that_forces_fast_math_is_refused(source, compiler):
    compiler(f'exec {shlex.join(toolchain.compiler())} "$@" -ffast-math')
    with pytest.raises(CompilerError, match="forces fast-math"):
        native.build(source)
