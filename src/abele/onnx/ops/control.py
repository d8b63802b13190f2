"""Ops that run subgraphs."""

import itertools
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from abele.capture import active, constant_value
from abele.errors import CaptureError, Fault
from abele.functional import control
from abele.ir.graph import describe
from abele.onnx.errors import ModelError, NotStatic, Unsupported
from abele.onnx.evaluation import Body, Call
from abele.onnx.ops.common import axis_of
from abele.onnx.registry import Ints, graphcore_op, onnx_op
from abele.ops import check

Trip = tuple[list[Tensor], list[Tensor]]
"""What one trip of a loop carries to the next, and what it yields."""

# Exporters write a `while` loop as one with the largest possible trip count.
_UNBOUNDED = 2**31 - 1
_LONGEST_UNROLLING = 10_000


@graphcore_op("Call", widens=False)
def call_subgraph(*inputs: Tensor, callee: Body) -> tuple[Tensor, ...]:
    return tuple(callee(*inputs))


class _CannotRun(Exception):
    """Holds the condition that leads to a branch, and the error that the branch gave."""


@onnx_op("If")
def if_else(
    condition: Tensor, *, then_branch: Body, else_branch: Body, call: Call
) -> tuple[Any, ...]:
    known = constant_value(condition)
    if known is not None:
        return tuple(then_branch() if known.item() else else_branch())
    flag = condition.reshape(()).bool()
    types: list[str] = []

    def side(body: Body, taken: bool) -> list[Any]:
        try:
            results = body.as_control_flow()()
        except (NotStatic, Unsupported):
            raise
        except (ModelError, Fault) as error:
            raise _CannotRun(taken, error) from error
        types.append(describe(results))
        return results

    try:
        return tuple(
            control.branch(
                flag, partial(side, then_branch, True), partial(side, else_branch, False)
            )
        )
    except _CannotRun as failure:
        taken, reason = failure.args
    except CaptureError as error:
        if len(set(types)) > 1:
            raise NotStatic(str(error)) from error
        raise
    name = "then_branch" if taken else "else_branch"
    check(flag != taken, f"{call.node} took its {name}, which cannot run on these shapes: {reason}")
    return tuple(else_branch() if taken else then_branch())


@onnx_op("Loop", widens=False)
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *initial: Any, body: Body
) -> tuple[Any, ...]:
    known = None if trips is None else constant_value(trips)
    count = _UNBOUNDED if known is None else min(max(int(known.item()), 0), _UNBOUNDED)
    yields = len(body.graph.outputs) > 1 + len(initial)
    sequences = not all(isinstance(x, Tensor) for x in initial)
    if trips is None and condition is None:
        raise ValueError("has neither a trip count nor a condition, so it would never end")
    ragged = yields and (count == _UNBOUNDED or body.context.uncompiled)
    if sequences or ragged or body.graph.has_static_inputs:
        return _unrolled(trips, condition, list(initial), body)
    if count == _UNBOUNDED:
        _check_open_ended([*initial, *(body.outer[n] for n in body.graph.free)])
    inner = body.as_control_flow()

    def going_on(index: Tensor, answer: Tensor | None) -> Tensor:
        tests = [] if condition is None or answer is None else [answer.reshape(())]
        if trips is not None and known is None:
            tests.append(index < trips.long().reshape(()))
        return reduce(torch.logical_and, tests, torch.tensor(True))

    def step(index: Tensor, carried: list[Tensor], _: Any) -> Trip:
        again, *results = inner(index, *carried)
        new = [x.to(old.dtype) for x, old in zip(results, initial, strict=False)]
        return [going_on(index + 1, again), *new], results[len(initial) :]

    start = [going_on(torch.tensor(0), condition), *initial]
    final, stacks = control.loop(count, step, start, conditional=True)
    return *final[1:], *stacks


def _check_open_ended(used: list[Any]) -> None:
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in used):
        raise ValueError("needs a constant trip count for gradients to pass through it")


