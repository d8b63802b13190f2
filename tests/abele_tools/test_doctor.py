import os
import re
import subprocess
import sys

import torch
from click.testing import CliRunner

from abele.base import system
from abele_tools import doctor
from abele_tools.cli import main


def examined():
    done = CliRunner().invoke(main, ["doctor"])
    rows = re.findall(r"^(\S.{9}) (ok|note|problem) +(.*)", done.output, re.MULTILINE)
    return done.exit_code, {subject.strip(): (state, text) for subject, state, text in rows}


def test_a_sound_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("MKL_DYNAMIC", "false")  # Or PyTorch takes no more threads than cores.
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    status, rows = examined()
    assert status == 0, rows
    assert re.search(r": .*\d+\.\d+", rows["Compiler"][1])
    assert re.match(r"(AVX-512|AVX2|SSE2|NEON) on 1 thread;", rows["Native"][1])
    assert "asked for 2 threads" in rows["Native"][1] or system.cores() == 1
    assert rows["PyTorch"] == ("ok", torch.__version__)
    assert rows["Compiler"][0] == rows["C++ ops"][0] == rows["Cache"][0] == "ok"
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_each_fault_is_named_with_its_cure(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "popdist.py").touch()
    monkeypatch.setenv("ABELE_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setenv("CXX", "false")  # Only trying it shows that it is no compiler.
    monkeypatch.setenv("ABELE_DEVICES", "cuda:99")
    monkeypatch.setenv("ABELE_BACKEND", "fast")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.0"))
    monkeypatch.delitem(doctor.sys.modules, "popdist", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    status, rows = examined()
    assert status == 1
    cures = {"Abele": "PYTHONPATH", "PyTorch": "pip install", "Settings": "auto, native or replay"}
    cures |= {"Devices": "ABELE_DEVICES", "Cache": "ABELE_CACHE_DIR", "Compiler": "in CXX"}
    cures |= {"Native": "Install g++"}
    for subject, cure in cures.items():
        assert rows[subject][0] == "problem"
        assert cure in rows[subject][1]
    assert rows["C++ ops"][0] == "note"


def test_a_torch_that_cannot_be_imported_is_a_problem_and_no_crash(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libgomp is missing')")
    command = [sys.executable, "-c", "from abele_tools.cli import main; main(['doctor'])"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search("PyTorch +problem +libgomp is missing", done.stdout)
    assert "C++ ops" in done.stdout


def test_more_threads_than_cores_are_noted(monkeypatch):
    trial = subprocess.CompletedProcess([], 0, '["AVX2", 3, 3]')
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: trial)
    for cores, state in (2, "note"), (3, "ok"):
        monkeypatch.setattr(system, "cores", lambda cores=cores: cores)
        assert doctor._native_code().state == state
