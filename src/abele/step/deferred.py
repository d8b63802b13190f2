"""Carries out what `forward` has put off until the update, such as a moving average of weights."""

from collections.abc import Mapping, Sequence

from torch import Tensor, fx

from abele.capture import Traced
from abele.capture.context import Deferred
from abele.errors import CaptureError
from abele.rules.half import widened
from abele.step import names, optim, training
from abele.step.body import Body
from abele.step.names import Name


class DeferredWork:
    """Made once `forward` has run in `body`. `carry` says that the update has a body of its own."""

    def __init__(self, body: Body, variables: Mapping[str, Traced], carry: bool) -> None:
        self.changed: set[str] = set()
        """The variables that the work changes."""
        self._calls: list[tuple[Deferred, list[Name]]] = []
        self._values: dict[Name, Tensor] = {}
        by_root = {x.view_record.root: name for name, x in variables.items()}
        carried: dict[fx.Node, Name] = {}
        for call in body.deferred:
            slots = []
            for position, (x, then) in enumerate(zip(call.inputs, call.values, strict=True)):
                name = by_root.get(x.view_record.root)
                if name is not None and _is_whole(x, variables[name]):
                    slots.append(names.variable(name))
                    self.changed.update([name] if position in call.changes else [])
                elif position in call.changes:
                    raise CaptureError(
                        f"{call.label} runs once per update, so its input {position}, which it "
                        "changes, must be a whole parameter or buffer."
                    )
                else:
                    node = body.recorder.node(then)
                    slots.append(carried.setdefault(node, names.carried(len(carried))))
                    if carry:
                        body.write(slots[-1], then)
                    else:
                        self._values[slots[-1]] = then
            self._calls.append((call, slots))

    def run(
        self,
        body: Body,
        optimizer: optim.Optimizer,
        updated: Mapping[Name, Tensor],
        usable: Tensor | None,
    ) -> dict[Name, Tensor]:
        """Do it once the optimizer has `updated` slots, if `usable`. Returns the new slots."""
        new = dict(updated)
        for call, slots in self._calls:
            before = self._arguments(body, new, call, slots)
            arguments = [x.clone() for x in before]
            call.run(arguments)
            for position in call.changes:
                x, slot = arguments[position], slots[position]
                x = x if usable is None else x.where(usable, before[position])
                new[slot] = training.store(body, slot, x, optimizer)
        return new

    def _arguments(
        self, body: Body, new: Mapping[Name, Tensor], call: Deferred, slots: Sequence[Name]
    ) -> list[Tensor]:
        known = {**self._values, **new}
        return [
            widened(known[slot] if slot in known else body.read(slot, x.shape, x.dtype)).detach()
            for slot, x in zip(slots, call.inputs, strict=True)
        ]


def _is_whole(view: Tensor, variable: Tensor) -> bool:
    """Whether a view of a variable's memory is the same tensor."""
    return all(of(view) == of(variable) for of in (Tensor.size, Tensor.stride, Tensor.type))
