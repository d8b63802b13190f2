"""Judges a program's custom ops: the calls, the libraries that it loads and its C++ sources."""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from abele import custom_ops
from abele.functional.custom.registry import namespace
from abele_tools import poplar
from abele_tools.check.findings import Finding, Place, Verdict
from abele_tools.check.names import Names, argument
from abele_tools.check.sources import Script

_LOADERS = re.compile(
    r"ctypes\.(CDLL|PyDLL|(cdll|pydll)\.LoadLibrary)|torch\.ops\.load_library"
    r"|examples_utils\.(\w+\.)*load_lib|cppimport\.imp_from_filepath"
)
_DEFINERS = ("torch.library.custom_op", "torch.library.define")
_CPP_OP = re.compile(r'\bABELE_OP\(\s*"([^"]*)"\s*,\s*"(\w+)')
_CURE = "Supply its ops in Python with `abele run --ops FILE.py`."


class CustomOps:
    """Told first of everything that the program defines, it then judges each file."""

    def __init__(self, replaced: bool) -> None:
        self._replaced = replaced
        """Whether the program will be run with --ops."""
        self._supplied: dict[str, Path] = {}
        self._has_own_cpp = False

    def learn_cpp(self, file: Path) -> None:
        for domain, name in _CPP_OP.findall(poplar.read(file)):
            self._supplied[_key(domain, name)] = file
            self._has_own_cpp = True

    def learn(self, script: Script, names: Names) -> None:
        for call in _calls(names):
            callee = names.dotted(call.func)
            if callee.startswith("abele.custom_ops.") and callee.endswith(".register"):
                domain, name = argument(call, 0, "domain"), argument(call, 1, "name")
                self._supplied[_key(names.text(domain), names.text(name))] = script.file
            elif callee in _DEFINERS:
                self._supplied[names.text(argument(call, 0, "name")) or ""] = script.file

    def judge_cpp(self, file: Path) -> Iterator[Finding]:
        if line := poplar.include_line(file):
            if re.search(r"\bint\s+main\s*\(", poplar.read(file)):
                verdict, text = Verdict.PORT, "A program in Poplar C++ runs only on an IPU."
            elif self._replaced:
                verdict, text = Verdict.NO_EFFECT, "Poplar C++, which --ops replaces"
            else:
                verdict, text = Verdict.PORT, f"Poplar C++ runs only on an IPU. {_CURE}"
            yield Finding(Place(file, line), verdict, text)

    def judge(self, script: Script, names: Names) -> Iterator[Finding]:
        for call in _calls(names):
            callee, judgement = names.dotted(call.func), None
            if callee in ("poptorch.custom_op", "poptorch.ops.custom_op"):
                judgement = self._op(names, argument(call, 2, "domain"), argument(call, 1, "name"))
            elif isinstance(call.func, ast.Attribute) and call.func.attr == "customOp":
                domain, name = argument(call, 2, "domain"), argument(call, 0, "opName")
                judgement = self._op(names, domain, name)
            elif _LOADERS.fullmatch(callee) and call.args:
                judgement = self._library(script.file.parent, list(names.paths(call.args[0])))
            if judgement:
                yield Finding(script.place(call), *judgement)

    def _op(self, names: Names, *nodes: ast.expr | None) -> tuple[Verdict, str]:
        domain, name = map(names.text, nodes)
        if domain is None or name is None:
            return Verdict.UNSURE, "A custom op whose name is computed. It may need supplying."
        if file := self._supplied.get(_key(domain, name)):
            return Verdict.WORKS, f"The custom op {domain}.{name}, from {file}"
        if custom_ops.find(domain or "ai.onnx", name):
            return Verdict.WORKS, f"The custom op {domain}.{name}, which is built in"
        return Verdict.PORT, (
            f"The custom op {domain}.{name} is not built in. Write it in torch under "
            f"@abele.custom_ops.register({domain!r}, {name!r})."
        )

    def _library(self, folder: Path, paths: list[Path]) -> tuple[Verdict, str] | None:
        named = [path for path in paths if {".so", ".cpp"} & set(path.suffixes)]
        if not named:
            if self._replaced:
                return None
            return Verdict.UNSURE, f"Loads a library. If it is for Poplar: {_CURE}"
        for path in named:
            # A literal that starts with a slash is usually joined to the script's folder.
            file = path if path.is_absolute() and os.path.isfile(path) else folder / f"./{path}"
            if self._needs_poplar(file):
                if self._replaced:
                    return Verdict.WORKS, f"Loads {path.name}, which --ops replaces"
                return Verdict.PORT, f"Loads {path.name}, a library for Poplar. {_CURE}"
        return None

    def _needs_poplar(self, file: Path) -> bool:
        if file.suffix == ".cpp":
            return poplar.include_line(file) is not None
        if os.path.isfile(file):
            return poplar.is_linked(file)
        return not self._has_own_cpp and poplar.would_build(file)


def _calls(names: Names) -> Iterator[ast.Call]:
    return (node for node in names.nodes if isinstance(node, ast.Call))


def _key(domain: str | None, name: str | None) -> str:
    return f"{namespace(domain or '')}::{name}"
