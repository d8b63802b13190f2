"""C++ for one kernel: a function of the team and of an array of addresses."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from abele.backends.native.body import TYPES, WIDEST, Body, indented, number_text
from abele.backends.native.expressions import Buffer
from abele.backends.native.fusion import Kernel, Nest
from abele.backends.native.indexing import Axis, Index, counter, dense_strides
from abele.backends.native.loops import Loop, count
from abele.backends.native.tasks import Call, Pointer

_TILE = 2048
"""The elements that a tile should hold at most, to stay in the first-level cache."""
_LARGEST_LOCAL = 16384
"""The most bytes of a buffer that a tile keeps on the stack."""
_ENOUGH_TILES = 32


class Function(NamedTuple):
    """A kernel's code, without a name, and the buffers whose addresses it takes."""

    body: str
    buffers: list[Buffer]


def emit(kernel: Kernel, private: set[Buffer]) -> Function:
    """`private` are the buffers that nothing outside the kernel uses."""
    emitter = _Emitter(kernel, private)
    lines = emitter.call(kernel.head) if isinstance(kernel.head, Call) else emitter.loops()
    return Function("\n".join(indented(lines)), list(emitter.arguments))


class _Emitter:
    def __init__(self, kernel: Kernel, private: set[Buffer]) -> None:
        self.kernel, self.private = kernel, private
        self.arguments: dict[Buffer, int] = {}
        nests = Counter(
            buffer
            for nest in kernel.nests
            for buffer in {b for loop in nest.loops for b in (*loop.reads, loop.target)}
        )
        written = [loop.target for loop in kernel.loops if loop.target in private]
        self._in_registers = {buffer for buffer in written if nests[buffer] == 1}
        self._passed_on = [buffer for buffer in dict.fromkeys(written) if nests[buffer] > 1]
        self._locals: dict[Buffer, str] = {}
        self._declared: dict[Buffer, str] = {}
        self._block: Buffer | None = None

    def loops(self) -> list[str]:
        tiles, columns = self._division()
        arrays = []
        for buffer in self._passed_on:
            if buffer.bytes <= tiles * _LARGEST_LOCAL:
                name = self._locals[buffer] = f"tile{len(self._locals)}"
                arrays.append(f"alignas(64) {TYPES[buffer.dtype]} {name}[{buffer.size // tiles}];")
        bounds = ("part.begin", "part.end") if columns else None
        lines = [line for nest in self.kernel.nests for line in self._nest(nest, tiles, bounds)]
        if columns:
            lines = [f"const Range part = team.share({columns}, {WIDEST});", *lines]
        else:
            rows = "for (long row = part.begin; row < part.end; ++row) {"
            lines = [f"const Range part = team.share({tiles});", rows, *indented(lines), "}"]
        return [*self._declared.values(), *arrays, *lines]

    def call(self, call: Call) -> list[str]:
        lines, unused = [], None
        if self.kernel.nests and call.matrix:
            self._block, rows, columns, optional = call.matrix
            bounds = "block.column", "last"
            nest = self._nest(self.kernel.nests[0], self._block.size // columns, bounds)
            epilogue = [
                "char* const* const a = (char* const*)context;",
                *self._declared.values(),
                f"const long first = block.batch * {rows} + block.row, end = first + block.rows;",
                "const long last = block.column + block.columns, stride = block.stride;",
                "const float* result = block.data - block.column;",
                "for (long row = first; row < end; ++row, result += stride) {",
                *indented(nest),
                "}",
            ]
            opening = "const auto epilogue = [](void* context, const Block& given) {"
            lines = [opening, "  const Block block = given;", *indented(epilogue), "};"]
            unused = self._block if optional and self._block in self.private else None
        arguments = [self._argument(argument, unused) for argument in call.arguments]
        arguments += ["{epilogue, (void*)a}"] * bool(lines)
        return [*lines, f"{call.function}(team, {', '.join(arguments)});"]

    def _argument(self, argument: Any, unused: Buffer | None) -> str:
        if isinstance(argument, list):
            return f"{{{', '.join(self._argument(part, unused) for part in argument)}}}"
        if argument is None or (isinstance(argument, Pointer) and argument.buffer is unused):
            return "nullptr"
        if isinstance(argument, Pointer):
            buffer = argument.buffer
            return f"({TYPES[buffer.dtype]}*)a[{self._number(buffer)}] + {argument.offset}"
        return number_text(argument)

    def _number(self, buffer: Buffer) -> int:
        return self.arguments.setdefault(buffer, len(self.arguments))

    def _division(self) -> tuple[int, int]:
        """How threads share the work: a number of tiles, or else of columns."""
        kernel, first = self.kernel, self.kernel.nests[0]
        if len(kernel.nests) > 1:
            largest = max(nest.size for nest in kernel.nests)
            least = _ENOUGH_TILES if kernel.shared else 1
            options = list(kernel.tile_counts())
            return next((n for n in options if n >= least and largest <= n * _TILE), options[-1]), 0
        if not kernel.shared:
            return 1, 0
        leader = first.leader.over(_axes(first.cuts))
        by_columns = leader.lanes_kept and bool(leader.kept)
        rows = leader.kept[: len(leader.kept) - by_columns]
        if by_columns and count(rows) < min(_ENOUGH_TILES, leader.kept[-1].extent // WIDEST):
            return 1, leader.kept[-1].extent
        sizes = (count(rows[:depth]) for depth in range(len(rows)))
        return next((size for size in sizes if size >= 4 * _ENOUGH_TILES), count(rows)), 0

    def _nest(self, nest: Nest, tiles: int, columns: tuple[str, str] | None) -> list[str]:
        """The loops of one tile, whose number is `row`."""
        axes = _axes(nest.cuts | {tiles})
        outer = [axis for depth, axis in enumerate(axes, 1) if count(axes[:depth]) <= tiles]
        loops: list[Loop] = [loop.over(axes) for loop in nest.loops]

        def address(buffer: Buffer, index: Index) -> tuple[str, Index] | None:
            if buffer is self._block:
                return "result", counter(axes[-1])
            if buffer in self._locals:
                within = {atom: c for atom, c in index.terms.items() if atom not in outer}
                return self._locals[buffer], Index(within, index.constant)
            return None if buffer in self._in_registers else (self._pointer(buffer), index)

        names = {axis: f"r{depth}" for depth, axis in enumerate(outer)}
        body = Body(loops[nest.loops.index(nest.leader)], names, columns, address)
        for loop in loops:
            body.add(loop)
        return ["{", *indented([*_decoded(outer), *body.lines()]), "}"]

    def _pointer(self, buffer: Buffer) -> str:
        number, kind = self._number(buffer), TYPES[buffer.dtype]
        self._declared[buffer] = f"{kind}* const p{number} = ({kind}*)a[{number}];"
        return f"p{number}"


def _axes(cuts: set[int]) -> list[Axis]:
    return [Axis(inner // outer) for outer, inner in pairwise(sorted(cuts | {1}))]


def _decoded(outer: Sequence[Axis]) -> list[str]:
    """Declarations of the counters that `row` stands for."""
    lines = []
    for depth, stride in enumerate(dense_strides([axis.extent for axis in outer])):
        text = "(unsigned long)row" + f" / {stride}" * (stride > 1)
        lines.append(f"const long r{depth} = {text}{f' % {outer[depth].extent}' * (depth > 0)};")
    return lines
