"""Makes the body of a loop in somebody else's function a function of its own, to be compiled.

No statement is changed or reordered, and each keeps its file and line.
"""

import ast
import linecache
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from abele.errors import CaptureError

_RUN, _BODY = "_abele_run", "_abele_body"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_BOUND_TO_THE_FRAME = (ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal)


def with_loop_body(
    function: Any, source: str, run: Callable[[Callable[[], bool]], bool]
) -> Callable[..., Any]:
    """A copy of `function` that calls `run(body)` at each turn of a loop.

    It is the innermost `for` loop that uses the attribute named `source`. `body` holds the
    statements that follow the last such use, and `run` must call it and return its result.
    """
    module, code = _source_of(function), function.__code__
    definition: Any = next(x for x in ast.walk(module) if _defines(x, code))
    loops = [x for x in ast.walk(definition) if isinstance(x, ast.For) and _uses(x, source)]
    if not loops:
        raise CaptureError(f"It has no loop of its own that reads {source}")
    loop = loops[-1]
    start = max((n + 1 for n, x in enumerate(loop.body) if _uses(x, source)), default=0)
    body, loop.body = loop.body[start:], loop.body[:start]
    if not body or any(isinstance(x, _BOUND_TO_THE_FRAME) for x in _own_nodes(body)):
        raise CaptureError(f"Its loop over {source} is empty, returns or yields")
    if {"locals", "vars", "eval", "exec", "super"} & _loaded(body) or "locals" in code.co_names:
        raise CaptureError("It looks at its own variables")

    closures = [x for x in _own_nodes(body) if isinstance(x, _SCOPES)]
    needed = _loaded([definition, *closures]) | _loaded_before_stored(body, set())
    shared = sorted(needed & {*code.co_varnames, *code.co_cellvars})
    declared = [*code.co_freevars, *shared]
    outer = [
        statement.names
        for statement in _own_nodes(definition.body)
        if type(statement) is ast.Global
    ]
    lines = [f"def {_BODY}():", " pass"]
    lines += [f" nonlocal {name}" for name in declared if name != "__class__"]
    lines += [f" global {name}" for names in outer for name in names]
    lines += [f"if {_RUN}({_BODY}): break"]
    # A bare annotation makes a variable belong to a function without giving it a value.
    lines += [f"{name}: object" for name in shared]
    added: Any = ast.parse("\n".join(lines)).body
    for node in ast.walk(ast.Module(added, [])):
        ast.copy_location(node, body[0])
    added[0].body += map(_Exits().visit, body)
    loop.body += added
    definition.args.kwonlyargs.append(ast.arg(_RUN))
    definition.args.kw_defaults.append(None)
    try:
        made: Any = _code_in(ast.fix_missing_locations(module), code)
    except SyntaxError as error:
        raise CaptureError(f"Its loop's body cannot be a function ({error.msg})") from None
    copy = types.FunctionType(
        made, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return partial(copy, **{_RUN: run})


class _Exits(ast.NodeTransformer):
    """Makes a loop's body return True for `break`, and False for `continue`."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Break | ast.Continue):
            return ast.copy_location(ast.Return(ast.Constant(type(node) is ast.Break)), node)
        if isinstance(node, ast.For | ast.While):
            node.orelse = list(map(self.visit, node.orelse))
            return node
        return node if isinstance(node, _SCOPES) else self.generic_visit(node)


def _source_of(function: Any) -> ast.Module:
    with suppress(AttributeError, SyntaxError):
        code = function.__code__
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
        if _code_in(module, code) == code:
            return module
    raise CaptureError("Its source is missing, or has changed since it was imported")


def _code_in(module: ast.Module, like: types.CodeType) -> types.CodeType | None:
    """What `module` compiles to for the function that has the name and the line of `like`."""
    pending = [compile(module, like.co_filename, "exec", dont_inherit=True)]
    for code in pending:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        pending += [item for item in code.co_consts if isinstance(item, types.CodeType)]
    return None


def _defines(node: Any, code: types.CodeType) -> bool:
    named = isinstance(node, ast.FunctionDef) and node.name == code.co_name
    return named and min(x.lineno for x in (node, *node.decorator_list)) == code.co_firstlineno


def _uses(node: ast.AST, attribute: str) -> bool:
    return any(isinstance(x, ast.Attribute) and x.attr == attribute for x in ast.walk(node))


def _own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all within them, but for the insides of functions and classes."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from _own_nodes(ast.iter_child_nodes(node))


def _loaded(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that must have a value for these nodes to run."""
    inner = [x for node in nodes for x in ast.walk(node)]
    names = [x for x in inner if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Store)]
    updated = [x.target for x in inner if isinstance(x, ast.AugAssign)]
    return {x.id for x in (*names, *updated) if isinstance(x, ast.Name)}


def _loaded_before_stored(statements: list[ast.stmt], stored: set[str]) -> set[str]:
    """The variables that may be read with an older value. Adds those surely set to `stored`."""
    found: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.If):
            found |= _loaded([statement.test]) - stored
            first, second = set(stored), set(stored)
            found |= _loaded_before_stored(statement.body, first)
            found |= _loaded_before_stored(statement.orelse, second)
            stored |= first & second
        elif isinstance(statement, ast.With) and all(_uses(x, "no_grad") for x in statement.items):
            # Any other context manager might swallow an exception.
            found |= _loaded(statement.items) - stored
            found |= _loaded_before_stored(statement.body, stored)
        else:
            found |= _loaded([statement]) - stored
            for target in statement.targets if isinstance(statement, ast.Assign) else ():
                parts = target.elts if isinstance(target, ast.Tuple) else [target]
                stored |= {part.id for part in parts if isinstance(part, ast.Name)}
    return found
