"""A program as C++ functions, and the tables that say when to call them and on what."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from itertools import accumulate
from typing import NamedTuple

from abele.backends.native import denormals
from abele.backends.native.bands import Bands, arrange
from abele.backends.native.emit import Function, emit
from abele.backends.native.expressions import Buffer
from abele.backends.native.fusion import Kernel
from abele.backends.native.lowering import lower
from abele.backends.native.memory import Use, aligned, allocate, barriers
from abele.backends.native.moves import segments_within
from abele.backends.native.schedule import schedule
from abele.backends.native.shares import meetings, share_of
from abele.backends.native.sharing import Shared, share
from abele.backends.native.tasks import Call, Check, Fallback, Task
from abele.base import settings
from abele.base.collector import without_collection
from abele.ir.interface import ARENA, Flag
from abele.ir.program import Cut, Phase, Program
from abele.ir.slots import Role

_OPENING = '#include "elements.h"\n#include "kernels.h"\n#include "runtime.h"\n\nnamespace abele {'
_SIGNATURE = "(const Team& team, char* const* a)"
_LEAST_FILE = 10_000
"""The characters of code that repay starting another compiler."""


class Step(NamedTuple):
    """One kernel's turn."""

    function: int
    flags: int
    arguments: list[tuple[int, int]]
    """A slot and an offset in bytes, for each address."""
    name: str
    scope: str
    task: Check | Fallback | None
    load: float = 0
    stage: int | None = None
    threads: int = 1
    """The most that run it."""
    meeting: int = 0
    """The most that meet before it."""
    bands: Bands = Bands()


class Span(NamedTuple):
    """A segment's steps. Those before `main` depend only on state that the program never writes."""

    begin: int
    main: int
    end: int


