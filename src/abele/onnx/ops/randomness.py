"""Ops that draw random numbers. They follow the session's seed, not a `seed` attribute."""

import torch
from torch import Tensor

from abele.onnx.errors import ModelError
from abele.onnx.evaluation import Call
from abele.onnx.registry import Ints, graphcore_op, onnx_op
from abele.onnx.tensors import onnx_dtype, spaced, torch_dtype
from abele.rules.half import at_least_float


@onnx_op("RandomNormal", is_random=True)
def normal(*, shape: Ints = (), dtype: int = 1, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    return (torch.randn(list(shape), dtype=torch.float32) * scale + mean).to(torch_dtype(dtype))


@onnx_op("RandomUniform", is_random=True)
def uniform(*, shape: Ints = (), dtype: int = 1, low: float = 0.0, high: float = 1.0) -> Tensor:
    return (torch.rand(list(shape), dtype=torch.float32) * (high - low) + low).to(
        torch_dtype(dtype)
    )


@onnx_op("RandomNormalLike", is_random=True, reads_values=False)
def normal_like(x: Tensor, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    dtype = dtype or onnx_dtype(x.dtype)
    return normal(shape=x.shape, dtype=dtype, mean=mean, scale=scale)


@onnx_op("RandomUniformLike", is_random=True, reads_values=False)
def uniform_like(x: Tensor, *, dtype: int = 0, low: float = 0.0, high: float = 1.0) -> Tensor:
    return uniform(shape=x.shape, dtype=dtype or onnx_dtype(x.dtype), low=low, high=high)


@onnx_op("Bernoulli", since=15, is_random=True)
def bernoulli(p: Tensor, *, dtype: int = 0) -> Tensor:
    drawn = uniform(shape=p.shape) < p
    return drawn.to(torch_dtype(dtype) if dtype else p.dtype)


@onnx_op("Multinomial", since=7, is_random=True)
def multinomial(logits: Tensor, *, dtype: int = 6, sample_size: int = 1) -> Tensor:
    bounds = at_least_float(logits).softmax(-1).cumsum(-1)[:, None, :-1]
    drawn = uniform(shape=(len(logits), sample_size, 1))
    return (drawn >= bounds).sum(-1).to(torch_dtype(dtype))


@onnx_op("Dropout", is_random=True)
def dropout_when_training(
    x: Tensor, *, ratio: float = 0.5, is_test: int = 0, call: Call
) -> tuple[Tensor, Tensor]:
    return _dropout(x, x.shape, ratio, call.mode.training and not is_test)


@onnx_op("Dropout", since=12, is_random=True)
def dropout(
    x: Tensor, ratio: float | None = None, training_mode: bool = False
) -> tuple[Tensor, Tensor]:
    return _dropout(x, x.shape, 0.5 if ratio is None else ratio, training_mode)


@graphcore_op("ShapedDropout", is_random=True)
def shaped_dropout(x: Tensor, *, shape: Ints, ratio: float = 0.5, call: Call) -> Tensor:
    pairs = zip(reversed(shape), reversed(x.shape), strict=False)
    if len(shape) > x.dim() or any(n not in (1, size) for n, size in pairs):
        raise ModelError(
            "ShapedDropout: incompatible input tensor and dropout shape. "
            f"{spaced(shape)} must broadcast to {spaced(x.shape)}."
        )
    return _dropout(x, shape, ratio, call.mode.training)[0]


def _dropout(x: Tensor, shape: Ints, ratio: float, on: bool) -> tuple[Tensor, Tensor]:
    if not 0 <= ratio < 1:
        raise ValueError(
            f"ratio value {ratio:g} is not valid. Please use a value in the interval [0,1)"
        )
    if not on or ratio == 0:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = uniform(shape=shape) >= ratio
    return torch.where(kept, x * (1 / (1 - ratio)), 0), kept
