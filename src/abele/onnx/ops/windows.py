"""Convolutions and pools: ops that slide a window over the spatial axes."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from abele.onnx.evaluation import Call
from abele.onnx.ops.common import along, padded
from abele.onnx.registry import Ints, graphcore_op, onnx_op
from abele.onnx.tensors import spaced
from abele.rules.half import at_least_float


@dataclass(frozen=True)
class Window:
    """How a window moves. Each field has an entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def over(
        cls, sizes: Ints, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str
    ) -> "Window":
        """The window that ONNX's attributes describe, over an input of spatial `sizes`."""
        rank = len(sizes)
        strides, dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
        pads = list(pads or [0] * 2 * rank)
        if not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
            raise ValueError(f"has window attributes that do not fit {rank} spatial dimensions")
        window = cls(list(kernel), strides, dilations, pads[:rank], pads[rank:])
        if not auto_pad.startswith("SAME"):
            return window
        steps = zip(sizes, strides, window.spans, strict=True)
        totals = [max((-(-n // stride) - 1) * stride + span - n, 0) for n, stride, span in steps]
        return window.padded_by(totals, more_after=auto_pad == "SAME_UPPER")

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def padded_by(self, totals: Ints, more_after: bool) -> "Window":
        less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
        before, after = (less, more) if more_after else (more, less)
        return Window(self.kernel, self.strides, self.dilations, before, after)

    def overhang(self, sizes: Ints, ceil_mode: int) -> list[int]:
        """How far the last window reaches past the padding."""
        amounts = []
        axes = zip(sizes, self.spans, self.strides, self.before, self.after, strict=True)
        for size, span, stride, before, after in axes:
            room = before + size + after - span
            last = -(-room // stride) * stride
            # No window starts in the padding after the input.
            amounts.append(last - room if ceil_mode and last < before + size else 0)
        return amounts

    def suits_torch_pool(self, overhang: Ints) -> bool:
        small = all(0 <= n <= k // 2 for n, k in zip(self.before, self.kernel, strict=True))
        plain = len(self.kernel) <= 3 and max(self.dilations) == 1
        return plain and small and self.before == self.after and not any(overhang)

    def contents(self, x: Tensor, overhang: Ints, fill: float, outer_fill: float) -> Tensor:
        """What each window covers, along a new last axis."""
        x = padded(x, self.before, self.after, fill)
        x = padded(x, [0] * len(overhang), overhang, outer_fill)
        steps = zip(self.spans, self.strides, self.dilations, strict=True)
        for axis, (span, stride, dilation) in enumerate(steps, 2):
            x = x.unfold(axis, span, stride)[..., ::dilation]
        return x.flatten(-len(self.kernel))


@onnx_op("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    zeros, padding = [0] * len(window.kernel), window.before
    if window.before != window.after or min(padding) < 0:
        x, padding = padded(x, window.before, window.after), zeros
    return torch.convolution(
        x, weight, bias, window.strides, padding, window.dilations, False, zeros, group
    )


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    call: Call,
) -> Tensor:
    # Given an `output_shape`, PopART crops the odd element from the other end.
    more_after = (auto_pad == "SAME_UPPER") != (call.legacy and bool(output_shape))
    sizes, zeros = x.shape[2:], [0] * (x.dim() - 2)
    window = Window.over(sizes, weight.shape[2:], strides, dilations, pads, "NOTSET")
    extras = list(output_padding or zeros)
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [n * stride for n, stride in zip(sizes, window.strides, strict=True)]
    if output_shape:
        axes = zip(
            sizes, window.strides, window.spans, extras, output_shape[-len(sizes) :], strict=True
        )
        totals = [(n - 1) * stride + span + extra - out for n, stride, span, extra, out in axes]
        window = window.padded_by([max(n, 0) for n in totals], more_after)
        extras = [extra - min(n, 0) for extra, n in zip(extras, totals, strict=True)]
    full = torch.convolution(
        x, weight, None, window.strides, zeros, window.dilations, True, zeros, group
    )
    after = [extra - n for extra, n in zip(extras, window.after, strict=True)]
    result = padded(full, [-n for n in window.before], after)
    return result if bias is None else result + along(bias, 1, x.dim())


@graphcore_op("MultiConv")
def multi_conv(
    *inputs: Tensor,
    dilations: Ints = (),
    in_dilations: Ints = (),
    pads: Ints = (),
    out_pads: Ints = (),
    strides: Ints = (),
) -> tuple[Tensor, ...]:
    # Each attribute lists the values for all the convolutions, one after another.
    results, start = [], 0
    for at in range(0, len(inputs), 3):
        x, *parameters = inputs[at : at + 3]
        rank = x.dim() - 2
        own, own_pads = slice(start, start + rank), slice(2 * start, 2 * (start + rank))
        x = _spread(x, in_dilations[own])
        y = conv(
            x, *parameters, dilations=dilations[own], pads=pads[own_pads], strides=strides[own]
        )
        results.append(padded(y, out_pads[own_pads][:rank], out_pads[own_pads][rank:]))
        start += rank
    return tuple(results)


def _spread(x: Tensor, dilations: Ints) -> Tensor:
    """`x` with zeros between its elements."""
    for axis, dilation in enumerate(dilations, 2):
        if dilation > 1:
            gaps = torch.stack([x, *[torch.zeros_like(x)] * (dilation - 1)], axis + 1)
            x = gaps.flatten(axis, axis + 1).narrow(axis, 0, (x.shape[axis] - 1) * dilation + 1)
    return x


@onnx_op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    call: Call,
) -> Tensor | tuple[Tensor, Tensor]:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    overhang = window.overhang(x.shape[2:], ceil_mode)
    real = x if x.is_floating_point() else x.float()
    if call.output_count == 1 and len(window.kernel) <= 3:
        padding = window.before
        if not window.suits_torch_pool(overhang):
            after = [m + n for m, n in zip(window.after, overhang, strict=True)]
            real, padding = padded(real, window.before, after, -math.inf), [0] * len(after)
        pool = getattr(F, f"max_pool{len(window.kernel)}d")
        return pool(real, window.kernel, window.strides, padding, window.dilations).to(x.dtype)
    values, chosen = window.contents(real, overhang, -math.inf, -math.inf).max(-1, keepdim=True)
    places = torch.arange(x.numel()).reshape(x.shape)
    if storage_order:
        spatial = list(range(2, x.dim()))
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *spatial[::-1])
    indices = window.contents(places, overhang, -1, -1).gather(-1, chosen)
    return values.squeeze(-1).to(x.dtype), indices.squeeze(-1)


@onnx_op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    overhang = window.overhang(x.shape[2:], ceil_mode)
    if window.suits_torch_pool(overhang) and x.dim() <= 4:
        pool = getattr(F, f"avg_pool{len(window.kernel)}d")
        return pool(x, window.kernel, window.strides, window.before, False, bool(count_include_pad))
    ones = x.new_ones(1, 1, *x.shape[2:], dtype=torch.float32)
    counts = window.contents(ones, overhang, count_include_pad, 0).sum(-1)
    return (window.contents(at_least_float(x), overhang, 0, 0).sum(-1) / counts).to(x.dtype)


@onnx_op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: float = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    contents = window.contents(x, window.overhang(x.shape[2:], ceil_mode), 0, 0)
    return torch.linalg.vector_norm(contents, p, -1)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    if x.dim() <= 2:
        return x.abs()
    return torch.linalg.vector_norm(x, p, list(range(2, x.dim())), keepdim=True)


@onnx_op("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(x.shape[2:], kernel_shape, strides, (), pads, "NOTSET")
    axes = zip(x.shape[2:], window.strides, window.kernel, window.before, window.after, strict=True)
    sizes = [(n - 1) * stride + k - before - after for n, stride, k, before, after in axes]
    shape = output_shape or [*x.shape[:2], *sizes]
    flat = x.new_zeros(math.prod(shape)).scatter(0, indices.long().flatten(), x.flatten())
    return flat.reshape(list(shape))


@onnx_op("Col2Im", since=18)
def columns_to_image(
    x: Tensor,
    image: Ints,
    block: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = Window.over(image, block, strides, dilations, pads, "NOTSET")
    size = math.prod(image)
    # The padding lands in one extra slot, which is dropped.
    places = window.contents(torch.arange(size).reshape(1, 1, *image), [], size, size)
    places = places.reshape(-1, math.prod(block)).T
    if x.shape[2] != places.shape[1]:
        raise ValueError(f"has {x.shape[2]} blocks for an image of {spaced(image)}")
    columns = x.reshape(len(x), -1, places.numel())
    total = x.new_zeros(*columns.shape[:2], size + 1).index_add(2, places.flatten(), columns)
    return total[..., :size].unflatten(2, list(image))
