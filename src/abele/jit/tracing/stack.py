"""The operands of the instruction that a traced frame is about to run.

Python has no API for these, so this is the one module that knows how CPython lays a frame out.
"""

import ctypes
import dis
import sys
import sysconfig
from types import CodeType, FrameType
from typing import Any, NamedTuple

_VERSION = sys.version_info[:2]
_OFFSETS = {(3, 11): (0, 72), (3, 12): (16, 72), (3, 13): (16, 72), (3, 14): (16, 80)}
"""Where an interpreter frame has its function, and its variables followed by its stack."""
_FUNCTION, _VARIABLES = _OFFSETS.get(_VERSION, (0, 0))
_INTERPRETER_FRAME, _WORD = 24, 8
_UNCOUNTED = 1
"""The bit that marks a reference which does not count, from Python 3.14 on."""
_NO_NEXT = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_")

SUPPORTED = (
    _VERSION in _OFFSETS
    and sys.implementation.name == "cpython"
    and object().__sizeof__() == 2 * _WORD == 2 * ctypes.sizeof(ctypes.c_void_p)
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
NULL: Any = object()
"""An empty place on the stack."""

_word = ctypes.c_size_t.from_address

this_thread = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
suspend_tracing, resume_tracing = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((f"PyThreadState_{verb}Tracing", ctypes.pythonapi))
    for verb in ("Enter", "Leave")
)
"""These take `this_thread()`. Python is twice as slow under a trace function, however idle."""


class Instruction(NamedTuple):
    name: str
    arg: Any
    value: Any
    top: int
    """The offset in the interpreter frame that is just past the operands."""
    keywords: tuple[str, ...]
    """For a call before Python 3.13, the names of its last arguments."""
    following: str


def instructions(code: CodeType) -> dict[int, Instruction]:
    """The instructions of `code`, by the offset at which tracing reports each."""
    listed = list(dis.get_instructions(code))
    depths = _depths(code, listed)
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    found, keywords, start = {}, (), None
    for item, following in zip(listed, [*listed[1:], listed[-1]], strict=True):
        start = item.offset if start is None or _VERSION > (3, 11) else start
        if item.opname == "EXTENDED_ARG":
            continue
        if item.opname == "KW_NAMES":
            keywords = code.co_consts[item.arg or 0]
        top = _VARIABLES + _WORD * (variables + depths.get(item.offset, 0))
        value = item.argrepr if item.opname == "BINARY_OP" else item.argval
        found[start] = Instruction(item.opname, item.arg, value, top, keywords, following.opname)
        start, keywords = None, () if item.opname == "CALL" else keywords
    return found


def _depths(code: CodeType, listed: list[dis.Instruction]) -> dict[int, int]:
    """How many operands are on the stack before each instruction."""
    numbers = {item.offset: number for number, item in enumerate(listed)}
    handlers: Any = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((each.target, each.depth + 1 + each.lasti) for each in handlers)]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for item in listed[numbers[offset] :]:
            if item.offset in depths:
                break
            depths[item.offset] = depth
            if item.opcode in dis.hasjrel:
                pending.append((item.argval, depth + _effect(item, True)))
            if item.opname.startswith(_NO_NEXT) and "_IF_" not in item.opname:
                break
            depth += _effect(item, False)
    return depths


def _effect(item: dis.Instruction, jump: bool) -> int:
    if item.opname == "RETURN_GENERATOR":
        return 1
    if _VERSION == (3, 11) and item.opname in ("PRECALL", "CALL"):
        return 0 if item.opname == "PRECALL" else -1 - (item.arg or 0)
    return dis.stack_effect(item.opcode, item.arg, jump=jump)


def _object(address: int) -> Any:
    pointer = _word(address).value & ~_UNCOUNTED
    return ctypes.cast(pointer, ctypes.py_object).value if pointer else NULL


def _base(frame: FrameType) -> int:
    return _word(id(frame) + _INTERPRETER_FRAME).value


def function_of(frame: FrameType) -> Any:
    return _object(_base(frame) + _FUNCTION)


def variable(frame: FrameType, number: int) -> Any:
    """A local variable, or the cell of one that is shared, by its number in the bytecode."""
    return _object(_base(frame) + _VARIABLES + _WORD * number)


class Operands:
    """Numbered from the top of the stack, which is 1."""

    __slots__ = ("_top", "frame", "instruction")

    def __init__(self, frame: FrameType, instruction: Instruction) -> None:
        self.frame, self.instruction = frame, instruction
        self._top = _base(frame) + instruction.top

    def __getitem__(self, number: int) -> Any:
        return _object(self._top - _WORD * number)

    def __setitem__(self, number: int, item: Any) -> None:
        old, word = self[number], _word(self._top - _WORD * number)
        counted = old is not NULL and not word.value & _UNCOUNTED
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))
        word.value = id(item)
        if counted:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))
