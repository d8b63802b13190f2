"""Lets native code sum over a job by itself, without coming back to Python at every update."""

import ctypes
from collections.abc import Callable

import numpy as np

from abele.distributed.links import STRIDE, SharedLink, Terms

_Settle = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


class NativeSum:
    """The structure Sum of sums.h, for float32 `terms`.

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

        callback = _Settle(settle_quietly)
        begin = terms.share.storage_offset() - terms.total.storage_offset()
        fields = [np.asarray(link.counters).ctypes.data, STRIDE, link.rank, link.size]
        fields += [terms.rows.data_ptr(), len(terms.total), begin, begin + len(terms.share)]
        fields += [tag, ctypes.cast(callback, ctypes.c_void_p).value or 0, 0]
        table = np.array(fields, dtype=np.uint64)
        self._errors, self._in_use = errors, (table, callback, link, terms)
        self.address: int = table.ctypes.data

    def raise_any_error(self) -> None:
        if self._errors:
            raise self._errors.pop()
