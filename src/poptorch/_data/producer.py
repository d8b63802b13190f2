"""What the loading process runs: passes over a dataset, each item put into the ring.

The consumer sends the number of the epoch that it is reading, whenever it starts one or frees a
slot, and `None` to stop. Each of its epochs is exactly one pass here, however far ahead this
process is, so the processes of a distributed job stay in step when they shuffle.
"""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from abele.base import system
from poptorch._data.ring import PackedItem, Ring

GRACE_SECONDS = 3.0
_WORKER_DIED = "A DataLoader worker exited unexpectedly. It was killed or out of memory."


class Message(NamedTuple):
    """An item of `epoch`, the traceback of a failure, or with neither, the end of the epoch."""

    epoch: int
    packed: PackedItem | None = None
    failure: str | None = None


class Plan(NamedTuple):
    """How the process is to behave."""

    load_indefinitely: bool
    early_preload: bool
    sharing: str
    random_state: bytes
    seed: int


def produce(source: Iterable[Any], ring: Ring, connection: Connection, plan: Plan) -> None:
    """The process's entry point. It returns when told to, on SIGINT, or when the parent dies."""
    _prepare_process(plan)
    producer = _Producer(ring, connection, plan)
    try:
        try:
            for epoch in itertools.count():
                producer.run_epoch(source, epoch)
        finally:
            # Torch's handler raises when a worker dies, which could cut the report below short.
            system.forget_children()
    except Exception as error:
        system.forget_children()  # In case it raised just above.
        cause = _WORKER_DIED if _lost_a_worker(error) else ""
        producer.send(Message(-1, failure=traceback.format_exc() + cause))
    # Items sent before the failure can be read only while this process lives.
    producer.wait_until(lambda: False)


def _lost_a_worker(error: Exception) -> bool:
    """Whether `error` came of fetching a tensor's memory from a worker that has gone.

    Torch reports the death itself only if the system has already noted it.
    """
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    broken = isinstance(error, ConnectionError | EOFError | FileNotFoundError)
    return broken and "multiprocessing.resource_sharer" in modules


class _Producer:
    def __init__(self, ring: Ring, connection: Connection, plan: Plan):
        self._ring = ring
        self._connection = connection
        self._plan = plan
        self._reading = -1

    def run_epoch(self, source: Iterable[Any], epoch: int) -> None:
        ahead = 1 if self._plan.load_indefinitely or epoch == 0 else 0
        self.wait_until(lambda: epoch <= self._reading + ahead)
        for item in source:
            self.wait_until(lambda: self._ring.has_room() or self._reading > epoch)
            if self._reading > epoch:
                return
            self.send(Message(epoch, self._ring.put(item)))
            self.wait_until(lambda: self._plan.early_preload or self._reading >= 0)
        self.send(Message(epoch))

    def send(self, message: Message) -> None:
        try:
            self._connection.send(message)
        except ConnectionError:
            _quit()

    def wait_until(self, ready: Callable[[], bool]) -> None:
        while self._connection.poll() or not ready():
            try:
                epoch = self._connection.recv()
            except (EOFError, ConnectionError):
                _quit()
            if epoch is None:
                _quit()
            self._reading = epoch


def _prepare_process(plan: Plan) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _quit)
    threading.Thread(target=_follow_parent, daemon=True).start()
    # The parent still treats this process as a daemon, but a daemon may not start workers.
    multiprocessing.current_process().daemon = False
    if sys.platform == "linux":  # Otherwise each of a loader's workers would import torch afresh.
        multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.multiprocessing.set_sharing_strategy(plan.sharing)
    torch.set_rng_state(torch.frombuffer(bytearray(plan.random_state), dtype=torch.uint8))
    random.seed(plan.seed)
    np.random.seed(plan.seed % 2**32)


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os._exit(1)


def _quit(*_signal_and_frame: object) -> NoReturn:
    """Unwind silently, which also shuts down the workers of a torch loader."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    system.forget_children()
    raise SystemExit
