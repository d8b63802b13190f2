"""Starting, hearing from and stopping the process that loads data."""

import contextlib
import ctypes
import multiprocessing
import os
import weakref
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from poptorch._data.producer import GRACE_SECONDS, Message, Plan, produce
from poptorch._data.ring import PackedItem, Ring
from poptorch._errors import Error
from poptorch._logging import logger
from poptorch.enums import SharingStrategy

_START_METHODS = {
    SharingStrategy.SharedMemory: "spawn",
    SharingStrategy.FileSystem: "spawn",
    SharingStrategy.Fork: "fork",
    SharingStrategy.ForkServer: "forkserver",
}
_LIVENESS_CHECK_SECONDS = 0.1

COULD_NOT_START = (
    "The dataset must be pickled and imported in a new process: define it at the top level of a "
    'module and guard the script with `if __name__ == "__main__":`. Except on Windows, you can '
    "choose sharing_strategy=poptorch.SharingStrategy.Fork instead."
)


class Worker:
    """A loading process, which ends at `stop()`, at garbage collection or with this process."""

    def __init__(
        self,
        source: Iterable[Any],
        slots: int,
        strategy: SharingStrategy,
        load_indefinitely: bool,
        early_preload: bool,
    ):
        method = _START_METHODS[strategy]
        if method not in multiprocessing.get_all_start_methods():  # Windows cannot fork.
            method = "spawn"
        context: Any = multiprocessing.get_context(method)
        if method == "forkserver":
            context.set_forkserver_preload(["poptorch"])
        self._data_buffers = Ring(context.RawArray(ctypes.c_bool, slots))
        self._connection, far_end = context.Pipe()
        self._failure: str | None = None
        self._reading = False
        """Whether a message is on its way in. An exception from a signal handler leaves it set."""
        with far_end, _sharing(strategy) as sharing:
            # The process shuffles as this one would have. The draw makes the next loader differ.
            state = torch.get_rng_state().numpy().tobytes()
            seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
            plan = Plan(load_indefinitely, early_preload, sharing, state, seed)
            arguments = (source, self._data_buffers, far_end, plan)
            self._process = context.Process(target=produce, args=arguments, daemon=True)
            self._process.start()
        self._finalizer = weakref.finalize(
            self, _stop, self._process, self._connection, os.getpid()
        )
        logger.debug("AsynchronousDataAccessor worker process: %d", self._process.pid)

    def announce(self, epoch: int) -> None:
        """Tell the process which epoch is being read. If it has died, `receive` says so."""
        with contextlib.suppress(OSError):
            self._connection.send(epoch)

    def receive(self) -> Message:
        """The next item or end of an epoch. Once the process has failed, this always raises."""
        if self._reading:
            self.stop("The loader was interrupted in the middle of an item. Make a new one.")
        self.raise_if_failed()
        message = self._next_message()
        if message.failure:
            self.stop(message.failure)
            self.raise_if_failed()
        return message

    def unpack(self, packed: PackedItem, epoch: int) -> Any:
        """The item in `packed`. The process learns of the free slot, and of the `epoch`."""
        try:
            item = self._data_buffers.take(packed)
        except BaseException as error:
            self.stop(f"An item from the loading process could not be read: {error!r}")
            raise
        self.announce(epoch)
        self._reading = False
        return item

    def raise_if_failed(self) -> None:
        """Raise `Error` if the process has been stopped, for whatever reason."""
        if self._failure:
            raise Error(self._failure)

    def stop(self, reason: str) -> None:
        """End the process. Later use is an error that gives the first reason."""
        self._failure = self._failure or reason
        self._finalizer()

    def _next_message(self) -> Message:
        # Its own workers hold its end of the pipe too, so its death is not always an end of file.
        with contextlib.suppress(EOFError, OSError):
            while self._process.is_alive() or self._connection.poll():
                if self._connection.poll(_LIVENESS_CHECK_SECONDS):
                    return self._read()
        self._process.join(GRACE_SECONDS)
        code = self._process.exitcode
        # Python exits with 1 on an uncaught exception, and `produce` lets none through.
        cause = COULD_NOT_START if code == 1 else "It was interrupted, killed or out of memory."
        return Message(-1, failure=f"The data loading process ended with exit code {code}. {cause}")

    def _read(self) -> Message:
        self._reading = True
        message: Message = self._connection.recv()
        self._reading = message.packed is not None
        if message.failure:
            return message._replace(failure=f"The data loading process failed:\n{message.failure}")
        return message


@contextlib.contextmanager
def _sharing(strategy: SharingStrategy) -> Iterator[str]:
    """Choose how torch shares the dataset's tensors with a process started inside."""
    before = torch.multiprocessing.get_sharing_strategy()
    chosen = "file_system" if strategy is SharingStrategy.FileSystem else before
    torch.multiprocessing.set_sharing_strategy(chosen)
    try:
        yield chosen
    finally:
        torch.multiprocessing.set_sharing_strategy(before)


def _stop(process: BaseProcess, connection: Connection, owner: int) -> None:
    if os.getpid() != owner:  # A forked child has a copy of the worker, but must not end it.
        return
    with contextlib.suppress(OSError):
        connection.send(None)
    process.join(0.5)
    for insist in (process.terminate, process.kill):
        if process.is_alive():
            insist()
            process.join(GRACE_SECONDS)
    connection.close()
