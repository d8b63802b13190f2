import numpy as np
import pytest
import torch
from onnx import TensorProto, checker, helper, numpy_helper

from abele.onnx import ModelError, TensorType, from_numpy, read_tensor, to_numpy, write_tensor
from abele.onnx.tensors import read_sparse_tensor

DTYPES = [
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


@pytest.mark.parametrize("shape", [(), (0, 2), (1,), (3, 5)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_what_is_written_is_standard_and_reads_back(dtype, shape):
    values = torch.randn(shape) * 30
    tensor = (values if dtype.is_signed else values.abs()).to(dtype)
    proto = write_tensor("t", tensor)
    checker.check_tensor(proto)
    array = numpy_helper.to_array(proto)
    assert array.tobytes() == to_numpy(tensor).tobytes()
    for copy in (
        read_tensor(proto),
        read_tensor(numpy_helper.from_array(array)),
        from_numpy(array),
    ):
        assert TensorType.of(copy) == TensorType.of(tensor)
        assert copy.tolist() == tensor.tolist()


def test_the_largest_uint64_survives():
    array = np.array([2**64 - 1, 1], np.uint64)
    assert read_tensor(write_tensor("t", array)).tolist() == array.tolist()


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([1.5, -2, 3], np.float16), 2),
        (np.array([1.5, -2], np.float16), 1),
        (np.array([True, True, False, True, True]), 5),
        (np.array([1, -2, 3], np.int16), 3),
        (np.array([9, 8, 7], np.uint8), 3),
    ],
)
def test_poparts_packed_encodings(array, words):
    packed = np.frombuffer(array.tobytes().ljust(4 * words, b"\0"), np.int32)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    proto = TensorProto(data_type=code, dims=array.shape, int32_data=packed)
    assert read_tensor(proto).tolist() == array.tolist()


@pytest.mark.parametrize("dims", [[3], [2**40, 2**20], [-1]])
def test_a_shape_that_the_data_does_not_fill_is_refused(dims):
    proto = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, float_data=[1, 2])
    with pytest.raises(ModelError, match="Tensor 'w'"):
        read_tensor(proto)


def test_strings_are_refused():
    with pytest.raises(ModelError, match="STRING is not supported"):
        read_tensor(TensorProto(data_type=TensorProto.STRING, string_data=[b"a"]))


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_tensors(indices):
    parts = write_tensor("v", np.float32([5, 6])), write_tensor("i", np.array(indices))
    assert read_sparse_tensor(helper.make_sparse_tensor(*parts, [2, 2])).tolist() == [
        [0, 5],
        [6, 0],
    ]


@pytest.mark.parametrize("shape", [None, (), (2, "batch", "?")])
def test_types_round_trip(shape):
    declared = TensorType(torch.float16, shape)
    assert TensorType.from_proto(declared.to_proto()) == declared
    assert declared.is_static == (shape == ())
