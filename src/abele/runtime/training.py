"""Sets and finds the state that a session has for training: hyper-parameters and moments."""

from collections.abc import Sequence

import torch

from abele.runtime.session import Session
from abele.step import names, optim
from abele.step.names import Name


def set_hypers(session: Session, hypers: Sequence[optim.Hyper], loss_scale: float = 1.0) -> None:
    """Give each group of weights its hyper-parameters."""
    values = {names.hyper(group): hyper.pack() for group, hyper in enumerate(hypers)}
    values[names.LOSS_SCALE] = torch.tensor(float(loss_scale))
    with session.held():
        _rescale_moments(session, float(values[names.LOSS_SCALE]))
        for name in filter(session.holds, values):
            session.write(name, values[name])


def moment_slots(session: Session, weight: str) -> dict[str, Name]:
    """The slot of each moment that the optimizer keeps for `weight`."""
    slots = {which: names.moment(weight, which) for which in optim.MOMENTS}
    return {which: slot for which, slot in slots.items() if session.holds(slot)}


def reset_moments(session: Session) -> None:
    """Start the optimizer afresh. The weights and hyper-parameters must have been set."""
    step, optimizer = session.step, session.step.optimizer
    if optimizer is None:
        return
    for weight in step.trained:
        hyper = optim.Values(*session.read(names.hyper(optimizer.groups.get(weight, 0)))[0])
        slot = names.variable(weight)
        stack = session.read(slot) if slot in step.grouped else session.stack(slot)
        for which, moment in optimizer.rules[weight].initial(stack, hyper).items():
            session.write(names.moment(weight, which), moment)


def _rescale_moments(session: Session, loss_scale: float) -> None:
    """Bring the moments that are stored times the loss scale into line with a new one."""
    for slot, power in session.step.scaled_moments:
        if old := float(session.stack(names.LOSS_SCALE)[0]):
            session.write(slot, session.read(slot).double() * (loss_scale / old) ** power)
