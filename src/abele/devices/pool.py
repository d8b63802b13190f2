"""Leasing devices from the pool that ABELE_DEVICES describes."""

import gc
import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Self

from abele.base.signals import signals_deferred
from abele.devices.locks import Holder, Slot, slots_of
from abele.errors import AbeleError

if TYPE_CHECKING:
    import torch

_DEFAULT_COUNT = 64
_LARGEST_COUNT = 4096
_POLL_SECONDS = 0.05


class DevicesUnavailable(AbeleError):
    """The devices that were asked for are busy, or are not in the pool."""


def device_names() -> list[str]:
    """The torch device behind each device of the pool, in the order of their ids."""
    text = os.environ.get("ABELE_DEVICES", "").strip().lower() or str(_DEFAULT_COUNT)
    if text.isdecimal() and int(text) <= _LARGEST_COUNT:
        return ["cpu"] * int(text)
    names = text.replace(",", " ").split()
    if not names or not all(re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", name) for name in names):
        raise AbeleError(
            f"ABELE_DEVICES is {text!r}. Set it to a number of devices from 0 to "
            f"{_LARGEST_COUNT}, or to a list such as cuda:0,cuda:1."
        )
    return ["cuda:0" if name == "cuda" else name for name in names]


def pool_size() -> int:
    """The number of devices in the pool, busy or free. This reads no file."""
    return len(device_names())


def holders() -> list[Holder | None]:
    """The holder of each device, or None for a free one."""
    return [slot.holder() for slot in _slots(device_names())]


class Lease:
    """Devices held by this process until `release()`, garbage collection or exit."""

    def __init__(self, ids: list[int], names: list[str]):
        self.ids = tuple(ids)
        self._names = [names[device] for device in ids]
        self._slots: list[Slot] = []
        self._finalizer = weakref.finalize(self, _give_back, self._slots, os.getpid())

    @cached_property
    def torch_devices(self) -> tuple["torch.device", ...]:
        """The torch device behind each of `ids`."""
        import torch

        devices = tuple(map(torch.device, self._names))
        for device in devices:
            if device.type == "cuda" and device.index >= torch.cuda.device_count():
                raise DevicesUnavailable(
                    f"ABELE_DEVICES lists {device}, but PyTorch sees "
                    f"{torch.cuda.device_count()} GPU(s). Correct the variable, or unset it."
                )
        if len(set(devices)) > 1:
            logging.getLogger("abele").warning(
                "One process runs all its replicas and stages on the first device that it leases, "
                "%s. To use the others, start an instance for each with poprun.",
                devices[0],
            )
        return devices

    @signals_deferred()
    def release(self) -> None:
        """Give the devices back. A repeat does nothing."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @signals_deferred()
    def _take(self, slots: list[Slot]) -> bool:
        for device in self.ids:
            if not slots[device].take():
                self.release()
                return False
            self._slots.append(slots[device])
        return True


def acquire(
    count: int,
    first_id: int | None = None,
    wait: bool = False,
    on_wait: Callable[[str], None] | None = None,
) -> Lease:
    """Lease `count` devices, all or none: the lowest free ones, or those from `first_id` on.

    If they are busy this raises `DevicesUnavailable`, unless `wait` is set. Then it calls
    `on_wait` once with a description of the holders, and returns when the devices are free.
    """
    names = device_names()
    candidates = _candidates(count, first_id, len(names))
    announced = False
    while True:
        slots = _slots(names)
        lease = _try_to_lease(count, candidates, slots, names)
        if not lease and not announced and any(slots[d].own_thread() for d in candidates):
            gc.collect()  # The holder may be an object that only a reference cycle keeps alive.
            lease = _try_to_lease(count, candidates, slots, names)
        if lease:
            return lease
        _refuse_unless_worth_waiting(count, {d: slots[d] for d in candidates}, wait)
        if on_wait and not announced:
            on_wait(_describe({d: slots[d] for d in candidates}))
        announced = True
        time.sleep(_POLL_SECONDS)


def _candidates(count: int, first_id: int | None, size: int) -> range:
    if count < 1 or (first_id or 0) < 0:
        raise ValueError(f"Cannot lease {count} devices starting from id {first_id}.")
    if (first_id or 0) + count > size:
        start = "" if first_id is None else f" starting from id {first_id}"
        raise DevicesUnavailable(
            f"Failed to acquire {count} device(s){start}: the pool has only {size}. Set "
            "ABELE_DEVICES to a larger count or a longer list, in which a GPU may be repeated."
        )
    return range(size) if first_id is None else range(first_id, first_id + count)


def _try_to_lease(count: int, among: range, slots: list[Slot], names: list[str]) -> Lease | None:
    # Losing a race for a device that looked free is no reason to fail while others are free.
    for _ in among:
        free = [device for device in among if slots[device].is_free()][:count]
        if len(free) < count:
            break
        lease = Lease(free, names)
        if lease._take(slots):
            return lease
    return None


def _refuse_unless_worth_waiting(count: int, slots: dict[int, Slot], wait: bool) -> None:
    if len(slots) - sum(map(_only_this_thread_can_free, slots.values())) < count:
        cure = "Waiting would never end: first detach or destroy what holds it in this process."
    elif not wait:
        cure = "`abele devices` shows who holds what."
    else:
        return
    raise DevicesUnavailable(f"Failed to acquire {count} device(s): {_describe(slots)}. {cure}")


def _only_this_thread_can_free(slot: Slot) -> bool:
    thread = slot.own_thread()
    return thread is not None and (thread is threading.current_thread() or not thread.is_alive())


def _describe(slots: dict[int, Slot]) -> str:
    held: dict[Holder, list[str]] = {}
    for device, slot in slots.items():
        if holder := slot.holder():
            held.setdefault(holder, []).append(str(device))
    parts = [
        f"{'this process, ' if pid == os.getpid() else ''}pid {pid} ({command}) "
        f"holds device {', '.join(devices)}"
        for (pid, command), devices in held.items()
    ]
    return "; ".join(parts) or "another process held them a moment ago"


def _slots(names: list[str]) -> list[Slot]:
    file_names = {name: _file_name(name) for name in set(names)}
    return slots_of([file_names[name] for name in names])


def _file_name(name: str) -> str:
    """A name for the hardware behind a torch device that every process agrees on."""
    if name == "cpu":
        return name
    index = int(name.removeprefix("cuda:"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    return "cuda-" + re.sub(r"\W", "-", visible[index] if index < len(visible) else str(index))


def _give_back(slots: list[Slot], pid: int) -> None:
    if os.getpid() == pid:  # A forked child has a copy of the lease, but not its locks.
        for slot in slots:
            slot.give_back()
