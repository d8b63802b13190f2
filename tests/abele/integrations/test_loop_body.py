"""A function whose loop's body has been made a function does what it did before."""

import runpy

import pytest

from abele import CaptureError
from abele.integrations.loop_body import with_loop_body

SOURCE = """
import contextlib

calls = 0

class Base:
    source = range(7)

    def end(self):
        return "end"

class Learner(Base):
    __scale = 2

    def exits(self, stop=5, *, skip=1):
        seen = []
        for epoch in range(2):
            for item in self.source:
                if item == skip:
                    continue
                for inner in range(3):
                    if inner == 1:
                        break
                    seen.append(inner)
                else:
                    break
                if item == stop + 2 * epoch:
                    break
                last = item * self.__scale
            else:
                seen.append("all")
        return seen, last, super().end()

    def carries(self):
        global calls
        calls, seen, late = 0, [], []
        for number in range(7):
            item = self.source[number]
            if item % 3 == 0:
                kept = item
            with contextlib.suppress(ZeroDivisionError):
                ratio = 1 / (item - 2)
            own = item + 1
            calls += 1
            seen.append((kept, ratio))
            late.append(lambda: own)
        return seen, [each() for each in late], calls

    def returns(self):
        for item in self.source:
            return item

    def looks(self):
        for item in self.source:
            print(locals())

    def annotates(self):
        for item in self.source:
            last: int = item
        return last

    def delegates(self):
        return self.exits()
"""


@pytest.fixture
def learner(tmp_path):
    (tmp_path / "learner.py").write_text(SOURCE)
    return runpy.run_path(str(tmp_path / "learner.py"))["Learner"]


@pytest.mark.parametrize(("name", "turns"), [("exits", 13), ("carries", 7)])
def test_results_are_the_same(learner, name, turns):
    function, bodies = getattr(learner, name), []
    changed = with_loop_body(function, "source", lambda body: bodies.append(body) or body())
    assert changed(learner()) == function(learner())
    assert len(bodies) == turns


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("returns", "returns or yields"),
        ("looks", "own variables"),
        ("annotates", "cannot be a function"),
        ("delegates", "no loop"),
    ],
)
def test_what_cannot_be_split_is_an_error(learner, name, match):
    with pytest.raises(CaptureError, match=match):
        with_loop_body(getattr(learner, name), "source", lambda body: body())


@pytest.mark.parametrize("text", [SOURCE.replace("== skip", "!= skip"), "def broken(", ""])
def test_source_that_has_changed_is_not_used(learner, tmp_path, text):
    (tmp_path / "learner.py").write_text(text)
    with pytest.raises(CaptureError, match="has changed"):
        with_loop_body(learner.exits, "source", lambda body: body())
