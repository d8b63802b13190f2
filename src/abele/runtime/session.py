"""A step with its state: the object that a front end calls."""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from abele.backends.auto import Chooser
from abele.base.signals import signals_deferred
from abele.errors import AbeleError
from abele.ir.frame import Frame
from abele.report import Profiler
from abele.runtime.peers import Peers
from abele.runtime.profiling import subject_of
from abele.runtime.runner import Runner
from abele.step import Keep, Step, names
from abele.step.assembly import Stream
from abele.step.names import Name


class _Exit(NamedTuple):
    """How an output leaves a call of a certain number of iterations."""

    slot: int
    shape: tuple[int, ...]
    stream: Stream
    is_whole: bool
    """Whether the slot's stack is already the output, with nothing to repeat, add or leave out."""


_Geometry = tuple[list[tuple[int, int]], list[_Exit]]
"""For a number of iterations, the slot and the elements of each input, and each output's exit."""


class Session:
    """Owns the memory of one step and runs it. All state starts at zero.

    State is named as in `abele.step.names`. Each slot of it is read and written as a stack, with
    one piece for each replica if replicas can differ, and otherwise a single piece. The stack of a
    grouped variable covers the replicas of every process. `training.py` sets the optimizer's state.
    """

    def __init__(self, step: Step, progress: bool = True) -> None:
        self.step = step
        self._runner = Runner(step.program, step.fixed, progress, step.layout.iterations)
        self.profiler: Profiler | None = None
        self._peers = Peers(step) if step.layout.processes > 1 else None
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._running = 0
        """The thread that is in the middle of a call, if one is."""
        self._inputs = [step.index[names.input_stream(i)] for i in range(step.inputs)]
        self._outputs = [step.index[names.output_stream(i)] for i in range(len(step.outputs))]
        self._streams = self._inputs + self._outputs
        self._geometries: dict[int, _Geometry] = {}
        copies = {name: names.committed(name) for name in step.index}
        self._committed = {name: copy for name, copy in copies.items() if copy in step.index}
        self.write(names.SEED, torch.tensor(secrets.randbits(31)))

    @property
    def frame(self) -> Frame:
        return self._runner.frame

    @property
    def chooser(self) -> Chooser:
        return self._runner.chooser

    @property
    def backend(self) -> str:
        """The backend in use: "native" or "replay"."""
        return self.chooser.backend

    def prepare(self) -> None:
        """Compile now whatever the first run would wait for, unless a GPU is yet to be leased."""
        self._runner.prepare()

    def move_to(self, device: torch.device) -> None:
        """Keep the state on `device` and run there. Every session starts on the CPU."""
        if device != self._runner.frame.device:
            with self._lock:
                self._runner.move_to(device)
                if self.profiler is not None:
                    self.profiler.follow(self.frame, self.chooser)

    def profile_into(self, folder: Path | None) -> None:
        """Keep a profile of the session in `folder`, if there is one."""
        if folder is not None:
            self.profiler = Profiler(folder, subject_of(self.step), self.frame, self.chooser)
            weakref.finalize(self, self.profiler.write)

    def close(self) -> None:
        """Stop any compilation that is going on in the background, and finish any profile."""
        self._runner.close()
        if self.profiler is not None:
            self.profiler.write()

    def run(
        self,
        inputs: Sequence[Tensor],
        iterations: int | None = None,
        into: Mapping[int, Tensor] | None = None,
        on_progress: Callable[[], None] | None = None,
    ) -> list[Tensor]:
        """Run one call's iterations, or just the first `iterations` of them.

        Each input is contiguous and holds its micro-batches in order, replica fastest. Each output
        is a fresh tensor of the shape (micro-batches kept, replicas, *its own shape), unless
        `into` has a tensor for its number. That must be contiguous, of the same size, and apart
        from every other in memory. A call that fails may leave it partly written.
        `on_progress` is called between updates: after each one, or each 50 ms of native code.
        """
        self.check_process()
        frame, step = self._runner.frame, self.step
        count = min(iterations or step.layout.iterations, step.layout.iterations)
        with self._lock:
            if self._running:
                raise AbeleError(
                    "The model is in the middle of a call, so a signal handler or a host function "
                    "cannot call it again. Set a flag there, and act on it when the call returns."
                )
            entries, exits = self._geometries.get(count) or self._geometry(count)
            for (index, size), tensor in zip(entries, inputs, strict=True):
                self._check_stream(index, size, tensor)
                frame.feed(index, tensor)
            outputs, unfinished = [_UNFINISHED] * len(exits), []
            for number, (index, shape, stream, is_whole) in enumerate(exits):
                if into and number in into and is_whole and frame.is_host:
                    target = outputs[number] = into[number]
                    self._check_stream(index, prod(shape), target)
                    frame.bind(index, target.zero_() if stream.summed else target)
                else:
                    frame.open(index, shape, stream.summed)
                    unfinished.append(number)
            recording = torch.is_grad_enabled()
            try:
                self._running = threading.get_ident()
                if self._peers:
                    self._peers.before_call(self.stack)
                self._runner.run(count, on_progress, self.profiler)
                if self._peers:
                    self._peers.after_call(self.stack)
                for number in unfinished:
                    index, shape, stream, is_whole = exits[number]
                    stack = frame.take(index, shape)
                    if not is_whole:
                        stack = self._gathered(stack, stream)
                    if into and number in into:
                        stack = into[number].copy_(stack.view_as(into[number]))
                    outputs[number] = stack
            except BaseException:
                torch.set_grad_enabled(recording)  # A signal can cut `no_grad`'s exit short.
                self._roll_back()
                raise
            finally:
                self._running = 0
                frame.release(self._streams)
        return outputs

    def check_process(self) -> None:
        """Refuse to run in a forked child, which has none of its parent's threads or devices."""
        if os.getpid() != self._process:
            raise AbeleError(
                "A compiled model cannot run in a forked child of the process that compiled it. "
                "Start the child with the 'spawn' method, and wrap the model there."
            )

    def check_readable(self) -> None:
        """Keep a forked child from waiting for a call, or for threads, that only its parent has."""
        if os.getpid() == self._process:
            return
        torch.set_num_threads(1)  # OpenMP does not survive a fork, and a large copy would hang.
        if self._running not in (0, threading.get_ident()):
            raise AbeleError(
                "This forked child began while another thread was training the model, so its "
                "weights may be half updated. Read them in the parent, or fork between calls."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other threads and signal handlers out, so that several slots move as one."""
        self.check_readable()
        with self._lock, signals_deferred():
            yield

    def live(self, name: Name) -> Tensor:
        """The memory of the first replica's piece of a slot. Updates show in it until `move_to`."""
        return self._settled(name)[0]

    def stack(self, name: Name) -> Tensor:
        """The memory of this process's pieces of a slot, to be changed only through `write`."""
        index = self.step.index[name]
        slot, stack = self.step.program.slots[index], self._runner.frame.stacks[index]
        return stack.unsqueeze(0) if stack.shape == slot.shape else stack

    def holds(self, name: Name) -> bool:
        return name in self.step.index

    def read(self, name: Name) -> Tensor:
        """A copy of the stack in a slot of state."""
        self.check_readable()
        with self._lock:
            gathered = self._peers.everyones.get(name) if self._peers else None
            return (self._settled(name) if gathered is None else gathered).to("cpu", copy=True)

    def read_into(self, name: Name, target: Tensor) -> None:
        """Copy the first replica's piece of a slot into `target`."""
        with self._lock:
            target.copy_(self._settled(name)[0])

    def write(self, name: Name, value: Tensor) -> None:
        """Set a slot of state from one piece for all replicas, or from a whole stack."""
        with self._lock:
            if self._peers:
                value = self._peers.own_pieces(name, value.detach())
            self.stack(name).copy_(value.detach())
            if name in self._committed:
                self.stack(self._committed[name]).copy_(value.detach())
            self._runner.frame.version += 1

    @property
    def random_state(self) -> list[int]:
        """The seed, then the generators' counts. Setting it also makes runs reproducible."""
        return [int(self._settled(name)[0]) if self.holds(name) else 0 for name in _RANDOM]

    @random_state.setter
    def random_state(self, state: Sequence[int]) -> None:
        self.chooser.reproducible = True
        for name, number in zip(_RANDOM, [*state, 0, 0], strict=False):
            if self.holds(name):
                self.write(name, torch.tensor((number + 2**63) % 2**64 - 2**63))

    def _geometry(self, iterations: int) -> _Geometry:
        slots, layout = self.step.program.slots, self.step.layout
        entries = [
            (index, self.step.program.pieces(index, iterations) * prod(slots[index].shape))
            for index in self._inputs
        ]
        exits = []
        for index, stream in zip(self._outputs, self.step.outputs, strict=True):
            kept, micro_batches, replicas = stream.pieces
            shape = (min(kept, iterations) * micro_batches, replicas, *slots[index].shape)
            has_all = stream.keep is Keep.ALL and stream.period == 1
            is_whole = replicas == layout.replicas and (
                stream.keep is Keep.LAST
                or stream.summed
                or (has_all and micro_batches == layout.accumulation)
            )
            exits.append(_Exit(index, shape, stream, is_whole))
        return self._geometries.setdefault(iterations, (entries, exits))

    def _settled(self, name: Name) -> Tensor:
        """A slot as the last finished update left it, even for a reader that interrupts a call."""
        return self.stack(self._committed.get(name, name))

    def _check_stream(self, index: int, size: int, tensor: Tensor) -> None:
        """Native code would run past the end of a caller's tensor that is not as promised."""
        slot = self.step.program.slots[index]
        usable = tensor.is_cpu and tensor.is_contiguous() and not tensor.requires_grad
        if tensor.dtype != slot.dtype or tensor.numel() != size or not usable:
            raise AbeleError(
                f"{slot.name} must be a contiguous CPU tensor of {size} {slot.dtype} elements that "
                f"needs no gradient, but it has {tensor.numel()} of {tensor.dtype}."
            )

    def _roll_back(self) -> None:
        """Undo what the micro-batches of an unfinished update did to buffers and random state."""
        with signals_deferred():
            for name, committed in self._committed.items():
                self.stack(name).copy_(self.stack(committed))

    def _gathered(self, stack: Tensor, stream: Stream) -> Tensor:
        layout = self.step.layout
        if stream.keep is Keep.LAST or stream.summed:
            return stack.repeat_interleave(layout.replicas, 1)
        pieces = (len(stack) // stream.pieces[1], *stream.pieces[1:])
        whole = (pieces[0], layout.accumulation, layout.replicas)
        if pieces != whole or stream.keep is Keep.SUM:
            shape = stack.shape[2:]
            stack = stack.view(*pieces, *shape).expand(*whole, *shape).flatten(0, 1)
            stack = stack.sum(0, keepdim=True) if stream.keep is Keep.SUM else stack.contiguous()
        if stream.period > 1 and stream.keep is Keep.ALL:
            return stack[stream.period - 1 :: stream.period].contiguous()
        return stack


_UNFINISHED = torch.empty(0)
_RANDOM = (names.SEED, names.DRAWS, names.ROUNDINGS)
