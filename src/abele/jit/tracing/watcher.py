"""Follows the frames that a step runs, and shows each instruction to its handler before it runs.

That shows every object that the step reads or writes.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module

from abele.base import torch_private
from abele.capture import Traced
from abele.jit import wrappers
from abele.jit.places import get_attribute
from abele.jit.tracing import kinds, stack
from abele.jit.tracing.attempt import Refusal
from abele.jit.tracing.attributes import is_code
from abele.jit.tracing.calls import Calls
from abele.jit.tracing.handlers import Handlers, poison
from abele.jit.tracing.kinds import Kind, is_library, is_value
from abele.jit.tracing.stack import NULL, Operands

MOST_INSTRUCTIONS = 5_000_000

_MUST_STOP_ASKING = sys.version_info[:2] == (3, 12)
"""It crashes if a frame of an untraced thread asks for instructions while another is traced."""

_SHOWN = {Traced.__repr__.__code__, Traced.__format__.__code__, Tensor.__repr__.__code__}
_READING = {Traced.tolist.__code__, Traced.numpy.__code__, Traced.__reduce_ex__.__code__}


class Watcher:
    def __init__(self, judge: Calls) -> None:
        self.calls, self.attributes, self.heap = judge, judge.attributes, judge.heap
        self.attempt, self._handlers = self.heap.attempt, Handlers(judge)
        self._plans = self._handlers.plans
        self._count = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.gettrace()
        # Python 3.12 reports instructions only if a frame has ever asked for them, so one does.
        idle: Any = (None for _ in ())
        idle.gi_frame.f_trace_opcodes = True
        idle.gi_frame.f_trace_opcodes = False
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            lost = sys.gettrace() != self._on_call
            sys.settrace(earlier)
        if lost:
            self.attempt.refuse("A debugger has taken over from the capture", "")

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if _MUST_STOP_ASKING and frame.f_trace == self._on_instruction:
            frame.f_trace_opcodes = True  # A generator goes on.
        try:
            return self._tracer_for(frame)
        except BaseException:
            _stop_asking(frame)
            raise

    def _tracer_for(self, frame: FrameType) -> Any:
        if self.attempt.unwatched or frame.f_globals is torch_private.BEFORE_EACH_DISPATCH:
            return None
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if code.co_name == "_find_and_load" and module.endswith(
            ("_bootstrap", "_frozen_importlib")
        ):
            return self._during_import(frame)
        if code is self.attempt.uncached:
            self.attempt.refuse(f"The cached function {code.co_name} has new arguments")
        if code in _SHOWN or code in _READING:
            self.attempt.refuse("A tensor's values are read by code that cannot be followed")
        if module.startswith("abele.") and module != wrappers.__name__:
            return None
        if module.startswith(torch_private.SELF_CONTAINED_MODULES) and self._pass_by(frame):
            return None
        if kinds.is_standard(module.partition(".")[0]) and not _is_for_the_step(frame):
            return None
        if frame.f_trace is None:
            self._enter(frame, module)
        self._handlers.plan(code)
        frame.f_trace = self._on_instruction
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return self._on_instruction

    def _pass_by(self, frame: FrameType) -> bool:
        """Note what code of torch's can reach, so that it need not be watched. Say whether so."""
        heap, function = self.heap, stack.function_of(frame)
        first = stack.variable(frame, 0) if frame.f_code.co_argcount else None
        if isinstance(first, Module) and frame.f_code.co_varnames[0] == "self":
            return False
        for item in function if function.__closure__ else None, first:
            known = heap.find(item)
            if known and known.kind in (Kind.FUNCTION, Kind.OBJECT) and _belongs_to_torch(item):
                heap.checks.require(f"{known.name} is {heap.checks.constant(item)}", known.label)
        for cell in function.__closure__ or () if id(function) not in heap.fresh else ():
            wrapped = get_attribute(cell, "cell_contents")
            if callable(wrapped) and not is_code(wrapped) and not _belongs_to_torch(wrapped):
                heap.read_attribute(heap.root(cell, function.__name__), "cell_contents")
        return True

    def _during_import(self, frame: FrameType) -> Any:
        """A first import runs a module's code, which is no part of the step."""
        outside = contextlib.ExitStack()
        outside.enter_context(self.attempt.aside())
        outside.enter_context(self.heap.recorder.suspended())
        frame.f_trace_lines = False

        def until_return(frame: FrameType, event: str, _: Any) -> Any:
            if event == "return":
                outside.close()
            return until_return

        return until_return

    def _enter(self, frame: FrameType, module: str) -> None:
        heap, code = self.heap, frame.f_code
        names = [*code.co_varnames, *(x for x in code.co_cellvars if x not in code.co_varnames)]
        for name in code.co_cellvars:
            cell = stack.variable(frame, names.index(name))
            heap.fresh[id(cell)] = cell
        function = stack.function_of(frame)
        if id(function) in heap.fresh or module.startswith("abele."):
            return
        if code.co_name.startswith("__") and code.co_argcount and not is_library(module):
            owner = stack.variable(frame, 0)
            if owner is not NULL:
                self.attributes.read_class(type(owner), code.co_name)
        known = heap.find(function)
        if known is not None:
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            for number, (name, cell) in enumerate(cells):
                expression = f"{known.name}.__closure__[{number}]"
                if name != "__class__":
                    heap.meet(cell, expression, name)
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name)
            plain = is_value(tuple(defaults.values()) if type(defaults) is dict else defaults)
            if defaults is not None and not (plain and (is_library(module) or known is None)):
                known = known or heap.root(function, code.co_name)
                heap.meet(defaults, f"{known.name}.{name}", f"{code.co_name}.{name}", False)
                for key, item in defaults.items() if type(defaults) is dict else ():
                    expression = f"{known.name}.{name}[{heap.checks.constant(key)}]"
                    heap.meet(item, expression, f"{code.co_name}.{key}", False)

    def _on_instruction(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode" and (planned := self._plans[id(frame.f_code)][1].get(frame.f_lasti)):
            handler, instruction = planned
            operands = Operands(frame, instruction)
            self._count += 1
            try:
                if self.attempt.signals:
                    self.attempt.refuse("A signal has come")
                if self._count > MOST_INSTRUCTIONS:
                    self.attempt.refuse(
                        "The function runs too much Python", "Compile a part of it."
                    )
                handler(self._handlers, operands)
            except Refusal as refusal:
                # Raising here would end the watch, and leave `finally` blocks to run unseen.
                if not poison(operands, refusal):
                    _stop_asking(frame)
                    raise
            except BaseException as error:
                _stop_asking(frame)
                if not isinstance(error, Exception):
                    raise
                self.attempt.refuse(
                    f"Python's {instruction.name} cannot be followed ({error!r})", ""
                )
        elif _MUST_STOP_ASKING and event == "return":
            frame.f_trace_opcodes = False  # A generator may go on when nothing watches.
        return self._on_instruction


def _stop_asking(frame: FrameType | None) -> None:
    """An exception from a trace function ends the tracing of `frame` and its callers."""
    while _MUST_STOP_ASKING and frame is not None:
        frame.f_trace_opcodes, frame = False, frame.f_back


def _belongs_to_torch(item: Any) -> bool:
    """Whether `item` is a function or an object of one of the modules that are not watched."""
    is_function = type(item) is types.FunctionType
    module = item.__globals__.get("__name__") if is_function else type(item).__module__
    return str(module).startswith(torch_private.SELF_CONTAINED_MODULES) and not isinstance(
        item, Module
    )


def _is_for_the_step(frame: FrameType) -> bool:
    """Whether code of the standard library runs for watched code, perhaps through a stand-in."""
    caller = frame.f_back
    passes = frame.f_globals is not vars(contextlib)
    while (
        passes and caller and caller.f_code.co_name in ("<lambda>", "_act") and not caller.f_trace
    ):
        caller = caller.f_back
    return caller is not None and caller.f_trace_opcodes and caller.f_trace is not None
