"""The add-ons' simulated number formats, and optimum-graphcore's 4-bit weights."""

import torch
from torch import Tensor

from abele.errors import CaptureError
from abele.functional.custom.ports.table import GRAPHCORE, PORTS
from abele.ops.gradients import with_gradient


@PORTS.register(GRAPHCORE, "SimulatedQuant")
def simulated_format(
    x: Tensor,
    exponent_bits: int,
    mantissa_bits: int,
    rounding: str,
    fwd: int,
    bwd: str,
    root_path: str = "",
) -> Tensor:
    """Rounds `x` if `fwd`. Its gradient is rounded ("quantise"), kept ("ste") or cut ("stop")."""
    if rounding not in ("nearest", "stochastic") or bwd not in ("quantise", "ste", "stop"):
        raise CaptureError(
            "SimulatedQuant takes the rounding 'nearest' or 'stochastic', and the bwd 'quantise', "
            f"'ste' or 'stop', but they are {rounding!r} and {bwd!r}."
        )

    def rounded(x: Tensor) -> Tensor:
        return _rounded(x.float(), exponent_bits, mantissa_bits, rounding).to(x.dtype)

    forward, backward = (rounded if on else torch.clone for on in (fwd, bwd == "quantise"))
    return with_gradient(x.detach() if bwd == "stop" else x, forward, backward)


def _rounded(x: Tensor, exponent_bits: int, mantissa_bits: int, rounding: str) -> Tensor:
    """To a format that saturates, and whose exponents are symmetric about 0. Ties go towards 0."""
    top, epsilon = 2.0 ** (2 ** (exponent_bits - 1) - 1), 2.0**-mantissa_bits
    size = x.abs().clamp(max=top * (2 - epsilon))
    power = (size.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(min=1 / top) * epsilon
    steps = size / spacing
    up = steps.frac() > (torch.rand_like(x) if rounding == "stochastic" else 0.5)
    return ((steps.floor() + up) * spacing).copysign(x)


@PORTS.register("optimum.custom_ops", "GroupQuantizeDecompress")
def decompress(packed: Tensor, scale: Tensor, bias: Tensor, root_path: str = "") -> Tensor:
    """[rows, groups, words] of int16 as a matrix, with a scale and a bias for each group.

    Four words hold 16 numbers: the lowest four bits of each word, then the next four, and so on.
    """
    shifts = torch.arange(0, 16, 4).view(4, 1)
    levels = (packed.reshape(-1, 1, 4).long() >> shifts) & 15
    return (levels.view(*packed.shape[:2], -1).to(scale.dtype) * scale + bias).flatten(1)
