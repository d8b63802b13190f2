"""How a run gets its inputs and hands back its anchors: through arrays, or through callbacks."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from popart._io.streams import Array, Compute, Stream, Transfers, is_shareable
from popart.enums import AnchorReturnTypeId
from popart.errors import popart_exception, popart_runtime_error
from popart.log import getLogger

_log = getLogger("session")


class IStepIO:
    """The base of `PyStepIO` and `PyStepIOCallback`."""

    def drive(self, transfers: Transfers, compute: Compute, first_run: bool) -> None:
        """Carry out one run."""
        raise NotImplementedError


class _Connection(NamedTuple):
    """A `PyStepIO`'s arrays, checked against one `transfers`, and flat."""

    transfers: Transfers
    inputs: list[Tensor | tuple[Stream, Array]]
    """A tensor on the array's memory, if every run uses all of it as it is."""
    into: dict[int, Tensor]
    """The same for the anchors that the engine writes itself."""
    copied: list[tuple[Stream, Array]]
    """The other anchors."""


class PyStepIO(IStepIO):
    """Arrays for a run's inputs and anchors. They are used in place, so later edits are seen.

    Only an array's size matters, not its shape. Each is read or written from where the last run
    stopped, wrapping round at the end.
    """

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Array]) -> None:
        self._inputs = {id: contiguous(id, np.asarray(array)) for id, array in inputs.items()}
        self._outputs = {id: writable(id, array) for id, array in outputs.items()}
        self._cursors: dict[tuple[str, str], int] = {}
        self._checks_sizes = True
        self._connection: _Connection | None = None

    def enableRuntimeAsserts(self, enable: bool) -> None:
        """Whether a session's first run insists on arrays of exactly its size."""
        self._checks_sizes, self._connection = enable, None

    def drive(self, transfers: Transfers, compute: Compute, first_run: bool) -> None:
        connection = self._connection
        if connection is None or connection.transfers is not transfers:
            connection = self._connection = self._connect(transfers, first_run)
        inputs = [
            self._next(*each) if isinstance(each, tuple) else each for each in connection.inputs
        ]
        results = compute(inputs, transfers.batches, connection.into)
        for stream, flat in connection.copied:
            values = stream.returned(results[stream.id])
            flat[self._advance("output", stream, flat)] = values.reshape(-1)

    def __getstate__(self) -> dict[str, Any]:
        # In a copy, the connection would no longer share the memory of the arrays.
        return self.__dict__ | {"_connection": None}

    def _connect(self, transfers: Transfers, first_run: bool) -> _Connection:
        for id in self._inputs.keys() - transfers.model_inputs:
            raise popart_runtime_error(
                f"The tensor '{id}'  has been provided as one of the inputs to the stepIO, "
                "but it is not an input of the model."
            )
        if first_run and (unused := sorted(transfers.initializers.intersection(self._inputs))):
            _log.warn(
                f"The arrays for {unused} are not used, as those are initializers and not streamed "
                "inputs. To change them, call writeWeights and weightsFromHost."
            )
        exact = first_run and self._checks_sizes
        sources = [self._array("input", self._inputs, each, exact) for each in transfers.inputs]
        targets = [self._array("output", self._outputs, each, exact) for each in transfers.anchors]
        connection = _Connection(transfers, [], {}, [])
        for stream, flat in zip(transfers.inputs, sources, strict=True):
            is_ready = self._fits("input", stream, flat)
            connection.inputs.append(stream.tensor(flat) if is_ready else (stream, flat))
        are_apart = not _any_shared(sources, targets)
        for stream, flat in zip(transfers.anchors, targets, strict=True):
            is_ready = are_apart and stream.period == 1 and self._fits("output", stream, flat)
            if is_ready and stream.output is not None:
                connection.into[stream.output] = stream.tensor(flat)
            else:
                connection.copied.append((stream, flat))
        return connection

    def _fits(self, role: str, stream: Stream, flat: Array) -> bool:
        """Whether `flat` is just what each run moves."""
        is_like = flat.size == stream.size and flat.dtype == stream.dtype
        return is_like and is_shareable(flat) and not self._cursors.get((role, stream.id))

    def _next(self, stream: Stream, flat: Array) -> Tensor:
        return stream.tensor(_as_input(stream, flat[self._advance("input", stream, flat)]))

    def _array(self, role: str, arrays: Mapping[str, Array], stream: Stream, exact: bool) -> Array:
        if stream.id not in arrays:
            raise popart_runtime_error(f"No tensor {stream.id} provided in PyStepIO's {role}s.")
        flat = arrays[stream.id].reshape(-1)
        if flat.size != stream.size:
            if exact or not flat.size or flat.size % max(stream.piece_size, 1):
                raise _wrong_size(role, stream, stream.size, flat.size)
            if flat.size < stream.size and self._checks_sizes:
                _log.warn(
                    f"The {role} array for {stream.id} has {flat.size} elements and a run takes "
                    f"{stream.size}, so it is used more than once."
                )
        if role == "output":
            check_type(stream.id, stream.dtype, flat)
        return flat

    def _advance(self, role: str, stream: Stream, flat: Array) -> slice | Array:
        """The elements of `flat` that this run uses."""
        start = self._cursors.get((role, stream.id), 0)
        stop = start + stream.size
        self._cursors[role, stream.id] = stop % max(flat.size, 1)
        return slice(start, stop) if stop <= flat.size else np.arange(start, stop) % flat.size


