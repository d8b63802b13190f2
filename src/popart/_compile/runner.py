"""Runs the engine on NumPy arrays."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from abele.onnx import onnx_dtype
from abele.runtime.session import Session
from abele.step import names
from popart._compile.network import Network
from popart._config.dataflow import AnchorReturnType
from popart._io.streams import Array, Stream, Transfers
from popart.enums import AnchorReturnTypeId
from popart.tensorinfo import numpy_type

_ONCE = (AnchorReturnTypeId.Final, AnchorReturnTypeId.Sum)


class Runner:
    """An engine whose outputs are `anchors`, except for the `scalars`, which the host fills in."""

    def __init__(
        self,
        engine: Session,
        network: Network,
        anchors: Mapping[str, AnchorReturnType],
        scalars: Mapping[str, np.generic],
        prefetch: bool,
    ) -> None:
        self.engine, self._anchors, self._scalars = engine, anchors, scalars
        self._layout = engine.step.layout
        self._computed = [id for id in anchors if id not in scalars]
        layout, interpreter = self._layout, network.interpreter
        inputs = [
            Stream(
                id,
                item.shape,
                _numpy(item.dtype),
                (layout.iterations, layout.accumulation, 1 if item.broadcast else layout.replicas),
            )
            for id, item in network.inputs.items()
        ]
        weights = frozenset(interpreter.initializers)
        offered = weights.union(interpreter.inputs)
        streams = [self._anchor(id, art) for id, art in anchors.items()]
        self.transfers = Transfers(layout.iterations, inputs, streams, offered, weights, prefetch)

    def compute(
        self, inputs: Sequence[Tensor], batches: int, into: Mapping[int, Tensor]
    ) -> dict[str, Array]:
        """See `streams.Compute`."""
        outputs = self.engine.run(inputs, batches, into)
        results = {}
        for stream in self.transfers.anchors:
            if stream.output is None:
                results[stream.id] = self._scalar(stream.id, batches)
            elif stream.output not in into:
                results[stream.id] = stream.array(outputs[stream.output])
        return results

    def _scalar(self, id: str, batches: int) -> Array:
        kind, micro_batches = self._anchors[id].id(), batches * self._layout.accumulation
        shape = (1 if kind in _ONCE else micro_batches, self._layout.replicas, 1)
        values = np.full(shape, self._scalars[id])
        return values * micro_batches if kind == AnchorReturnTypeId.Sum else values

    def _anchor(self, id: str, art: AnchorReturnType) -> Stream:
        layout, step = self._layout, self.engine.step
        period = art.rp() if art.id() == AnchorReturnTypeId.EveryN else 1
        batches = () if art.id() in _ONCE else (layout.iterations // period, layout.accumulation)
        leading = (*batches, layout.replicas)
        if id in self._scalars:
            return Stream(id, (), self._scalars[id].dtype, leading, art)
        output = self._computed.index(id)
        slot = step.program.slots[step.index[names.output_stream(output)]]
        return Stream(id, slot.shape, _numpy(slot.dtype), leading, art, output)


def _numpy(dtype: torch.dtype) -> np.dtype:
    return numpy_type(onnx_dtype(dtype))
