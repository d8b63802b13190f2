"""Runs a module's `forward` once, to describe it to the engine."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from abele.capture import Traced, constant_value, current
from abele.ir.graph import ancestors
from abele.rules.exceptions import trapping
from abele.step import Forward, Input, Keep, Output, synthetic
from poptorch._device.batching import as_result, joined, keep_of, layout_of
from poptorch._errors import Error
from poptorch._structures import rebuild, tensors_in
from poptorch._trace.anchors import Anchors, input_name
from poptorch._trace.arguments import Template
from poptorch._trace.dialect import Dialect, held, returned
from poptorch._trace.eager_forms import stand_for
from poptorch._trace.holders import opened
from poptorch._trace.host_draws import HostDraws
from poptorch._trace.placement import Placement
from poptorch._trace.stand_ins import substituted
from poptorch._trace.variables import HostVariable
from poptorch.options import Options


@dataclasses.dataclass
class Results:
    """How to turn a call's output stacks into what `forward` returned."""

    structure: Any = None
    sources: list[int | Tensor] = dataclasses.field(default_factory=list)
    """For each tensor of the structure, the number of its output or its constant value."""
    changed_inputs: dict[int, int] = dataclasses.field(default_factory=dict)
    """For each input that is changed in place, the number of the output that holds the change."""

    def build(self, stacks: Sequence[Tensor]) -> Any:
        tensors = [
            joined(stacks[source]) if isinstance(source, int) else as_result(source.clone())
            for source in self.sources
        ]
        return tuple(tensors) if self._is_flat else rebuild(self.structure, iter(tensors))

    @cached_property
    def _is_flat(self) -> bool:
        structure = self.structure
        return type(structure) is tuple and all(isinstance(item, Tensor) for item in structure)


class Tracer:
    """The engine's `forward` for a module. Calling it fills in its public attributes.

    `module` is a shallow copy of `original`, to which its hooks may still refer.
    """

    def __init__(
        self,
        module: nn.Module,
        original: nn.Module,
        hosts: Mapping[str, HostVariable],
        template: Template,
        options: Options,
        anchors: Anchors,
        training: bool,
    ):
        self._module, self._hosts, self._template = module, hosts, template
        self._options, self._training = options, training
        self._original, self._anchors = original, anchors
        self._outputs: list[Output] = []
        self.results = Results()
        self.devices = 0
        self.used: list[str] = []
        """The variables that the results depend on."""
        self.half_loss = False

    def __call__(self, variables: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> Forward:
        recorder, hosts = current(), self._hosts
        recorder.origins.layers = {id(layer): name for name, layer in self._module.named_modules()}
        # In inference, a normalisation layer in training mode leaves its statistics alone.
        twins = {
            name: tensor.clone() if hosts[name].is_statistic and not self._training else tensor
            for name, tensor in variables.items()
        }
        pairs = [(host.tensor, twins[name]) for name, host in hosts.items()]
        draws = HostDraws(self._module)
        dialect = Dialect(pairs, self._options, self._training, draws)
        slots = {name: recorder.node(tensor) for name, tensor in variables.items()}
        self._name_variables(variables)
        data = set(map(recorder.node, inputs))
        examples = self._template.examples()
        inputs = [self._input(number, x, examples[number]) for number, x in enumerate(inputs)]
        inputs = [inputs[self._template.ties.get(number, number)] for number in range(len(inputs))]
        args, kwargs = self._template.filled(inputs)
        placement = Placement(self._options, self._training)
        with (
            substituted([self._module, self._original], hosts, twins, data),
            placement.recording(),
            self._anchors.naming_results(self._module),
            trapping(variables)
            if self._options.Precision.floating_point_exceptions
            else nullcontext(),
            dialect.applied(),
        ):
            result = self._module(*args, **kwargs)
        draws.warn()
        result = opened(result)
        self.devices = placement.check(tensors_in(result))
        dialect.check_overlapped("input", inputs)
        dialect.check_overlapped("output", tensors_in(result))
        self._check_buffers(variables)
        tensors = [dialect.twin(tensor) for tensor in tensors_in(result)]
        loss = dialect.losses.final(tensors, data) if self._training else None
        live = ancestors(list(map(recorder.node, tensors)))
        self.used = [name for name, node in slots.items() if node in live]
        self._collect(result, tensors, inputs)
        if loss is not None:
            self.half_loss = loss.dtype == torch.float16
            self._anchors.named("loss", loss)
        self._anchors.add_outputs(self._outputs)
        return Forward(self._outputs, loss)

    def _name_variables(self, variables: Mapping[str, Tensor]) -> None:
        for name, tensor in variables.items():
            self._anchors.named(name, tensor)
        self._anchors.name_optimizer()

    def _input(self, number: int, tensor: Tensor, example: Tensor) -> Tensor:
        if self._options.synthetic_data:
            # Noise would be out of range as an index, so integers are zero.
            like = Input(tuple(tensor.shape), tensor.dtype)
            made = synthetic(like, "normal") if tensor.is_floating_point() else tensor ^ tensor
            tensor = made.requires_grad_(tensor.requires_grad)
        if example.requires_grad and not tensor.requires_grad:
            with torch.enable_grad():  # The copy is not a leaf, so forward may change it in place.
                tensor = tensor.requires_grad_().clone()
        return self._anchors.named(input_name(number), stand_for(held(tensor), example))

    def _collect(self, result: Any, tensors: list[Tensor], inputs: Sequence[Tensor]) -> None:
        options, results = self._options, self.results
        keep = keep_of(options.output_mode, options.output_return_period, layout_of(options))
        for number, tensor in enumerate(tensors):
            tensor = returned(tensor.detach(), f"output {number}")
            constant = constant_value(tensor)
            results.sources.append(
                self._add(Output(tensor, *keep)) if constant is None else constant
            )
        results.structure = result
        for number, tensor in enumerate(inputs):
            if isinstance(tensor, Traced) and tensor.changed and not options.synthetic_data:
                results.changed_inputs[number] = self._add(Output(tensor.detach(), Keep.ALL))

    def _add(self, output: Output) -> int:
        self._outputs.append(output)
        return len(self._outputs) - 1

    def _check_buffers(self, variables: Mapping[str, Tensor]) -> None:
        options = self._options
        if options.replication_factor == options.input_group_size or not options.broadcast_buffers:
            return
        for name, tensor in variables.items():
            host = self._hosts[name]
            plain = not (host.is_parameter or host.is_statistic)
            if plain and isinstance(tensor, Traced) and tensor.changed:
                raise Error(
                    "PopTorch does not support broadcasting buffers. If your model is able to "
                    "tolerate buffers becoming out of sync between replicas, you can disable "
                    "buffer broadcasting using poptorch.Options.broadcastBuffers(False). "
                    f"The buffer that forward changes is {name}."
                )