class PyStepIOCallback(IStepIO):
    """Functions that give and take one replica's micro-batch at a time.

    `input_callback(id, prefetch)` returns an array, and `input_complete_callback(id)` follows once
    it has been copied. While one batch is computed, another thread asks for the next with
    `prefetch` true; the callback may decline by returning None. `output_callback(id)` returns an
    array to fill, and `output_complete_callback(id)` follows once it is full.
    """

    def __init__(
        self,
        input_callback: Callable[[str, bool], Array | None],
        input_complete_callback: Callable[[str], object],
        output_callback: Callable[[str], Array],
        output_complete_callback: Callable[[str], object],
    ) -> None:
        self._input, self._input_complete = input_callback, input_complete_callback
        self._output, self._output_complete = output_callback, output_complete_callback

    def drive(self, transfers: Transfers, compute: Compute, first_run: bool) -> None:
        totals: dict[str, Array] = {}
        upcoming: dict[str, list[Array]] = {stream.id: [] for stream in transfers.inputs}
        with ThreadPoolExecutor(1, "popart-prefetch") as prefetcher:
            for batch in range(transfers.batches):
                self._fetch(transfers, upcoming, prefetch=False)
                inputs = [
                    each.tensor(np.concatenate(upcoming[each.id])) for each in transfers.inputs
                ]
                upcoming = {id: [] for id in upcoming}
                is_last = batch == transfers.batches - 1
                prefetching = None
                if transfers.prefetch and not is_last:
                    prefetching = prefetcher.submit(self._fetch, transfers, upcoming, prefetch=True)
                results = compute(inputs, 1, {})
                for stream in transfers.anchors:
                    if (
                        due := _due(stream, results[stream.id], totals, batch, is_last)
                    ) is not None:
                        self._deliver(stream, due)
                if prefetching:
                    prefetching.result()

    def _fetch(self, transfers: Transfers, pieces: dict[str, list[Array]], prefetch: bool) -> None:
        """Ask for the pieces that one batch still lacks."""
        for stream in transfers.inputs:
            while len(pieces[stream.id]) < prod(stream.leading) // transfers.batches:
                given = self._input(stream.id, prefetch)
                declined = given is None or (prefetch and stream.shape and not np.ndim(given))
                if declined and prefetch:
                    break
                if declined:
                    raise popart_runtime_error(
                        f"The input callback gave no data for {stream.id}. "
                        "It may decline only when prefetch is true."
                    )
                flat = _one_piece("input", stream, contiguous(stream.id, np.asarray(given)))
                pieces[stream.id].append(_as_input(stream, flat).copy())
                self._input_complete(stream.id)

    def _deliver(self, stream: Stream, values: Array) -> None:
        for micro_batch in values:
            for piece in micro_batch:
                buffer = _one_piece("output", stream, writable(stream.id, self._output(stream.id)))
                check_type(stream.id, stream.dtype, buffer)
                buffer[:] = piece
                self._output_complete(stream.id)


