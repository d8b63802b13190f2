"""This process's part in a job that `poprun`, `torchrun` or `mpirun` started.

Before every exchange the processes tell each other what it is. So one that has run out of batches,
or taken another path, is an error in all of them rather than a hang or a wrong sum.
"""

import atexit
import os
import socket
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from abele.distributed.links import FOREVER, GlooLink, SharedLink, Terms
from abele.distributed.native_sum import NativeSum
from abele.errors import JobError
from abele.ir.graph import stand_in
from abele.ir.layout import Layout

STORE_VARIABLE = "ABELE_JOB_STORE"
"""Names the file in which the processes of a local job find each other, with no port to share."""

_LINK_ERRORS = (JobError, RuntimeError, ValueError)
"""The last is what torch raises after `destroy_process_group()`."""
_FAREWELL = timedelta(seconds=5)
_ACTS = ("ending", "at a barrier", "summing tensors", "gathering tensors", "starting to train")

_job: "Job | None" = None
_joining = threading.Lock()


class Seat(NamedTuple):
    """A process's number and the count of processes: in the job, and on its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
)


def seat() -> Seat | None:
    """What a launcher says about this process, if one started it."""
    for names in _VARIABLES:
        if names[0] in os.environ and names[1] in os.environ:
            texts = [os.environ.get(*pair) for pair in zip(names, "0101", strict=True)]
            if not all(text.strip().isdecimal() for text in texts):
                raise JobError(f"{', '.join(names)} must be whole numbers, but they are {texts}.")
            return Seat(*map(int, texts))
    return None


def joined() -> bool:
    return _job is not None


def current_job() -> "Job":
    """The job, joined now if need be, which waits for every process to do so."""
    global _job
    with _joining:
        if _job is None:
            _job = Job(seat() or Seat())
        return _job


def job_of(layout: Layout) -> "Job":
    """The job, which must be the one that `layout` was made for."""
    place = _job or seat() or Seat()
    if (place.rank, place.size) != (layout.process, layout.processes):
        raise JobError(
            f"The options say that this is process {layout.process} of {layout.processes}, but it "
            f"was started as {place.rank} of {place.size}. Start it with poprun or torchrun."
        )
    return current_job()


class Job:
    """Exchanges among all the processes, each of which must make the same ones in order."""

    def __init__(self, place: Seat) -> None:
        self.rank, self.size = place.rank, place.size
        self._failure: JobError | None = None
        self._nccl: dict[torch.device, Any] = {}
        if self.size == 1:
            return
        if not dist.is_initialized():
            dist.init_process_group("gloo", _address(), FOREVER, self.size, self.rank)
        self._gloo = GlooLink(dist.new_group(backend="gloo", timeout=FOREVER))
        near = place.local_size == self.size
        self._link = (near and SharedLink.over(self._gloo)) or self._gloo
        atexit.register(self._leave, os.getpid())

    def barrier(self) -> None:
        if self.size > 1:
            with self._exchanging("at a barrier"):
                dist.barrier(self._gloo.group)

    def sum(self, flat: Tensor, out: Tensor) -> None:
        """Put the sum of every process's contiguous vector in `out`."""
        if self.size == 1:
            out.copy_(flat)
            return
        with self._exchanging("summing tensors", flat):
            if flat.is_cpu:
                self._link.sum(flat, out)
            elif (group := self._nccl_for(flat.device)) is not None:
                dist.all_reduce(out.copy_(flat), group=group)
            else:
                staged = flat.cpu()
                self._link.sum(staged, staged)
                out.copy_(staged)

    def new_terms(self, length: int, dtype: torch.dtype) -> Terms | None:
        """Vectors that `add_up` sums where they lie, if the processes can share the memory."""
        if self.size == 1 or self._link is self._gloo:
            return None
        with self._exchanging("starting to train", stand_in((length,), dtype)):
            return Terms.over(self._gloo, length, dtype)

    def add_up(self, terms: Terms) -> None:
        """Make `terms.total` the sum of every process's `terms.own`."""
        with self._exchanging("summing tensors", terms.own):
            terms.add_share()
            self._link.meet(0)

    def native_sum(self, terms: Terms) -> NativeSum | None:
        """What native code needs to do the work of `add_up`, if it can."""
        link = self._link
        if not isinstance(link, SharedLink) or terms.own.dtype != torch.float32:
            return None

        def settle(tag: int) -> None:
            with self._failing_for_good():
                self._check(tag, link.hear())

        return NativeSum(link, terms, _tag("summing tensors", terms.own), settle)

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def gather(self, tensor: Tensor) -> Tensor:
        """Every process's tensor, stacked in the order of the ranks."""
        if self.size == 1:
            return tensor.unsqueeze(0).clone()
        own = tensor.cpu().contiguous().view(-1).view(torch.uint8)
        rows = own.new_empty(self.size, len(own))
        with self._exchanging("gathering tensors", own):
            dist.all_gather(list(rows), own, self._gloo.group)
        return rows.view(tensor.dtype).view(self.size, *tensor.shape).to(tensor.device)

    def _nccl_for(self, device: torch.device) -> Any:
        """NCCL's group, unless two processes share a GPU, which it does not allow."""
        if device not in self._nccl:
            gpus: list[Any] = [None] * self.size
            own = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
            dist.all_gather_object(gpus, own, self._gloo.group)
            usable = len(set(gpus)) == self.size and dist.is_nccl_available()
            self._nccl[device] = dist.new_group(backend="nccl", timeout=FOREVER) if usable else None
        return self._nccl[device]

    @contextmanager
    def _exchanging(self, act: str, tensor: Tensor | None = None) -> Iterator[None]:
        tag = _tag(act, tensor)
        with self._failing_for_good():
            self._check(tag, self._link.meet(tag))
            yield

    @contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        if self._failure is not None:
            raise self._failure
        try:
            yield
        except _LINK_ERRORS as error:
            self._failure = JobError(f"Instance {self.rank} cannot go on. {error}")
            raise self._failure from None

    def _check(self, tag: int, tags: dict[int, int]) -> None:
        for peer, theirs in tags.items():
            if theirs != tag:
                other, own = (_ACTS[each % len(_ACTS)] for each in (theirs, tag))
                raise JobError(
                    f"Instance {peer} is {other}{' of another size' * (other == own)} while "
                    f"instance {self.rank} is {own}. Every instance must run the same model on "
                    "the same number of batches."
                )

    def _leave(self, process: int) -> None:
        """Fail if the others soon turn out to have been counting on this process."""
        if os.getpid() != process or self._failure or hasattr(sys, "last_value"):
            return
        tag = _ACTS.index("ending")
        try:
            tags = self._link.meet(tag, _FAREWELL)
        except _LINK_ERRORS:
            return  # They have ended too or need no exchange, or the program has closed the link.
        try:
            self._check(tag, tags)
        except JobError as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)


def _tag(act: str, tensor: Tensor | None) -> int:
    detail = "" if tensor is None else f"{tensor.numel()} {tensor.dtype}"
    return zlib.crc32(detail.encode()) * len(_ACTS) + _ACTS.index(act)


def _address() -> str:
    if path := os.environ.get(STORE_VARIABLE):
        return Path(path).as_uri()
    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        raise JobError(
            "The processes of this job cannot find each other. Start them with poprun or "
            "torchrun, or set MASTER_ADDR and MASTER_PORT."
        )
    return "env://"
