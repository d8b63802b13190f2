"""Warns, once for each kind, of changes on the host that a compiled executor will not see.

Most changes last, so it is enough to look for them now and then, which keeps a short call short.
"""

from time import perf_counter
from typing import ClassVar

import torch
from torch import nn

from abele.base import torch_private
from poptorch._executor.executable import Executable
from poptorch._executor.host import Wrapping
from poptorch._logging import logger
from poptorch._optimizer.link import OptimizerLink
from poptorch._trace.attributes import read_by_forward

_FIRST_CALLS = 16
"""Each of these looks for everything."""
_PAUSE = 200
"""Later, the time between two looks, as a multiple of the time that one takes."""

_FOLLOWING = " An inferenceModel made after the trainingModel of the same module follows it."
_STILL_TRAINS = (
    "A training executor updates the weights at every call, even after eval() or under no_grad(). "
    "To evaluate, use poptorch.inferenceModel(model)."
)
_KEEPS_MODE = (
    "train() and eval() do not change a compiled executor. Wrap the module once for each mode."
)


class HostChanges:
    """Compares the user's `module` and optimizer with what `executable` was last given."""

    _trainers: ClassVar[int] = 0
    """How many trainers have been compiled in the process."""

    def __init__(self, module: nn.Module, executable: Executable, link: OptimizerLink | None):
        self._module, self._executable, self._link = module, executable, link
        self.mode_asked: nn.Module | None = None
        """The module, if its `train` or `eval` was reached through the executor since a call."""
        self._mode = executable.modes.training[""]
        self.copies_by_hand = False
        """Whether the user chooses when an inference executor gets weights, as for a target."""
        self._calls = self._comparisons = 0
        self._due = 0.0
        self._said: set[str] = set()
        self._had_gradients = torch.is_grad_enabled()
        layers = dict(module.named_modules())
        self._children = [
            (f"{path}.{key}".lstrip("."), table, key, child)
            for path, layer in layers.items()
            for table in [torch_private.own_modules(layer)]
            for key, child in table.items()
        ]
        self._numbers = [
            (layer, key, number)
            for layer in (layers.values() if link else ())
            for key, number in vars(layer).items()
            if isinstance(number, float) and key in read_by_forward(type(layer))
        ]
        hosts, changed = executable.variables, executable.session.step.changed
        self._weights = [
            name
            for name in executable.used
            if name not in changed or (link and not hosts[name].is_statistic)
        ]
        HostChanges._trainers += link is not None
        self._flags_since, self._flags = HostChanges._trainers, self._gradient_flags()

    def look(self, wrapping: Wrapping | None) -> None:
        """Look, for a call. `wrapping` is that of the trainer that the executor is or follows."""
        self._calls += 1
        link = self._link
        if self.mode_asked is not None or (link and not torch.is_grad_enabled()):
            self._check_mode()
        if (
            self._calls <= _FIRST_CALLS
            or perf_counter() >= self._due
            or (link and link.rates != [group["lr"] for group in link.optimizer.param_groups])
        ):
            start = perf_counter()
            self._check_module()
            if link:
                link.warn_of_changes(has_trained=self._calls > 1)
            self._check_weights(wrapping)
            self._due = (end := perf_counter()) + _PAUSE * (end - start)
        elif link and self._executable.host_weights.exposed:  # Training will erase the evidence.
            self._check_weights(wrapping)

    def _check_mode(self) -> None:
        asked, self.mode_asked = self.mode_asked, None
        evaluating = not self._module.training or self._had_gradients
        if self._link and evaluating and not torch.is_grad_enabled():
            self._warn(_STILL_TRAINS)
        elif asked is not None and asked.training != self._mode:
            self._warn(_STILL_TRAINS if self._link and self._mode else _KEEPS_MODE)

    def _check_module(self) -> None:
        for name, table, key, child in self._children:
            if key not in table or table[key] is not child:
                self._warn(
                    "The layer %s was replaced or removed, but the executor runs the one that it "
                    "was compiled with. Call destroy() to compile again.",
                    name,
                )
        for layer, key, number in self._numbers:
            now = vars(layer).get(key)
            if now is not number and isinstance(now, int | float) and now != number:
                self._warn(
                    "%s is now %s, but the executor keeps the %s that it was compiled with. Make "
                    "it a buffer or an input, or use abele.compile.",
                    f"{type(layer).__name__}.{key}",
                    now,
                    number,
                )
        if self._link and (flags := self._gradient_flags()) != self._flags:
            # Trainers that share a module are each compiled with their own part of it unfrozen.
            if self._flags_since == HostChanges._trainers:
                self._check_freezing(flags)
            self._flags = flags
        self._flags_since = HostChanges._trainers

    def _gradient_flags(self) -> dict[str, bool]:
        hosts = self._executable.variables
        with torch_private.without_function_modes():
            return {
                name: tensor.requires_grad
                for name in self._executable.optimized
                if (tensor := hosts[name].find()) is not None
            }

    def _check_freezing(self, flags: dict[str, bool]) -> None:
        executable = self._executable
        for name, wanted in flags.items():
            trained = name in executable.session.step.trained
            if wanted not in (trained, self._flags.get(name)) and name in executable.used:
                self._warn(
                    "%s was frozen or unfrozen, but the executor trains the parameters that it "
                    "was compiled to. Call destroy() to compile again.",
                    name,
                )

    def _check_weights(self, wrapping: Wrapping | None) -> None:
        if not self._weights or (self.copies_by_hand and wrapping is None):
            return
        own = self._executable.host_weights
        # A change through `.data` shows only in the values, which take as long to read as a call.
        self._comparisons += own.exposed
        thorough = own.exposed and self._comparisons.bit_count() == 1
        followed = wrapping.host_weights if wrapping else None
        if (found := own.difference(self._weights, thorough, followed)) is None:
            return
        self._weights = []
        name, in_training = found
        cause = "trained by another executor" if in_training else "changed in the module"
        self._warn(
            "%s was %s, but this executor has its own copy, which is now out of date. Call its "
            "copyWeightsToDevice() after each change, or use abele.compile, which keeps no copy.%s",
            name,
            cause,
            "" if self._link or wrapping else _FOLLOWING,
        )

    def _warn(self, message: str, *details: object) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message, *details)
