"""Runs the engine on NumPy arrays."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from abele.onnx import onnx_dtype
from abele.runtime.session import Session
from abele.step import names
from popart.dataflow import AnchorReturnType
from popart.enums import AnchorReturnTypeId
from popart.network import Network
from popart.stepio import Array, Stream, Traffic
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
        self._inputs, self._layout = network.inputs, engine.step.layout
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
        offered = frozenset([*interpreter.inputs, *interpreter.initializers])
        streams = [self._anchor(id, art) for id, art in anchors.items()]
        self.traffic = Traffic(layout.iterations, inputs, streams, offered, prefetch)

    def compute(self, inputs: Mapping[str, Array], batches: int) -> dict[str, Array]:
        """See `stepio.Compute`."""
        tensors = [_shared(inputs[id], item.dtype) for id, item in self._inputs.items()]
        outputs = self.engine.run(tensors, batches)
        results = dict(zip(self._computed, map(_array, outputs), strict=True))
        micro_batches = batches * self._layout.accumulation
        for id in self._anchors.keys() & self._scalars.keys():
            kind, value = self._anchors[id].id(), self._scalars[id]
            shape = (1 if kind in _ONCE else micro_batches, self._layout.replicas, 1)
            results[id] = np.full(shape, value) * (
                micro_batches if kind == AnchorReturnTypeId.Sum else 1
            )
        return results

    def _anchor(self, id: str, art: AnchorReturnType) -> Stream:
        layout, step = self._layout, self.engine.step
        period = art.rp() if art.id() == AnchorReturnTypeId.EveryN else 1
        batches = () if art.id() in _ONCE else (layout.iterations // period, layout.accumulation)
        leading = (*batches, layout.replicas)
        if id in self._scalars:
            return Stream(id, (), self._scalars[id].dtype, leading, art)
        slot = step.program.slots[step.index[names.output_stream(self._computed.index(id))]]
        return Stream(id, slot.shape, _numpy(slot.dtype), leading, art)


def _numpy(dtype: torch.dtype) -> np.dtype:
    return numpy_type(onnx_dtype(dtype))


def _shared(flat: Array, dtype: torch.dtype) -> Tensor:
    """A tensor on the memory of `flat`. Going through bytes lets it be bfloat16 or float8."""
    if not flat.size:
        return torch.empty(0, dtype=dtype)
    return torch.from_numpy(np.require(flat, requirements=["C", "A", "W"]).view(np.uint8)).view(
        dtype
    )


def _array(output: Tensor) -> Array:
    shape, dtype = (*output.shape[:2], output.shape[2:].numel()), _numpy(output.dtype)
    if not output.numel():
        return np.empty(shape, dtype)
    return output.view(-1).view(torch.uint8).numpy().view(dtype).reshape(shape)
