import re
import sys
import types
from pathlib import Path

import pytest
import torch

import poptorch
from abele.functional.custom import registry
from poptorch import _structures

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def program_of(page):
    """A page's Python blocks, with blank lines for the rest, so that errors give its own lines."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    return program


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a page as a module in an empty folder, and undo what it registers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry._functions, "_entries", {})
    monkeypatch.setattr(_structures, "_parsers", {})
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))

    def run(page):
        exec(compile(program_of(page), page, "exec"), vars(module))
        return module

    yield run
    for item in vars(module).values():
        if isinstance(item, poptorch.PoplarExecutor):
            item.destroy()


# The page on graphs is run in tests/poptorch_geometric, which keeps PyG out of this process.
PROGRAMS = [page for page in PAGES if program_of(page) and page.name != "geometric.md"]


@pytest.mark.parametrize("page", PROGRAMS, ids=lambda page: page.name)
def test_the_code_of_a_page_runs_without_warnings(page, run, caplog, recwarn):
    run(page)
    assert caplog.messages == []
    assert [str(item.message) for item in recwarn if item.category is UserWarning] == []


def test_the_readmes_example_trains(run):
    run(ROOT / "README.md")
    torch.manual_seed(0)
    assert not torch.equal(torch.load("model.pt")["weight"], torch.nn.Linear(64, 10).weight)


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose_of(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
                known = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
                assert anchor in known, f"{page.name} links to {path}#{anchor}"


def test_the_readme_links_to_every_page():
    for page in PAGES[1:]:
        assert f"({page.relative_to(ROOT).as_posix()})" in prose_of(PAGES[0])


def test_the_promises_name_tests_that_exist():
    rows = [line for line in prose_of(ROOT / "docs/reliability.md").splitlines() if "|" in line]
    cited = [name for row in rows for name in re.findall("`(.*?)`", row.split("|")[-2])]
    source = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/**/test_*.py"))
    assert cited
    for name in cited:
        if name.endswith(".py"):
            assert (ROOT / "tests" / name).exists()
        elif "_" in name:
            assert f"def test_{name.rstrip('…')}" in source, name