class PyWeightsIO:
    """Arrays for `readWeights` to fill or `writeWeights` to copy, by the weights' ids."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.arrays = {id: contiguous(id, array) for id, array in weights.items()}


def contiguous(id: str, array: Any) -> Array:
    """`array`, once it is known to be an array without gaps."""
    if not isinstance(array, np.ndarray):
        raise popart_exception(f"Tensor {id} needs a NumPy array, not a {type(array).__name__}.")
    if not array.flags.c_contiguous:
        raise popart_exception(
            f"The array for tensor {id} cannot be used in place because it is not c-contiguous. "
            "Pass np.ascontiguousarray(array)."
        )
    return array


def writable(id: str, array: Any) -> Array:
    """`array`, once it is known that results can be stored in it."""
    if not contiguous(id, array).flags.writeable:
        raise popart_exception(f"The array for tensor {id} is read-only. Pass a copy.")
    return np.asarray(array)


def check_type(id: str, dtype: "np.dtype[Any]", array: Array) -> None:
    if array.dtype != dtype:
        raise popart_runtime_error(
            f"Type discrepancy for tensor {id}: the model has {dtype}, but the array has "
            f"{array.dtype}. Convert it with astype(np.{dtype})."
        )


def _any_shared(sources: list[Array], targets: list[Array]) -> bool:
    """Whether one of the flat `targets` shares memory with another, or with a source."""
    arrays = [(each, False) for each in sources] + [(each, True) for each in targets]
    spans = sorted((each.ctypes.data, each.nbytes, is_target) for each, is_target in arrays)
    used = written = 0
    for start, size, is_target in spans:
        if start < (used if is_target else written):
            return True
        used, written = max(used, start + size), start + size if is_target else written
    return False


def _as_input(stream: Stream, flat: Array) -> Array:
    """`flat` in the stream's type. Integers may change between 32 and 64 bits if no value does."""
    widths = {flat.dtype.itemsize, stream.dtype.itemsize}
    if flat.dtype.kind == stream.dtype.kind in "iu" and widths == {4, 8}:
        converted = flat.astype(stream.dtype)
        if (converted != flat).any():
            raise popart_runtime_error(
                f"The data for tensor {stream.id} holds an integer that does not fit in 32 bits."
            )
        return converted
    check_type(stream.id, stream.dtype, flat)
    return flat


def _due(
    stream: Stream, values: Array, totals: dict[str, Array], batch: int, is_last: bool
) -> Array | None:
    """What an anchor returns now, given its `values` for one batch."""
    kind = stream.art and stream.art.id()
    if kind == AnchorReturnTypeId.Sum:
        values = totals[stream.id] = totals[stream.id] + values if batch else values
    if kind in (AnchorReturnTypeId.Sum, AnchorReturnTypeId.Final):
        return values if is_last else None
    return stream.returned(values, batch * len(values))


def _one_piece(role: str, stream: Stream, array: Array) -> Array:
    if array.size != stream.piece_size:
        raise _wrong_size(role, stream, stream.piece_size, array.size)
    return array.reshape(-1)


def _wrong_size(role: str, stream: Stream, expected: int, received: int) -> popart_exception:
    return popart_runtime_error(
        f"Unexpected number of {role} elements for Tensor {stream.id}. Expected {expected}, but "
        f"received {received}. A run moves {prod(stream.leading)} micro-batches of shape "
        f"{list(stream.shape)}, counting batchesPerStep, accumulation and replicas."
    )
