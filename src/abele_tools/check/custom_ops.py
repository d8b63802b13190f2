"""Judges a program's custom ops: the calls, the libraries that it loads and its C++ sources."""

import ast
import os
import re
from collections.abc import Iterator
from inspect import Signature
from pathlib import Path

from abele import custom_ops
from abele.functional.custom.registry import namespace
from abele_tools import poplar
from abele_tools.check import signatures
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
        self._signatures: dict[str, Signature] = {}
        self._called: set[tuple[str | None, str | None]] = set()
        self._has_own_cpp = False

    @property
    def _all_known(self) -> bool:
        """Whether the program calls custom ops, and Abele has each of them."""
        return bool(self._called) and all(
            domain and name and custom_ops.find(domain, name) for domain, name in self._called
        )

    def learn_cpp(self, file: Path) -> None:
        for domain, name in _CPP_OP.findall(poplar.read(file)):
            self._supplied[_key(domain, name)] = file
            self._has_own_cpp = True

    def learn(self, script: Script, names: Names) -> None:
        for call in _calls(names):
            callee = names.dotted(call.func)
            if callee.startswith("abele.custom_ops.") and callee.endswith(".register"):
                domain, name = argument(call, 0, "domain"), argument(call, 1, "name")
                key, function = _key(names.text(domain), names.text(name)), names.parent(call)
                self._supplied[key] = script.file
                if isinstance(function, ast.FunctionDef) and function.decorator_list == [call]:
                    self._signatures[key] = signatures.of_function(function)
            elif _is_op_call(call, callee):
                self._called.add(_identity(names, call))
            elif callee in _DEFINERS:
                self._supplied[names.text(argument(call, 0, "name")) or ""] = script.file

    def judge_cpp(self, file: Path) -> Iterator[Finding]:
        if line := poplar.include_line(file):
            if re.search(r"\bint\s+main\s*\(", poplar.read(file)):
                verdict, text = Verdict.PORT, "A program in Poplar C++ runs only on an IPU."
            elif self._replaced:
                verdict, text = Verdict.NO_EFFECT, "Poplar C++, which --ops replaces"
            elif self._all_known:
                verdict, text = Verdict.NO_EFFECT, "Poplar C++, which `abele run` replaces"
            else:
                verdict, text = Verdict.PORT, f"Poplar C++ runs only on an IPU. {_CURE}"
            yield Finding(Place(file, line), verdict, text)

    def judge(self, script: Script, names: Names) -> Iterator[Finding]:
        for call in _calls(names):
            callee, judgement = names.dotted(call.func), None
            if _is_op_call(call, callee):
                judgement = self._op(names, call)
            elif _LOADERS.fullmatch(callee) and call.args:
                judgement = self._library(script.file.parent, list(names.paths(call.args[0])))
            if judgement:
                yield Finding(script.place(call), *judgement)

    def _op(self, names: Names, call: ast.Call) -> tuple[Verdict, str]:
        domain, name = _identity(names, call)
        if domain is None or name is None:
            return Verdict.UNSURE, "A custom op whose name is computed. It may need supplying."
        key = _key(domain, name)
        if key in self._supplied:
            origin, signature = f"from {self._supplied[key]}", self._signatures.get(key)
        elif op := custom_ops.find(domain or "ai.onnx", name):
            origin, signature = "which is built in", op.signature()
        else:
            return Verdict.PORT, (
                f"The custom op {domain}.{name} is not built in. Write it in torch under "
                f"@abele.custom_ops.register({domain!r}, {name!r})."
            )
        if signature and (fault := signatures.misfit(signature, names, call)):
            return Verdict.PORT, f"The custom op {domain}.{name}, {origin}, {fault}."
        return Verdict.WORKS, f"The custom op {domain}.{name}, {origin}"

    def _is_replaced(self, library: Path) -> bool:
        """Whether `abele run` stands in for a library for Poplar, with ops that it has."""
        known = library.suffix == ".cpp" or library.exists() or poplar.has_sources(library)
        return self._replaced or (self._all_known and known)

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
                if self._is_replaced(file):
                    return Verdict.WORKS, f"Loads {path.name}, which `abele run` replaces"
                if self._all_known:
                    return Verdict.UNSURE, (
                        f"Loads {path.name}, whose ops Abele has. If `abele run` does not find "
                        "its sources, name it with --library."
                    )
                return Verdict.PORT, f"Loads {path.name}, a library for Poplar. {_CURE}"
        return None

    def _needs_poplar(self, file: Path) -> bool:
        if file.suffix == ".cpp":
            return poplar.include_line(file) is not None
        if os.path.isfile(file):
            return poplar.is_linked(file)
        return not self._has_own_cpp and (poplar.is_named_as_ops(file) or poplar.has_sources(file))


def _calls(names: Names) -> Iterator[ast.Call]:
    return (node for node in names.nodes if isinstance(node, ast.Call))


def _is_op_call(call: ast.Call, callee: str) -> bool:
    return callee in ("poptorch.custom_op", "poptorch.ops.custom_op") or signatures.is_popart(call)


def _identity(names: Names, call: ast.Call) -> tuple[str | None, str | None]:
    """The domain and name of the op that is called."""
    name = argument(call, 0, "opName") if signatures.is_popart(call) else argument(call, 1, "name")
    return names.text(argument(call, 2, "domain")), names.text(name)


def _key(domain: str | None, name: str | None) -> str:
    return f"{namespace(domain or '')}::{name}"