def _unrolled(
    trips: Tensor | None, condition: Tensor | None, carried: list[Any], body: Body
) -> tuple[Any, ...]:
    rows: list[list[Tensor]] = []
    running = torch.tensor(True) if condition is None else condition
    for index in itertools.count():
        limit = [] if trips is None else [index < trips]
        answers = [constant_value(each) for each in [*limit, running]]
        if any(each is not None and not each.item() for each in answers):
            break
        if any(each is None for each in answers) or (active() and index == _LONGEST_UNROLLING):
            raise NotStatic(
                "A Loop runs a number of times that is not known in advance. Give it a constant "
                "trip count, and keep the shapes in its body the same in every iteration."
            )
        again, *results = body(torch.tensor(index), running, *carried)
        running = running if condition is None else again
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    if not rows:  # No trip shows what the scan outputs are like, so go by their declarations.
        return *carried, *(_no_rows(body, name) for name in body.graph.outputs[1 + len(carried) :])
    return *carried, *(torch.stack(column) for column in zip(*rows, strict=True))


def _no_rows(body: Body, name: str) -> Tensor:
    row = body.graph.declared.get(name)
    if row is None:
        raise ValueError(f"makes no trip, and does not declare the type of its output '{name}'")
    sizes = [size if isinstance(size, int) else 0 for size in row.shape or ()]
    return torch.zeros(0, *sizes, dtype=row.dtype)


@onnx_op("Scan", since=9, widens=False)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    call: Call,
) -> tuple[Tensor, ...]:
    states = len(inputs) - num_scan_inputs
    inner = body.as_control_flow()
    # PopART's slices keep the scanned axis, and are joined along one. A body whose input is
    # declared without that axis was written for the standard.
    rank = body.graph.ranks.get(body.graph.inputs[states], inputs[states].dim())
    keeps_axes = call.legacy and rank == inputs[states].dim()

    def step(_: Tensor, old: list[Tensor], parts: list[Tensor]) -> Trip:
        results = inner(*old, *parts)
        return results[:states], results[states:]

    def sliced(x: Tensor, axis: int | None, backwards: int | None) -> Tensor:
        axis = axis_of(axis or 0, x.dim())
        x = x.unsqueeze(axis + 1) if keeps_axes else x
        return _flipped(x.movedim(axis, 0), backwards)

    def joined(x: Tensor, axis: int | None, backwards: int | None) -> Tensor:
        merges = keeps_axes and x.dim() > 1
        axis = axis_of(axis or 0, x.dim() - merges)
        x = _flipped(x, backwards).movedim(0, axis)
        return x.flatten(axis, axis + 1) if merges else x

    layouts = itertools.zip_longest(inputs[states:], scan_input_axes, scan_input_directions)
    scanned = [sliced(*layout) for layout in layouts]
    final, stacks = control.loop(len(scanned[0]), step, inputs[:states], scanned)
    layouts = itertools.zip_longest(stacks, scan_output_axes, scan_output_directions)
    return *final, *(joined(*layout) for layout in layouts)


@onnx_op("Scan", since=8, widens=False)
def scan_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Ints = (),
    call: Call,
) -> tuple[Tensor, ...]:
    if lengths is not None:
        raise ValueError("has `sequence_lens`, which is not supported. Use opset 9 or later")
    rows = [
        scan(
            *row,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            call=call,
        )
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
        data, starts, sizes = packed[3 * at : 3 * at + 3]
        rows = _packed_rows(starts, sizes, longest, spare=len(data))
        with_spare = torch.cat([data, data.new_zeros(1, *data.shape[1:])])
        batches.append(
            with_spare.index_select(0, rows).unflatten(0, (-1, callback_batch_size, longest))
        )
    inner = callback.as_control_flow()
    _, (results,) = control.loop(
        len(batches[0]), lambda _, __, parts: ([], inner(*parts)), [], batches
    )
    rows = _packed_rows(offsets, lengths, results.shape[2], spare=result_size)
    flat = results.flatten(0, 2)
    return flat.new_zeros(result_size + 1, *flat.shape[1:]).index_add(0, rows, flat)[:result_size]


def _packed_rows(offsets: Tensor, lengths: Tensor, longest: int, spare: int) -> Tensor:
    """The packed row for each place of each sequence, or `spare` past the sequence's end."""
    places = torch.arange(longest)
    return torch.where(places < lengths[:, None], offsets[:, None] + places, spare).flatten()
