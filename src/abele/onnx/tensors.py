"""ONNX's element types and tensors, as torch's."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from onnx import SparseTensorProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.checker import MAXIMUM_PROTOBUF
from torch import Tensor

from abele.onnx.errors import ModelError
from abele.onnx.files import read_external

# Only small constants can be shapes, axes or scales, so only those are worth folding.
LARGEST_CONSTANT = 256

_TORCH_DTYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.COMPLEX64: torch.complex64,
    TensorProto.COMPLEX128: torch.complex128,
}
_ONNX_DTYPES = {dtype: code for code, dtype in _TORCH_DTYPES.items()}


class TensorType(NamedTuple):
    """A dtype and a shape. A string is a dimension of unknown size, and None an unknown rank."""

    dtype: torch.dtype
    shape: tuple[int | str, ...] | None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(n, int) and n >= 0 for n in self.shape)

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorType":
        return cls(tensor.dtype, tuple(tensor.shape))

    @classmethod
    def from_proto(cls, proto: TypeProto) -> "TensorType | None":
        """None unless `proto` describes a tensor of a supported element type."""
        tensor = proto.tensor_type
        if tensor.elem_type not in _TORCH_DTYPES:
            return None
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?"
            for dim in tensor.shape.dim
        )
        return cls(_TORCH_DTYPES[tensor.elem_type], shape if tensor.HasField("shape") else None)

    def to_proto(self) -> TypeProto:
        shape = self.shape and [None if size == "?" else size for size in self.shape]
        return helper.make_tensor_type_proto(onnx_dtype(self.dtype), shape)


def type_proto(value: Tensor | Sequence[Tensor]) -> TypeProto:
    """The type of a tensor, or of a sequence whose members are like its first."""
    if isinstance(value, Tensor):
        return TensorType.of(value).to_proto()
    return TypeProto(sequence_type={"elem_type": type_proto(value[0])} if value else {})


def torch_dtype(code: int) -> torch.dtype:
    """The dtype for a `TensorProto.DataType`."""
    if code not in _TORCH_DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise ModelError(f"The element type {name} is not supported.")
    return _TORCH_DTYPES[code]


def onnx_dtype(dtype: torch.dtype) -> int:
    """The `TensorProto.DataType` for a dtype."""
    return _ONNX_DTYPES[dtype]


def dtype_name(dtype: torch.dtype) -> str:
    """ONNX's name for a dtype, such as FLOAT16."""
    return TensorProto.DataType.Name(onnx_dtype(dtype))


def spaced(values: Iterable[object]) -> str:
    """A shape as PopART's messages print it: `[2 3]`."""
    return f"[{' '.join(map(str, values))}]"


def from_numpy(array: np.ndarray) -> Tensor:
    """A copy of `array`, which may hold bfloat16 or float8."""
    dtype = torch_dtype(helper.np_dtype_to_tensor_dtype(array.dtype))
    return _from_bytes(array.tobytes(), dtype, array.shape)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A copy of `tensor`, which may hold bfloat16 or float8."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    dtype = helper.tensor_dtype_to_np_dtype(onnx_dtype(tensor.dtype))
    if not flat.numel():
        return np.empty(tensor.shape, dtype)
    return flat.view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def read_tensor(proto: TensorProto, folder: Path | None = None) -> Tensor:
    """The value of a tensor in any of ONNX's encodings, or in PopART's packed ones."""
    dtype = torch_dtype(proto.data_type)
    if min(proto.dims, default=0) < 0:
        raise ModelError(f"Tensor '{proto.name}' has the negative shape {spaced(proto.dims)}.")
    if math.prod(filter(None, proto.dims)) * dtype.itemsize >= 2**63:
        raise ModelError(f"Tensor '{proto.name}' has the impossible shape {spaced(proto.dims)}.")
    count = math.prod(proto.dims)
    size = count * dtype.itemsize
    if proto.data_location == TensorProto.EXTERNAL:
        data = read_external(proto, size, folder)
    elif proto.HasField("raw_data"):
        data = proto.raw_data
    else:
        data = _typed_bytes(proto, dtype, count)
    if len(data) != size:
        raise ModelError(
            f"Tensor '{proto.name}', {dtype_name(dtype)} {spaced(proto.dims)}, should hold {size} "
            f"bytes but holds {len(data)}. The model is damaged: save it again."
        )
    return _from_bytes(data, dtype, proto.dims)


def read_sparse_tensor(proto: SparseTensorProto, folder: Path | None = None) -> Tensor:
    """The dense value of a sparse tensor."""
    values, indices = read_tensor(proto.values, folder), read_tensor(proto.indices, folder)
    if math.prod(proto.dims) * values.dtype.itemsize > MAXIMUM_PROTOBUF:
        raise ModelError(
            f"Sparse tensor '{proto.values.name}' {spaced(proto.dims)} would take more than "
            f"{MAXIMUM_PROTOBUF} bytes. If it is not damaged, store it dense, as external data."
        )
    try:
        dense = values.new_zeros(list(proto.dims))
        if indices.dim() == 1:
            dense.view(-1)[indices] = values
        else:
            dense[indices.unbind(1)] = values
    except (IndexError, RuntimeError) as error:
        raise ModelError(f"Sparse tensor '{proto.values.name}' is damaged: {error}") from error
    return dense


def write_tensor(name: str, value: Tensor | np.ndarray) -> TensorProto:
    """A standard ONNX tensor. It uses the typed fields, where PopART programs look for the data."""
    array = to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    dtype = torch_dtype(code)
    if dtype.is_complex:
        return numpy_helper.from_array(array, name)
    flat = array.flatten()
    if dtype.is_floating_point and dtype.itemsize < 4:
        flat = flat.view(f"u{dtype.itemsize}")
    elif dtype == torch.bool:
        flat = flat.view(np.uint8)
    proto = TensorProto(name=name, data_type=code, dims=array.shape)
    getattr(proto, helper.tensor_dtype_to_field(code)).extend(flat.tolist())
    return proto


def _typed_bytes(proto: TensorProto, dtype: torch.dtype, count: int) -> bytes:
    field = helper.tensor_dtype_to_field(proto.data_type)
    if field != "int32_data":
        element = _TORCH_DTYPES[proto.data_type].to_real()
        numpy_dtype = helper.tensor_dtype_to_np_dtype(onnx_dtype(element))
        return np.array(getattr(proto, field)).astype(numpy_dtype).tobytes()
    words = np.array(proto.int32_data, np.int32)
    signed = dtype.is_signed and not dtype.is_floating_point
    elements = words.astype(f"{'i' if signed else 'u'}{dtype.itemsize}")
    # The standard gives each element a word. PopART packs several into one, so its tensors have
    # too few words, or words that are too large.
    size = count * dtype.itemsize
    too_few = len(words) == math.ceil(size / 4) < count
    too_large = not dtype.is_floating_point and len(words) == count and (elements != words).any()
    return words.tobytes()[:size] if too_few or too_large else elements.tobytes()


def _from_bytes(data: bytes, dtype: torch.dtype, shape: Iterable[int]) -> Tensor:
    tensor = torch.empty(tuple(shape), dtype=dtype)
    if data:
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
    return tensor
