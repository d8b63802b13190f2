"""Fourier transforms. A complex number is a last axis of size 2."""

import numpy as np
import torch
from torch import Tensor

from abele.onnx.ops.common import axis_of
from abele.onnx.registry import onnx_op
from abele.onnx.tensors import torch_dtype
from abele.rules.half import at_least_float


@onnx_op("DFT", since=20)
def fourier(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis, wide = axis_of(axis, x.dim()), at_least_float(x)
    signal = wide.squeeze(-1) if x.shape[-1] == 1 else torch.view_as_complex(wide.contiguous())
    if inverse and onesided:
        return torch.fft.irfft(signal, length, axis).unsqueeze(-1).to(x.dtype)
    spectrum = (torch.fft.ifft if inverse else torch.fft.fft)(signal, length, axis)
    if onesided:
        spectrum = spectrum.narrow(axis, 0, spectrum.shape[axis] // 2 + 1)
    return torch.view_as_real(spectrum.resolve_conj()).to(x.dtype)


@onnx_op("DFT", since=17)
def fourier_by_attribute(
    x: Tensor, length: int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return fourier(x, length, axis, inverse=inverse, onesided=onesided)


@onnx_op("STFT", since=17)
def short_time_fourier(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    length = length or (x.shape[1] if window is None else len(window))
    frames = (x.unsqueeze(-1) if x.dim() == 2 else x).unfold(1, length, step).transpose(2, 3)
    return fourier(frames if window is None else frames * window[:, None], onesided=onesided)


@onnx_op("MelWeightMatrix", since=17, typed_by=None)
def mel_weights(
    bands: int, length: int, rate: int, lowest: float, highest: float, *, output_datatype: int = 1
) -> Tensor:
    low, high = (2595 * np.log10(1 + hertz / 700) for hertz in (lowest, highest))
    mels = low + np.arange(bands + 2) * (high - low) / (bands + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, peak, right, bins = (
        edges[:-2],
        edges[1:-1],
        edges[2:],
        np.arange(length // 2 + 1)[:, None],
    )
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return torch.tensor(weights).to(torch_dtype(output_datatype))
