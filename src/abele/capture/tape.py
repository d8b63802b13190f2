"""The graph that a capture is writing, with the graphs of the loops and branches open inside it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from abele.capture.origin import Origin
from abele.ir.graph import (
    Constant,
    Graph,
    add_input,
    add_node,
    compute,
    is_pure,
    map_tensors,
    stand_in,
    value,
)

aten = torch.ops.aten


@dataclass(eq=False)
class Level:
    """One graph, and the nodes of enclosing graphs that it reads through placeholders."""

    graph: fx.Graph = field(default_factory=Graph)
    borrowed: dict[fx.Node, fx.Node] = field(default_factory=dict)
    differentiable: dict[int, Tensor] = field(default_factory=dict)
    """The tensors from outside that it used and that want a gradient, by `id`."""
    originals: dict[Any, fx.Node] = field(default_factory=dict)
    """For the root view of each tensor from outside that it changed, what that held before."""
    written: list[Tensor] = field(default_factory=list)
    """The tensors through which it made those changes."""


class Tape:
    def __init__(self) -> None:
        self.levels = [Level()]
        self.origin = Origin()
        self.stretch = 0
        """How many checkpoints have been passed. The start of the backward pass is one."""
        self._static: set[fx.Node] = set()
        self._values: dict[fx.Node, Any] = {}

    @property
    def graph(self) -> fx.Graph:
        return self.levels[-1].graph

    @contextmanager
    def writing(self, levels: list[Level]) -> Iterator[Level]:
        """Add to the last of `levels` for a while."""
        outer, self.levels = self.levels, levels
        try:
            yield levels[-1]
        finally:
            self.levels = outer

    def is_open(self, node: fx.Node) -> bool:
        """Whether `node` can still be used: it is not inside a body that has ended."""
        return any(node.graph is level.graph for level in self.levels)

    def local(self, node: fx.Node) -> fx.Node:
        """`node`, or the placeholder that stands for it in the innermost graph."""
        level = self.levels[-1]
        if node.graph is level.graph:
            return node
        if node not in level.borrowed:
            level.borrowed[node] = add_input(level.graph, value(node))
            if node in self._static:
                self._static.add(level.borrowed[node])
                self._values[level.borrowed[node]] = self.evaluate(node)
        return level.borrowed[node]

    def add(self, target: Any, args: Sequence[Any], like: Any, **kwargs: Any) -> fx.Node:
        """Append a call whose result has the shapes and dtypes of `like`."""
        args, options = fx.map_arg((tuple(args), kwargs), self.local)
        val = map_tensors(lambda tensor: stand_in(tuple(tensor.shape), tensor.dtype), like)
        node = add_node(self.graph, target, args, options, val=val, **self.origin._asdict())
        node.meta["stretch"] = self.stretch
        if self._static.issuperset(node.all_input_nodes) and (
            isinstance(target, Constant) or target is getitem or is_pure(node)
        ):
            self._static.add(node)
        return node

    def constant(self, tensor: Tensor) -> fx.Node:
        """A node for what `tensor` holds now."""
        if tensor.numel() == 1 and not tensor.is_complex():
            size = list(tensor.shape)
            return self.add(aten.full.default, (size, tensor.item()), tensor, dtype=tensor.dtype)
        copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return self.add(Constant(copy), (), tensor)

    def is_static(self, node: fx.Node) -> bool:
        """Whether `node` is computed from constants alone."""
        return node in self._static

    def evaluate(self, node: fx.Node) -> Any:
        """The value of a static node."""
        pending = [node]
        while pending:
            last = pending[-1]
            missing = [source for source in last.all_input_nodes if source not in self._values]
            if missing:
                pending += missing
                continue
            if last not in self._values:
                self._values[last] = compute(last, self._values.__getitem__)
            pending.pop()
        return self._values[node]
