"""C++ for one kernel: a function of the team and of an array of addresses."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from abele.backends.native.body import TYPES, WIDEST, Body, Columns, indented, number_text
from abele.backends.native.denormals import Condition
from abele.backends.native.expressions import Buffer
from abele.backends.native.fusion import Kernel, Nest
from abele.backends.native.indexing import Axis, Index, counter, dense_strides
from abele.backends.native.loops import Loop, count
from abele.backends.native.memory import aligned
from abele.backends.native.sharing import OPENING, marked
from abele.backends.native.tasks import Call, Matrix, Pointer

_TILE = 2048
"""The elements that a tile should hold at most, to stay in the first-level cache."""
_LARGEST_LOCAL = 16384
"""The most bytes of a buffer that a tile keeps on the stack."""
_ENOUGH_TILES = 32
_STREAMS = 4
"""The hints that an epilogue has room for."""


class Function(NamedTuple):
    """A kernel's code, without a name, and the buffers whose addresses it takes."""

    body: str
    buffers: list[Buffer]
    in_place: dict[Buffer, list[Buffer]]
    """For a buffer that it writes, those that it reads and that may be at the same address."""
    starts: dict[Buffer, int]
    """The elements that the addresses point to. Kernels that differ only in these share code."""
    rows: int = 0
    """A team whose size divides this gets equal and consecutive parts of the loops."""


def emit(kernel: Kernel, private: set[Buffer], denormals: Condition) -> Function:
    """`private` are the buffers that nothing outside the kernel uses."""
    emitter = _Emitter(kernel, private, denormals)
    lines = emitter.call(kernel.head) if isinstance(kernel.head, Call) else emitter.loops()
    body = "\n".join(indented([OPENING, *lines]))
    return Function(body, list(emitter.arguments), emitter.in_place, emitter.starts, emitter.rows)


