"""Works out what a script's names stand for, as far as that can be read off its text."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Names:
    def __init__(self, tree: ast.Module) -> None:
        self.nodes = list(ast.walk(tree))
        self._parents = {c: node for node in self.nodes for c in ast.iter_child_nodes(node)}
        self._bindings: dict[tuple[ast.AST, str], list[ast.expr | str | None]] = defaultdict(list)
        self.starred: list[str] = []
        """The modules of `from module import *`."""
        for node in self.nodes:
            for name, meaning in self._bound_by(node):
                self._bindings[next(self._scopes(node)), name].append(meaning)

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def meanings(self, node: ast.expr) -> list[ast.expr | str | None]:
        """All that a variable is bound to: expressions, imported names, and None for the rest."""
        name = _variable(node)
        for scope in self._scopes(node) if name else ():
            if (scope, name) in self._bindings:
                return self._bindings[scope, name]
        return []

    def dotted(self, node: ast.expr) -> str:
        """The full name of something imported, such as `ctypes.CDLL`, or an empty string."""
        if isinstance(node, ast.Attribute):
            return (owner := self.dotted(node.value)) and f"{owner}.{node.attr}"
        return next((each for each in self.meanings(node) if isinstance(each, str)), "")

    def text(self, node: ast.expr | None) -> str | None:
        """The value of a string literal, or of a variable that is only ever bound to one."""
        meanings = [node] if node is None else self.meanings(node) or [node]
        match meanings:
            case [ast.Constant(str(value))]:
                return value
        return None

    def paths(self, node: ast.expr) -> Iterator[Path]:
        """The string literals that go into an expression, through variables too."""
        parts = list(ast.walk(node))
        for part in parts:
            if isinstance(part, ast.Constant) and isinstance(part.value, str):
                yield Path(part.value.replace("\0", ""))
            for meaning in self.meanings(part) if isinstance(part, ast.expr) else ():
                if isinstance(meaning, ast.expr) and meaning not in parts:
                    parts.extend(ast.walk(meaning))

    def attributes(self) -> Iterator[str]:
        """The names that the script may give to attributes of its objects."""
        for node in self.nodes:
            match node:
                case ast.Attribute(attr=name, ctx=ast.Store()) | ast.Constant(str(name)):
                    yield name
                case ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                    if any(isinstance(each, ast.ClassDef) for each in self.ancestors(node)):
                        yield name

    def _scopes(self, node: ast.AST) -> Iterator[ast.AST]:
        return (each for each in self.ancestors(node) if isinstance(each, _SCOPES))

    def _bound_by(self, node: ast.AST) -> Iterator[tuple[str, ast.expr | str | None]]:
        match node:
            case ast.Import(aliases):
                for alias in aliases:
                    top = alias.name.partition(".")[0]
                    yield (alias.asname, alias.name) if alias.asname else (top, top)
            case ast.ImportFrom(module, aliases, level):
                for alias in aliases:
                    if alias.name == "*" and module and not level:
                        self.starred.append(module)
                    yield alias.asname or alias.name, None if level else f"{module}.{alias.name}"
            case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) if _variable(node):
                match self._parents[node]:
                    case ast.Assign(value=ast.Constant(None)):
                        pass  # A place holder, as after an import that failed.
                    case ast.Assign(value=value) | ast.AnnAssign(value=value):
                        yield _variable(node), value
                    case _:
                        yield _variable(node), None
            case ast.arg(name):
                yield name, None
            case ast.FunctionDef(name) | ast.ClassDef(name):
                if not isinstance(self._parents[node], ast.ClassDef):
                    yield name, None


def argument(call: ast.Call, position: int, keyword: str) -> ast.expr | None:
    if position < len(call.args):
        spread = any(isinstance(each, ast.Starred) for each in call.args[: position + 1])
        return None if spread else call.args[position]
    return next((each.value for each in call.keywords if each.arg == keyword), None)


def _variable(node: ast.AST) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name("self"), name):
            return f"self.{name}"
    return ""
