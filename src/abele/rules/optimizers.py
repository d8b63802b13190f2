"""Records the operators on lists of tensors that torch.optim uses as ones on single tensors."""

from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from abele.base.torch_private import Operator, operator_name, schema
from abele.ir.graph import Rules, rule_table
from abele.rules.half import widened

aten = torch.ops.aten

Tensors = Sequence[Tensor]
Scalar = Tensor | float

_PREFIX = "_foreach_"
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max"}


def _norm(x: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Any:
    return torch.linalg.vector_norm(x, order, dtype=dtype)


def _sum_of_powers(x: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    x = x if dtype is None else x.to(dtype)
    terms = widened(x).abs() ** order if order else x != 0
    return terms.sum().to(x.dtype.to_real())


def _with_value(operator: Any) -> Callable[..., Any]:
    """`addcmul` or `addcdiv`, with a factor that may be a tensor."""

    def single(x: Tensor, first: Tensor, second: Tensor, value: Scalar = 1) -> Any:
        if not isinstance(value, Tensor):
            return operator(x, first, second, value=value)
        dtype = torch.promote_types(x.dtype, torch.promote_types(first.dtype, second.dtype))
        first = widened(first.to(dtype))
        return operator(x, first * value.to(first.dtype), second).to(dtype)

    return single


def _single(name: str) -> Callable[..., Any]:
    stem = name.removesuffix("_")
    if stem in ("norm", "powsum"):
        return _norm if stem == "norm" else _sum_of_powers
    operator: Callable[..., Any] = getattr(aten, name.replace(stem, _RENAMED.get(stem, stem)))
    return _with_value(operator) if stem in ("addcmul", "addcdiv") else operator


def _each(operator: Operator) -> Callable[..., Any]:
    def rule(*args: Any, **kwargs: Any) -> Any:
        single = _single(operator_name(operator).removeprefix(_PREFIX))
        if len(args) == 4 and isinstance(args[3], Tensor):
            args = (*args[:3], args[3].unbind())
        lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
        if len(lengths) != 1 or 0 in lengths:
            raise RuntimeError(
                f"The lists given to {operator_name(operator)} must have one length of at least "
                f"1, but their lengths are {sorted(lengths)}."
            )
        columns = (arg if isinstance(arg, list | tuple) else repeat(arg) for arg in args)
        results = [single(*row, **kwargs) for row in zip(*columns, strict=False)]
        return results if schema(operator).returns else None

    return rule


def _list_operators() -> Iterator[Operator]:
    """All but the forms with `out`, which capture turns into the others."""
    for name in {*dir(torch), f"{_PREFIX}copy", f"{_PREFIX}zero"}:
        if name.startswith(_PREFIX) and (packet := getattr(aten, name, None)):
            yield from (getattr(packet, x) for x in packet.overloads() if not x.endswith("out"))


FOREACH: Rules = {operator: _each(operator) for operator in _list_operators()}
_rule = rule_table(FOREACH)


class _Update:
    """One parameter's part of a fused step. Halves are computed in float32."""

    def __init__(
        self,
        weight: Tensor,
        grad: Tensor,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        self._skipped = None if found_inf is None else found_inf.reshape(()) == 1
        self.weight, self.grad = widened(weight), widened(grad)
        if grad_scale is not None:
            self.grad = self.grad / self.factor(grad_scale)
            self.put(grad, self.grad)
        if maximize:
            self.grad = -self.grad

    def factor(self, number: Scalar) -> Scalar:
        """A number that was computed in float64, in the type of the update."""
        return number.reshape(()).to(self.weight.dtype) if isinstance(number, Tensor) else number

    def decayed_grad(self, weight_decay: float) -> Tensor:
        return self.grad + self.weight * weight_decay if weight_decay else self.grad

    def put(self, target: Tensor, new: Tensor) -> None:
        target.copy_(new if self._skipped is None else torch.where(self._skipped, target, new))


def _exact(number: Scalar) -> Scalar:
    return number.double() if isinstance(number, Tensor) else number


def _adam(decoupled: bool) -> Callable[..., None]:
    def rule(
        weights: Tensors,
        grads: Tensors,
        means: Tensors,
        squares: Tensors,
        peaks: Tensors,
        steps: Tensors,
        *,
        lr: Scalar,
        beta1: float,
        beta2: float,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        **options: Any,
    ) -> None:
        lr = _exact(lr)
        for i, weight in enumerate(weights):
            update, step = _Update(weight, grads[i], **options), steps[i].double()
            grad, start = update.decayed_grad(0 if decoupled else weight_decay), update.weight
            if decoupled and weight_decay:
                start = start * update.factor(1 - lr * weight_decay)
            mean = widened(means[i]).lerp(grad, 1 - beta1)
            square = widened(squares[i]) * beta2 + (1 - beta2) * grad * grad
            update.put(means[i], mean)
            update.put(squares[i], square)
            if amsgrad:
                square = widened(peaks[i]).maximum(square)
                update.put(peaks[i], square)
            root = square.sqrt() / update.factor((1 - beta2**step).sqrt()) + eps
            update.put(weight, start - update.factor(lr / (1 - beta1**step)) * mean / root)

    return rule


_rule(aten._fused_adam_.default, aten._fused_adam_.tensor_lr)(_adam(decoupled=False))
_rule(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr)(_adam(decoupled=True))


@_rule(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr)
def _sgd(
    weights: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Scalar,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **options: Any,
) -> None:
    for i, weight in enumerate(weights):
        update = _Update(weight, grads[i], **options)
        grad = velocity = update.decayed_grad(weight_decay)
        if momentum:
            if not is_first_step:
                velocity = widened(velocities[i]) * momentum + grad * (1 - dampening)
            update.put(velocities[i], velocity)
            grad = grad + velocity * momentum if nesterov else velocity
        update.put(weight, update.weight - grad * update.factor(lr))


@_rule(aten._fused_adagrad_.default, aten._fused_adagrad_.tensor_lr)
def _adagrad(
    weights: Tensors,
    grads: Tensors,
    sums: Tensors,
    steps: Tensors,
    *,
    lr: Scalar,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    **options: Any,
) -> None:
    for i, weight in enumerate(weights):
        update = _Update(weight, grads[i], **options)
        grad = update.decayed_grad(weight_decay)
        rate = update.factor(_exact(lr) / (1 + (steps[i].double() - 1) * lr_decay))
        total = widened(sums[i]) + grad * grad
        update.put(sums[i], total)
        update.put(weight, update.weight - rate * grad / (total.sqrt() + eps))
