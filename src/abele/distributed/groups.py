"""Sums over one of the user's own process groups, in shared memory if its processes have any."""

import zlib
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from abele.base import torch_private
from abele.distributed.links import GlooLink, SharedLink
from abele.errors import JobError


class _SharedSums:
    def __init__(self, link: SharedLink, patience: timedelta) -> None:
        self._link, self._patience = link, patience
        self._failure = ""
        """Why a sum was left half made, after which the processes are out of step for good."""

    def __call__(self, flat: Tensor, out: Tensor) -> None:
        if not self._failure:
            self._failure = "An earlier sum was interrupted."
            try:
                tag = zlib.crc32(f"{flat.numel()} {flat.dtype}".encode())
                if set(self._link.meet(tag, self._patience).values()) != {tag}:
                    raise JobError("The processes have gradients of different sizes or types.")
                self._link.sum(flat, out, self._patience)
                self._failure = ""
            except JobError as error:
                self._failure = str(error)
        if self._failure:  # Gloo's errors are of this class too.
            raise RuntimeError(f"Gradients cannot be averaged. {self._failure}")


_shared: "WeakKeyDictionary[dist.ProcessGroup, _SharedSums | None]" = WeakKeyDictionary()


def sum_over(group: dist.ProcessGroup, flat: Tensor, out: Tensor) -> None:
    """Put the sum of every process's vector in `out`. All of them must call this very function.

    The first sum goes through torch, so that a process that does not meets an error at once.
    """
    if (shared := _shared.get(group)) is not None:
        shared(flat, out)
        return
    dist.all_reduce(out.copy_(flat), group=group)
    if group not in _shared:
        patience = torch_private.gloo_timeout(group) if group.size() > 1 else None
        link = SharedLink.over(GlooLink(group)) if patience else None
        _shared[group] = _SharedSums(link, patience) if link and patience else None
