"""Only `base.system` needs POSIX. `make lint` also checks all the source against Windows' names."""

import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from abele.base import system
from abele_tools import cli, poprun


@pytest.mark.long
def test_the_front_ends_train_without_the_names_of_posix(backend, tmp_path):
    program = Path(__file__).with_name("portable_program.py")
    command = [sys.executable, "-X", "warn_default_encoding", program, "--like-windows"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["through_the_decorator", "through_poptorch", "through_popart"]


def test_what_windows_lacks_is_refused_with_a_cure(monkeypatch, tmp_path):
    monkeypatch.setattr(system, "NAME", "windows")
    (source := tmp_path / "op.cpp").touch()
    for command, arguments in [
        (poprun.main, ["--num-instances=2", sys.executable, "--version"]),
        (cli.main, ["build-op", str(source), "-o", str(tmp_path / "op.so")]),
    ]:
        done = CliRunner().invoke(command, arguments)
        assert done.exit_code == 1
        assert "on Windows" in done.output and "WSL" in done.output
