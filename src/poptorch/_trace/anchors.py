"""The named tensors of a model, and the ones among them that `anchorTensor` asks to see."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abele.base import torch_private
from abele.capture import Traced, active, current
from abele.step import Gradient, Keep, Layout, Output, Scaling, Source, Updated
from abele.step import optim as engine
from abele.step.tensor_ids import GRADIENT, moment_id
from poptorch._device.batching import as_result, joined, keep_of, layout_of, pieces_of
from poptorch._errors import Error
from poptorch._optimizer_names import SPECIFIC, settings_of
from poptorch._structures import rebuild, tensors_in
from poptorch._trace.dialect import returned
from poptorch.options import Options


def input_name(number: int) -> str:
    return f"input/{number}" if number else "input"


class _Anchor(NamedTuple):
    long_name: str
    keep: Keep
    period: int


class Anchors:
    """Collects names while `forward` runs, then holds the anchored values of the latest call."""

    def __init__(self, options: Options, optimizer: engine.Optimizer | None):
        self._layout: Layout = layout_of(options)
        self._optimizer = optimizer
        own = options.output_mode, options.output_return_period
        self._wanted = {
            short: _Anchor(long, *keep_of(*(own if mode is None else (mode, period)), self._layout))
            for short, (long, mode, period) in options.anchored_tensors.items()
        }
        self._long_names = {anchor.long_name for anchor in self._wanted.values()}
        self._sources: dict[str, Source | None] = {}
        """By long name. None stands for an optimizer's setting, which the host knows."""
        self._outputs: dict[str, int] = {}
        self._names: list[str] = []
        self._owners: dict[str, str] = {}
        """The weight that each of the optimizer's names is about."""
        self.values: dict[str, Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def wants_gradient(self, name: str) -> bool:
        return self._optimizer is not None and GRADIENT + name in self._long_names

    def named(self, name: str, tensor: Tensor) -> Tensor:
        """Name `tensor` as it is now. Returns it, or a copy that the model is free to change."""
        self._sources[name] = tensor
        if tensor.requires_grad and self._optimizer is not None:
            self._sources[GRADIENT + name] = Gradient(tensor)
        return tensor.clone() if {name, GRADIENT + name} & self._long_names else tensor

    def name_optimizer(self) -> None:
        if self._optimizer is None:
            return
        self._sources["finalLossScale"] = Scaling.SCALE
        for weight, rule in self._optimizer.rules.items():
            with current().paused():
                moments = engine.moments_of(rule)
            own: dict[str, Source | None] = {f"UpdatedVar___{weight}": Updated(weight)}
            own |= {moment_id(rule, which, weight): Updated(weight, which) for which in moments}
            own |= {setting.name + SPECIFIC + weight: None for setting in settings_of(rule)}
            self._sources |= own
            self._owners |= dict.fromkeys(own, weight)

    def names(self, trained: Sequence[str]) -> list[str]:
        """The long names, less the optimizer's for weights that the loss does not depend on."""
        kept = {None, *trained}
        return [name for name in self._names if self._owners.get(name) in kept]

    @contextmanager
    def naming_results(self, module: nn.Module) -> Iterator[None]:
        """Name what each layer returns by its path and class, as in `encoder/0/Linear:0`."""
        recorder = current()
        paths = {id(layer): path for path, layer in module.named_modules() if path}
        repeats: Counter[str] = Counter()

        def name_one(stem: str, tensor: Tensor) -> Tensor:
            if not isinstance(tensor, Traced):
                return tensor
            repeats[stem] += 1
            return self.named(f"{stem}/{repeats[stem] - 1}" if repeats[stem] > 1 else stem, tensor)

        def hook(layer: nn.Module, _: Any, result: Any) -> Any:
            # A value inside a loop or a branch does not exist once for each micro-batch.
            if active() is not recorder or id(layer) not in paths or len(recorder.tape.levels) > 1:
                return None
            stem = f"{paths[id(layer)].replace('.', '/')}/{type(layer).__name__}"
            with torch_private.without_function_modes():
                old = tensors_in(result)
                new = [name_one(f"{stem}:{number}", tensor) for number, tensor in enumerate(old)]
            changed = any(first is not second for first, second in zip(old, new, strict=True))
            return rebuild(result, iter(new)) if changed else None

        with nn.modules.module.register_module_forward_hook(hook):
            yield

    def add_outputs(self, outputs: list[Output]) -> None:
        """Ask the engine for the anchored tensors, once everything has been named."""
        self._names = list(self._sources)
        for short, (name, keep, period) in self._wanted.items():
            if name not in self._sources:
                near = difflib.get_close_matches(name, self._names)
                hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
                raise Error(
                    f"The anchor {short!r} names {name!r}, which is not a tensor of this model."
                    f"{hint} Compile without the anchor, and call getTensorNames() for a list."
                )
            source = self._sources[name]
            if isinstance(source, Tensor):
                source = returned(source.detach(), f"the anchor {short!r}")
            if source is not None:
                self._outputs[short] = len(outputs)
                outputs.append(Output(source, keep, period))
        self._sources = {}

    @property
    def needs_settings(self) -> bool:
        return len(self._outputs) < len(self._wanted)

    def fill(self, stacks: Sequence[Tensor], settings: Mapping[str, float]) -> None:
        """Keep the values of a call."""
        for short, (name, keep, period) in self._wanted.items():
            if short in self._outputs:
                self.values[short] = joined(stacks[self._outputs[short]])
            elif name in settings:
                layout = self._layout
                times = layout.iterations * layout.accumulation if keep is Keep.SUM else 1
                value = torch.full((pieces_of(keep, period, layout),), settings[name] * times)
                self.values[short] = as_result(value.squeeze(0))
