"""ONNX models as torch functions, which the engine captures like any other."""

from abele.onnx import ops
from abele.onnx.errors import ModelError
from abele.onnx.evaluation import Mode
from abele.onnx.files import external_path, external_path_of, is_borrowed, load_model, model_folder
from abele.onnx.graph import LAST_POPART_OPSET, opset_versions
from abele.onnx.inference import Inference
from abele.onnx.interpreter import Interpreter
from abele.onnx.registry import GRAPHCORE, ONNX, Op
from abele.onnx.registry import registered_ops as supported_ops
from abele.onnx.tensors import (
    LARGEST_CONSTANT,
    TensorType,
    from_numpy,
    onnx_dtype,
    read_tensor,
    spaced,
    to_numpy,
    torch_dtype,
    write_tensor,
)

__all__ = [
    "GRAPHCORE",
    "LARGEST_CONSTANT",
    "LAST_POPART_OPSET",
    "ONNX",
    "Inference",
    "Interpreter",
    "Mode",
    "ModelError",
    "Op",
    "TensorType",
    "external_path",
    "external_path_of",
    "from_numpy",
    "is_borrowed",
    "load_model",
    "model_folder",
    "onnx_dtype",
    "ops",
    "opset_versions",
    "read_tensor",
    "spaced",
    "supported_ops",
    "to_numpy",
    "torch_dtype",
    "write_tensor",
]
