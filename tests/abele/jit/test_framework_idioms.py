"""Python that training frameworks use. Each is followed when it changes, or else refused."""

import contextlib
import contextvars
import inspect
import json
import operator
import weakref
from types import MappingProxyType, SimpleNamespace
from typing import Literal, Protocol, runtime_checkable

import numpy as np
import pytest
import torch
from twins import Twins

import abele
from abele.jit.tracing import purity

X = torch.linspace(-1, 2, 4)


def follows(step, *changes):
    """Before and after each change, `step` gives eager's result, and soon runs compiled."""
    fast = abele.compile(step, strict=True)
    for change in (lambda: None), *changes:
        change()
        before = abele.explain(fast).compiled_calls
        for _ in range(3):
            torch.testing.assert_close(fast(X), step(X))
        assert abele.explain(fast).compiled_calls > before, abele.explain(fast)


def is_refused(step, match):
    fast = abele.compile(step, strict=True)
    with pytest.raises(abele.CaptureError, match=match):
        for _ in range(3):
            fast(X)


def test_a_context_variable_is_read_at_each_call():
    scale, listed = contextvars.ContextVar("scale"), [1]
    shift = contextvars.ContextVar("shift", default=listed)
    follows(
        lambda x: x * scale.get(2.0) + shift.get()[0],
        lambda: scale.set(3.0),
        lambda: scale.set(4.0),
        lambda: shift.get().insert(0, 5),
        lambda: shift.set([X]),
    )


def test_a_context_variable_may_be_set_and_reset_and_replaced():
    variable = contextvars.ContextVar("first", default=1)
    holder = SimpleNamespace(read=contextvars.ContextVar("second", default=5))

    def step(x):
        token = variable.set(x * 2)
        inside = x + holder.read.get()
        variable.reset(token)
        return inside * variable.get()

    follows(step, lambda: setattr(holder, "read", variable), lambda: variable.set(3))


@pytest.mark.parametrize(
    ("use", "match"),
    [
        (lambda v: v.set(v.get() + 1), "is left set"),
        (lambda v: v.set(2).old_value, "old value"),
        (lambda v: (v.set(2), print(v.get())), "Output is made"),
        (lambda v: contextvars.copy_context()[v], "cannot be followed"),
        (lambda v: contextvars.copy_context().run(v.get), "another context"),
        (lambda v: v.reset((v.set(2), v.set(3))[0]), "earlier value"),
    ],
)
def test_other_uses_of_a_context_variable_are_refused_and_undone(use, match):
    variable = contextvars.ContextVar("variable")
    variable.set(0)
    fast = abele.compile(lambda x: (use(variable), x + 1)[1], strict=True)
    fast(X)
    before = variable.get()
    with pytest.raises(abele.CaptureError, match=match):
        fast(X)
    assert variable.get() == before


class Holder:
    def __init__(self, scale):
        self.scale = scale

    def apply(self, x):
        return x * self.scale


def test_a_weak_proxy_is_read_through():
    first, second = Holder(2), Holder(X)
    world = SimpleNamespace(proxy=weakref.proxy(first))
    follows(
        lambda x: world.proxy.apply(x) + world.proxy.scale,
        lambda: setattr(first, "scale", 3),
        lambda: setattr(world, "proxy", weakref.proxy(second)),
    )
    is_refused(lambda x: setattr(world.proxy, "scale", x), "cannot be followed")


@pytest.mark.filterwarnings("ignore::abele.errors.EagerWarning")
def test_a_dead_weak_proxy_raises_eagers_error():
    holder = Holder(2)
    proxy = weakref.proxy(holder)
    fast = abele.compile(lambda x: x * proxy.scale)
    for _ in range(3):
        fast(X)
    assert abele.explain(fast).compiled_calls == 1
    del holder
    with pytest.raises(ReferenceError):
        fast(X)


def test_a_call_through_a_property():
    class Forwarding:
        target = torch.sin
        __call__ = property(lambda self: self.target)

    function = Forwarding()
    follows(lambda x: function(x), lambda: setattr(function, "target", torch.cos))


def test_json_is_parsed_again_when_its_text_changes():
    world = SimpleNamespace(text='{"scale": [2]}')
    follows(
        lambda x: x * json.loads(world.text)["scale"].pop(),
        lambda: setattr(world, "text", '{"scale": [3]}'),
    )


