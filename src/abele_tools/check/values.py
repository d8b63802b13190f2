"""Finds code in `forward` that needs a tensor's values, which a compiled model does not have."""

import ast
import enum
from collections.abc import Iterator

from abele_tools.check.findings import Finding, Verdict
from abele_tools.check.names import Names
from abele_tools.check.sources import Script

_READERS = {"item", "tolist", "numpy"}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select"}
_COMPARERS = {"equal", "allclose"}
_REDUCERS = {"all", "any", "sum", "mean", "max", "min", "amax", "amin", "argmax", "argmin", "norm"}
_MASK_MAKERS = {"bool", "eq", "ne", "gt", "ge", "lt", "le", "isnan", "isinf", "isfinite"}
_METADATA = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "dtype", "device"}
_FROM_NUMBERS = {"arange", "linspace", "tensor", "Tensor", "Size", "zeros", "ones", "full", "eye"}
_ON_DEVICE = "Use torch.where, poptorch.cond or poptorch.CPU."
_BY_MASK = "gives a shape that depends on values. Multiply by a mask instead."


class _Kind(enum.IntEnum):
    """What is known of an expression."""

    FIXED = 0
    """Nothing shows that it depends on the model's inputs."""
    DERIVED = 1
    """It comes from an argument, which may not be a tensor."""
    TENSOR = 2
    MASK = 3


def findings(script: Script, names: Names) -> Iterator[Finding]:
    on_host = any(
        isinstance(n, ast.expr) and names.dotted(n) == "poptorch.CPU" for n in names.nodes
    )
    for node in names.nodes:
        owner = names.parent(node)
        is_forward = isinstance(node, ast.FunctionDef) and node.name == "forward"
        if is_forward and isinstance(owner, ast.ClassDef) and owner.bases:
            assert isinstance(node, ast.FunctionDef)
            for culprit, text, certain in _Forward(node, names).faults:
                verdict = Verdict.PORT if certain and not on_host else Verdict.UNSURE
                yield Finding(script.place(culprit), verdict, f"In {owner.name}.forward, {text}")


class _Forward(ast.NodeVisitor):
    """Follows the arguments through one `forward`, in the order of its statements."""

    def __init__(self, function: ast.FunctionDef, names: Names) -> None:
        self.faults: list[tuple[ast.expr, str, bool]] = []
        self._names, self._branches = names, 0
        self._kinds = {
            each.arg: _Kind.TENSOR if _is_tensor_type(each.annotation) else _Kind.DERIVED
            for each in [*function.args.args[1:], *function.args.kwonlyargs]
        }
        for statement in function.body:
            self.visit(statement)

    def visit_FunctionDef(self, node: ast.AST) -> None:
        """A function inside may be meant for the host."""

    visit_Lambda = visit_FunctionDef

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        kind = self._kind(node.value)
        for target in node.targets:
            whole = isinstance(target, ast.Name)
            for part in ast.walk(target):
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    self._kinds[part.id] = kind if whole else min(kind, _Kind.DERIVED)

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> None:
        if "isRunningOnIpu" in ast.unparse(node.test):
            negated = isinstance(node.test, ast.UnaryOp)
            branches = [node.orelse if negated else node.body]
        else:
            self._test(node.test)
            branches = [node.body, node.orelse]
        self._branches += 1
        for branch in branches:
            for part in branch if isinstance(branch, list) else [branch]:
                self.visit(part)
        # What follows a branch that returns is a branch too.
        self._branches -= not any(isinstance(each, ast.Return) for each in ast.walk(node))

    visit_IfExp = visit_While = visit_If

    def visit_Assert(self, node: ast.Assert) -> None:
        self._test(node.test)

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        name, kind = self._operation(node)
        if kind and name in _READERS | _COMPARERS:
            self._fault(node, f"{name}() needs a tensor's values. {_ON_DEVICE}")
        elif kind and (name in _SHAPED_BY_VALUES or (name == "where" and len(node.args) == 1)):
            self._fault(node, f"{name}() {_BY_MASK}")
        match node:
            case ast.Call(ast.Name("int" | "float" | "bool" as cast), [value]):
                if self._kind(value) >= _Kind.TENSOR:
                    self._fault(node, f"{cast}() needs a tensor's values. {_ON_DEVICE}")

    def visit_Subscript(self, node: ast.Subscript) -> None:
        self.generic_visit(node)
        indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        for index in indices if isinstance(node.ctx, ast.Load) else ():
            compares = (
                isinstance(index, ast.Compare) and self._kind(index) and self._kind(node.value)
            )
            if compares or self._kind(index) is _Kind.MASK:
                self._fault(node, f"indexing with a mask {_BY_MASK}")

    def _test(self, test: ast.expr) -> None:
        self.visit(test)
        if self._kind(test) >= _Kind.TENSOR:
            self._fault(test, f"the condition needs a tensor's values. {_ON_DEVICE}")

    def _fault(self, node: ast.expr, text: str) -> None:
        self.faults.append((node, text, not self._branches))

    def _operation(self, call: ast.Call) -> tuple[str, _Kind]:
        """The name of a method or a torch function, and the kind of what it works on."""
        if dotted := self._names.dotted(call.func):
            if dotted.startswith("torch.") and call.args:
                return dotted.rpartition(".")[2], self._kind(call.args[0])
        elif isinstance(call.func, ast.Attribute):
            return call.func.attr, self._kind(call.func.value)
        return "", _Kind.FIXED

    def _kind(self, node: ast.expr) -> _Kind:
        match node:
            case ast.Name(name):
                return self._kinds.get(name, _Kind.FIXED)
            case ast.Attribute(value, name) if not _is_metadata(name):
                return min(self._kind(value), _Kind.DERIVED)
            case ast.Subscript(value) | ast.UnaryOp(operand=value):
                return self._kind(value)
            case ast.BinOp(left, operator, right):
                most = _Kind.MASK if isinstance(operator, ast.BitAnd | ast.BitOr) else _Kind.TENSOR
                return min(max(self._kind(left), self._kind(right)), most)
            case ast.BoolOp(values=values):
                return max(map(self._kind, values))
            case ast.Compare(left, [test], [right]) if not isinstance(
                test, ast.Is | ast.IsNot | ast.In | ast.NotIn
            ):
                kind = max(self._kind(left), self._kind(right))
                return _Kind.MASK if kind >= _Kind.TENSOR else kind
            case ast.Call():
                return self._result(node)
        return _Kind.FIXED

    def _result(self, call: ast.Call) -> _Kind:
        name, kind = self._operation(call)
        if _is_metadata(name) or name in _FROM_NUMBERS | _READERS | _COMPARERS:
            return _Kind.FIXED
        if kind and name in _MASK_MAKERS:
            return _Kind.MASK
        if kind and (name in _REDUCERS or self._names.dotted(call.func)):
            return _Kind.TENSOR
        if kind:
            return min(kind, _Kind.TENSOR if name != "type" else _Kind.DERIVED)
        match call.func:
            case ast.Attribute(ast.Name("self")) if any(map(self._kind, call.args)):
                return _Kind.DERIVED
        return _Kind.FIXED


def _is_metadata(name: str) -> bool:
    return name in _METADATA or name.startswith("is_") or name.endswith(("_like", "info"))


def _is_tensor_type(annotation: ast.expr | None) -> bool:
    return annotation is not None and ast.unparse(annotation) in ("Tensor", "torch.Tensor")
