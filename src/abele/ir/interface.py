"""The structures, constants and functions that Python and native code share.

This is their only description: `header` writes the C++ that `backends/native/include/runtime.cpp`
is compiled with. Every field is an `i64` or an address, and Python gives both as integers.
"""

import ctypes
from collections.abc import Mapping
from enum import IntEnum, IntFlag, auto
from typing import Any

Long = ctypes.c_int64

ARENA = -1
"""In place of a slot's number."""
SUM = -1
"""In place of a span's `begin`, in a phase. Its `end` is then the number of a `Sum`."""
MOVES = -2
"""The same for a loop or a branch, whose `end` is the number of its first `Move`."""
NO_FAULT, JOB_FAILED, PAUSED = -1, -2, -3
"""What a function returns, unless it is the number of the step whose check failed."""
SLICE = 0.05
"""The seconds after which a run of iterations returns, so that Python gets to see signals."""
THREAD_SCRATCH = 1 << 19
"""The floats of a program's `scratch` that each thread has."""
THREAD_POOL = 1 << 18
"""The floats of a program's `pool` for each thread. A team uses its own as one."""
LARGEST_SHARE = 256
"""The most threads that a kernel is given, short of the whole team."""
SYNC_BYTES = 2048
"""The room that each lane has for its barrier and its progress."""
TIMED_UNITS = 64
"""How many of the units that overlap have their turns timed."""


class Flag(IntFlag):
    """How a step is run."""

    BARRIER = 1
    SHARED = 2
    CHECK = 4


class Action(IntEnum):
    """What a `Move` does."""

    END = 0
    RUN = auto()  # The steps `span`.
    JUMP = auto()
    JUMP_UNLESS = auto()  # The boolean in `source` is true.
    FIRST_TRIP = auto()  # Sets `trip` to the beginning of `span`.
    NEXT_TRIP = auto()  # Moves `trip` towards the end of `span`, and jumps unless it is there.
    CLEAR = auto()
    COPY = auto()
    TAKE = auto()  # Copies the slice of `source` that `trip` numbers.
    PUT = auto()  # Copies to that slice of `target`.
    ADD_FLOAT = auto()
    ADD_DOUBLE = auto()
    ADD_HALF = auto()
    ADD_BFLOAT = auto()


_structures: list[Any] = []


def _structure(name: str, **fields: Any) -> Any:
    # With `__slots__`, a field that does not exist cannot be set.
    members = {"_fields_": list(fields.items()), "__slots__": ()}
    _structures.append(type(name, (ctypes.Structure,), members))
    return _structures[-1]


def _to(target: str) -> type:
    """The address of a C++ `target`."""
    return type(f"Pointer<{target}>", (ctypes.c_void_p,), {})


Bands = _structure(
    "Bands",
    steps=Long,  # In the chain, if this step is its first, and otherwise zero.
    finest=Long,  # The number of bands must divide this,
    fewest=Long,  # and should be at least this.
    images=Long,  # No band reads across the edges of so many equal parts.
    lag=Long,  # The bands by which this step follows the first.
)
"""A step's part in a chain of steps that can run on one band of their rows after another."""
Step = _structure(
    "Step",
    function=Long,
    flags=Long,
    threads=Long,  # The most that run it,
    meeting=Long,  # and the most that meet before it.
    first_argument=Long,
    argument_count=Long,
    bands=Bands,
)
Argument = _structure("Argument", slot=Long, offset=Long)
Slot = _structure(
    "Slot", address=_to("char"), by_iteration=Long, by_micro_batch=Long, by_replica=Long
)
Span = _structure("Span", begin=Long, end=Long)
Phase = _structure("Phase", micro_batches=Long, replicas=Long, first_span=Long, span_count=Long)
Timing = _structure("Timing", nanoseconds=Long, calls=Long)
Move = _structure(
    "Move", action=Long, target=Long, source=Long, trip=Long, bytes=Long, span=Span, jump=Long
)
"""A part of a loop or a branch. `target`, `source` and `trip` are slots."""
Pause = _structure("Pause", micro_batch=Long, span=Long, replica=Long, move=Long)
"""Where in the first phase a long loop has stopped, for Python to see signals."""

Settle = ctypes.CFUNCTYPE(Long, Long)
"""Given a tag, Python finishes a meeting of processes, and says whether the job has failed."""
Sum = _structure(
    "Sum",
    counters=_to("i64"),  # For each process, a line with its count of meetings and then two tags.
    line=Long,
    rank=Long,
    size=Long,
    rows=_to("float"),  # One for each process's term, then one for the total.
    length=Long,  # Of a row.
    share=Span,  # The part of a row that this process adds up.
    tag=Long,
    settle=_to("i64(i64)"),  # A `Settle`.
    failed=Long,
)

