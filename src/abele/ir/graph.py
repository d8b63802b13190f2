"""Questions about the nodes of a graph, and small edits to one."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache
from operator import getitem
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from abele.base import torch_private

Function = TypeVar("Function", bound=Callable[..., Any])
Rules = dict[Any, Callable[..., Any]]
"""Functions to record in place of operators. One may return NotImplemented, or call its own."""

_WITH_EFFECTS: set[object] = set()


class Graph(fx.Graph):
    """Makes nodes in half the time, by keeping torch from searching their arguments for symbols."""

    def create_node(
        self,
        op: str,
        target: Any,
        args: Any = (),
        kwargs: Any = None,
        name: Any = None,
        *_: Any,
        **__: Any,
    ) -> fx.Node:
        node = super().create_node(op, target, name=name)
        torch_private.set_arguments(node, args or (), kwargs or {})
        return node

    def node_copy(self, node: fx.Node, arg_transform: Any = lambda x: x) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), arg_transform)
        copy = self.create_node(node.op, node.target, args, kwargs, node.name)
        copy.meta.update(node.meta)  # Assigning to it would index the node again.
        return copy


class Opaque:
    """A node target that is not a torch operator. Calling it computes the node."""

    effect = False

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.__name__


class Constant(Opaque):
    """A tensor that was fixed at capture. In a program it becomes a slot."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("constant")
        self.tensor = tensor

    def __call__(self) -> Tensor:
        return self.tensor


def rule_table(table: Rules) -> Callable[..., Callable[[Function], Function]]:
    """A decorator that enters a function in `table` for each operator that it is given."""

    def rule(*operators: Any) -> Callable[[Function], Function]:
        def enter(function: Function) -> Function:
            table.update(dict.fromkeys(operators, function))
            return function

        return enter

    return rule


def declare_effect(operator: object) -> None:
    """Say that `operator` matters even if its result is unused: it is never pruned or merged."""
    _WITH_EFFECTS.add(operator)


def has_effect(node: fx.Node) -> bool:
    target = node.target
    return target.effect if isinstance(target, Opaque) else target in _WITH_EFFECTS


def is_pure(node: fx.Node, namespaces: Sequence[str] = ("aten", "abele")) -> bool:
    """Whether `node` is an operator that may run at any time, and any number of times.

    A user's operator is not, since it may not give the same result again.
    """
    target = node.target
    known = isinstance(target, torch_private.Operator) and target.namespace in namespaces
    return known and not has_effect(node)


def value(node: fx.Node) -> Any:
    """A stand-in for the node's result (a tensor, or a sequence of them): shape and dtype only."""
    return node.meta["val"]


@lru_cache(maxsize=4096)
def stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A tensor with no data, for `meta["val"]`. Equal ones are shared, so never change it."""
    with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def add_node(
    graph: fx.Graph, target: Any, args: Sequence[Any], kwargs: dict[str, Any], **meta: Any
) -> fx.Node:
    """Append a call. `meta` must hold `val`."""
    name = target.__name__.partition(".")[0]
    node = graph.create_node("call_function", target, tuple(args), kwargs, name=name)
    node.meta.update(meta)
    return node


def add_input(graph: fx.Graph, val: Tensor) -> fx.Node:
    """Append a placeholder. Its name is not the user's, which may be any text."""
    node = graph.placeholder("x")
    node.target = node.name
    node.meta["val"] = val
    return node


def inputs(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def outputs(graph: fx.Graph) -> list[fx.Node]:
    result: Any = graph.output_node().args[0]
    return list(result)


def ancestors(nodes: Sequence[fx.Node], stop: Container[fx.Node] = ()) -> set[fx.Node]:
    """`nodes` and everything that they are computed from, without looking behind `stop`."""
    found, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        for source in () if node in stop else node.all_input_nodes:
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


def map_tensors(function: Callable[[Any], Any], item: Any) -> Any:
    """`item` with `function` applied to each tensor in it, through lists, tuples and dicts."""
    if isinstance(item, tuple) and type(item) is not torch.Size:
        return tuple([map_tensors(function, part) for part in item])
    if isinstance(item, dict):
        return {key: map_tensors(function, part) for key, part in item.items()}
    if isinstance(item, list):
        return [map_tensors(function, part) for part in item]
    return function(item) if type(item) is not int and isinstance(item, Tensor) else item


def tensors_of(item: Any) -> Iterator[Any]:
    """The tensors that `map_tensors` visits."""
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from tensors_of(part)


def describe(tensors: Sequence[Tensor]) -> str:
    """The dtypes and shapes of `tensors`, for comparing them and for messages."""
    return f"({', '.join(f'{x.dtype}{list(x.shape)}' for x in tensors)})"


_HASHED_AS_THEY_ARE = {int, fx.Node, type(None), torch.dtype}


def frozen(item: Any, leaf: Callable[[Any], Any] = lambda tensor: tensor) -> Any:
    """A hashable form of operator arguments, in which 1, 1.0 and True differ, as do 0.0, -0.0."""
    if type(item) in _HASHED_AS_THEY_ARE:
        return item
    if isinstance(item, list | tuple):
        return tuple([frozen(part, leaf) for part in item])
    if isinstance(item, dict):
        return tuple((key, frozen(part, leaf)) for key, part in item.items())
    if isinstance(item, Tensor):
        return leaf(item)
    return repr(item) if isinstance(item, float | bool | complex) else item


_ANY_STRIDES = {"mm", "addmm", "bmm", "baddbmm", "sum", "mean", "cat", "reshape", "_to_copy"}


def needs_contiguous(target: Any) -> bool:
    """Whether to make the arguments of `target` contiguous before calling it.

    Graphs do not keep eager's strides, and some of torch's kernels rely on them without checking.
    """
    if not isinstance(target, torch_private.Operator):
        return target is not getitem
    name = torch_private.operator_name(target)
    if target.is_view:
        return name in ("view", "view_as_complex")
    tolerant = torch.Tag.pointwise in target.tags or name in _ANY_STRIDES
    return target.namespace != "aten" or not tolerant


def compute(node: fx.Node, known: Callable[[fx.Node], Any]) -> Any:
    """Run one node on real tensors, given the results of the nodes that it reads."""
    target: Any = node.target
    args, kwargs = fx.map_arg((node.args, node.kwargs), known)
    if needs_contiguous(target):
        args, kwargs = map_tensors(Tensor.contiguous, (args, kwargs))
    return target(*args, **kwargs)
