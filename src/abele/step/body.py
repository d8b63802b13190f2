"""Captures one phase of a step as a graph over named slots."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, fx

from abele.base import settings
from abele.capture import Recorder, Traced
from abele.capture.context import Context, Deferred, within
from abele.capture.generator import Generator
from abele.ir.graph import inputs, value
from abele.ir.layout import Layout
from abele.passes.recompute import recompute
from abele.passes.simplify import simplify
from abele.rules.bags import BAGS
from abele.rules.bfloat16 import BFLOAT16
from abele.rules.guards import GUARDS
from abele.rules.half import HALF
from abele.rules.optimizers import FOREACH
from abele.rules.random import RANDOM
from abele.step import names
from abele.step.names import Kind, Name


class Body:
    """Code run under `recording` reads slots as tensors; those that it changes are written back."""

    def __init__(self, layout: Layout, defers: bool = False) -> None:
        self.recorder = Recorder(FOREACH, RANDOM, BAGS, GUARDS, BFLOAT16, HALF)
        self.layout = layout
        self.reads: dict[Name, Traced] = {}
        self.writes: dict[Name, fx.Node] = {}
        self.graph = self.recorder.tape.graph
        self.deferred: list[Deferred] = []
        """The work that was put off until the update, if the body `defers`."""
        self._defers = defers
        self._generators: dict[Name, Generator] = {}

    @contextmanager
    def recording(self) -> Iterator["Body"]:
        replica = self.read(names.REPLICA, (), torch.int64)
        generator = self.generator(names.DRAWS, replica)
        context = Context(self.layout, replica, generator, self.deferred if self._defers else None)
        with self.recorder.recording(), within(context), torch.no_grad():
            yield self
            self._finish()

    def read(self, name: Name, shape: Sequence[int], dtype: torch.dtype) -> Traced:
        if name not in self.reads:
            self.reads[name] = self.recorder.input(shape, dtype)
        return self.reads[name]

    def write(self, name: Name, tensor: Tensor) -> None:
        self.writes[name] = self.recorder.node(tensor)

    def generator(self, counter: Name, stream: Tensor) -> Generator:
        """A generator whose count, kept in the slot `counter`, grows each time that it is used."""
        if counter not in self._generators:
            seed, count = (self.read(name, (), torch.int64) for name in (names.SEED, counter))
            self._generators[counter] = Generator(seed, count, stream)
        return self._generators[counter]

    def slots(self) -> dict[Name, Tensor]:
        """The shape and dtype of every slot that the body names."""
        placeholders = dict(zip(self.reads, inputs(self.graph), strict=True))
        return {name: value(node) for name, node in (placeholders | self.writes).items()}

    def _finish(self) -> None:
        for counter, generator in self._generators.items():
            if generator.draws:
                self.write(counter, self.reads[counter] + 1)
        for name, tensor in self.reads.items():
            if name.kind is Kind.VARIABLE and tensor.changed and name not in self.writes:
                self.write(name, tensor)
        with self.recorder.paused():
            self.graph.output(tuple(self.writes.values()))
            self.graph = recompute(simplify(self.graph))
        if settings.debugging(settings.GRAPHS):
            settings.debug(settings.GRAPHS, self.graph)