def test_a_functions_arguments_are_looked_at_again():
    def function(a, b=2, *, c=3):
        pass

    world = SimpleNamespace(function=function)

    def step(x):
        found = inspect.getfullargspec(world.function)
        return x * len(found.args) + found.defaults[0] * found.kwonlydefaults["c"]

    follows(
        step,
        lambda: setattr(function, "__defaults__", (5,)),
        lambda: function.__kwdefaults__.update(c=7),
        lambda: setattr(world, "function", lambda b=1, *, c=1: None),
    )


def test_an_exit_stack_and_a_classes_own_instance_check():
    world = SimpleNamespace(item=1)

    def step(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            return x + Holder.__instancecheck__(world.item)

    follows(step, lambda: setattr(world, "item", Holder(1)))


def test_only_a_move_to_the_cpu_is_passed_over(monkeypatch):
    class Record:
        value = X

        def to(self, target):
            self.value = self.value.to(target)
            return self

    monkeypatch.setattr(purity, "MOVES", {Record.to})
    record = Record()
    follows(lambda x: record.to(x.device).value + x, lambda: setattr(record, "value", X * 2))
    fast = abele.compile(lambda x: record.to(torch.float64).value + x, strict=True)
    for _ in range(4):
        record.value = X
        assert fast(X).dtype == record.value.dtype == torch.float64


@pytest.mark.parametrize("compare", ["x > limit", "x <= limit", "x == limit"])
def test_a_numpy_scalar_is_compared_at_each_call(compare, backend):
    test = eval(f"lambda x, limit: {compare}")

    def build(w):
        return lambda x, limit: x + 1 if test(x.numpy(), limit) else x - 1

    # As a float32, 0.1 is above the double. NumPy rounds the double too.
    cases = [(0.1, 0.1), (0.2, 0.1), (0.0, 0.1), (0.5, 0.5), (float("nan"), 0.3), (0.4, 0.3)]
    twins = Twins(build).run(18, lambda n: (torch.tensor(cases[n % 6][0]), cases[n % 6][1]))
    twins.assert_compiled(captures=4)


def test_a_numpy_array_is_not_compared():
    is_refused(lambda x: x.numpy() > 0.5, "NumPy computes")
    is_refused(lambda x: operator.gt(x[0].numpy(), 0.5), "NumPy computes")


def test_an_array_and_a_web_of_objects_are_kept_beside_a_result_with_a_gradient():
    def build(w):
        w.weight = torch.ones(4, requires_grad=True)
        w.web = [SimpleNamespace() for _ in range(14)]
        for node in w.web:
            node.others = list(w.web)

        def step(x):
            w.kept = x.sum().numpy(), w.web
            return (w.weight * x).sum()

        return step

    twins = Twins(build)
    for _ in range(4):
        twins.do(lambda w: w.step(X).backward())
    twins.assert_compiled()


def test_a_read_only_view_of_a_dict_is_followed():
    table = {"a": 1.0, "b": X}
    view = MappingProxyType(table)
    follows(
        lambda x: x * view["a"] + sum(view.values()) + len(view) + ("c" in view) + view.get("c", 0),
        lambda: table.update(a=2.0),
        lambda: table.update(c=3.0),
        lambda: table.update(b=-X),
    )


def test_a_protocol_is_asked_again():
    @runtime_checkable
    class Scaled(Protocol):
        def scale(self): ...

    owner = SimpleNamespace()
    follows(
        lambda x: x * 2 if isinstance(owner, Scaled) else x,
        lambda: setattr(owner, "scale", len),
        lambda: delattr(owner, "scale"),
    )


def test_an_annotation_is_made_while_the_cache_of_typing_is_full():
    def step(x):
        def inner(y: Literal["new"]):
            return y + 1

        return inner(x)

    follows(step, lambda: [Literal[n] for n in range(200)])


def test_the_elements_of_an_array_are_read_at_each_call():
    sizes = np.array([2, 3, 4])
    follows(
        lambda x: x[: sizes[0]] * int(sizes[-1]) + sum(sizes),
        lambda: sizes.__setitem__(0, 3),
        lambda: sizes.__setitem__(1, 7),
        lambda: sizes.__setitem__(2, 9),
    )


def test_a_schedule_in_an_array_needs_no_variant_for_each_rate(backend):
    rates = np.linspace(1, 2, 30)
    fast = abele.compile(lambda x, n: x * rates[n], strict=True)
    for n in range(30):
        torch.testing.assert_close(fast(X, n), X * rates[n])
    assert abele.explain(fast).captures <= 2
    with pytest.raises(IndexError):
        abele.compile(fast.__wrapped__)(X, 30)


@pytest.mark.parametrize("read", [sum, lambda array: array[0]])
def test_an_array_that_a_tensor_has_changed_is_not_read_early(read):
    array = np.ones(2)
    is_refused(lambda x: (torch.from_numpy(array).add_(1), x * read(array)), "ndarray")


def test_a_question_is_asked_again_unless_the_step_has_changed_its_subject(monkeypatch):
    def rows(batch):
        return len(next(x for x in batch.values() if isinstance(x, torch.Tensor)))

    def shortening(x):
        whole, batch["x"] = batch["x"], batch["x"][:1]
        count, batch["x"] = rows(batch), whole
        return x * count

    monkeypatch.setattr(purity, "QUESTIONS", {rows})
    batch = {"x": X}
    for step in (lambda x: x * rows(batch)), shortening:
        follows(step, lambda: batch.update(x=X[:3]), lambda: batch.update(x=X[:2]))


def test_an_argument_may_be_listed_without_a_variant_for_each_value(backend):
    seen, labels = [], torch.arange(60).view(20, 3)
    fast = abele.compile(lambda y: seen.extend(y.tolist()), strict=True)
    for row in labels:
        fast(row)
    assert seen == list(range(60)) and {*map(type, seen)} == {int}
    assert abele.explain(fast).compiled_calls == 18


def test_inference_tensors_are_changed_in_place_only_in_inference_mode(backend):
    def step(x, owner):
        owner.total += x
        owner.cache[:, 1] = x * owner.total
        x.mul_(2)
        return owner.total, owner.cache[1]

    fast = abele.compile(step)
    with torch.inference_mode():
        ours, eager = (SimpleNamespace(total=X * 0, cache=torch.ones(3, 4).t()) for _ in range(2))
        for _ in range(5):
            found, expected = fast(x := X + 1, ours), step(y := X + 1, eager)
            torch.testing.assert_close((found, x, vars(ours)), (expected, y, vars(eager)))
            assert found[0] is ours.total and found[1].data_ptr() == ours.cache[1].data_ptr()
    assert abele.explain(fast).compiled_calls == 3
    with torch.no_grad(), pytest.raises(RuntimeError, match="inference tensor"):
        fast(x, ours)


def test_changing_a_result_of_autograd_from_outside_is_named():
    fast = abele.compile(lambda x: x.relu_(), strict=True)
    with pytest.raises(abele.CaptureError, match="history of gradients is changed in place"):
        for _ in range(3):
            fast(X.clone().requires_grad_() * 2)


def test_a_batchs_names_that_are_only_passed_on_make_no_variants(backend):
    def step(batch):
        x, names = batch
        kept.append(names)
        return x * 2, names

    fast, kept = abele.compile(step, strict=True), []
    for n in range(20):
        names = (str(n),) * (1 + n % 3)
        assert fast([X, names])[1] is kept[-1] is names
    assert abele.explain(fast).compiled_calls >= 16


@pytest.mark.parametrize(
    "read",
    [
        *(len, list, sorted, repr, max, "".join, lambda t: type(t) is t.__class__ is tuple),
        *(lambda t: t[0], lambda t: t[1:], lambda t: [*t], lambda t: t + t, lambda t: f"{t}"),
        *(lambda t: "a" in t, lambda t: t in [("a", "b")], lambda t: t == ("a", "b")),
        *(lambda t: [t] == [("a", "b")], lambda t: {("a", "b"): 1}.get(t), lambda t: t.count("a")),
        *(lambda t: (t, 1) in {(("a", "b"), 1)}, lambda t: "a".startswith(t), lambda t: max(*t)),
        *(lambda t: max(x for x in [t, ("b",)]), lambda t: max(x for x in [(t,), (("b",),)])),
    ],
)
def test_names_that_change_are_followed_when_they_are_read(read):
    fast = abele.compile(lambda x, names: (x + 1, read(names)), strict=True)
    for names in ("c", "d"), ("a", "b"), ("b", "a", "a"), ("e", "f"), ("a", "b"):
        for _ in range(3):
            found, expected = fast(X, names)[1], read(names)
            assert found == expected and type(found) is type(expected)


def test_a_list_that_is_looked_for_is_read():
    sizes = [1, 2]
    follows(lambda x: x * (sizes in [[1, 2], [3]]), sizes.reverse, sizes.reverse)
    options = {"sizes": sizes}
    follows(lambda x: x * [{"sizes": [1, 2]}].count(options), sizes.reverse, sizes.reverse)
