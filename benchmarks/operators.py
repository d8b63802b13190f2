"""Each operator that has a native rule against eager PyTorch, in the CPU time of one thread.

The operators are those that some expressions and their gradients call. All of them are segments of
one program, so the compiler runs once for each size. A view is timed with the copy that stores it.
"""

import argparse
import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from arena import describe_machine, print_table
from torch import Tensor
from torch.nn import functional as F

from abele.backends import native
from abele.backends.native.lowering.table import lowering_of, rule_names
from abele.backends.native.tasks import Fallback
from abele.base.torch_private import DispatchMode, schema
from abele.capture import trace
from abele.ir.frame import Frame
from abele.ir.graph import map_tensors, outputs, tensors_of, value
from abele.ir.program import Phase, Program
from abele.ir.slots import Place, Role, Slot
from abele.passes.segments import Planner

SIDES = {"small": 16, "large": 512}
Call = tuple[Any, Sequence[Any], dict[str, Any]]


def on_matrices(x: Tensor, y: Tensor, v: Tensor, rows: Tensor, places: Tensor) -> Iterator[Any]:
    """`x` and `y` are square, `v` and `rows` are like one row, and `places` is like `x`."""
    n = len(x)
    for dim in (0, 1):
        for name in ("sum", "nansum", "mean", "prod", "amax", "amin", "max", "min", "argmax"):
            yield getattr(x, name)(dim)
        for name in ("argmin", "var", "std", "logsumexp", "softmax", "log_softmax", "cumsum"):
            yield getattr(x, name)(dim)
        yield torch.var_mean(x, dim), torch.std_mean(x, dim), x.norm(dim=dim), x.count_nonzero(dim)
        yield (x > 0.5).any(dim), (x > 0).all(dim), x.detach().cumprod(dim), x.aminmax(dim=dim)
        yield x.sort(dim), x.topk(4, dim), x.flip(dim), x.roll(3, dim), torch.cat([x, y], dim)
        yield x.gather(dim, places), x.index_select(dim, rows), x.scatter(dim, places, y)
        yield x.index_add(dim, rows, y), x.index_copy(dim, rows, y), x.index_fill(dim, rows, 1)
        yield x.scatter_reduce(dim, places, y, "amax"), x.scatter(dim, places, 1)
        yield x.narrow(dim, 1, n - 2), x.select(dim, 1), torch.stack([x, y], dim), F.glu(x, dim)
        yield x.slice_scatter(y.narrow(dim, 0, n // 2), dim, step=2), x.select_scatter(v, dim, 1)
        yield x.unfold(dim, 4, 2), x.index_reduce(dim, rows, y, "mean").detach()
    yield x.sum(), x.mean(), x.max(), x.min(), x.trace(), (x > 0.5).any(), (x > 0).all()
    yield x @ y, x @ v, v @ v, v.addmm(x, y), v.addmv(x, v), x.addr(v, v)
    yield x[None] @ y[None], x[None].baddbmm(x[None], y[None]), x.double() @ y.double()
    yield x.t(), x.permute(1, 0), v.expand(n, n), x.repeat(2, 2), x.rot90(), x.triu(), x.tril()
    yield x.diagonal(), v.diag_embed(), x.diagonal_scatter(v), x.half(), x.view(torch.int32)
    yield (
        x[rows],
        x[rows, places],
        x.index_put((rows,), y, True),
        x.take(places),
        x.histc(n, 0, 1).detach(),
    )
    yield x.put(places, y), F.embedding(rows, x), x.masked_fill(y > 0.5, 0), x.where(y > 0.5, y)
    yield torch.searchsorted(x.sort().values, y), torch.bucketize(x, v.sort().values)
    yield (x > 0.5).nonzero_static(size=n), torch.full((n, n), 2.0)
    yield torch.repeat_interleave(torch.full((n,), n), output_size=n * n)
    yield torch.eye(n), torch.arange(n * n), torch.linalg.cross(x.view(-1, 4)[:, :3], y[:1, :3])
    yield F.nll_loss(x, rows), F.mse_loss(x, y), F.huber_loss(x, y), F.smooth_l1_loss(x, y)
    yield F.binary_cross_entropy(x, y), F.binary_cross_entropy_with_logits(x, y), F.logsigmoid(x)
    yield F.layer_norm(x, [n], v, v), torch._weight_norm(x, v[:, None]), F.prelu(x, v)
    yield F.grouped_mm(x, torch.stack([y, y]), offs=torch.tensor([n // 4, n], dtype=torch.int32))
    small = x.view(-1, 16, 16)
    factor = torch.linalg.cholesky(small @ small.mT + torch.eye(16))
    yield torch.linalg.solve_triangular(factor, small, upper=False)
    heads = x.view(1, -1, max(n // 4, 16), 16)
    yield F.scaled_dot_product_attention(heads, heads, heads)


def on_images(x: Tensor, v: Tensor) -> Iterator[Any]:
    """`x` is a batch of square images with a channel for each element of `v`."""
    side, statistics = x.shape[-1], (v.detach().clone(), v.detach().clone())
    yield F.conv2d(x, v.view(-1, 1, 1, 1).expand(-1, len(v), 3, 3).contiguous(), v, padding=1)
    yield F.batch_norm(x, None, None, v, v, True), F.group_norm(x, 2, v, v)
    yield F.batch_norm(x, *statistics, v, v), F.pad(x, [1] * 4)
    for rank, y in enumerate((x.flatten(2), x, x.view(len(x), -1, 4, side, side)), 1):
        yield F.pad(y, [1, 1] * rank, "reflect"), F.pad(y, [1, 1] * rank, "replicate")
        for mode in ("nearest", ("linear", "bilinear", "trilinear")[rank - 1]):
            yield F.interpolate(y, scale_factor=2, mode=mode)
        for kind in ("max", "avg") if rank > 1 else ():
            yield getattr(F, f"{kind}_pool{rank}d")(y, 3, 2, 1)
            yield getattr(F, f"adaptive_{kind}_pool{rank}d")(y, 2)
    yield F.interpolate(x, scale_factor=2, mode="bicubic"), F.interpolate(x, side + 3)
    yield F.adaptive_avg_pool2d(x, 3), F.unfold(x, 3, padding=1), F.pixel_shuffle(x, 2)
    yield F.channel_shuffle(x, 2), F.nll_loss(x, x.argmax(1))


class Noting(DispatchMode):
    """Keeps a call of each operator along each dimension: the first with `enough` elements."""

    def __init__(self, enough: int) -> None:
        super().__init__()
        self._enough, self._sizes = enough, dict[str, int]()
        self.calls: dict[str, Call] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if lowering_of(func):
            dims = [str(x) for x in args if not [*tensors_of(x)] and str(x).strip("[]") in "01"]
            name = " ".join([func.__name__, *dims[:1]])
            size = max((x.numel() for x in tensors_of((args, result))), default=0)
            if self._sizes.get(name, -1) < min(size, self._enough):
                self._sizes[name] = size
                self.calls[name] = func, *map_tensors(Tensor.detach, (args, kwargs or {}))
        return result


def call_pointwise(name: str, x: Tensor, y: Tensor) -> None:
    """Call the first form of an operator that takes nothing but tensors and numbers."""
    packet, _, chosen = name.partition(".")
    for overload in [chosen] if chosen else getattr(torch.ops.aten, packet).overloads():
        operator = getattr(getattr(torch.ops.aten, packet), overload)
        needed = [str(a.type) for a in schema(operator).arguments if not a.has_default_value()]
        if "Tensor" not in needed or schema(operator).is_mutable:
            continue
        for pair in (x, y), ((x * 9).int(), (y * 9).int() + 1):
            tensors = iter(pair * 2)
            with suppress(RuntimeError, KeyError):
                operator(*(next(tensors) if kind == "Tensor" else _GIVEN[kind] for kind in needed))
                return


_GIVEN = {"number": 0.5, "float": 0.5, "int": 1, "bool": False}


def calls_at(side: int) -> dict[str, Call]:
    torch.manual_seed(0)
    x, y, v = ((torch.rand(shape) * 0.8 + 0.1) for shape in ([side] * 2, [side] * 2, [side]))
    indices, channels = (torch.randint(side, [side] * n) for n in (1, 2)), min(side // 4, 64)
    image = x.view(-1, channels, *[min(side // 2, 32)] * 2)
    with Noting(side * side) as noting:
        x, y, v, image, gains = (z.clone().requires_grad_() for z in (x, y, v, image, v[:channels]))
        results = list(tensors_of([*on_matrices(x, y, v, *indices), *on_images(image, gains)]))
        for result in filter(lambda result: result.requires_grad, results):
            with suppress(NotImplementedError, RuntimeError):  # Some have no gradient.
                result.backward(torch.rand_like(result), retain_graph=True)
        for name in sorted(rule_names("aten")):
            if not any(seen.startswith(name.partition(".")[0] + ".") for seen in noting.calls):
                call_pointwise(name, x.detach(), y.detach())
    return noting.calls


def with_tensors(call: Call, *tensors: Tensor) -> Any:
    args, kwargs = map_tensors(partial(next, iter(tensors)), call[1:])
    return call[0](*args, **kwargs)


def built(calls: Sequence[Call]) -> tuple[native.NativeExecutable, list[bool]]:
    """A program with a segment for each call, and whether native code runs all of each."""
    planner, contents = Planner(), {}

    def slot(like: Tensor, role: Role) -> int:
        return planner.add(Slot("", tuple(like.shape), like.dtype, role))

    for call in calls:
        tensors = list(tensors_of(call[1:]))
        graph = trace(partial(with_tensors, call), *tensors)
        reads = {slot(x, Role.INPUT): x for x in tensors}
        writes = {slot(x, Role.OUTPUT): x for x in map(value, outputs(graph))}
        contents |= reads | {n: torch.zeros(x.shape, dtype=x.dtype) for n, x in writes.items()}
        planner.steps(graph, list(reads), list(writes))
    phase = Phase(tuple(range(len(calls))))
    program = Program(tuple(planner.slots), tuple(planner.segments), (phase,))
    frame, source = Frame(program.slots), native.generate(program)
    for index, tensor in (contents | planner.constants).items():
        frame.bind(index, tensor)
    steps = (source.steps[span.begin : span.end] for span in source.spans)
    covered = [not any(isinstance(step.task, Fallback) for step in own) for own in steps]
    return native.NativeExecutable(source, native.build(source), frame), covered


def eagerly(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The results, each in contiguous memory of its own."""
    result = operator(*args, **kwargs)
    if operator.is_view or operator is torch.ops.aten._unsafe_view.default:
        return result.clone(memory_format=torch.contiguous_format)
    return result.contiguous() if isinstance(result, Tensor) else result


def microseconds(function: Callable[[], Any], repeats: int) -> float:
    best = float("inf")
    for _ in range(6):
        start = time.thread_time()
        for _ in range(repeats):
            function()
        best = min(best, time.thread_time() - start)
    return best / repeats * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--sizes", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(describe_machine())
    for size in options.sizes:
        everything = calls_at(SIDES[size])
        calls = {
            name: map_tensors(Tensor.contiguous, call)
            for name, call in everything.items()
            if re.match(options.pattern, name)
        }
        executable, covered = built(list(calls.values()))
        times, repeats = [], 50 if size == "small" else 1
        for index, (name, call) in enumerate(calls.items()):
            runs = partial(eagerly, *call), partial(executable.run_segment, index, Place(0, 0, 0))
            eager, ours = (microseconds(run, repeats) for run in runs)
            times += [(eager / ours, name, eager, ours)] * covered[index]
        rows = [[name, f"{a:,.1f}", f"{b:,.1f}", f"{x:.2f}x"] for x, name, a, b in sorted(times)]
        print_table(f"Microseconds, {size}", [["Operator", "Eager", "Abele", "Speed-up"], *rows])
        print(f"Geometric mean: {geometric_mean(row[0] for row in times):.2f}x")
        reached = {name.partition(".")[0] for name in everything}
        missed = {name.partition(".")[0] for name in rule_names("aten")} - reached
        print(f"Not reached: {', '.join(sorted(missed))}")


if __name__ == "__main__":
    main()
