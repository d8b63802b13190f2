"""`AsynchronousDataAccessor`: any iterable, read ahead of time by another process."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch.utils.data

from poptorch._config.option_store import member, whole_number
from poptorch._data.producer import Message
from poptorch._data.regroup import Regrouped, Regrouping
from poptorch._data.worker import COULD_NOT_START, Worker
from poptorch._errors import Error
from poptorch._logging import logger
from poptorch.enums import SharingStrategy

_FAILED_TO_START = "The AsynchronousDataAccessor worker thread failed to start"


class AsynchronousDataAccessor:
    """Iterates over `dataset` in another process, keeping up to `buffer_size` items ready.

    Args:
        miss_sleep_time_in_ms: Has no effect, because neither process polls.
        load_indefinitely: Read into the next epoch before it is asked for.
        early_preload: Fill the buffer at once, instead of fetching one item until the first pass.
        sharing_strategy: How the process starts. All but `Fork` pickle the dataset.
        rebatched_size: Regroup the dataset's batches into ones with this many rows.
    """

    def __init__(
        self,
        dataset: Any,
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy | str = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ):
        if isinstance(getattr(dataset, "_accessor", dataset), AsynchronousDataAccessor):
            raise Error("This loader is already asynchronous, so it needs no further accessor.")
        slots = whole_number("buffer_size", buffer_size)
        named = SharingStrategy.__members__.get(str(sharing_strategy), sharing_strategy)
        strategy = member("sharing_strategy", named, SharingStrategy)
        self._dataset = source = dataset
        self._regrouping: Regrouping | None = None
        self.rebatched_size = rebatched_size
        if rebatched_size is not None:
            size = whole_number("rebatched_size", rebatched_size)
            self._regrouping = Regrouping(size, getattr(dataset, "drop_last", False))
            source = Regrouped(dataset, self._regrouping)
        try:
            self._worker = Worker(source, slots, strategy, load_indefinitely, early_preload)
        except (pickle.PicklingError, AttributeError, TypeError, BrokenPipeError) as error:
            raise Error(f"{_FAILED_TO_START} ({error}). {COULD_NOT_START}") from error
        self._pending: Message | None = self._first_message()
        self._epoch = 0
        self._started = self._finished = False

    def terminate(self) -> None:
        """End the loading process. It also ends when the accessor is collected, and at exit."""
        self._worker.stop("The loader cannot be used after terminate().")

    def __len__(self) -> int:
        if self._regrouping is None:
            return len(self._dataset)
        return self._regrouping.count(rows_in(self._dataset))

    def __iter__(self) -> Iterator[Any]:
        """A pass from the beginning, which ends any earlier pass."""
        self._worker.raise_if_failed()
        if self._started:
            self._epoch += 1
            self._started = self._finished = False
        self._worker.announce(self._epoch)
        return _Pass(self, self._epoch)

    def __next__(self) -> Any:
        self._worker.raise_if_failed()
        if not self._started:
            self._started = True
            self._worker.announce(self._epoch)
        while not self._finished:
            message, self._pending = self._pending or self._worker.receive(), None
            if message.packed is None:
                self._finished = message.epoch == self._epoch
                continue
            item = self._worker.unpack(message.packed, self._epoch)
            if message.epoch == self._epoch:
                return list(item) if type(item) is tuple else item
        raise StopIteration

    def _first_message(self) -> Message:
        try:
            message = self._worker.receive()
            if message.packed is None:
                raise Error("The dataset is empty, or has too few items for one batch.")
        except Error as error:
            self._worker.stop(error.message)
            logger.error("%s", error.message)
            raise Error(f"{_FAILED_TO_START}. {error.message}") from None
        return message


class _Pass:
    """An iterator over one epoch."""

    def __init__(self, accessor: AsynchronousDataAccessor, epoch: int):
        self._accessor = accessor
        self._epoch = epoch
        self._exhausted = False

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._exhausted:
            if self._epoch != self._accessor._epoch:
                raise Error(
                    "This pass over an asynchronous loader was ended by a newer one. "
                    "For two passes at the same time, make two loaders."
                )
            try:
                return next(self._accessor)
            except StopIteration:
                self._exhausted = True
        raise StopIteration


def rows_in(loader: Any) -> int:
    """How many rows one pass over a torch loader yields."""
    if not isinstance(loader, torch.utils.data.DataLoader) or loader.batch_size is None:
        raise TypeError(f"The rows in a {type(loader).__name__} are not known, so it has no len().")
    if loader.drop_last:
        return len(loader) * loader.batch_size
    streams = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    samples: Any = loader.dataset if streams else loader.sampler
    return len(samples)
