"""Runs the nodes whose shapes depend on data eagerly, inside a step that is otherwise compiled.

Such a node's results are `Deferred`, and so is what is computed from them, up to a result whose
shape is fixed again, by ONNX's shape inference or by the file's declarations. All the nodes behind
that result then become one node of the captured graph.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from onnx import TypeProto, checker, helper, shape_inference
from torch import Tensor

from abele.capture import constant_value, current
from abele.errors import Fault
from abele.ir.graph import Opaque, map_tensors, stand_in, tensors_of
from abele.onnx.errors import ModelError, NotStatic
from abele.onnx.graph import Node
from abele.onnx.registry import ONNX
from abele.onnx.tensors import LARGEST_CONSTANT, TensorType, spaced, type_proto, write_tensor


@dataclass(frozen=True, eq=False)
class Step:
    """A node that was put off, what it reads, and how to compute its results from real values."""

    node: Node
    values: Mapping[str, Any]
    run: Callable[[Mapping[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Deferred:
    """A value whose shape is known only when the step runs."""

    name: str
    step: Step
    type: TypeProto
    cause: NotStatic


def can_repeat(node: Node, training: bool) -> bool:
    """Whether the node may run outside the program, any number of times."""

    def draws(node: Node) -> bool:
        idle = node.proto.op_type == "Dropout" and len(node.proto.input) < 3 and not training
        return bool(node.op and node.op.is_random and not idle)

    return not node.has_effect and not any(
        draws(each) or (each.op and each.op.is_collective) for each in node.walk()
    )


def defer(
    step: Step, cause: NotStatic, declared: Mapping[str, TensorType], sizes: Mapping[str, int]
) -> dict[str, Any]:
    """The results of `step` by name: tensors where their shapes are fixed, and else `Deferred`."""
    results: dict[str, Any] = {}
    fixed: dict[str, Tensor] = {}
    for name, inferred in _infer(step).items():
        known = _completed(TensorType.from_proto(inferred), declared.get(name), sizes)
        if known is not None and known.is_static:
            fixed[name] = stand_in(tuple(map(int, known.shape or ())), known.dtype)
        else:
            results[name] = Deferred(name, step, known.to_proto() if known else inferred, cause)
    if fixed:
        region = _Region(step, fixed)
        tensors = _Differentiable.apply(region, *region.arguments.values())
        results.update(zip(fixed, tensors, strict=True))
    return results


def check_computed(values: Mapping[str, Any], names: Iterable[str]) -> None:
    """Raise unless the values with these names have fixed shapes."""
    for name in names:
        if isinstance(value := values.get(name), Deferred):
            raise NotStatic(
                f"The shape of the result '{name}' is not known to be fixed. If it is, declare it "
                f"in the model. {value.cause}"
            )


def _infer(step: Step) -> dict[str, TypeProto]:
    """What ONNX's shape inference says of each result, given all that is known of the inputs."""
    node, inputs, constants = step.node, [], []
    for name, value in step.values.items():
        small = isinstance(value, Tensor) and value.numel() <= LARGEST_CONSTANT
        if small and (known := constant_value(value)) is not None:
            with current().paused():
                constants.append(write_tensor(name, known))
        elif isinstance(value, Deferred | Tensor):
            kind = value.type if isinstance(value, Deferred) else type_proto(value)
            inputs.append(helper.make_value_info(name, kind))
    opsets = {node.domain: node.opset, **node.reader.opsets}
    model = helper.make_model(
        helper.make_graph([node.proto], "step", inputs, [], constants),
        opset_imports=[helper.make_opsetid("" if d == ONNX else d, n) for d, n in opsets.items()],
        functions=list(node.reader.local_functions.values()),
    )
    with suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
        model = shape_inference.infer_shapes(model)
    found = {each.name: each.type for each in model.graph.value_info}
    return {name: found.get(name, TypeProto()) for name in node.proto.output if name}


def _completed(
    inferred: TensorType | None, declared: TensorType | None, sizes: Mapping[str, int]
) -> TensorType | None:
    """`inferred`, with the declared size, or else "?", wherever it has none."""
    types = [each for each in (inferred, declared) if each is not None]
    shapes = [each.shape for each in types if each.shape is not None]
    if not shapes:
        return next(iter(types), None)

    def size(*options: int | str) -> int | str:
        resolved = (sizes.get(n, -1) if isinstance(n, str) else n for n in options)
        return next((n for n in resolved if n >= 0), "?")

    alike = [shape for shape in shapes if len(shape) == len(shapes[0])]
    return TensorType(types[0].dtype, tuple(map(size, *alike)))


class _Region(Opaque):
    """Computes some results of a step, and all the deferred values that it needs."""

    def __init__(self, last: Step, like: Mapping[str, Tensor]) -> None:
        super().__init__("uncompiled")
        self.like, self._steps = like, _in_order(last)
        self.arguments = {id(x): x for step in self._steps for x in tensors_of(step.values)}
        """The captured tensors that the steps read, by `id`."""

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        given = dict(zip(self.arguments, tensors, strict=True))
        done: dict[Step, dict[str, Any]] = {}

        def real(value: Any) -> Any:
            if isinstance(value, Deferred):
                return done[value.step][value.name]
            return map_tensors(lambda x: given[id(x)], value)

        for step in self._steps:
            try:
                done[step] = step.run({name: real(x) for name, x in step.values.items()})
            except ModelError as error:
                raise Fault(str(error)) from error
        results = done[self._steps[-1]]
        for name, like in self.like.items():
            if results[name].shape != like.shape:
                raise Fault(
                    f"Tensor '{name}' has the shape {spaced(results[name].shape)} for this data, "
                    f"but the model declares or implies {spaced(like.shape)}."
                )
        return [results[name].to(like.dtype, copy=True) for name, like in self.like.items()]


def _in_order(last: Step) -> list[Step]:
    """`last`, after the steps that it depends on."""
    ordered: dict[Step, None] = {}
    pending = [last]
    while pending:
        sources = [x.step for x in pending[-1].values.values() if isinstance(x, Deferred)]
        if missing := [step for step in sources if step not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


class _Backward(Opaque):
    """Takes a region's arguments and the gradients of its results, and runs it again."""

    def __init__(self, region: _Region, wanted: Sequence[bool]) -> None:
        super().__init__("uncompiled_backward")
        self._region, self._wanted = region, wanted

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            pairs = zip(tensors, self._wanted, strict=False)
            arguments = [x.clone().requires_grad_(wanted) for x, wanted in pairs]
            leaves = [x for x in arguments if x.requires_grad]
            seeded = zip(self._region(*arguments), tensors[len(arguments) :], strict=True)
            terms = [(y * seed.clone()).sum() for y, seed in seeded if y.requires_grad]
            if not terms:
                return list(map(torch.zeros_like, leaves))
            return list(torch.autograd.grad(terms, leaves, materialize_grads=True))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, region: _Region, *tensors: Tensor) -> Any:
        ctx.region = region
        ctx.save_for_backward(*tensors)
        return tuple(current().call(region, tensors, list(region.like.values())))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        wanted, tensors = ctx.needs_input_grad[1:], ctx.saved_tensors
        like = [x for x, needed in zip(tensors, wanted, strict=True) if needed]
        found = iter(current().call(_Backward(ctx.region, wanted), [*tensors, *grads], like))
        return None, *(next(found) if needed else None for needed in wanted)
