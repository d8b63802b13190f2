"""Operations on graphs and point clouds: B-spline kernels, sampling and nearest neighbours."""

import itertools
import math

import torch
from torch import Tensor

from abele.ops import define, guard
from abele.rules.half import at_least_float


def spline_basis(
    pseudo: Tensor, kernel_size: Tensor, is_open_spline: Tensor, degree: int
) -> tuple[Tensor, Tensor]:
    """For each edge's coordinates, the B-splines that are not zero there, and their indices."""
    # The first dimension varies fastest.
    corners = [each[::-1] for each in itertools.product(range(degree + 1), repeat=pseudo.shape[1])]
    knots, kernel_size = torch.tensor(corners).to(pseudo.device), kernel_size.long()
    place = at_least_float(pseudo).unsqueeze(1) * (kernel_size - degree * is_open_spline.long())
    strides = kernel_size.cumprod(0) // kernel_size
    index = ((place.long() + knots) % kernel_size * strides).sum(-1)
    # The uniform B-spline as a sum of truncated powers, taken from its nearer end.
    distance = place - place.floor() + degree - knots
    distance = torch.minimum(distance, degree + 1 - distance)
    powers = [
        (-1) ** k * math.comb(degree + 1, k) * (distance - k).clamp(min=0) ** degree
        for k in range(degree // 2 + 1)
    ]
    basis = sum(powers[1:], powers[0]) / math.factorial(degree)
    return basis.prod(-1).to(pseudo.dtype), index


def spline_weighting(x: Tensor, weight: Tensor, basis: Tensor, weight_index: Tensor) -> Tensor:
    """Each edge's features times the blend of weight matrices that `spline_basis` gave it."""
    chosen = weight.index_select(0, weight_index.long().flatten()).unflatten(0, weight_index.shape)
    return torch.einsum("es,ei,esio->eo", *map(at_least_float, (basis, x, chosen))).to(x.dtype)


@define(
    "farthest_points(Tensor points, Tensor first, int count) -> Tensor",
    lambda points, first, count: first.new_empty(count),
)
def farthest_points(points: Tensor, first: Tensor, count: int) -> Tensor:
    """The indices of `count` rows: `first`, then each time the farthest from those chosen."""
    points, chosen = at_least_float(points), [first]
    distance = points.new_full((len(points),), math.inf)
    while len(chosen) < count:
        distance = distance.minimum((points - points[chosen[-1]]).square().sum(1))
        chosen.append(distance.argmax())
    return torch.stack(chosen)[:count]


def nearest(x: Tensor, y: Tensor, x_batch: Tensor, y_batch: Tensor) -> Tensor:
    """For each row of `x`, the index of the closest row of `y` that has its batch number."""
    x, y = at_least_float(x.detach()), at_least_float(y.detach())
    distance = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist")
    together = x_batch.unsqueeze(1) == y_batch
    closest = distance.where(together, math.inf).argmin(1)
    return guard(closest, together.any(1), "A batch of x has no point in y to be nearest to.")


def neighbours(
    x: Tensor,
    y: Tensor,
    count: int,
    x_batch: Tensor,
    y_batch: Tensor,
    within: float = math.inf,
    cosine: bool = False,
    others_only: bool = False,
) -> Tensor:
    """For each row of `y`, the indices of the `count` closest rows of `x` in its batch, or -1.

    The closest comes first, and the lowest index among equals. With `others_only`, a row is not
    the neighbour of the row that has its index.
    """
    x, y = (points.detach() if points.is_floating_point() else points.float() for points in (x, y))
    x, y = at_least_float(x), at_least_float(y)
    if cosine:
        x, y = (torch.nn.functional.normalize(points, dim=1) for points in (x, y))
    distance = torch.cdist(y, x, compute_mode="donot_use_mm_for_euclid_dist")
    allowed = (y_batch.unsqueeze(1) == x_batch) & (distance < within)
    if others_only:
        allowed = allowed & ~torch.eye(len(y), len(x), dtype=torch.bool, device=x.device)
    closest = distance.where(allowed, math.inf).argsort(dim=1, stable=True)[:, :count]
    found = closest.where(allowed.gather(1, closest), -1)
    return torch.nn.functional.pad(found, (0, count - found.shape[1]), value=-1)


def interpolated(values: Tensor, x: Tensor, y: Tensor, found: Tensor) -> Tensor:
    """At each row of `y`, the mean of its `neighbours`' values by inverse squared distance."""
    offsets = at_least_float(x.detach()[found] - y.detach().unsqueeze(1))
    weights = (found >= 0) / offsets.square().sum(-1).clamp(min=1e-16)
    shares = (weights / weights.sum(1, keepdim=True)).to(values.dtype)
    return (values[found] * shares.unsqueeze(-1)).sum(1)
