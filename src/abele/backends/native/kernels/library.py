"""What a program must compile and set aside in order to call the kernels of kernels.h."""

from collections.abc import Iterable, Sequence
from math import isqrt, prod
from pathlib import Path

DIRECTORY = Path(__file__).parent

FLAGS = (
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions", "-fPIC"),
    # GCC for Arm would load all of a tile's factors first, and run out of registers.
    *("-fno-schedule-insns", "-Wno-ignored-optimization-argument"),
)
"""How to compile the sources, beside the choice of processor."""


MAX_TAPS = 1024
"""The most positions that a convolution's kernel may have."""

DEPTHWISE = "depthwise"
"""Counts as a kernel that a program calls, if a convolution has a group for each channel."""

SLIDING_DEPTHWISE, SLIDING_MIXING = "sliding_depthwise", "sliding_mixing"
"""One of these counts as called with the sliding kernels."""

WIDENING, BFLOAT16 = "widening", "bfloat16"
"""These count as called by a product that widens a factor, or that multiplies pairs."""

_GEMM = ("tile", "pack", "gemm", "gemm_dots")
_SOURCES = {
    "gemm": _GEMM,
    "gemm_pack": _GEMM,
    "gemm_grouped": (*_GEMM, "grouped"),
    "transpose_matrices": ("pack",),
    "gemm_double": ("gemm_double",),
    WIDENING: (WIDENING,),
    BFLOAT16: (BFLOAT16,),
    "conv_forward": (*_GEMM, "conv"),
    "conv_pack": (*_GEMM, "conv"),
    "conv_input_grad": (*_GEMM, "conv"),
    "conv_weight_grad": (*_GEMM, "conv_weight_grad"),
    "conv_weight_parts": (*_GEMM, "conv_weight_grad"),
    DEPTHWISE: ("tile_lanewise",),
    **dict.fromkeys(("slide", "slide_pack"), ("pack", "sliding")),
    **dict.fromkeys(("slide_weight_parts", "slide_weight_grad"), ("pack", "sliding")),
    **{name: (name,) for name in (SLIDING_DEPTHWISE, SLIDING_MIXING)},
    "winograd": (*_GEMM, "winograd"),
    "winograd_unpacked": (*_GEMM, "winograd"),
    "winograd_pack": (*_GEMM, "winograd"),
    "winograd_weight_grad": (*_GEMM, "winograd"),
    "attention_forward": (*_GEMM, "attention"),
    "attention_backward": (*_GEMM, "attention"),
    **dict.fromkeys(("scan", "sort_rows", "search_rows", "repeat_places"), ("ordered",)),
    **dict.fromkeys(("solve_lower", "cholesky"), ("triangular",)),
    "recurrent_forward": (*_GEMM, "recurrent"),
    "recurrent_backward": (*_GEMM, "recurrent"),
}


def sources(kernels: Iterable[str]) -> list[Path]:
    """The files to compile and link for a program that calls the functions named `kernels`."""
    names = {name for kernel in kernels for name in _SOURCES[kernel]}
    return [DIRECTORY / f"{name}.cpp" for name in sorted(names)]


def gemm_packed_size(batch: int, k: int, n: int) -> int:
    """The floats that `gemm_pack` may write."""
    return batch * k * _whole_vectors(n)


def reads_in_place(m: int, n: int, k: int) -> bool:
    """Whether a transposed weight is read faster as it is than packed."""
    return m == 1 and k >= 64 and n * k >= 1 << 15


