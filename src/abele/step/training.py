"""The parts of a training step that follow `forward`: gradients, accumulation and the update."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from abele.capture import checkpoint, scope
from abele.capture.generator import round_stochastically
from abele.errors import CaptureError
from abele.functional import collectives
from abele.ir.graph import stand_in
from abele.ir.layout import Layout
from abele.rules.half import HALVES, widened
from abele.step import names, optim, scaling
from abele.step.body import Body
from abele.step.model import Variable
from abele.step.names import Name


def differentiate(loss: Tensor, scale: Tensor, wanted: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradients of the scaled loss, with None for a tensor that it does not depend on."""
    if loss.numel() != 1:
        raise CaptureError(
            f"The loss must be a scalar tensor, but its shape is {list(loss.shape)}. "
            "Reduce it with a sum or a mean."
        )
    reachable = [tensor for tensor in wanted if tensor.requires_grad]
    if not (loss.requires_grad and reachable):
        return [None] * len(wanted)
    with torch.enable_grad():
        checkpoint()
        scaled = widened(loss) * scale
    grads = iter(torch.autograd.grad(scaled, reachable, allow_unused=True))
    return [next(grads) if tensor.requires_grad else None for tensor in wanted]


def accumulate(
    body: Body, name: str, grad: Tensor, optimizer: optim.Optimizer, layout: Layout
) -> Tensor:
    """Add `grad` to the weight's accumulator, and return what that then holds."""
    dtype = optimizer.accumulator_dtype or grad.dtype
    held = widened(body.read(names.accumulator(name), grad.shape, dtype))
    position, grad = body.read(names.POSITION, (), torch.float32), widened(grad).to(held.dtype)
    with scope("accumulate"):
        total = held + ((grad - held) / position if layout.mean and layout.running_mean else grad)
        total = torch.where(position == 1, grad, total).to(dtype)
    body.write(names.accumulator(name), total)
    return total


def reduce_over_replicas(
    grads: Mapping[str, Tensor], variables: Mapping[str, Variable]
) -> dict[str, Tensor]:
    """Sum each gradient over the replicas that share its weight, in one cut for each grouping."""
    reduced: dict[str, Tensor] = {}
    for groups in dict.fromkeys(variables[name].groups for name in grads):
        members = [name for name in grads if variables[name].groups == groups]
        sums = collectives.reduce_each([widened(grads[name]) for name in members], "sum", groups)
        reduced |= zip(members, sums, strict=True)
    return {name: reduced[name] for name in grads}


def reduce_over_processes(grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Sum the gradients that each process has accumulated over its own replicas."""
    sums = collectives.sum_accumulators([widened(grad) for grad in grads.values()])
    return dict(zip(grads, sums, strict=True))


def update(
    body: Body,
    optimizer: optim.Optimizer,
    variables: Mapping[str, Variable],
    grads: Mapping[str, Tensor],
    divisor: int,
    usable: Tensor | None = None,
) -> dict[Name, Tensor]:
    """Apply `grads`, less the loss scale and `divisor`, if `usable`. Returns the new slots."""
    with scope("update"):
        scale = scaling.loss_scale(body, optimizer) * divisor
        hypers: dict[int, optim.Values] = {}
        operands = {}
        for name, grad in grads.items():
            group = optimizer.groups.get(name, 0)
            if group not in hypers:
                packed = body.read(names.hyper(group), (len(optim.Values._fields),), torch.float32)
                hypers[group] = optim.Values(*packed)
            variable, hyper = variables[name], hypers[group]
            weight = widened(body.read(names.variable(name), variable.shape, variable.dtype))
            moments = {
                which: body.read(names.moment(name, which), like.shape, like.dtype).to(weight.dtype)
                for which, like in _moments_like(body, optimizer.rules[name], variable).items()
            }
            moments = _rescaled(body, optimizer.rules[name], moments, -1)
            grad = grad.to(weight.dtype) * (hyper.sign / scale)
            operands[name] = optim.Operands(weight, grad, moments, hyper, scale)
        new = {}
        for name, (weight, moments) in optim.update_all(optimizer, operands).items():
            new[names.variable(name)] = weight
            moments = _rescaled(body, optimizer.rules[name], moments, 1)
            new |= {names.moment(name, which): moment for which, moment in moments.items()}
        if usable is not None:
            new = {slot: x.where(usable, widened(body.reads[slot])) for slot, x in new.items()}
        return {slot: store(body, slot, x, optimizer) for slot, x in new.items()}


def _rescaled(body: Body, rule: optim.Rule, moments: optim.Moments, sign: int) -> optim.Moments:
    """The moments with the loss scale put in for storing (`sign` 1), or taken out again (-1)."""
    powers, scale = optim.scale_powers(rule), scaling.base_scale(body)
    return moments | {which: moments[which] * scale ** (sign * n) for which, n in powers.items()}


def _moments_like(body: Body, rule: optim.Rule, variable: Variable) -> optim.Moments:
    """Stand-ins for the moments, found from those of a weight with one element."""
    with body.recorder.paused():
        hyper = optim.Values(*optim.Hyper(lr=0).pack())
        moments = rule.initial(torch.zeros(1, dtype=variable.dtype), hyper)
    return {
        which: stand_in(variable.shape if moment.dim() else (), moment.dtype)
        for which, moment in moments.items()
    }


def store(body: Body, slot: Name, x: Tensor, optimizer: optim.Optimizer) -> Tensor:
    """Round `x` to the dtype of a slot that has been read, and write it there."""
    dtype = body.reads[slot].dtype
    if optimizer.stochastic_rounding and dtype in HALVES:
        # Every replica must round alike, so the stream is not a replica's own.
        generator = body.generator(names.ROUNDINGS, torch.tensor(-1))
        x = round_stochastically(x, dtype, generator.uniform(x.shape))
    stored = x.to(dtype)
    body.write(slot, stored)
    return stored
