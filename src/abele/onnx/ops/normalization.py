"""Normalisation layers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.onnx.evaluation import Call
from abele.onnx.ops.common import axis_of, padded
from abele.onnx.registry import GRAPHCORE, graphcore_op, onnx_op
from abele.onnx.tensors import spaced, torch_dtype
from abele.rules.half import at_least_float


@onnx_op("BatchNormalization", stores=(3, 4))
@graphcore_op("BatchNormalization", stores=(3, 4))
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 0,
    call: Call,
) -> tuple[Tensor, ...]:
    # Before `training_mode`, a node trained exactly when it had more than one output.
    shape = _batch_norm_shape(x, (scale, bias, mean, var), spatial)
    if not x.numel():
        return x, mean, var, mean, var
    flat = x if spatial else x.flatten(1)
    wide = torch.promote_types(x.dtype, torch.float32)
    flat, scale, bias = flat.to(wide), scale.to(wide).flatten(), bias.to(wide).flatten()
    if len(call.node.proto.output) == 1 and not training_mode:
        mean, var = (each.detach().to(wide).flatten() for each in (mean, var))
        return (F.batch_norm(flat, mean, var, scale, bias, eps=epsilon).view_as(x).to(x.dtype),)
    y, batch_mean, inverse_std = torch.native_batch_norm(
        flat, scale, bias, None, None, True, 0.0, epsilon
    )
    batch_var = (inverse_std.detach() ** -2 - epsilon).clamp(min=0)
    if call.node.domain == GRAPHCORE:
        count = flat.numel() // flat.shape[1]
        batch_var = batch_var * (count / max(count - 1, 1))
    running, saved = [], []
    for position, batch in ((3, batch_mean.detach()), (4, batch_var)):
        old = call.latest(position).detach()
        new = (momentum * old.to(wide) + (1 - momentum) * batch.reshape(shape)).to(old.dtype)
        if call.mode.training:
            call.store(position, new)
        running.append(new)
        saved.append(batch.reshape(shape).to(old.dtype))
    return y.reshape(x.shape).to(x.dtype), *running, *saved


def _batch_norm_shape(x: Tensor, parameters: tuple[Tensor, ...], spatial: int) -> torch.Size:
    if x.dim() < 2:
        raise ValueError(f"batch norm requires a batch axis and a channel axis: {spaced(x.shape)}")
    shape = x.shape[1:2] if spatial else x.shape[1:]
    for name, parameter in zip(("scale", "B", "mean", "var"), parameters, strict=True):
        if parameter.shape != shape:
            raise ValueError(
                f"expected shape of {name} to be {spaced(shape)}, not {spaced(parameter.shape)}"
            )
    return shape


@onnx_op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@onnx_op("GroupNormalization", since=18)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    # Until opset 21, the scale and bias have an entry for each group, not each channel.
    if len(scale) != x.shape[1]:
        scale, bias = (each.repeat_interleave(x.shape[1] // num_groups) for each in (scale, bias))
    return torch.group_norm(x, num_groups, scale.to(x.dtype), bias.to(x.dtype), epsilon)


@graphcore_op("GroupNormalization")
def group_norm_with_statistics(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, call: Call
) -> tuple[Tensor, Tensor, Tensor]:
    def shuffled(tensor: Tensor, axis: int, sizes: tuple[int, int]) -> Tensor:
        if not call.mode.strided_groups:
            return tensor
        return tensor.unflatten(axis, sizes).transpose(axis, axis + 1).flatten(axis, axis + 1)

    grouped = shuffled(at_least_float(x), 1, (-1, num_groups)).contiguous()
    scale, bias = (shuffled(each.to(grouped.dtype), 0, (-1, num_groups)) for each in (scale, bias))
    y, mean, inverse_std = torch.native_group_norm(
        grouped, scale, bias, len(x), x.shape[1], math.prod(x.shape[2:]), num_groups, epsilon
    )
    mean, inverse_std = (each.detach().flatten().to(x.dtype) for each in (mean, inverse_std))
    return shuffled(y, 1, (num_groups, -1)).to(x.dtype), mean, inverse_std


@onnx_op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = x.shape[axis_of(axis, x.dim()) :]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y, mean, inverse_std = torch.native_layer_norm(x, shape, scale, bias, epsilon)
    else:
        y, mean, inverse_std = torch.native_layer_norm(x, shape, None, None, epsilon)
        y = y * scale if bias is None else y * scale + bias
    return y, mean.to(torch_dtype(stash_type)), inverse_std.to(torch_dtype(stash_type))


@onnx_op("RMSNormalization", since=23)
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide, axes = at_least_float(x), list(range(axis_of(axis, x.dim()), x.dim()))
    normal = wide * torch.rsqrt(wide.square().mean(axes, keepdim=True) + epsilon)
    return normal.to(scale.dtype) * scale


@onnx_op("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


@onnx_op("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    others = [0] * (x.dim() - 2)
    squares = padded(at_least_float(x).square(), [(size - 1) // 2, *others], [size // 2, *others])
    total = sum(squares.narrow(1, offset, x.shape[1]) for offset in range(size))
    return (x / (bias + alpha / size * total) ** beta).to(x.dtype)


@graphcore_op("NormalizeImage")
def normalize_image(
    image: Tensor, offsets: Tensor, scales: Tensor, *, scale: float = 1.0
) -> Tensor:
    result = (image.float() * scale - offsets.float()) * scales.float()
    dtype = image.dtype if image.is_floating_point() else torch.float16
    return padded(result, [0], [4 - image.shape[-1]]).to(dtype)
