"""Removes the copy that a change to a part of a tensor starts with, where the old values can go."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import fx

from abele.backends.native.expressions import Buffer
from abele.backends.native.loops import Loop, count
from abele.backends.native.tasks import Check, Dense, Fallback, Task


def without_copies(tasks: Sequence[Task]) -> list[Task]:
    """The slots end the same, and none is written before the last task that can fail."""
    tasks = _fail_early(_fill_outputs(_reuse_spent(tasks)))
    origins = {task.writes[0]: source for task in tasks if (source := _copied(task))}
    writers = Counter(buffer for task in tasks for buffer in task.writes)
    read = {buffer for task in tasks for buffer in task.reads}
    for slot, changed in origins.items():
        pieced = slot not in read and writers[changed] > 1 and _is_temporary(changed)
        if slot.updated and not slot.contended and (pieced or origins.get(changed) is slot):
            tasks = _change_slot(tasks, slot, changed) or tasks
    return tasks


def _copied(task: Task) -> Buffer | None:
    """The buffer that `task` copies whole, element for element, if that is what it does."""
    if not isinstance(task, Loop) or task.serial or task.scatter or task.expr.op != "load":
        return None
    source: Buffer = task.expr.detail
    alike = source.dtype == task.target.dtype and source.size == task.target.size
    whole = alike and count(task.axes) == source.size and not any(task.index.nested())
    return source if whole and task.accesses(source) == [task.index] else None


def _reuse_spent(tasks: Sequence[Task]) -> list[Task]:
    """A buffer in the arena that is not used after it is copied stands in for the copy."""
    first: dict[Buffer, Task] = {}
    last: dict[Buffer, Task] = {}
    for task in tasks:
        for buffer in (*task.reads, *task.writes):
            first.setdefault(buffer, task)
            last[buffer] = task
    names: dict[Buffer, Buffer] = {}
    kept = []
    for task in tasks:
        source = _copied(task)
        spent = source and last[source] is task is first[task.writes[0]]
        if source and spent and _is_temporary(source) and _is_temporary(task.writes[0]):
            names[task.writes[0]] = names.get(source, source)
        else:
            kept.append(task)
    return _renamed(kept, names)


def _fill_outputs(tasks: list[Task]) -> list[Task]:
    """An output that is made in several steps, which fusion cannot join, is made in its slot."""
    writers = Counter(buffer for task in tasks for buffer in task.writes)
    names: dict[Buffer, Buffer] = {}
    kept = []
    for task in tasks:
        source = _copied(task)
        pieced = source and writers[source] > 1 and _is_temporary(source) and source not in names
        if source and pieced and task.writes[0].slot is not None and not task.writes[0].updated:
            names[source] = task.writes[0]
        else:
            kept.append(task)
    return _renamed(kept, names)


def _is_temporary(buffer: Buffer) -> bool:
    return buffer.slot is None and not buffer.constant


def _change_slot(tasks: list[Task], slot: Buffer, changed: Buffer) -> list[Task] | None:
    """`changed` is made in several steps, and ends by replacing `slot`. Take those steps there.

    If it starts as a copy of `slot`, that one is left out. What can fail, and what reads the old
    values, must be able to run before the first of the others.
    """
    changes = [task for task in tasks if changed in task.writes]
    start = changes.pop(0) if changes and _copied(changes[0]) is slot else None
    ends = [task for task in tasks if slot in task.writes]
    if not changes or [*map(_copied, ends)] != [changed]:
        return None
    tasks = [task for task in tasks if task is not start and task is not ends[0]]
    first = tasks.index(changes[0])
    updates_itself = _reads_only_what_it_writes(changes[0], slot)

    def reads_old(task: Task) -> bool:
        return slot in task.reads and not (task is changes[0] and updates_itself)

    early, late = _parted(tasks[first:], reads_old)
    if any(changed in task.writes for task in early):
        return None
    return _renamed([*tasks[:first], *early, *late], {changed: slot})


def _fail_early(tasks: list[Task]) -> list[Task]:
    """Put what can fail first, since new state that is made before it must wait in a copy.

    What is brought forward must take no more memory than those copies could.
    """
    if any(task.origin.stage for task in tasks):
        return tasks
    early, late = _parted(tasks)
    moved = {
        b for new, old in zip(early, tasks, strict=False) if new is not old for b in new.writes
    }
    state = {buffer for task in tasks for buffer in task.writes if buffer.updated}
    fits = sum(buffer.bytes for buffer in moved) <= sum(buffer.bytes for buffer in state)
    return early + late if fits else tasks


def _parted(
    tasks: Sequence[Task], is_wanted: Callable[[Task], bool] = lambda _: False
) -> tuple[list[Task], list[Task]]:
    """Those that can fail or are wanted, with all that must come before them; and the others."""
    early, late = list[Task](), list[Task]()
    read, written = set[Buffer](), set[Buffer]()
    for task in reversed(tasks):
        needed = not (read.isdisjoint(task.writes) and written.isdisjoint(_touched(task)))
        if needed or is_wanted(task) or isinstance(task, Check | Fallback):
            early.append(task)
            read.update(task.reads)
            written.update(task.writes)
        else:
            late.append(task)
    return early[::-1], late[::-1]


def _reads_only_what_it_writes(task: Task, buffer: Buffer) -> bool:
    """Whether each element of `buffer` that `task` reads is at the place that it then writes."""
    if not isinstance(task, Loop) or task.serial or task.scatter:
        return False
    return set(task.accesses(buffer)) <= {task.index}


def _touched(task: Task) -> list[Buffer]:
    return [*task.reads, *task.writes]


def _renamed(tasks: Sequence[Task], names: Mapping[Buffer, Buffer]) -> list[Task]:
    def new(item: Any) -> Any:
        if isinstance(item, Dense):
            return replace(item, buffer=new(item.buffer))
        return names.get(item, item) if isinstance(item, Buffer) else item

    def rename(task: Task) -> Task:
        if isinstance(task, Loop):
            task.rename(names)
            return task
        parts = {x.name: fx.node.map_aggregate(getattr(task, x.name), new) for x in fields(task)}
        return type(task)(**parts)

    return [task if names.keys().isdisjoint(_touched(task)) else rename(task) for task in tasks]
