"""Warnings about what PyTorch would do with a module's tensors, and a compiled model does not."""

from collections.abc import Mapping

from abele.base import torch_private
from abele.step import Step
from poptorch._logging import logger
from poptorch._optimizer.reader import Reading
from poptorch._trace.variables import HostVariable


def warn_of_omissions(
    variables: Mapping[str, HostVariable], step: Step, reading: Reading | None
) -> None:
    """`reading` is that of the optimizer that `step` was compiled for, if it trains."""
    _warn_of_shared_memory(variables, {*step.trained, *step.changed})
    if reading is None:
        return
    if not step.trained:
        logger.warning(
            "The loss has no gradient for any parameter of the optimizer, so nothing is trained. "
            "Look for detach(), no_grad() or requires_grad=False on the way to it."
        )
    own = {id(host.tensor) for host in variables.values()}
    strangers = [x for group in reading.members for x in group if id(x) not in own]
    if shapes := [list(x.shape) for x in strangers if x.requires_grad]:
        logger.warning(
            "The optimizer has %d tensor(s) that are not parameters of the model, so they are not "
            "trained. The first has the shape %s. Keep layers in an nn.ModuleList rather than a "
            "list, and make the optimizer once the model is complete.",
            len(shapes),
            shapes[0],
        )
    hooked = [
        name for name in step.trained if torch_private.has_gradient_hooks(variables[name].tensor)
    ]
    if hooked:
        logger.warning(
            "The gradient hooks of these parameters are not run: %s. To make a hook part of the "
            "compiled model, call register_hook in forward.",
            ", ".join(hooked),
        )


def _warn_of_shared_memory(variables: Mapping[str, HostVariable], changing: set[str]) -> None:
    by_address: dict[int, list[str]] = {}
    for name, host in variables.items():
        if address := host.tensor.data_ptr():
            by_address.setdefault(address, []).append(name)
    for names in by_address.values():
        if len(names) > 1 and not changing.isdisjoint(names):
            logger.warning(
                "%s share memory, but each changes on its own in a compiled model. To tie them, "
                "assign the tensor itself, as in b.weight = a.weight.",
                " and ".join(names),
            )
