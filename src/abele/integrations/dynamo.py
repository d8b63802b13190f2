"""The backend that `torch.compile(model, backend="abele")` finds through an entry point.

Dynamo deals with the Python. Each graph that it hands over is a function for `abele.compile`.
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import fx

from abele.base import torch_private
from abele.errors import CaptureError, EagerWarning
from abele.jit.function import Compiled

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_SAVED_DRAWS = {"run_and_save_rng_state", "run_with_rng_state"}
"""What AOTAutograd puts in, so that a checkpoint's second run draws the same numbers."""


class CompiledGraph(Compiled):
    """Its first call waits for native code, as users of `torch.compile` expect.

    A graph with dynamic sizes needs a variant for each shape. The later ones come when they pay.
    """

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.captures and not torch_private.has_modes():  # AOTAutograd begins under one.
            with self.workspace.lock:
                shapes = self._shapes_of(args, kwargs)
                shapes.pace.calls += 1  # A graph has no state for an eager call to set up.
                self._consider_capture(shapes, args, kwargs, "the first call")
        return super().__call__(*args, **kwargs)

    def _is_paced(self) -> bool:
        return any(each.calls or each.refusal for each in self.candidates) and super()._is_paced()


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options={"strict": True}` is `abele.compile`'s `strict`. Inductor's modes change nothing."""
    options = dict(options or {})
    strict = bool(options.pop("strict", False))
    if options:
        raise ValueError(f'The backend "abele" has one option, "strict", but got {list(options)}.')
    name = _name(graph.graph)
    if _higher_order_operators(graph):  # Checkpoints and custom autograd functions are among them.
        compile_part = partial(_compile, name=name, strict=strict)
        return torch_private.compile_with_aot_autograd(graph, example_inputs, compile_part)
    return _compile(graph, name, strict)


def _compile(graph: fx.GraphModule, name: str, strict: bool) -> Callable[..., Any]:
    forward = fx.GraphModule(graph, graph.graph).forward  # Dynamo's own has no code until called.
    if operators := _higher_order_operators(graph):
        cause = f"It uses {', '.join(operators)}. Write that in plain Python and torch."
        if _SAVED_DRAWS.issuperset(operators):
            cause = "It has dropout or another draw inside a checkpoint. Turn one of the two off."
        if strict:
            raise CaptureError(f"{name} cannot be compiled. {cause}")
        warnings.warn(f"{name} runs eagerly. {cause}", EagerWarning, stacklevel=1)
        return forward
    with torch_private.without_dispatch_modes():  # Under AOTAutograd, new tensors would be fake.
        compiled = CompiledGraph(forward, strict)
    compiled.name = name
    return compiled


def _higher_order_operators(graph: fx.GraphModule) -> list[str]:
    targets = {node.target for node in graph.graph.nodes}
    return sorted(x.name() for x in targets if isinstance(x, torch_private.HigherOrderOperator))


def _name(graph: fx.Graph) -> str:
    """Says where in the user's code the graph starts."""
    frames = (_FRAME.search(node.stack_trace or "") for node in graph.nodes)
    found = next(filter(None, frames), None)
    return f"The graph from {found[1]}:{found[2]}" if found else "A graph of torch.compile's"
