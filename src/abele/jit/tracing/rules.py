"""Rules for what depends on this call's values: random draws, and sizes that data decides.

Draws are torch's own, from its own generators and in eager's order, so they give eager's bits.
Those that need only a shape are made before the program runs, and are inputs of it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from abele.base import torch_private
from abele.capture import current
from abele.capture.shapes import Geometry, geometry
from abele.ir.graph import Opaque, Rules, map_tensors, rule_table, tensors_of
from abele.jit import twister
from abele.jit.tracing import memory
from abele.jit.tracing.recorder import StepRecorder

aten = torch.ops.aten

VALUE_RULES: Rules = {}
_rule = rule_table(VALUE_RULES)


def recorder() -> StepRecorder:
    return cast(StepRecorder, current())


class _Sampler(Opaque):
    """A draw that the program makes in its turn."""

    effect = True

    def __init__(self, name: str, draw: Callable[..., Tensor]) -> None:
        super().__init__(name)
        self.draw = draw

    def __call__(self, *tensors: Tensor) -> Tensor:
        return self.draw(*tensors)


def _note(options: dict[str, Any]) -> None:
    generator = options.get("generator") or torch.default_generator
    own, key = recorder(), torch_private.generator_id(generator)
    if key not in own.generators:
        with own.paused():
            own.generators[key] = generator, generator.get_state()


def _drawn(draw: Callable[[], Tensor], options: dict[str, Any]) -> Tensor:
    own = recorder()
    _note(options)
    with own.paused():
        values = draw()
    if own.draws_late:
        drawn: Tensor = own.call(_Sampler("draw", draw), (), values)
        return drawn
    placeholder, traced = own.given(values)
    own.draws.append((placeholder, draw))
    return traced


def _filling(
    fill: Callable[..., Tensor], like: Geometry, args: Any, options: dict[str, Any]
) -> Callable[[], Tensor]:
    blank = partial(torch_private.empty_strided, *like)
    if args or any(option is not None for option in options.values()):
        return lambda: fill(blank(), *args, **options)
    return lambda: fill(blank())


def _fill_rule(operator: Any) -> Callable[..., Any]:
    def rule(x: Tensor, *args: Any, **options: Any) -> Tensor:
        with recorder().paused():
            like = geometry(x)
        fill = twister.fast(operator)
        if operator is aten.bernoulli_.float:
            like = like._replace(dtype=torch.bool)
        draw = _filling(fill, like, args, options)
        return x.copy_(_drawn(draw if memory.is_dense(x) else lambda: draw().contiguous(), options))

    return rule


def _factory_rule(operator: Any) -> Callable[..., Any]:
    def rule(*args: Any, **options: Any) -> Any:
        if options.get("out") is not None or next(tensors_of(args[1:]), None) is not None:
            return NotImplemented
        make = torch_private.fast_callable(operator)
        if not isinstance(args[0], Tensor):
            return _drawn(partial(make, *args, **options), options)
        with recorder().paused():
            like = geometry(torch.empty_like(recorder().traced(args[0]).view_record.layout))
        return _drawn(_filling(make, like, args[1:], options), options)

    return rule


def _fresh_rule(operator: Any, fill: Callable[..., Tensor]) -> Callable[..., Any]:
    """For a factory that torch defines as `fill` of an empty tensor, which is quicker to call."""
    general = _factory_rule(operator)

    def rule(first: Any, **options: Any) -> Any:
        layout = {key: x for key, x in options.items() if key != "generator"}
        if options.get("pin_memory") or torch.device(options.get("device") or "cpu").type != "cpu":
            return general(first, **options)
        x = (torch.empty_like if isinstance(first, Tensor) else torch.empty)(first, **layout)
        return fill(x, generator=options.get("generator"))

    return rule


def _sampler_rule(operator: Any) -> Callable[..., Any]:
    """For a draw that depends on the values of its arguments."""

    def rule(*args: Any, **options: Any) -> Any:
        own, name = recorder(), torch_private.operator_name(operator)
        generators = [item for item in args if isinstance(item, torch.Generator)]
        _note({"generator": generators[0]} if generators else options)
        holes = map_tensors(lambda _: ..., args)

        def draw(*tensors: Tensor) -> Any:
            given = iter(tensors)
            return operator(*(next(given) if item is ... else item for item in holes), **options)

        tensors = list(tensors_of(args))
        values = list(map(own.evaluate, tensors))
        with own.paused():
            like = draw(*values)
        own.draws_late = True
        return own.call(_Sampler(name, draw), tensors, like)

    return rule


def _overloads(names: str) -> list[Any]:
    packets = [getattr(aten, name) for name in names.split()]
    found = [(name, getattr(packet, name)) for packet in packets for name in packet.overloads()]
    return [operator for name, operator in found if "out" not in name]


for _operator in _overloads("normal_ uniform_ random_ exponential_ cauchy_ log_normal_ geometric_"):
    VALUE_RULES[_operator] = _fill_rule(_operator)
for _operator in _overloads("randint randperm randint_like"):
    VALUE_RULES[_operator] = _factory_rule(_operator)
for _operator in _overloads("rand rand_like"):
    VALUE_RULES[_operator] = _fresh_rule(_operator, Tensor.uniform_)
for _operator in _overloads("randn randn_like"):
    VALUE_RULES[_operator] = _fresh_rule(_operator, Tensor.normal_)
for _operator in _overloads("poisson _standard_gamma _sample_dirichlet binomial"):
    VALUE_RULES[_operator] = _sampler_rule(_operator)
VALUE_RULES[aten.bernoulli_.float] = _fill_rule(aten.bernoulli_.float)
VALUE_RULES[aten.normal.float_float] = _factory_rule(aten.normal.float_float)


@_rule(aten.bernoulli.p)
def _bernoulli_like(x: Tensor, chance: float, **options: Any) -> Tensor:
    return x.new_empty(x.shape).bernoulli_(chance, **options)


@_rule(aten.bernoulli.default)
def _bernoulli(chance: Tensor, **options: Any) -> Tensor:
    return _bernoulli_in_place(chance.new_empty(chance.shape), chance, **options)


@_rule(aten.bernoulli_.Tensor)
def _bernoulli_in_place(x: Tensor, chance: Tensor, **options: Any) -> Tensor:
    recorder().assume((chance >= 0) & (chance <= 1), "a probability", branch=False)
    dtype = torch.promote_types(chance.dtype, torch.float32)
    return x.copy_(torch.empty_like(x, dtype=dtype).uniform_(**options) < chance)


@_rule(aten.native_dropout.default)
def _dropout(x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    kept = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), kept
    return x * kept.bernoulli_(1 - rate) * (1 / (1 - rate) if rate < 1 else 0.0), kept


@_rule(aten.normal.Tensor_Tensor, aten.normal.float_Tensor, aten.normal.Tensor_float)
def _normal(mean: Any, deviation: Any = 1.0, **options: Any) -> Tensor:
    if not isinstance(deviation, Tensor):
        noise: Tensor = mean.new_empty(mean.shape).normal_(0, deviation, **options)
        return noise + mean
    recorder().assume(deviation >= 0, "a standard deviation", branch=False)
    like = mean if isinstance(mean, Tensor) else deviation
    noise = like.new_empty((mean + deviation).shape).normal_(**options)
    return (noise * deviation + mean).to(like.dtype)


@_rule(aten.multinomial.default)
def _multinomial(weights: Tensor, count: int, replacement: bool = False, **options: Any) -> Any:
    usual = weights.dim() in (1, 2) and weights.is_floating_point()
    if not usual or not 0 < count <= weights.shape[-1] or (replacement and count > 1):
        return _sampler_rule(aten.multinomial.default)(weights, count, replacement, **options)
    usable = ((weights >= 0) & (weights < torch.inf)).all(-1) & (weights.sum(-1) != 0)
    recorder().assume(usable, "a probability", branch=False)
    race = weights / torch.empty_like(weights).exponential_(**options)
    return race.argmax(-1, keepdim=True) if count == 1 else race.topk(count).indices


@_rule(aten.nonzero.default)
def _nonzero(x: Tensor) -> Any:
    own = recorder()
    if own.constant_value(x) is not None:
        return NotImplemented
    node = own.node(x)
    while node.target is aten.reshape.default:  # A backward pass asks about the same mask again.
        node = node.all_input_nodes[0]
    if (size := own.counts.get(node)) is None:
        count = (x != 0).sum()
        values = own.evaluate(count)
        with own.paused():
            size = own.counts[node] = int(values)
        own.assume(count == size, "the number of elements that a mask picks")
    return aten.nonzero_static(x, size=size, fill_value=0)


@_rule(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Any:
    if mask.dtype != torch.bool:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero()[:, 0])


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8) and index.dim() > 0


def _without_masks(x: Tensor, indices: Any) -> list[Tensor | None] | None:
    """The same indices as positions, or None if a mask is of the wrong shape or there is none."""
    result: list[Tensor | None] = []
    for index in indices:
        if not _is_mask(index):
            result.append(index)
        elif index.shape == x.shape[len(result) : len(result) + index.dim()]:
            result += index.nonzero().unbind(1)
        else:
            return None
    return result if any(map(_is_mask, indices)) else None


@_rule(aten.index.Tensor)
def _index(x: Tensor, indices: Any) -> Any:
    positions = _without_masks(x, indices)
    return NotImplemented if positions is None else aten.index.Tensor(x, positions)


@_rule(aten.index_put.default, aten._index_put_impl.default)
def _index_put(x: Tensor, indices: Any, new: Tensor, add: bool = False, *_: Any) -> Any:
    if new.numel() == 1 and sum(index is not None for index in indices) == 1:
        return NotImplemented  # The engine's rule needs no count for this.
    positions = _without_masks(x, indices)
    return NotImplemented if positions is None else aten.index_put.default(x, positions, new, add)


@_rule(aten.bincount.default)
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if not x.numel() or recorder().constant_value(x) is not None:
        return NotImplemented
    length = int((x.max().long() + 1).clamp(min=minlength))
    return aten.bincount.default(x, weights, length)


@_rule(aten._unique2.default)
def _unique(x: Tensor, _: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    if not x.numel():
        return NotImplemented
    ordered, order = x.flatten().sort()
    is_first = torch.cat([x.new_ones(1, dtype=torch.bool), ordered[1:] != ordered[:-1]])
    starts, nothing = is_first.nonzero()[:, 0], order.new_empty(0)
    places = torch.empty_like(order).scatter(0, order, is_first.cumsum(0) - 1).view(x.shape)
    sizes = torch.cat([starts[1:], starts.new_full((1,), x.numel())]) - starts
    return ordered[starts], places if inverse else nothing, sizes if counts else nothing


@_rule(aten.equal.default)
def _equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


@_rule(aten.allclose.default)
def _allclose(*args: Any) -> bool:
    return bool(torch.isclose(*args).all())