def conv_packed_size(weight_shape: Sequence[int], groups: int) -> int:
    """The floats that `conv_pack` may write."""
    out_channels, group_inputs, *kernel = weight_shape
    if group_inputs == 1 and groups == out_channels:
        return _whole_vectors(out_channels) * prod(kernel)
    return groups * _whole_vectors(out_channels // groups) * group_inputs * prod(kernel)


def conv_weight_grad_shared_size(weight_shape: Sequence[int]) -> int:
    """The floats that `conv_weight_grad` needs as `shared`."""
    return min(16 * prod(weight_shape), 1 << 19)


def slides(sources: int, results: int, groups: int, axes: Sequence[Sequence[int]]) -> str | None:
    """The part of the library with which a convolution slides, if it can and that is faster.

    `sources` and `results` are the channels of a group, and `axes` are as in kernels.h.
    """
    for _, _, kernel, stride, padding, dilation in axes:
        if stride > 2 or dilation > 1 or not padding < kernel <= 7:
            return None
    width = axes[-1][2]
    if results * groups < 16:
        return None
    if sources == results == 1:
        return SLIDING_DEPTHWISE if width in (3, 5, 7) else None
    exchanges = sources == results and results in (2, 4, 8)
    broadcasts = 16 <= results <= 48 and sources <= (48 if groups > 1 else 4)
    return SLIDING_MIXING if width == 3 and (exchanges or broadcasts) else None


def slide_packed_size(sources: int, results: int, groups: int, taps: int) -> int:
    """The floats that `slide_pack` may write."""
    lanes = _whole_vectors(results * groups) if results < 16 else _whole_vectors(results) * groups
    return lanes * sources * taps


def slide_parts(packed_size: int, output: Sequence[int], floats: int) -> int:
    """The parts for `slide_weight_parts`, for an `output` of batch, height and width.

    `floats` is the size of its two images.
    """
    # Each costs a pass over the weight, so it takes ever more pixels to earn further ones.
    for_threads = min(16, isqrt(prod(output) // 16), (1 << 19) // packed_size)
    lines = output[0] * output[1]
    return _parts(lines, min(lines, max(for_threads, _earned_parts(packed_size, floats))))


def product_parts(weight_size: int, output: Sequence[int], floats: int) -> int:
    """The same for `conv_weight_parts`, or 0 where `conv_weight_grad` is the faster."""
    for_threads = min(16, prod(output) // 512) if weight_size < 1 << 14 else 0
    earned = min(_earned_parts(weight_size, floats), prod(output) // 192)
    most = max(for_threads, earned if earned >= 4 and weight_size <= 1 << 16 else 0)
    return _parts(output[0] * output[1], most) if most > 1 else 0


def _earned_parts(weight_size: int, floats: int) -> int:
    """So many that each stays in cache, unless their sums would add much to what is read."""
    return floats // max(8 * weight_size, 1 << 14)


def _parts(rows: int, most: int) -> int:
    """A number of parts that threads can share evenly, and that divides `rows` if one is near."""
    even = (n for n in range(most, most // 3, -1) if rows % n == 0 and n % 4 == 0)
    return next(even, 1 << max(most, 1).bit_length() - 1)


def winograd_tile(
    weight_shape: Sequence[int], output: Sequence[int], *, packed_once: bool, direct: float = 1
) -> int:
    """The tile with which Winograd's algorithm is clearly the fastest, or 0 if there is none.

    This is for a 3 x 3 kernel that kernels.h allows it, and an `output` of batch, height and width.
    Costs are measured ones, in multiply-adds for each pair of channels. The alternative takes
    `direct` times as long as a plain float32 convolution.
    """
    return _fastest(weight_shape, output, packed_once, direct)[0]


def winograd_packs(weight_shape: Sequence[int], output: Sequence[int]) -> bool:
    """Whether a weight that serves one call is better packed than given to `winograd_unpacked`."""
    return _fastest(weight_shape, output, False, 1)[1]


def _fastest(
    weight_shape: Sequence[int], output: Sequence[int], packed_once: bool, direct: float
) -> tuple[int, bool]:
    channels, (batch, height, width) = weight_shape[:2], output
    if any(count % 16 or not (16 if packed_once else 32) <= count <= 1024 for count in channels):
        return 0, False
    fetching, transforming = (16, 16) if packed_once else (20, 64)
    each_square = 1 + sum(20 / count for count in channels)
    costs = {
        (0, False): 0.85 * direct * (batch * (3 * height - 2) * (3 * width - 2) + 9 * fetching)
    }
    for tile in (2, 4):
        costs[tile, True] = (tile + 2) ** 2 * (_squares(tile, output) * each_square + transforming)
    if not packed_once:  # The weight is transformed for each 32 squares, but within the cache.
        squares = _squares(4, output)
        costs[4, False] = 36 * (1.08 * squares * each_square + 13 * -(-squares // 32))
    return min(costs, key=costs.__getitem__)


def winograd_packed_size(tile: int, weight_shape: Sequence[int]) -> int:
    """The floats that `winograd_pack` writes."""
    return (tile + 2) ** 2 * weight_shape[0] * weight_shape[1]


def winograd_shared_size(tile: int, weight_shape: Sequence[int], output: Sequence[int]) -> int:
    """The floats that `winograd_weight_grad` needs, for an `output` of batch, height and width."""
    out_channels, in_channels = weight_shape[:2]
    squares = min(max(_squares(tile, output), 1), 256)
    images = squares * (out_channels + in_channels)
    if squares <= 64 and output[0]:  # Bands of channels are whole, and set apart.
        return (tile + 2) ** 2 * (images + 128 * squares + 2 * (out_channels + in_channels))
    each = out_channels * in_channels + images + 3 * 16
    return (tile + 2) ** 2 * each


def _squares(tile: int, output: Sequence[int]) -> int:
    batch, height, width = output
    return batch * -(-height // tile) * -(-width // tile)


def recurrent_shared_size(weight_shape: Sequence[int]) -> int:
    """The floats that the recurrent kernels need as `shared`."""
    rows, hidden = weight_shape
    return rows * _whole_vectors(hidden)


def sort_shared_size(size: int, length: int, itemsize: int) -> int:
    """The int64 elements that `sort_rows` needs as `shared`, for `size` elements in all."""
    return 0 if length <= 4096 else size * itemsize // 4


def _whole_vectors(count: int) -> int:
    return -(-count // 16) * 16