Program = _structure(
    "Program",
    steps=_to("const Step"),
    arguments=_to("const Argument"),
    slots=_to("const Slot"),
    phases=_to("const Phase"),
    spans=_to("const Span"),
    moves=_to("const Move"),
    pause=_to("Pause"),
    phase_count=Long,
    finished=_to("i64"),
    arena=_to("char"),
    scratch=_to("float"),
    pool=_to("float"),
    timings=_to("Timing"),  # Null unless profiling.
    sums=_to("Sum* const"),
    # PyTorch's threads are the only ones: through GNU's interface to OpenMP if these are given,
    parallel=_to("void(void (*)(void*), void*, unsigned threads, unsigned flags)"),
    thread_number=_to("int()"),
    thread_count=_to("int()"),
    # and otherwise through `torch_parallel_for`, which every build has.
    parallel_for=_to("int(i64 begin, i64 end, i64 grain, void (*)(i64, i64, void*), void*)"),
)

Lane = _structure("Lane", threads=Span, forward=Span, backward=Span)
Gate = _structure(
    "Gate",
    previous=Long,  # The steps that the unit before must have done first.
    own=Long,  # The same for the same replica's unit before.
    awaited=Long,  # Whether a later unit waits for this step.
)
Overlap = _structure(
    "Overlap",
    lanes=_to("const Lane"),
    gates=_to("const Gate"),
    arguments=_to("const Argument"),  # A copy of the program's for each arena.
    times=_to("Span"),  # By unit, stage and pass.
    syncs=_to("void"),  # SYNC_BYTES for each lane.
    lane_count=Long,
    argument_count=Long,
    first_step=Long,
    step_count=Long,
    threads=Long,
    groups=Long,
    stages=Long,
    iterations=Long,
)

_PROGRAM = _to("const Program")
FUNCTIONS: Mapping[str, Mapping[str, Any]] = {
    # Some steps at one place.
    "abele_run_steps": {"program": _PROGRAM}
    | dict.fromkeys(("threads", "begin", "end", "iteration", "micro_batch", "replica"), Long),
    # A loop or a branch at one place, from the move `first`.
    "abele_run_moves": {"program": _PROGRAM}
    | dict.fromkeys(("threads", "first", "iteration", "micro_batch", "replica"), Long),
    # The rest of the iteration that has returned PAUSED.
    "abele_resume": {"program": _PROGRAM, "threads": Long},
    # Whole iterations, from `*program->finished` towards `stop`, for up to a SLICE.
    "abele_run_iterations": {"program": _PROGRAM, "threads": Long, "stop": Long},
    # The same with the first phase in lanes, and only the first `phases` of each iteration.
    "abele_run_lanes": {"program": _PROGRAM, "overlap": _to("const Overlap")}
    | dict.fromkeys(("first", "stop", "phases"), Long),
    # Runs nothing, and says how many threads came when `threads` were asked for.
    "abele_team_size": {"program": _PROGRAM, "threads": Long},
}
"""The parameters of each function of a built program. All return a `Long`."""


def header() -> str:
    """All of the above in C++."""
    constants = {
        "Arena": ARENA,
        "Sum": SUM,
        "Moves": MOVES,
        "Paused": PAUSED,
        "NoFault": NO_FAULT,
        "JobFailed": JOB_FAILED,
        "SliceNanoseconds": round(SLICE * 1e9),
        "ScratchFloats": THREAD_SCRATCH,
        "PoolFloats": THREAD_POOL,
        "LargestShare": LARGEST_SHARE,
        "SyncBytes": SYNC_BYTES,
        "TimedUnits": TIMED_UNITS,
    }
    for name, member in (*Flag.__members__.items(), *Action.__members__.items()):
        constants[name.title().replace("_", "")] = member.value
    lines = ["#pragma once", "namespace abele::runtime {", "template <class T> using Pointer = T*;"]
    lines += [f"constexpr i64 k{name} = {number};" for name, number in constants.items()]
    for structure in _structures:
        name, fields = structure.__name__, _declared(dict(structure._fields_))
        lines.append(f"struct {name} {{ {'; '.join(fields)}; }};")
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(structure)});")
    for name, parameters in FUNCTIONS.items():
        lines.append(f"ABELE_EXPORT i64 {name}({', '.join(_declared(parameters))});")
    return "\n".join([*lines, "}\n"])


def _declared(types: Mapping[str, Any]) -> list[str]:
    return [f"{'i64' if kind is Long else kind.__name__} {name}" for name, kind in types.items()]
