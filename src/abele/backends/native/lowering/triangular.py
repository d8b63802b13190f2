"""Small triangular systems and Cholesky factors, as multivariate distributions use them."""

from math import prod
from typing import Any

import torch

from abele.backends.native.builder import Builder
from abele.backends.native.lowering.calls import reading, writing
from abele.backends.native.lowering.gathers import check
from abele.backends.native.lowering.table import lowers, require
from abele.backends.native.tasks import Call
from abele.backends.native.values import Value

_LARGEST = 32
"""The side of a matrix beyond which PyTorch's LAPACK is worth leaving native code for."""


def _is_covered(a: Value) -> bool:
    return a.dtype in (torch.float32, torch.float64) and a.shape[-1] <= _LARGEST


def _reversed(x: Value, dim: int) -> Value:
    return x.narrow(dim, x.shape[dim] - 1, x.shape[dim], -1)


@lowers("linalg_solve_triangular.default")
def _solve(
    builder: Builder,
    a: Value,
    b: Value,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
) -> Value:
    require(_is_covered(a) and a.dtype == b.dtype)
    shape = builder.result.shape
    a, b = a.expand([*shape[:-2], *a.shape[-2:]]), b.expand(shape)
    if not left:
        a, b, upper = a.transpose(), b.transpose(), not upper
    if upper:
        a, b = _reversed(_reversed(a, -1), -2), _reversed(b, -2)
    x = builder.empty(b.shape, b.dtype)
    system = [prod(shape[:-2]), *b.shape[-2:], unitriangular]
    arguments = [system, reading(builder.dense(a)), reading(builder.dense(b)), writing(x)]
    builder.add(Call("solve_lower", arguments, 8 * x.size * a.shape[-1]))
    x = _reversed(x, -2) if upper else x
    return x if left else x.transpose()


@lowers("linalg_cholesky_ex.default")
def _cholesky(
    builder: Builder, a: Value, *, upper: bool = False, check_errors: bool = False
) -> tuple[Value, Value]:
    require(_is_covered(a) and not check_errors)
    factor, failures = builder.empty(a.shape, a.dtype), builder.empty(a.shape[:-2], torch.int32)
    source, size = reading(builder.dense(a.transpose() if upper else a)), a.shape[-1]
    arguments = [failures.size, size, source, writing(factor), writing(failures)]
    builder.add(Call("cholesky", arguments, 8 * a.size * size))
    return factor.transpose() if upper else factor, failures


@lowers("_linalg_check_errors")
def _check_errors(builder: Builder, failures: Value, name: str, **_: Any) -> None:
    require(name == "linalg.cholesky")
    message = f"{name}: The factorization failed because the input is not positive-definite."
    check(builder, builder.map(lambda failure: failure.eq(0), failures), message)
