"""Loss functions and their gradients."""

from collections.abc import Callable
from typing import Any

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.expressions import Expr, call, cast, where
from abele.backends.native.lowering.activations import log_sigmoid
from abele.backends.native.lowering.gathers import check, gather
from abele.backends.native.lowering.pointwise import clamp, log, sign
from abele.backends.native.lowering.reductions import finish, mean
from abele.backends.native.lowering.shapes import positions
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.values import Value, replaced

NONE, MEAN, SUM = range(3)


def _labels(
    builder: Builder, x: Value, target: Value, weight: Value | None, ignored: int
) -> tuple[int, Value, Value, Value]:
    """The dimension of classes, and each sample's label, whether it counts, and its weight."""
    dim = min(1, x.rank - 1)
    labels = builder.convert(builder.share(target), torch.int64).reshape(replaced(x.shape, dim, 1))
    counted = builder.map(lambda label: label.ne(ignored), labels)
    weights = builder.widen(builder.full((), 1, x.dtype))
    if weight is not None:
        line = weight.reshape(replaced([1] * x.rank, dim, weight.size))
        weights = gather(builder, line.expand(x.shape), dim, labels)
    return dim, labels, counted, builder.map(lambda on, w: where(on, w, 0), counted, weights)


@lowers("nll_loss_forward", "nll_loss2d_forward")
def _nll(
    builder: Builder, x: Value, target: Value, weight: Any, reduction: int, ignored: int
) -> Any:
    dim, labels, counted, weights = _labels(builder, x, target, weight, ignored)
    picked = gather(builder, x, dim, labels)
    losses = builder.map(lambda on, x, w: where(on, -x * w, 0), counted, picked, weights)
    if reduction == NONE and x.rank > 1:
        return finish(builder, losses, 0), builder.full((), 0, x.dtype)
    loss, total = (builder.reduce("add", terms, range(x.rank)) for terms in (losses, weights))
    if reduction == MEAN:
        loss = builder.map(lambda loss, total: loss / total, loss, total)
    return finish(builder, loss, 0), finish(builder, total, 1)


@lowers("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(
    builder: Builder,
    grad: Value,
    x: Value,
    target: Value,
    weight: Any,
    reduction: int,
    ignored: int,
    total: Value,
) -> Value:
    dim, labels, counted, weights = _labels(builder, x, target, weight, ignored)
    if reduction == MEAN:
        grad = builder.map(lambda grad, total: grad / total, grad, total)
    grad = grad.reshape(labels.shape if grad.size > 1 else ())
    slopes = builder.map(lambda on, grad, w: where(on, -grad * w, 0), counted, grad, weights)

    def element(label: Expr, place: Expr, slope: Expr) -> Expr:
        return where(cast(label, torch.int32).eq(place), slope, 0)

    return builder.map(element, labels, positions(x.shape, dim), slopes, dtype=x.dtype)


def _reduced(
    builder: Builder, term: Callable[..., Expr], reduction: int, *operands: Value
) -> Value:
    require(len({operand.dtype for operand in operands}) == 1)
    losses = builder.map(term, *operands)
    if reduction != NONE:
        dims = range(losses.rank)
        losses = (
            mean(builder, losses, dims)
            if reduction == MEAN
            else builder.reduce("add", losses, dims)
        )
    return finish(builder, losses)


def _by_difference(name: str, loss: Callable[..., Expr], slope: Callable[..., Expr]) -> None:
    """Enter a loss that is a function of input minus target, and of at most one setting."""

    @lowers(name)
    def forward(
        builder: Builder, x: Value, y: Value, reduction: int = MEAN, *setting: float
    ) -> Value:
        return _reduced(builder, lambda x, y: loss(x - y, *setting), reduction, x, y)

    @lowers(f"{name}_backward")
    def backward(
        builder: Builder, grad: Value, x: Value, y: Value, reduction: int, *setting: float
    ) -> Value:
        scale = 1 / x.size if reduction == MEAN else 1
        return builder.map(
            lambda grad, x, y: slope(x - y, *setting) * scale * grad,
            grad,
            x,
            y,
            dtype=builder.result.dtype,
        )


def _huber(error: Expr, delta: float = 1.0) -> Expr:
    size = call("abs", error)
    return where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def _smooth_l1(error: Expr, beta: float = 1.0) -> Expr:
    return _huber(error, beta) / beta if beta else call("abs", error)


_by_difference("mse_loss", lambda error: error * error, lambda error: 2 * error)
_by_difference("huber_loss", _huber, lambda error, delta: clamp(error, -delta, delta))
_by_difference(
    "smooth_l1_loss",
    _smooth_l1,
    lambda error, beta: clamp(error / beta, -1, 1) if beta else sign(error),
)


@lowers("binary_cross_entropy_with_logits")
def _logistic(
    builder: Builder,
    x: Value,
    y: Value,
    weight: Any = None,
    positive: Any = None,
    reduction: int = MEAN,
) -> Value:
    def term(x: Expr, y: Expr, weight: Expr, positive: Expr) -> Expr:
        return ((1 - y) * x - log_sigmoid(x) * ((positive - 1) * y + 1)) * weight

    one = builder.full((), 1, x.dtype)
    return _reduced(builder, term, reduction, x, y, weight or one, positive or one)


@lowers("binary_cross_entropy")
def _binary(
    builder: Builder, x: Value, y: Value, weight: Any = None, reduction: int = MEAN
) -> Value:
    def term(x: Expr, y: Expr, weight: Expr) -> Expr:
        return ((y - 1) * clamp(call("log1p", -x), -100) - y * clamp(log(x), -100)) * weight

    require(x.shape == y.shape)
    for name, chances in ("input", x), ("target", y):
        ok = builder.map(lambda p: (p >= 0) & (p <= 1), builder.share(chances))
        check(builder, ok, f"all elements of {name} should be between 0 and 1")
    return _reduced(builder, term, reduction, x, y, weight or builder.full((), 1, x.dtype))


@lowers("binary_cross_entropy_backward")
def _binary_backward(
    builder: Builder, grad: Value, x: Value, y: Value, weight: Any = None, reduction: int = MEAN
) -> Value:
    def slope(grad: Expr, x: Expr, y: Expr, weight: Expr) -> Expr:
        least = cast(cast(1e-12, torch.float32), x.dtype)
        return grad * (x - y) / clamp((1 - x) * x, least) * weight / count

    require(x.shape == y.shape)
    count = x.size if reduction == MEAN else 1
    return builder.map(slope, grad, x, y, weight or builder.full((), 1, x.dtype), dtype=x.dtype)
