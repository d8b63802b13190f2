"""The type and shape of a tensor, and the names that PopART, NumPy and ONNX give to types."""

import operator
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from abele.onnx import spaced
from popart.enums import DataType
from popart.errors import popart_exception

_ONNX_NAMES = {"FLOAT8_143": "FLOAT8E4M3FNUZ", "FLOAT8_152": "FLOAT8E5M2FNUZ"}
_CODES: dict[DataType, int] = {
    kind: getattr(TensorProto, _ONNX_NAMES.get(kind.name, kind.name)) for kind in DataType
}
_NUMPY: dict[DataType, np.dtype[Any]] = {
    kind: helper.tensor_dtype_to_np_dtype(code) for kind, code in _CODES.items() if code
}
_BY_NUMPY = {dtype: kind for kind, dtype in _NUMPY.items()}


def data_type(name: Any) -> DataType:
    """The `DataType` that a type string, a NumPy type or a `DataType` stands for."""
    if isinstance(name, DataType):
        return name
    found = (
        DataType.__members__.get(name) if isinstance(name, str) else _BY_NUMPY.get(np.dtype(name))
    )
    if found is None:
        raise popart_exception(
            f"There is no ONNX type {name}. Choose from {', '.join(DataType.__members__)}."
        )
    return found


def onnx_code(name: Any) -> int:
    """ONNX's number for a type."""
    return _CODES[data_type(name)]


def numpy_type(code: int) -> "np.dtype[Any]":
    """The NumPy type for one of ONNX's numbers."""
    return helper.tensor_dtype_to_np_dtype(code)


class TensorInfo:
    """`TensorInfo(type, shape)`, or `TensorInfo(array)` to copy an array's type and shape."""

    def __init__(self, dataType: Any = DataType.UNDEFINED, shape: Iterable[int] | None = None):
        if isinstance(dataType, np.ndarray | np.generic):
            dataType, shape = dataType.dtype, dataType.shape
        self._shape: tuple[int, ...] = ()
        self.set(dataType, shape)

    def set(self, dataType: Any, shape: Iterable[int] | None = None) -> None:
        """Change the type and, if one is given, the shape."""
        self._type = data_type(dataType)
        if shape is not None:
            self._shape = tuple(map(operator.index, shape))

    def shape(self) -> list[int]:
        """The size of each dimension."""
        return list(self._shape)

    def rank(self) -> int:
        """The number of dimensions."""
        return len(self._shape)

    def dim(self, i: int) -> int:
        """The size of dimension `i`."""
        return self._shape[i]

    def nelms(self) -> int:
        """The number of elements."""
        return prod(self._shape)

    def nbytes(self) -> int:
        """The size in bytes."""
        return self.nelms() * _NUMPY[self._type].itemsize

    def dataType(self) -> DataType:
        """The element type."""
        return self._type

    def data_type(self) -> str:
        """PopART's name for the type, such as "FLOAT"."""
        return self._type.name

    def data_type_lcase(self) -> str:
        """NumPy's name for the type, such as "float32"."""
        return _NUMPY[self._type].name

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorInfo):
            return NotImplemented
        return (self._type, self._shape) == (other._type, other._shape)

    def __repr__(self) -> str:
        return f"{self._type.name:<7} {spaced(self._shape)}"


def getTensorInfo(array: "np.ndarray[Any, Any]") -> TensorInfo:
    """The type and shape of `array`."""
    return TensorInfo(array)


class InputShapeInfo:
    """Types and shapes for the inputs that a model leaves open."""

    def __init__(self) -> None:
        self._infos: dict[str, TensorInfo] = {}

    def add(self, id: str, info: TensorInfo) -> None:
        """Give the input `id` a type and a shape."""
        self._infos[id] = info

    def has(self, id: str) -> bool:
        """Whether `id` has been added."""
        return id in self._infos

    def get(self, id: str) -> TensorInfo:
        """What was added for `id`."""
        if id not in self._infos:
            raise popart_exception(f"InputShapeInfo has no entry for {id!r}. Add one first.")
        return self._infos[id]
