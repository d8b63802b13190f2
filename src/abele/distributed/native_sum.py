"""Lets native code sum over a job by itself, without coming back to Python at every update."""

import ctypes
from collections.abc import Callable

import numpy as np

from abele.distributed.links import STRIDE, SharedLink, Terms
from abele.ir import interface


class NativeSum:
    """An `interface.Sum`, for float32 `terms`.

    `settle(tag)` finishes a meeting that native code cannot, and raises if the job has failed.
    """

    def __init__(
        self, link: SharedLink, terms: Terms, tag: int, settle: Callable[[int], None]
    ) -> None:
        errors: list[BaseException] = []

        def settle_quietly(tag: int) -> int:
            try:
                settle(tag)
            except BaseException as error:  # Nothing can unwind through native code.
                errors.append(error)
            return len(errors)

        callback = interface.Settle(settle_quietly)
        begin = terms.share.storage_offset() - terms.total.storage_offset()
        structure = interface.Sum(
            counters=np.asarray(link.counters).ctypes.data,
            line=STRIDE,
            rank=link.rank,
            size=link.size,
            rows=terms.rows.data_ptr(),
            length=len(terms.total),
            share=interface.Span(begin, begin + len(terms.share)),
            tag=tag,
            settle=ctypes.cast(callback, ctypes.c_void_p).value,
        )
        self._errors, self._in_use = errors, (structure, callback, link, terms)
        self.address = ctypes.addressof(structure)

    def raise_any_error(self) -> None:
        if self._errors:
            raise self._errors.pop()
