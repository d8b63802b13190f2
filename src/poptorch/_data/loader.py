"""`DataLoader`: torch's loader, with batches as large as one call of a model needs."""

from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from poptorch._config.option_store import member, whole_number
from poptorch._data.accessor import AsynchronousDataAccessor, rows_in
from poptorch._data.regroup import Regrouped, Regrouping
from poptorch._data.share import ShareSampler
from poptorch._errors import Error
from poptorch._logging import logger
from poptorch.enums import DataLoaderMode
from poptorch.options import Options


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Loads batches of `combinedBatchSize` rows: one micro-batch for each that a call consumes.

    Args:
        batch_size: The rows in one micro-batch. With `None`, items are passed on as they are.
        drop_last: Unlike torch's, true by default, because a compiled model has one batch shape.
        persistent_workers: Unlike torch's, true by default when there are workers.
        auto_distributed_partitioning: In a job of several processes, load only this one's share.
        mode: Load on request (Sync), or ahead of time in another process.
        async_options: Keywords for the `AsynchronousDataAccessor`.
        rebatched_worker_size: In AsyncRebatched mode, the rows that a worker collates at a time.
        batch_sampler: Yields the indices of micro-batches, which are collated one by one.
        kwargs: Passed on to `torch.utils.data.DataLoader`.
    """

    _accessor: AsynchronousDataAccessor | None = None
    _pads_micro_batches = False
    """Whether a subclass's collater brings a short micro-batch to the full size."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ):
        if not isinstance(options, Options):
            raise AssertionError(
                f"The first argument must be poptorch.Options, not {type(options).__name__}."
            )
        mode = member("mode", mode, DataLoaderMode)
        options._freeze()
        self._options = options
        self._combined_batch_size: int | None = None
        self._regrouping: Regrouping | None = None
        shared = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        kwargs |= {
            "shuffle": shuffle,
            "num_workers": num_workers,
            "persistent_workers": num_workers > 0 and persistent_workers in (None, True),
        }
        if batch_sampler is not None:
            _check_batch_sampler_is_alone(batch_size not in (1, None), bool(shuffle), shared)
            kwargs |= self._batch_by_sampler(batch_sampler, drop_last)
        elif batch_size is None:
            kwargs |= {"batch_size": None}
        else:
            kwargs |= self._batch_by_size(
                dataset, batch_size, drop_last, mode, rebatched_worker_size
            )
        if shared:
            kwargs |= {"sampler": self._share(dataset, drop_last, kwargs), "shuffle": None}
        super().__init__(dataset, **kwargs)
        if batch_sampler is None and not drop_last:
            self._warn_of_short_batch()
        if mode is not DataLoaderMode.Sync:
            # A plain twin goes to the other process, so subclasses need not be picklable.
            twin = torch.utils.data.DataLoader(dataset, **kwargs)
            source = Regrouped(twin, self._regrouping) if self._regrouping else twin
            self._accessor = AsynchronousDataAccessor(source, **(async_options or {}))

    @property
    def combinedBatchSize(self) -> int | None:
        """The rows in each batch, or None if the loader does not decide that."""
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        """The options that sized the batches."""
        return self._options

    def terminate(self) -> None:
        """End the loading process of an asynchronous loader."""
        if self._accessor is not None:
            self._accessor.terminate()

    def __iter__(self) -> Any:
        if self._accessor is not None:
            return iter(self._accessor)
        batches = iter(self._by_whole_batches()) if self._is_plain() else super().__iter__()
        return self._regrouping(batches) if self._regrouping else batches

    def __len__(self) -> int:
        if self._regrouping is None:
            return super().__len__()
        whole_batches = self._regrouping.whole_batches
        return self._regrouping.count(super().__len__() if whole_batches else rows_in(self))

    def _is_plain(self) -> bool:
        """Whether each batch is just some rows of some tensors."""
        simple = self.collate_fn is default_collate and not (self.num_workers or self.pin_memory)
        return simple and type(self.dataset) is TensorDataset and self.batch_sampler is not None

    def _by_whole_batches(self) -> torch.utils.data.DataLoader[Any]:
        """The same batches, each indexed at once. Row by row can take longer than training."""
        return torch.utils.data.DataLoader(
            self.dataset,
            batch_size=None,
            sampler=(torch.tensor(list(map(int, rows))) for rows in self.batch_sampler or ()),
            collate_fn=lambda tensors: [tensor.contiguous() for tensor in tensors],
            generator=self.generator,
        )

    def _micro_batches(self) -> int:
        options = self._options
        input_groups = options.replication_factor // options.input_group_size
        return int(
            options.device_iterations * options.Training.gradient_accumulation * input_groups
        )

    def _batch_by_sampler(self, batch_sampler: Any, drop_last: bool) -> dict[str, Any]:
        if rows := getattr(batch_sampler, "batch_size", None):
            self._combined_batch_size = rows * self._micro_batches()
        self.batch_sampler_drop_last = drop_last
        self._regrouping = Regrouping(self._micro_batches(), drop_last, whole_batches=True)
        return {"batch_sampler": batch_sampler}

    def _batch_by_size(
        self, dataset: Any, rows: int, drop_last: bool, mode: DataLoaderMode, per_worker: int | None
    ) -> dict[str, Any]:
        combined = whole_number("batch_size", rows) * self._micro_batches()
        self._combined_batch_size = combined
        if mode is DataLoaderMode.AsyncRebatched or (
            mode is DataLoaderMode.Async and not drop_last
        ):
            self.rebatched_drop_last = drop_last
            size = min(whole_number("rebatched_worker_size", per_worker or combined), combined)
            # Only a stream, which each worker reads part of, has more than one remainder.
            if size < combined or isinstance(dataset, IterableDataset):
                self._regrouping = Regrouping(combined, drop_last)
                return {"batch_size": size, "drop_last": False}
        return {"batch_size": combined, "drop_last": drop_last}

    def _share(self, dataset: Any, drop_last: bool, arguments: dict[str, Any]) -> ShareSampler:
        if isinstance(dataset, IterableDataset) or arguments.get("sampler") is not None:
            raise AssertionError(
                "An IterableDataset, or a dataset with a sampler, cannot be divided between "
                "processes automatically. Divide it yourself, and pass "
                "auto_distributed_partitioning=False."
            )
        batch, shuffle = self._combined_batch_size or 1, bool(arguments["shuffle"])
        return ShareSampler(len(dataset), self._options, batch, drop_last, shuffle)

    def _warn_of_short_batch(self) -> None:
        if self._combined_batch_size is None:
            return
        try:
            remainder = rows_in(self) % self._combined_batch_size
        except TypeError:  # A stream or a sampler need not know its length.
            return
        full = self._combined_batch_size
        if self._pads_micro_batches and full - remainder < full // self._micro_batches():
            return
        if remainder:
            logger.warning(
                "The last batch will have %d rows instead of %d, and a compiled model accepts "
                "only one size. Pad that batch, or use drop_last=True.",
                remainder,
                self._combined_batch_size,
            )


def _check_batch_sampler_is_alone(batch_size: bool, shuffle: bool, shared: bool) -> None:
    uses = {"batch_size": batch_size, "shuffle": shuffle, "auto_distributed_partitioning": shared}
    if clashes := [name for name, used in uses.items() if used]:
        raise Error(
            f"batch_sampler is mutually exclusive with {' and '.join(clashes)}, because the "
            "sampler alone decides what each batch holds."
        )
