"""Ops that run subgraphs."""

import itertools
from typing import Any

import torch
from torch import Tensor

from abele.onnx.evaluation import Body, known_value, on_one_device
from abele.onnx.ops.common import positions
from abele.onnx.ops.flow import Step, branch, repeat
from abele.onnx.registry import Ints, graphcore_op, onnx_op

# Exporters write a `while` loop as one with the largest possible trip count.
_UNBOUNDED = 2**31 - 1
_LONGEST_UNROLLING = 10_000


@graphcore_op("Call", widens=False)
def call_subgraph(*inputs: Tensor, callee: Body) -> tuple[Tensor, ...]:
    return tuple(callee(*inputs))


@onnx_op("If")
def if_else(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    known = known_value(condition)
    if known is not None:
        return tuple(then_branch() if known.item() else else_branch())
    bodies = then_branch.as_control_flow(), else_branch.as_control_flow()
    return tuple(branch(condition.reshape(()).bool(), *bodies))


@onnx_op("Loop", widens=False)
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *initial: Any, body: Body
) -> tuple[Any, ...]:
    known = None if trips is None else known_value(trips)
    count = None if known is None or known.item() >= _UNBOUNDED else max(int(known.item()), 0)
    if count is None or _must_unroll(body, initial):
        return _unrolled(trips, condition, list(initial), body)
    if condition is None or _always_true(condition, body):
        step, start = _counted_step(body.as_control_flow(), len(initial)), []
    else:
        step, start = _stoppable_step(body.as_control_flow(), len(initial)), [condition.reshape(())]
    final, stacks = repeat(count, step, [*start, *initial], [], body.context.shapes_only)
    return *final[len(start) :], *stacks


def _must_unroll(body: Body, initial: tuple[Any, ...]) -> bool:
    """Whether the shapes in the body differ from one iteration to the next."""
    sequences = not all(isinstance(x, Tensor) for x in initial)
    return sequences or bool(body.graph.static.intersection(body.graph.inputs[: 2 + len(initial)]))


def _always_true(condition: Tensor, body: Body) -> bool:
    known, name = known_value(condition), body.graph.outputs[0]
    while (node := body.graph.producers.get(name)) and node.proto.op_type == "Identity":
        name = node.proto.input[0]
    return known is not None and bool(known.item()) and name == body.graph.inputs[1]


def _counted_step(body: Body, carried_count: int) -> Step:
    def step(index: Tensor, carried: list[Tensor], _: Any) -> tuple[list[Tensor], list[Tensor]]:
        results = body(index, torch.tensor(True), *carried)[1:]
        return results[:carried_count], results[carried_count:]

    return step


def _stoppable_step(body: Body, carried_count: int) -> Step:
    """A step whose first carried value says whether to go on. Once stopped, it yields zeros."""

    def step(index: Tensor, carried: list[Tensor], _: Any) -> tuple[list[Tensor], list[Tensor]]:
        active, *old = carried

        def go_on() -> list[Tensor]:
            again, *results = body(index, torch.tensor(True), *old)
            return [again.reshape(()), *results]

        yielded = body.shapes(index, active, *old)[1 + carried_count :]
        zeros = [torch.zeros(x.shape, dtype=x.dtype, device=body.context.device) for x in yielded]
        results = branch(active, go_on, lambda: [*carried, *zeros])
        return results[: len(carried)], results[len(carried) :]

    return step


def _unrolled(
    trips: Tensor | None, condition: Tensor | None, carried: list[Any], body: Body
) -> tuple[Any, ...]:
    rows: list[list[Tensor]] = []
    running = torch.tensor(True) if condition is None else condition
    for index in itertools.count():
        limit = [] if trips is None else [index < trips]
        answers = [known_value(each) for each in [*limit, running]]
        if any(each is not None and not each.item() for each in answers):
            break
        if any(each is None for each in answers) or index == _LONGEST_UNROLLING:
            raise ValueError(
                "runs a number of times that is not known in advance. Give it a constant trip "
                "count, and keep the shapes in its body the same in every iteration"
            )
        again, *results = body(torch.tensor(index), running, *carried)
        running = running if condition is None else again
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    return *carried, *(torch.stack(on_one_device(column)) for column in zip(*rows, strict=True))


@onnx_op("Scan", since=9, widens=False)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> tuple[Tensor, ...]:
    states = len(inputs) - num_scan_inputs
    inner = body.as_control_flow()

    def step(
        _: Tensor, old: list[Tensor], parts: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        results = inner(*old, *parts)
        return results[:states], results[states:]

    layouts = itertools.zip_longest(inputs[states:], scan_input_axes, scan_input_directions)
    scanned = [_flipped(x.movedim(axis or 0, 0), backwards) for x, axis, backwards in layouts]
    final, stacks = repeat(
        len(scanned[0]), step, inputs[:states], scanned, body.context.shapes_only
    )
    layouts = itertools.zip_longest(stacks, scan_output_axes, scan_output_directions)
    return *final, *(_flipped(x, backwards).movedim(0, axis or 0) for x, axis, backwards in layouts)


@onnx_op("Scan", since=8, widens=False)
def scan_batches(
    lengths: Tensor | None, *inputs: Tensor, body: Body, num_scan_inputs: int, directions: Ints = ()
) -> tuple[Tensor, ...]:
    if lengths is not None:
        raise ValueError("has `sequence_lens`, which is not supported. Use opset 9 or later")
    rows = [
        scan(*row, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        for row in zip(*inputs, strict=True)
    ]
    return tuple(torch.stack(column) for column in zip(*rows, strict=True))


def _flipped(x: Tensor, backwards: int | None) -> Tensor:
    return x.flip(0) if backwards else x


@graphcore_op("PackedDataBlock")
def packed_data_block(
    *inputs: Tensor,
    max_sequence_lengths: Ints,
    result_size: int,
    callback_batch_size: int,
    callback: Body,
) -> Tensor:
    *packed, offsets, lengths = inputs
    if len(offsets) % callback_batch_size:
        raise ValueError(f"cannot split {len(offsets)} sequences into batches of that size")
    batches = []
    for at, longest in enumerate(max_sequence_lengths):
        data, *extents = packed[3 * at : 3 * at + 3]
        rows = _packed_rows(*extents, longest, spare=len(data))
        with_spare = torch.cat([data, data.new_zeros(1, *data.shape[1:])])
        batches.append(
            with_spare.index_select(0, rows).unflatten(0, (-1, callback_batch_size, longest))
        )
    inner = callback.as_control_flow()
    _, (results,) = repeat(
        len(batches[0]),
        lambda _, __, parts: ([], inner(*parts)),
        [],
        batches,
        callback.context.shapes_only,
    )
    rows = _packed_rows(offsets, lengths, results.shape[2], spare=result_size)
    flat = results.flatten(0, 2)
    return flat.new_zeros(result_size + 1, *flat.shape[1:]).index_add(0, rows, flat)[:result_size]


def _packed_rows(offsets: Tensor, lengths: Tensor, longest: int, spare: int) -> Tensor:
    """The packed row for each place of each sequence, or `spare` past the sequence's end."""
    places = positions(longest, offsets)
    return torch.where(places < lengths[:, None], offsets[:, None] + places, spare).flatten()
