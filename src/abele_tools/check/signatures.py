"""Compares the call of a custom op with the inputs and attributes that its function takes."""

import ast
from inspect import Parameter, Signature

from abele_tools.check.names import Names, argument


def is_popart(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and call.func.attr == "customOp"


def of_function(function: ast.FunctionDef) -> Signature:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parameters = [
        Parameter(each.arg, kind, default=default or Parameter.empty)
        for kind, group, values in (
            (Parameter.POSITIONAL_OR_KEYWORD, positional, defaults),
            (Parameter.VAR_POSITIONAL, [given.vararg], [None]),
            (Parameter.KEYWORD_ONLY, given.kwonlyargs, given.kw_defaults),
            (Parameter.VAR_KEYWORD, [given.kwarg], [None]),
        )
        for each, default in zip(group, values, strict=True)
        if each is not None
    ]
    return Signature(list({each.name: each for each in parameters}.values()))


def misfit(signature: Signature, names: Names, call: ast.Call) -> str | None:
    """What is wrong with the call, as far as its inputs and attributes are written out."""
    places = (3, 4) if is_popart(call) else (0, 5)
    inputs, attributes = (
        argument(call, places[0], "inputs"),
        argument(call, places[1], "attributes"),
    )
    keys = [key for key in _keys(names, attributes) if not (is_popart(call) and key[:2] == "__")]
    counted = isinstance(inputs, ast.List | ast.Tuple) and not any(
        isinstance(each, ast.Starred) for each in inputs.elts
    )
    tensors = inputs.elts if counted and isinstance(inputs, ast.List | ast.Tuple) else []
    # A dict that a variable holds may gain keys, so only one in the call can lack any.
    complete = counted and _is_written_out(call, attributes)
    try:
        (signature.bind if complete else signature.bind_partial)(*tensors, **dict.fromkeys(keys))
    except TypeError as error:
        return f"takes ({', '.join(signature.parameters)}), which this call does not fit: {error}"
    return None


def _is_written_out(call: ast.Call, attributes: ast.expr | None) -> bool:
    match attributes:
        case ast.Dict(keys):
            return all(isinstance(key, ast.Constant) for key in keys)
        case ast.Call(ast.Name("dict"), [], keywords):
            return all(each.arg for each in keywords)
    spread = any(isinstance(each, ast.Starred) for each in call.args)
    return attributes is None and not spread and all(each.arg for each in call.keywords)


def _keys(names: Names, node: ast.expr | None) -> list[str]:
    match [node] if node is None else names.meanings(node) or [node]:
        case [ast.Dict(keys)]:
            return list(filter(None, map(names.text, keys)))
        case [ast.Call(ast.Name("dict"), _, keywords)]:
            return [each.arg for each in keywords if each.arg]
    return []
