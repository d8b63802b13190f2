"""A module compiled for one set of arguments: what `PoplarExecutor` holds once it has compiled."""

import dataclasses
from collections.abc import Mapping
from contextlib import nullcontext
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor, nn

from abele.base.signals import signals_deferred
from abele.runtime.session import Session
from abele.step import Input, Model, capture_step, names
from poptorch._device import timing
from poptorch._device.batching import Batching, layout_of, pieces_of
from poptorch._device.caching import use_cache
from poptorch._device.random_state import RandomState
from poptorch._errors import Error
from poptorch._executor.host import HostWeights
from poptorch._optimizer.link import OptimizerLink
from poptorch._optimizer.omissions import warn_of_omissions
from poptorch._optimizer.state import OptimizerState
from poptorch._trace.anchors import Anchors, input_name
from poptorch._trace.arguments import Arguments, Template
from poptorch._trace.grouping import Grouping
from poptorch._trace.hooks import compile_hooks
from poptorch._trace.tracing import Tracer
from poptorch._trace.variables import Modes, find_variables
from poptorch.options import Options
from poptorch.profiling import report_folder

_UNGUARDED = nullcontext()


class Executable:
    """Captures `module`, a shallow copy of the user's `original`. Inference has no `link`."""

    def __init__(
        self,
        module: nn.Module,
        original: nn.Module,
        template: Template,
        options: Options,
        link: OptimizerLink | None,
        groupings: Mapping[str, Grouping | None],
    ):
        self.template, self.options, self._link = template, options, link
        self.attached = False
        self.variables = find_variables(module, groupings)
        self.modes = Modes.of(module)
        self.clock: tuple[int, int, int, int] | None = None
        """The fields of a `timing.Clock` for the latest call."""
        self._named_buffers = self._updatable_buffers()
        self._batching = Batching(options)
        reading = link.reading_to_compile() if link else None
        optimizer = reading.for_engine(self.variables, options) if reading else None
        self.anchors = Anchors(options, optimizer)
        described = {name: host.describe() for name, host in self.variables.items()}
        tracer = Tracer(
            module, original, self.variables, template, options, self.anchors, link is not None
        )
        with compile_hooks():
            model = Model(tracer, described, self._inputs())
            step = capture_step(model, layout_of(options), optimizer)
        warn_of_omissions(self.variables, step, reading)
        self.devices, self.used = tracer.devices, tracer.used
        self.optimized = reading.names_among(self.variables) if reading else []
        """The parameters that are in the optimizer, frozen or not."""
        self._results = tracer.results
        self.changes_inputs = bool(tracer.results.changed_inputs)
        self.session = Session(step, options.show_compilation_progress_bar)
        self.host_weights = HostWeights(self.variables, self.session)
        self.random = RandomState(self.session, getattr(options, "random_seed", None))
        self._optimizer = (
            OptimizerState(self.session, self.variables, self.optimized, tracer.half_loss)
            if link
            else None
        )

    def prepare(self) -> None:
        """Do the compiling that the first call would otherwise wait for."""
        self.session.profile_into(report_folder(self.options, training=self._link is not None))
        if self.options.cache_path is not None:
            use_cache(self.session, self.options.cache_path)
        self.session.prepare()

    def start(self) -> None:
        """Become the executor's executable, now that compilation has succeeded."""
        if self._link and self._optimizer:
            self._link.compiled(self._optimizer)

    def attach(self, device: torch.device) -> None:
        """Bring all state from the host to `device`."""
        self.session.move_to(device)
        self.host_weights.push()
        self.random.push()
        if self._link:
            self._link.attach()
        self.attached = True

    def detach(self) -> None:
        """Bring to the host what a later `attach` needs."""
        self.host_weights.refresh()
        self.random.words()
        if self._link:
            self._link.detach()
        self.session.move_to(torch.device("cpu"))
        self.attached = False

    def close(self) -> None:
        self.host_weights.refresh()
        if self._link:
            self._link.close()
        self.session.close()

    def take_loaded_state(self) -> None:
        """Put to use what the optimizer's `load_state_dict` has brought, if anything."""
        if self._link and self._link.has_loaded:
            self.host_weights.refresh()
            self._link.take_loaded()

    def ties_for(self, arguments: Arguments) -> dict[int, int]:
        """The `Template.ties` that a program needs for this call."""
        tensors = self.template.tensors(arguments)
        return self._batching.ties(self.template.names, tensors, self._results.changed_inputs)

    def run(self, arguments: Arguments) -> Any:
        start = perf_counter_ns()
        tensors = self.template.tensors(arguments)
        streams = list(map(self._batching.stream, tensors))
        self.take_loaded_state()
        self._mark_stale()
        handed = perf_counter_ns()
        try:
            # A signal handler may read the state part-way, and do so again later.
            stacks = self.session.run(streams, on_progress=self._mark_stale)
        finally:
            self._mark_stale()
        computed = perf_counter_ns()
        for number, output in self._results.changed_inputs.items():
            self._batching.write_back(tensors[number], stacks[output])
        if self.anchors:
            self.anchors.fill(stacks, self._settings() if self.anchors.needs_settings else {})
        result = self._results.build(stacks)
        self.clock = start, handed, computed, perf_counter_ns()
        return result

    def push_named_buffers(self) -> None:
        if not self._named_buffers:
            raise Error(
                "No buffers are updatable. List them with Options.updatableNamedBuffers(), or copy "
                "everything with copyWeightsToDevice()."
            )
        self.host_weights.push(self._named_buffers)

    def changed_variables(self) -> dict[str, Tensor]:
        """Every replica's value of what `forward` changes, which the module has no room for."""
        changed = self.session.step.changed if self.attached else ()
        return {name: self.session.read(names.variable(name)) for name in changed}

    def restore_variables(self, stacks: Mapping[str, Tensor]) -> None:
        """Undo a push's effect on `changed_variables`, if there are still as many replicas."""
        for name, now in self.changed_variables().items():
            if name in stacks and stacks[name].shape == now.shape:
                self.session.write(names.variable(name), stacks[name])

    def transfers(self) -> timing.Clock | None:
        """The clock of the latest call that moved data."""
        if self.clock is None or self.options.synthetic_data:
            return None
        return timing.Clock(*self.clock)

    def counters(self) -> timing.Counters:
        step, layout = self.session.step, self.session.step.layout
        micro_batches = layout.iterations * layout.accumulation * layout.replicas
        returned = [step.outputs[n] for n in self._results.sources if isinstance(n, int)]
        pieces = [pieces_of(stream.keep, stream.period, layout) for stream in returned]
        return timing.counters(self.transfers(), [micro_batches] * step.inputs, pieces)

    def _mark_stale(self) -> None:
        if self._link is None:
            self.random.moved = True
            return
        # A handler must not find the weights that it fetched earlier beside newer moments.
        with _UNGUARDED if self.host_weights.stale else signals_deferred():
            self.random.moved = True
            self._link.mark_stale()
            self.host_weights.mark_stale()

    def _inputs(self) -> list[Input]:
        template, inputs = self.template, []
        examples = template.examples()
        for number, (name, tensor) in enumerate(zip(template.names, examples, strict=True)):
            watched = tensor.is_floating_point() and self.anchors.wants_gradient(input_name(number))
            like = self._batching.micro_batch(name, tensor)
            inputs.append(dataclasses.replace(like, requires_grad=watched))
        return inputs

    def _updatable_buffers(self) -> list[str]:
        wanted = list(self.options._Popart.options.get("updatableNamedBuffers", ()))
        buffers = [name for name, host in self.variables.items() if not host.is_parameter]
        if unknown := [name for name in wanted if name not in buffers]:
            raise Error(
                f"updatableNamedBuffers lists {unknown}, but the model's buffers are {buffers}."
            )
        return wanted

    def _settings(self) -> Mapping[str, float]:
        return self._optimizer.settings(self._link.values) if self._link and self._optimizer else {}
