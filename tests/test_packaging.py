"""A wheel holds only what pyproject.toml lists, and a checkout hides what it leaves out."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_of_the_packages_is_in_the_wheel():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert tools["packages"]["find"] == {"where": ["src"]}  # Which finds every folder.
    packages = [path.parent for path in (ROOT / "src").glob("*/__init__.py")]
    patterns = ["**/*.py", "**/*.pyc", *tools["package-data"]["*"]]
    listed = {path for each in packages for pattern in patterns for path in each.glob(pattern)}
    files = {path for each in packages for path in each.rglob("*") if path.is_file()}
    assert any(path.suffix == ".h" for path in files)
    assert files - listed == set()