@dataclass
class Source:
    """All that is needed to build and run a program. Only `code` goes to the compiler."""

    program: Program
    functions: dict[str, int] = field(default_factory=dict)
    library_calls: set[str] = field(default_factory=set)
    steps: list[Step] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    offsets: dict[Buffer, int] = field(default_factory=dict)
    arena_bytes: int = 0
    lasting_bytes: int = 0
    """The start of the arena, which holds what prologues leave."""

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.program.phases

    @cached_property
    def digest(self) -> str:
        """Names the functions, so that a library built from others is refused."""
        return sha256("\0".join(self.functions).encode()).hexdigest()

    @cached_property
    def code(self) -> str:
        return self.files(1)[0]

    @cached_property
    def _shared(self) -> Shared:
        return share(list(self.functions))

    def files(self, most: int) -> list[str]:
        """The code as up to `most` files of about one length, which can be compiled at once."""
        bodies, kernels = self._shared
        count = max(1, min(most, sum(map(len, bodies)) // _LEAST_FILE))
        files: list[list[str]] = [[] for _ in range(count)]
        for number, body in enumerate(bodies):
            shortest = min(files, key=lambda parts: sum(map(len, parts)))
            shortest.append(f"void k{number}{_SIGNATURE} {{\n{body}\n}}")
        starts = accumulate((len(table) for _, table in kernels), initial=0)
        entries = (
            f"{{k{body}, kNumbers + {at}}}" for (body, _), at in zip(kernels, starts, strict=False)
        )
        numbers = (number for _, table in kernels for number in table)
        files[0] += [
            "\n".join(f"void k{number}{_SIGNATURE};" for number in range(len(bodies))),
            f"const double kNumbers[] = {{{', '.join([*numbers, '0'])}}};",
            f"const Function kFunctions[] = {{{', '.join([*entries, '{}'])}}};",
            f'const char kDigest[] = "{self.digest}";',
        ]
        return ["\n\n".join([_OPENING, *parts, "}  // namespace abele\n"]) for parts in files]


def generate(program: Program) -> Source:
    """The source of `program`. Its code is the same for any number of iterations or replicas."""
    with without_collection():
        source = _generate(program)
    settings.debug(settings.CODE, source.code)
    return source


def _generate(program: Program) -> Source:
    source = Source(program)
    constant = _constant_slots(program)
    first = program.phases[0]
    lowered = [
        lower(segment, program.slots, constant, first.replicas > 1 and first.steps == (number,))
        for number, segment in enumerate(program.segments)
    ]
    plans = list(map(_Plan, lowered, (segment.atomic for segment in program.segments)))
    # What a prologue leaves for later runs comes first in the arena, and is never reused.
    for buffer in (buffer for plan in plans for buffer in plan.lasting):
        source.offsets[buffer] = source.arena_bytes
        source.arena_bytes += aligned(buffer.bytes)
    start = source.lasting_bytes = source.arena_bytes
    for plan in plans:
        offsets, end = allocate(plan.uses, start, plan.lasting)
        source.offsets |= offsets
        source.arena_bytes = max(source.arena_bytes, end)
        _add_steps(source, plan)
    return source


def _constant_slots(program: Program) -> set[int]:
    cuts = (step for phase in program.phases for step in phase.steps if isinstance(step, Cut))
    if any(segments_within(cut) is None for cut in cuts):
        return set()  # Any other cut may write any slot.
    state = {index for index, slot in enumerate(program.slots) if slot.role is Role.STATE}
    return state.difference(*(segment.writes for segment in program.segments))


class _Plan:
    """A segment's kernels in order, the prologue's first, with their code and memory."""

    def __init__(self, tasks: Sequence[Task], atomic: bool) -> None:
        prologue = schedule(task for task in tasks if _is_constant(task))
        self.kernels = prologue + schedule((t for t in tasks if not _is_constant(t)), atomic)
        self.main = len(prologue)
        touched = [
            {b for task in k.tasks for b in (*task.reads, *task.writes)} for k in self.kernels
        ]
        users = Counter(buffer for buffers in touched for buffer in buffers)
        self.functions = [
            _function(kernel, {b for b in buffers if b.slot is None and users[b] == 1}, kept)
            for kernel, buffers, kept in zip(
                self.kernels, touched, denormals.kept(self.kernels), strict=True
            )
        ]
        self.uses = list(map(_use, self.kernels, self.functions))
        self.bands = [Bands()] * self.main
        kernels, functions, main = self.kernels[self.main :], self.functions[self.main :], self.main
        arranged = list(arrange(kernels, functions, self.uses[main:]))
        for place, (number, use, bands) in enumerate(arranged, main):
            self.kernels[place], self.functions[place] = kernels[number], functions[number]
            self.uses[place] = use
            self.bands.append(bands)
        read_later = (buffer for use in self.uses[self.main :] for buffer in use.reads)
        self.lasting = [b for b in dict.fromkeys(read_later) if b.constant and b.slot is None]


def _is_constant(task: Task) -> bool:
    return bool(task.writes) and all(buffer.constant for buffer in task.writes)


def _function(kernel: Kernel, private: set[Buffer], kept: denormals.Condition) -> Function:
    if isinstance(kernel.head, Check | Fallback):
        return Function("", [*kernel.head.reads, *kernel.head.writes], {}, {})
    return emit(kernel, private, kept)


def _use(kernel: Kernel, function: Function) -> Use:
    written = {buffer for task in kernel.tasks for buffer in task.writes}
    reads = [buffer for buffer in function.buffers if buffer not in written]
    writes = [buffer for buffer in function.buffers if buffer in written]
    return Use(reads, writes, kernel.shared, function.in_place)


def _argument(source: Source, buffer: Buffer, start: int) -> tuple[int, int]:
    offset = start * buffer.dtype.itemsize
    return (
        (ARENA, source.offsets[buffer] + offset) if buffer.slot is None else (buffer.slot, offset)
    )


def _add_steps(source: Source, plan: _Plan) -> None:
    begin = len(source.steps)
    shares = list(map(share_of, plan.kernels))
    waits = [
        wait
        for part in (slice(plan.main), slice(plan.main, None))
        for wait in meetings(shares[part], barriers(plan.uses[part], source.offsets))
    ]
    for kernel, function, threads, wait, bands in zip(
        plan.kernels, plan.functions, shares, waits, plan.bands, strict=True
    ):
        head = kernel.head
        flags = Flag.BARRIER * (wait > 1) + Flag.SHARED * (threads > 1)
        flags += Flag.CHECK * isinstance(head, Check)
        arguments = [_argument(source, b, function.starts.get(b, 0)) for b in function.buffers]
        name = "+".join(dict.fromkeys(task.origin.operator for task in kernel.tasks))
        _, scope, stage, _ = kernel.tasks[0].origin
        if isinstance(head, Check | Fallback):
            source.steps.append(
                Step(-1, flags, arguments, name, scope, head, 0, None, threads, wait)
            )
            continue
        number = source.functions.setdefault(function.body, len(source.functions))
        source.steps.append(
            Step(
                number,
                flags,
                arguments,
                name,
                scope,
                None,
                kernel.load,
                stage,
                threads,
                wait,
                bands,
            )
        )
        if isinstance(head, Call):
            source.library_calls.update((head.function, *head.extras))
    source.spans.append(Span(begin, begin + plan.main, len(source.steps)))