class _Emitter:
    def __init__(self, kernel: Kernel, private: set[Buffer], denormals: Condition) -> None:
        self.kernel, self.private, self.denormals = kernel, private, denormals
        self.arguments: dict[Buffer, int] = {}
        self.in_place: dict[Buffer, list[Buffer]] = {}
        self.starts: dict[Buffer, int] = {}
        self.rows = 0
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
                # Rounded up, so that kernels of other sizes can share the code.
                size = aligned(buffer.size // tiles, _TILE // 4)
                arrays.append(f"alignas(64) {TYPES[buffer.dtype]} {name}[{size}];")
        part = Columns("part.begin", "part.end", whole=True) if columns else None
        nests = [self._nest(nest, tiles, part) for nest in self.kernel.nests]
        if len(nests) == 1:
            before, lines = nests[0]
        else:
            before = arrays
            lines = [x for first, rest in nests for x in ("{", *indented(first + rest), "}")]
        if columns:
            is_flat = count(self.kernel.nests[0].leader.kept) == columns and columns % WIDEST == 0
            self.rows = columns // WIDEST if is_flat else 0
            lines = [f"const Range part = team.share({marked(columns)}, {WIDEST});", *lines]
        elif tiles > 1 or self.kernel.shared:
            self.rows = tiles
            rows = "for (i64 row = part.begin; row < part.end; ++row) {"
            lines = [
                f"const Range part = team.share({marked(tiles)});",
                rows,
                *indented(lines),
                "}",
            ]
        if (test := self.kernel.condition) and test.index is not None:
            offset = self._from_start(test.detail, test.index.constant)
            before = [f"if (!{self._pointer(test.detail)}[{offset}]) return;", *before]
        self.in_place = self.kernel.in_place(tiles)
        return [*self._opening(), *before, *lines]

    def call(self, call: Call) -> list[str]:
        lines, stand_ins, streams = [], {}, []
        if self.kernel.nests and call.matrix:
            lines = self._epilogue(call.matrix)
            streams = self._streams(call.matrix)
            if call.matrix.buffer in self.private:
                stand_ins = self._stand_in(call.matrix)
        arguments = [self._argument(argument, stand_ins) for argument in call.arguments]
        if lines:
            arguments.append(f"{{epilogue, (void*)a, {self._argument(streams[:_STREAMS], {})}}}")
        return [*lines, f"{call.function}(team, {', '.join(arguments)});"]

    def _epilogue(self, matrix: Matrix) -> list[str]:
        self._block, tiles = matrix.buffer, matrix.buffer.size // matrix.columns
        kind = TYPES[matrix.buffer.dtype]
        part = Columns("block.column", "last", whole=False)
        before, lines = self._nest(self.kernel.nests[0], tiles, part)
        self.in_place = self.kernel.in_place(tiles)
        width = marked(matrix.columns)
        whole = f"block.columns == {width} && block.stride == {width}"
        joined = f"if ({whole}) block.columns *= block.rows, block.rows = 1;"
        body = [
            "auto block = given;",
            "char* const* const a = (char* const*)context;",
            OPENING,
            *[joined] * _is_flat(self.kernel.nests[0]),
            *self._opening(),
            *before,
            f"const i64 first = block.batch * {marked(matrix.rows)} + block.row;",
            "const i64 last = block.column + block.columns;",
            f"const {kind}* result = block.data - block.column;",
            "for (i64 row = first; row < first + block.rows; ++row, result += block.stride) {",
            *indented(lines),
            "}",
        ]
        opening = f"const auto epilogue = [](void* context, const BlockOf<{kind}>& given) {{"
        return [opening, *indented(body), "};"]

    def _opening(self) -> list[str]:
        """The pointers that the loops use, and how the loops treat denormal numbers."""
        if isinstance(self.denormals, bool):
            kept = "true" * self.denormals
        else:
            places = (f"{self._pointer(b)} + {self._from_start(b, i)}" for b, i in self.denormals)
            kept = " || ".join(f"is_tiny(get({place}))" for place in places)
        return [*self._declared.values(), *[f"const Denormals mode({kept});"] * bool(kept)]

    def _streams(self, matrix: Matrix) -> list[Pointer]:
        """What the epilogue touches that is like the result, and so worth fetching early."""
        like = (matrix.buffer.dtype, matrix.buffer.size)
        return [Pointer(b) for b in self.arguments if (b.dtype, b.size) == like]

    def _stand_in(self, matrix: Matrix) -> dict[Buffer, Buffer | None]:
        """What a call can write to in place of a result that only its epilogue reads."""
        if matrix.optional:
            return {matrix.buffer: None}
        for buffer in self.in_place:
            if buffer.dtype == matrix.buffer.dtype and buffer in self.arguments:
                del self.in_place[buffer]
                return {matrix.buffer: buffer}
        return {}

    def _argument(self, argument: Any, stand_ins: dict[Buffer, Buffer | None]) -> str:
        if isinstance(argument, list):
            return f"{{{', '.join(self._argument(part, stand_ins) for part in argument)}}}"
        if isinstance(argument, str):
            return argument
        if type(argument) is int:
            return marked(argument, least=2)  # 0 and 1 may stand for a bool.
        if not isinstance(argument, Pointer):
            return "nullptr" if argument is None else number_text(argument)
        if (buffer := stand_ins.get(argument.buffer, argument.buffer)) is None:
            return "nullptr"
        offset = self._from_start(buffer, argument.offset)
        address = f"({TYPES[buffer.dtype]}*)a[{self._number(buffer)}] + {marked(offset)}"
        return f"(const float*)({address})" if argument.as_floats else address

    def _from_start(self, buffer: Buffer, offset: int) -> int:
        return offset - self.starts.setdefault(buffer, offset if 0 <= offset < buffer.size else 0)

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
        if by_columns and count(rows) < min(_ENOUGH_TILES // 2, leader.kept[-1].extent // WIDEST):
            return 1, leader.kept[-1].extent
        sizes = (count(rows[:depth]) for depth in range(len(rows)))
        return next((size for size in sizes if size >= 4 * _ENOUGH_TILES), count(rows)), 0

    def _nest(self, nest: Nest, tiles: int, columns: Columns | None) -> tuple[list[str], list[str]]:
        """The statements that are the same for all tiles, and those for the tile numbered `row`."""
        axes = _axes(nest.cuts | {tiles})
        outer = [axis for depth, axis in enumerate(axes, 1) if count(axes[:depth]) <= tiles]
        loops: list[Loop] = [loop.over(axes) for loop in nest.loops]

        def address(buffer: Buffer, index: Index) -> tuple[str, Index] | None:
            if buffer is self._block:
                return "result", counter(axes[-1])
            if buffer in self._locals:
                within = {atom: c for atom, c in index.terms.items() if atom not in outer}
                return self._locals[buffer], Index(within, index.constant)
            if buffer in self._in_registers:
                return None
            offset = self._from_start(buffer, index.constant)
            return self._pointer(buffer), Index(index.terms, offset)

        names = {axis: f"r{depth}" for depth, axis in enumerate(outer)}
        body = Body(loops[nest.loops.index(nest.leader)], names, columns, address)
        for loop in loops:
            body.add(loop)
        return body.invariants(), [*_decoded(outer), *body.lines()]

    def _pointer(self, buffer: Buffer) -> str:
        number, kind = self._number(buffer), TYPES[buffer.dtype]
        self._declared[buffer] = f"{kind}* const p{number} = ({kind}*)a[{number}];"
        return f"p{number}"


def _is_flat(nest: Nest) -> bool:
    """Whether its indices step evenly from first to last, so that adjacent rows can run as one."""
    indices = (index for loop in nest.loops for index in (loop.index, *loop.now.values()))
    return len(nest.cuts) == 1 and not any(any(index.nested()) for index in indices)


def _axes(cuts: set[int]) -> list[Axis]:
    return [Axis(inner // outer) for outer, inner in pairwise(sorted(cuts | {1}))]


def _decoded(outer: Sequence[Axis]) -> list[str]:
    """Declarations of the counters that `row` stands for."""
    lines = []
    for depth, stride in enumerate(dense_strides([axis.extent for axis in outer])):
        text = "(u64)row" + f" / {stride}" * (stride > 1)
        lines.append(f"const i64 r{depth} = {text}{f' % {outer[depth].extent}' * (depth > 0)};")
    return lines
