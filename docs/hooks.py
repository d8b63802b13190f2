"""What `make docs` adds to MkDocs, and to Griffe, which reads the docstrings for it."""

from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from popart.reserved import prefix_functions

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Make the README the first page, and bring in the files that pages link to outside docs/."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    for path in [ROOT / "LICENSE", *ROOT.glob("examples/**/*.py"), *ROOT.glob("examples/**/*.cpp")]:
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../examples/", "](examples/")


class Exports(griffe.Extension):
    """A package without `__all__` exports the classes and functions that it imports from itself."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.exports is None:
            for name, member in pkg.members.items():
                if isinstance(member, griffe.Alias) and not name.startswith("_"):
                    is_own = member.target_path.startswith(f"{pkg.name}.")
                    member.public = is_own and (member.is_class or member.is_function)


class Prefixes(griffe.Extension):
    """PopART's `reserved...Prefix` functions are made on import, so the source lacks them."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        if pkg.name == "popart":
            for name, function in prefix_functions().items():
                docstring = griffe.Docstring(function.__doc__)
                pkg.set_member(name, griffe.Function(name, docstring=docstring))
