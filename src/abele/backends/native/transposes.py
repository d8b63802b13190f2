"""Gives the library each copy that transposes large matrices. A loop would gather every lane."""

import torch

from abele.backends.native.loops import Loop, count
from abele.backends.native.tasks import Call, Pointer, Task

_SHORTEST, _SMALLEST = 16, 4096
_WORK = 32
"""The multiply-adds that moving an element takes as long as."""


def as_transposition(task: Task) -> Task:
    """A call that does the same, if `task` is such a copy, and otherwise `task`."""
    if not isinstance(task, Loop) or task.serial or task.condition or task.expr.op != "load":
        return task
    source, target, size = task.expr.detail, task.target, count(task.axes)
    if task.scatter or source is target or {source.dtype, target.dtype} != {torch.float32}:
        return task
    read, written = task.accesses(source)[0], task.index
    if size < _SMALLEST or len(task.axes) not in (2, 3) or any([*read.nested(), *written.nested()]):
        return task
    *others, columns = task.axes
    rows = next((axis for axis in others if read.terms.get(axis) == 1), None)
    if rows is None or written.terms[columns] != 1 or min(rows.extent, columns.extent) < _SHORTEST:
        return task
    batch = [axis for axis in others if axis is not rows]
    shape = [count(batch), rows.extent, columns.extent]
    for index, across in (read, columns), (written, rows):
        shape += [sum(index.terms.get(axis, 0) for axis in batch), index.terms.get(across, 0)]
    places = Pointer(source, read.constant), Pointer(target, written.constant, written=True)
    return Call("transpose_matrices", [shape, *places], _WORK * size, origin=task.origin)
