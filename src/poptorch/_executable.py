"""A module compiled for one set of arguments: what `PoplarExecutor` holds once it has compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from abele.errors import AbeleError
from abele.runtime.session import Session
from abele.step import Model, capture_step
from poptorch._arguments import Arguments, Template
from poptorch._batching import Batching, layout_of
from poptorch._errors import Error
from poptorch._host import Mirror
from poptorch._optimizer_reader import Reading
from poptorch._tracing import Tracer
from poptorch._variables import find_homes
from poptorch.options import Options


@contextmanager
def translated_errors() -> Iterator[None]:
    """Raise the engine's errors as `poptorch.Error`, with their tracebacks."""
    try:
        yield
    except AbeleError as error:
        raise Error(str(error)).with_traceback(error.__traceback__) from None


class Executable:
    """Captures `module`. `reading` is its optimizer, or None for inference."""

    def __init__(
        self, module: nn.Module, template: Template, options: Options, reading: Reading | None
    ):
        self.template = template
        self.homes = find_homes(module)
        self.compiled_reading = reading
        self._started = False
        self._batching = Batching(options)
        examples = template.tensors(Arguments(template.args, template.kwargs))
        inputs = list(map(self._batching.micro_batch, template.names, examples))
        variables = {name: home.describe() for name, home in self.homes.items()}
        optimizer = reading and reading.for_engine(
            self.homes, options.Precision.stochastic_rounding
        )
        tracer = Tracer(module, self.homes, template, options, training=reading is not None)
        step = capture_step(Model(tracer, variables, inputs), layout_of(options), optimizer)
        self.devices = tracer.devices
        self._results = tracer.results
        self.session = Session(step, options.show_compilation_progress_bar)
        if options.exists("random_seed"):
            self.session.random_state = [options.random_seed]
        if reading is not None:
            self.set_optimizer(reading)
        self.mirror = Mirror(self.homes, self.session)

    def set_optimizer(self, reading: Reading) -> None:
        assert self.compiled_reading is not None
        reading.check_replaces(self.compiled_reading)
        self.session.set_hypers(reading.hypers, reading.loss_scale)

    def start_optimizer(self) -> None:
        """Give the moments their first values, which can depend on the weights, just once."""
        if not self._started:
            self.session.reset_moments()
            self._started = True

    def run(self, arguments: Arguments) -> Any:
        tensors = self.template.tensors(arguments)
        streams = [self._batching.stream(tensor) for tensor in tensors]
        if self.compiled_reading is not None:
            self.mirror.mark_stale()
        stacks = self.session.run(streams)
        for number, output in self._results.changed_inputs.items():
            self._batching.write_back(tensors[number], stacks[output])
        return self._results.build(stacks)
