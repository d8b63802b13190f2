"""Whatever happens to the compiler or the cache, `auto` goes on training."""

import multiprocessing
import subprocess
import threading

import pytest
from waiting import eventually

from abele.backends import auto, native
from abele.backends.native import cache, toolchain


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(auto, "WORTH_COMPILING", 1e-9)
    monkeypatch.setattr(auto, "WORTH_WAITING", 1e-9)
    monkeypatch.setattr(auto, "_warned", set())


def train(tally):
    training = tally(4, 1, 1)
    training.run()
    assert training.updates() == 4


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "was not found"),
        ("exit 3", "failed with status 3"),
        ("kill -KILL $$", "killed by signal 9"),
        ("sleep 600", "did not finish"),
        ('for last; do :; done; echo junk > "$last"', "could not be loaded"),
    ],
    ids=["missing", "fails", "killed", "hangs", "junk"],
)
def test_a_broken_compiler(script, reason, tally, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CXX", str(compiler := tmp_path / "compiler"))
    if script:
        compiler.write_text(f"#!/bin/sh\n{script}\n")
        compiler.chmod(0o700)
    if reason == "did not finish":
        monkeypatch.setattr(toolchain, "TIME_LIMIT", 0.1)
    train(tally)
    assert [reason in record.getMessage() for record in caplog.records] == [True]
    monkeypatch.setenv("ABELE_BACKEND", "native")
    with pytest.raises(tally.Error, match=reason):
        train(tally)


def test_no_memory_for_generating_code(tally, monkeypatch, caplog):
    def generate(program):
        raise MemoryError

    monkeypatch.setattr(native, "generate", generate)
    train(tally)
    assert ["MemoryError" in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_can_fill_the_cache_at_once(tmp_path):
    def fill():
        for _ in range(30):
            assert cache.keep(key, built).read_bytes() == cache.find(key).read_bytes() == code

    key, code, built = "0" * 32, b"code" * 9999, tmp_path / "built.so"
    built.write_bytes(code)
    writers = [multiprocessing.get_context("fork").Process(target=fill) for _ in range(3)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert cache.usage().entries == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forked_as_the_compiler_starts_does_not_stall_it(monkeypatch, tmp_path):
    worker = multiprocessing.get_context("fork").Process(target=threading.Event().wait)
    forking, fork_exec = threading.Thread(target=worker.start), subprocess._fork_exec

    def forked_meanwhile(*args):
        if forking.ident is None:
            forking.start()
            forking.join(0.3)
        return fork_exec(*args)

    monkeypatch.setattr(subprocess, "_fork_exec", forked_meanwhile)
    monkeypatch.setenv("CXX", "true")
    (building := threading.Thread(target=toolchain.run, args=([[]], tmp_path, None))).start()
    try:
        eventually(lambda: not building.is_alive())
    finally:
        forking.join()
        worker.kill()
        worker.join()
