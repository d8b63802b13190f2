"""Replaces the parts of PyG whose shapes depend on data, while an executor runs `forward`.

Each replacement passes to the original in other threads, and in code that runs on the host.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from unittest import mock

import torch_geometric
from torch import Tensor
from torch_geometric import nn

import poptorch
from abele.functional import geometry
from poptorch_geometric import ops

Function = Callable[..., Any]

_METHODS: dict[tuple[type, str], Function] = {
    (nn.aggr.Aggregation, "assert_sorted_index"): ops.Aggregation.assert_sorted_index,
    (nn.ClusterGCNConv, "forward"): ops.ClusterGCNConv.forward,
    (nn.HeteroLinear, "forward"): ops.HeteroLinear.forward,
    (nn.MFConv, "forward"): ops.MFConv.forward,
}
_FUNCTIONS: dict[str, Function] = {
    "knn": ops.knn,
    "knn_graph": ops.knn_graph,
    "knn_interpolate": ops.knn_interpolate,
    "nearest": poptorch.nearest,
    "radius": ops.radius,
    "radius_graph": ops.radius_graph,
    # These two are TorchScript, inside which capture cannot substitute for their C++ operators.
    "spline_basis": geometry.spline_basis,
    "spline_weighting": geometry.spline_weighting,
}

_undo: list[ExitStack] = []
"""One for each compilation that is under way."""


def install() -> None:
    """Apply the replacements around every compilation from now on."""
    poptorch.registerPreCompileHook(_replace)
    poptorch.registerPostCompileHook(_restore)


def _replace() -> None:
    _undo.append(undo := ExitStack())
    undo.callback(ops.searches.made.set, ops.searches.made.get())
    ops.searches.made.set(False)
    shapes = torch_geometric.experimental_mode("disable_dynamic_shapes")
    undo.enter_context(shapes)
    methods = _METHODS | {
        (nn.MessagePassing, "_index_select"): _skipping(nn.MessagePassing._index_select, _select),
        (nn.MessagePassing, "aggregate"): _skipping(nn.MessagePassing.aggregate, _aggregate),
    }
    for (owner, name), method in methods.items():
        undo.enter_context(mock.patch.object(owner, name, _either(getattr(owner, name), method)))
    for names, name in _places_of_functions():
        undo.callback(names.__setitem__, name, names[name])
        names[name] = _either(names[name], _FUNCTIONS[name])


def _restore() -> None:
    if _undo:  # This package may have been loaded by the compilation that is ending.
        _undo.pop().close()


def _either(original: Function, replacement: Function) -> Function:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if poptorch.isRunningOnIpu() else original)(*args, **kwargs)

    return call


def _places_of_functions() -> Iterator[tuple[dict[str, Any], str]]:
    """The globals that hold a function of PyG or its extensions, in any module that imported it."""
    libraries = [nn, sys.modules.get("torch_cluster"), sys.modules.get("torch_spline_conv")]
    originals = {name: [getattr(each, name, None) for each in libraries] for name in _FUNCTIONS}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            for name in names.keys() & originals.keys():
                if names[name] is not None and any(names[name] is x for x in originals[name]):
                    yield names, name


def _skipping(original: Function, replacement: Function) -> Function:
    """Edges of -1 are let through only after a search. Before one, they are a fault in the data."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if ops.searches.made.get():
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return call


def _select(select: Function, layer: Any, src: Tensor, index: Tensor) -> Any:
    return select(layer, src, index.where(index != -1, 0))


def _aggregate(
    aggregate: Function,
    layer: Any,
    inputs: Tensor,
    index: Tensor,
    ptr: Tensor | None = None,
    dim_size: int | None = None,
) -> Any:
    """The messages of missing edges go to an extra node, which is then dropped."""
    if ptr is not None or dim_size is None:
        return aggregate(layer, inputs, index, ptr, dim_size)
    result = aggregate(layer, inputs, index.where(index != -1, dim_size), None, dim_size + 1)
    return result.narrow(layer.node_dim, 0, dim_size)
