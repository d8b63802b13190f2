"""Undoes capture's widening of half-precision products, so that they reach a GPU's tensor cores.

An operator goes back to 16 bits only if its operands were widened from them, and its results are
rounded to them at once.
"""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from abele.backends.gpu import attention
from abele.ir.graph import Rules, add_node, calls, map_tensors, stand_in, value
from abele.passes.simplify import simplify
from abele.rules.bfloat16 import bfloat16_product
from abele.rules.half import HALVES

aten = torch.ops.aten

_NAMES = "mm addmm bmm baddbmm addbmm mv addmv dot convolution convolution_backward"
_PRODUCTS = {getattr(aten, name).default for name in _NAMES.split()}


def _rounded_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    product = a.bfloat16().float() @ b.bfloat16().float()
    return product if bias is None else product + bias


IN_FLOAT32: Rules = {bfloat16_product: _rounded_product, **attention.AS_PRODUCTS}
"""For the CPU's own operators, where they are left in float32."""


def narrowed(graph: fx.Graph) -> fx.Graph:
    """A copy of `graph` whose half-precision products are computed in half precision."""
    graph = simplify(graph, fold=False)
    for node in calls(graph):
        with graph.inserting_before(node):
            if node.target in _PRODUCTS:
                _replace(node, _results(node), node.target, node.args, node.kwargs)
            elif node.target in (attention.FORWARD, attention.BACKWARD):
                _replace_attention(node)
    return graph


def _results(node: fx.Node) -> list[fx.Node]:
    return [node] if isinstance(value(node), Tensor) else list(node.users)


def _replace_attention(node: fx.Node) -> None:
    forward = node.target is attention.FORWARD
    count, flag = (3, 4) if forward else (4, 7)
    results = [x for x in node.users if not (forward and x.args[1] == 1)]
    mask: Any = node.kwargs.get("attn_mask")
    if mask is not None and (dtype := _rounding(results)):
        mask = _source(mask, dtype) or mask
    options = mask, any(node.args[flag:]), node.kwargs.get("scale")
    target = attention.fused_attention if forward else attention.fused_attention_backward
    if _replace(node, results, target, node.args[:count], {}, options) and forward:
        # Only the CPU's backward pass reads the sums of the rows, and no way on a GPU does.
        for sums in [x for x in node.users if x not in results]:
            like = value(sums)
            args, kwargs = (list(like.shape), torch.nan), {"dtype": like.dtype}
            sums.replace_all_uses_with(
                add_node(node.graph, aten.full.default, args, kwargs, **sums.meta)
            )


def _rounding(results: Sequence[fx.Node]) -> torch.dtype | None:
    """The 16-bit type that `results` are in or are rounded to, if nothing sees them wider."""
    dtypes = {
        value(user if user.target is aten._to_copy.default else result).dtype
        for result in results
        for user in result.users
    }
    return next((dtype for dtype in HALVES if dtypes == {dtype}), None)


def _source(operand: fx.Node, dtype: torch.dtype) -> fx.Node | None:
    """A node that holds exactly the values of `operand` in `dtype`, if there is one."""
    like = value(operand)
    if like.dtype == dtype:
        return operand
    if operand.target is aten._to_copy.default:
        (source,) = operand.all_input_nodes
        return source if value(source).dtype == dtype and like.dtype == torch.float32 else None
    fill: Any = operand.args[1] if operand.target is aten.full.default else None
    if fill is None or torch.tensor(fill, dtype=dtype).item() != fill:
        return None
    meta = operand.meta | {"val": stand_in(tuple(like.shape), dtype)}
    return add_node(operand.graph, aten.full.default, operand.args, {"dtype": dtype}, **meta)


def _replace(
    node: fx.Node,
    results: Sequence[fx.Node],
    target: Any,
    args: Any,
    kwargs: Any,
    options: Sequence[Any] = (),
) -> bool:
    """Have `target` give `results` from the 16-bit sources of `args`, if it can. Say whether so."""
    if (dtype := _rounding(results)) is None:
        return False
    sources = {x: _source(x, dtype) for x in args if isinstance(x, fx.Node)}
    if None in sources.values():
        return False

    def add(like: fx.Node, target: Any, args: Sequence[Any], kwargs: Any) -> fx.Node:
        val = map_tensors(lambda x: stand_in(tuple(x.shape), dtype), value(like))
        return add_node(node.graph, target, args, kwargs, **like.meta | {"val": val})

    single = target is attention.fused_attention or results == [node]
    operands: Any = fx.map_arg(args, sources.__getitem__)
    new = add(results[0] if single else node, target, (*operands, *options), dict(kwargs))
    for result in results:
        part = new if single else add(result, getitem, (new, result.args[1]), {})
        for rounded in [result] if value(result).dtype == dtype else list(result.users):
            rounded.replace_all_uses_with(part)
    return True
