"""The examples of `abele.compile`, run from their command lines."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.long


@pytest.fixture
def run(monkeypatch, capsys, tmp_path, one_thread):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        output = capsys.readouterr().out
        assert re.search(r"Eager [\d.]+ s, Abele [\d.]+ s", output)
        return output

    monkeypatch.setenv("ABELE_BACKEND", "native")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return run


def numbers(pattern, output):
    return [float(number) for number in re.findall(pattern, output)]


def ran_compiled(step, output):
    compiled, eager = re.search(rf"{step}: (\d+) compiled, (\d+) eager", output).groups()
    return int(compiled) > 10 * int(eager)


def test_ppo_solves_cartpole(run):
    output = run("ppo.py", "--cached")
    compiled, eager = numbers(r"Solved after \d+ steps: mean return (\d+)", output)
    assert min(compiled, eager) >= 475
    assert ran_compiled("act", output) and ran_compiled("update", output)


def test_the_pinn_finds_the_exact_solution(run):
    output = run("pinn.py", "--steps=1500", "--plot=u.png")
    compiled, eager = numbers(r"Largest error after 1500 steps: (\S+)", output)
    assert max(compiled, eager) < 0.05
    assert ran_compiled("step", output) and "from an empty cache" in output
    with Image.open("u.png") as plot:
        assert plot.format == "PNG"


def test_the_gpt_learns_as_eager_does(run):
    output = run("char_gpt.py", "--cached", "--steps=100")
    compiled, eager = numbers(r"(\S+) after", output)
    assert compiled == pytest.approx(eager, abs=0.02)
    assert compiled < 0.6 * min(numbers(r"(\S+) before", output))
    assert ran_compiled("step", output)


@pytest.mark.parametrize(("content", "message"), [(b"short", "but has 5"), (b"\xff", "as UTF-8")])
def test_the_gpt_refuses_a_bad_file(run, content, message):
    Path("book.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("char_gpt.py", "book.txt")
