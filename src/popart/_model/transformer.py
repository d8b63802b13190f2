"""Edits to a whole ONNX model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from abele.onnx import ONNX, opset_versions, read_tensor, to_numpy, write_tensor
from popart._model import files
from popart.errors import popart_exception, translated
from popart.tensorinfo import numpy_type

_TYPE_ATTRIBUTES = frozenset({"to", "dtype", "data_type", "outDataType"})
_TRAINING_OUTPUTS = ("running_mean", "running_var", "saved_mean", "saved_var")
_TRAINING_MODE_SINCE = 14


class GraphTransformer:
    """Edits a copy of a model, which `getModelProto` returns."""

    def __init__(self, modelProtoOrFilename: files.Source) -> None:
        self._model = files.read_model(modelProtoOrFilename)

    def getModelProto(self) -> bytes:
        """The serialised model, with the edits so far."""
        return self._model.SerializeToString()

    def removeUnusedInputs(self) -> None:
        """Drop the inputs and initializers that nothing uses."""
        used = set()
        for graph in files.graphs(self._model.graph):
            used |= {name for node in graph.node for name in node.input}
            used |= {output.name for output in graph.output}
        graph = self._model.graph
        keep_only(graph.input, used)
        keep_only(graph.initializer, used)

    def prepareNodesForTraining(self) -> None:
        """Make every BatchNormalization use batch statistics and update its running ones."""
        has_mode = opset_versions(self._model.opset_import).get(ONNX, 0) >= _TRAINING_MODE_SINCE
        for graph in files.graphs(self._model.graph):
            for node in graph.node:
                if node.op_type != "BatchNormalization" or len(node.output) > 1:
                    continue
                outputs = _TRAINING_OUTPUTS[:2] if has_mode else _TRAINING_OUTPUTS
                node.output.extend(f"{node.output[0]}/{output}" for output in outputs)
                others = {each.name for each in node.attribute} - {"training_mode", "is_test"}
                keep_only(node.attribute, others)
                if has_mode:
                    node.attribute.append(helper.make_attribute("training_mode", 1))

    def convertFloatsToHalfs(self) -> None:
        """Make every float32 tensor float16."""
        self._convert(TensorProto.FLOAT, TensorProto.FLOAT16)

    def convertDoublesToFloats(self) -> None:
        """Make every float64 tensor float32."""
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT)

    def convertDoublesToHalfs(self) -> None:
        """Make every float64 tensor float16."""
        self._convert(TensorProto.DOUBLE, TensorProto.FLOAT16)

    def convertBFloats16ToFloat32(self) -> None:
        """Make every bfloat16 tensor float32."""
        self._convert(TensorProto.BFLOAT16, TensorProto.FLOAT)

    def convertUINT8ToINT32(self) -> None:
        """Make every uint8 tensor int32."""
        self._convert(TensorProto.UINT8, TensorProto.INT32)

    def convertUINT16ToINT32(self) -> None:
        """Make every uint16 tensor int32."""
        self._convert(TensorProto.UINT16, TensorProto.INT32)

    def convertINT8ToINT32(self) -> None:
        """Make every int8 tensor int32."""
        self._convert(TensorProto.INT8, TensorProto.INT32)

    def convertINT16ToINT32(self) -> None:
        """Make every int16 tensor int32."""
        self._convert(TensorProto.INT16, TensorProto.INT32)

    def convertINT64ToINT32(self, clip: bool = False) -> None:
        """A value that does not fit is an error, or with `clip` becomes the nearest that does."""
        self._convert(TensorProto.INT64, TensorProto.INT32, clip)

    def convertInitializersToConstants(self, ids: Iterable[str]) -> None:
        """Replace initializers with Constant nodes, which are never trained."""
        graph = self._model.graph
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        ids = list(dict.fromkeys(ids))
        for id in ids:
            if id not in initializers:
                raise popart_exception(f"TensorId {id} not in the model initalizers")
        for id in reversed(ids):
            graph.node.insert(0, helper.make_node("Constant", [], [id], value=initializers[id]))
        for values in (graph.input, graph.initializer):
            keep_only(values, {each.name for each in values}.difference(ids))

    def convertAllFixedPointInitializersToConstants(self) -> None:
        """`convertInitializersToConstants` for those of integer and bool types."""
        initializers = self._model.graph.initializer
        self.convertInitializersToConstants(
            [each.name for each in initializers if numpy_type(each.data_type).kind in "biu"]
        )

    def saveInitializersExternally(self, ids: Iterable[str], filename: files.FileName) -> None:
        """Move the data of some initializers into one file."""
        files.save_externally(self._model, ids, filename)

    @translated()
    def _convert(self, old: int, new: int, clip: bool = False) -> None:
        tensors = [
            x for x in files.tensors(self._model, sparse_indices=False) if x.data_type == old
        ]
        converted = [_converted(each, new, clip) for each in tensors]
        for tensor, replacement in zip(tensors, converted, strict=True):
            tensor.CopyFrom(replacement)
        for graph in files.graphs(self._model.graph):
            for value in (*graph.input, *graph.output, *graph.value_info):
                if value.type.tensor_type.elem_type == old:
                    value.type.tensor_type.elem_type = new
        for attribute in files.attributes(self._model):
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i == old:
                attribute.i = new


def keep_only(values: Any, names: set[str]) -> None:
    """Delete the members of a repeated field that are not named."""
    for position in reversed(range(len(values))):
        if values[position].name not in names:
            del values[position]


def _converted(tensor: TensorProto, code: int, clip: bool) -> TensorProto:
    array, dtype = to_numpy(read_tensor(tensor)), numpy_type(code)
    if array.dtype == np.int64:
        nearest = np.clip(array, np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not clip and (nearest != array).any():
            raise popart_exception(
                f"Tensor '{tensor.name}' holds an integer that does not fit in 32 bits. "
                "Pass clip=True to use the nearest that does."
            )
        array = np.asarray(nearest)
    if code == TensorProto.FLOAT16:
        return numpy_helper.from_array(array.astype(dtype), tensor.name)
    return write_tensor(tensor.name, array.astype(dtype))
