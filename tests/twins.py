"""Builds one training set-up twice, compiles the step of one, and holds it to the other."""

import copy
import math
import random
from collections import OrderedDict, deque
from functools import partial
from operator import attrgetter
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

import abele

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 5e-3}

CONTAINERS = {dict, OrderedDict, set}
_metadata = attrgetter("dtype", "shape", "layout", "device", "requires_grad", "is_leaf")


def mlp(*middle, inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), *middle, nn.Linear(6, outputs))


def batch(seed, rows=5, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, generator=generator, dtype=dtype)
    return x, torch.randn(rows, 3, generator=generator, dtype=dtype)


def learner(w, net=None):
    """Give the world a network and an optimizer, and return their plain training step."""
    w.net = mlp() if net is None else net
    w.optimizer = torch.optim.SGD(w.net.parameters(), lr=0.05, momentum=0.9)
    return lambda x, y: update(w.optimizer, F.mse_loss(w.net(x), y))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


class Twins:
    """`build(world)` hangs its objects on `world` and returns the step, which becomes `world.step`.

    `world.compile` is `abele.compile` in one world and does nothing in the other. Each world has
    its own random states. After every action, both worlds must hold the same.
    """

    def __init__(self, build, *, strict=True, tolerance=0.0):
        self.tolerance = tolerance
        self.eager = SimpleNamespace(compile=lambda function: function)
        self.compiled = SimpleNamespace(compile=partial(abele.compile, strict=strict))
        self._seed = 0
        self._states = []
        for world in (self.eager, self.compiled):
            torch.manual_seed(0)
            random.seed(0)
            np.random.seed(0)
            world.step = world.compile(build(world))
            self._states.append(_random_states())

    @property
    def report(self):
        return abele.explain(self.compiled.step)

    def do(self, action):
        """Apply `action` to each world, compare, and return the compiled world's result."""
        results = []
        for index, world in enumerate((self.eager, self.compiled)):
            _set_random_states(*self._states[index])
            results.append(action(world))
            self._states[index] = _random_states()
        comparison = Comparison(self.tolerance)
        comparison.same(*results, "result")
        for name in vars(self.eager).keys() | vars(self.compiled).keys():
            if name != "compile":
                comparison.same(getattr(self.eager, name), getattr(self.compiled, name), name)
        (ours, *our_others), (theirs, *their_others) = self._states
        assert torch.equal(ours, theirs), "torch's random state differs"
        assert our_others == their_others, "Python's or NumPy's random state differs"
        return results[1]

    def call(self, *args, **kwargs):
        """Call both steps, each on its own copy of the arguments, which are compared too."""

        def action(world):
            own_args, own_kwargs = copy.deepcopy((args, kwargs))
            return world.step(*own_args, **own_kwargs), own_args, own_kwargs

        return self.do(action)[0]

    def run(self, calls=8, arguments=batch, between=None):
        """Call with `arguments(0)`, `arguments(1)` and so on, going on from the last run."""
        for _ in range(calls):
            self.call(*arguments(self._seed))
            self._seed += 1
            if between:
                self.do(between)
        return self

    def fail(self, error, action):
        """`action` raises the same `error` in both worlds, and leaves them the same."""

        def failing(world):
            with pytest.raises(error) as caught:
                action(world)
            return caught.type, str(caught.value)

        self.do(failing)

    def assert_compiled(self, captures=1, eager=1):
        """All calls ran compiled, but for `eager` of them and at most `captures` captures."""
        report = self.report
        assert 1 <= report.captures <= captures, report
        assert report.eager_calls <= eager + report.captures, report
        assert report.compiled_calls > 0, report

    def assert_settled(self, calls=2, arguments=batch, between=None):
        """The next calls all run compiled."""
        before = self.report.compiled_calls
        self.run(calls, arguments, between)
        assert self.report.compiled_calls == before + calls, self.report


def _random_states():
    name, key, *position = np.random.get_state()
    return torch.get_rng_state(), random.getstate(), (name, key.tobytes(), *position)


def _set_random_states(of_torch, of_python, of_numpy):
    torch.set_rng_state(of_torch)
    random.setstate(of_python)
    np.random.set_state((of_numpy[0], np.frombuffer(of_numpy[1], np.uint32), *of_numpy[2:]))


def assert_same(expected, found, tolerance=0.0):
    Comparison(tolerance).same(expected, found, "value")


class Comparison:
    """Compares two graphs of objects: types, values, gradients, and which objects are one."""

    def __init__(self, tolerance):
        self.tolerance = tolerance
        self._partners = {}

    def same(self, expected, found, path):
        found = getattr(
            vars(type(found)).get("_abele_compiled") and found._abele_compiled, "__wrapped__", found
        )
        if expected is found:
            return
        if type(expected) is not type(found):
            # A function or a module may have been compiled, and each world makes its own classes.
            if callable(expected) and type(found).__module__.startswith("abele."):
                return
            names = [type(value).__qualname__ for value in (expected, found)]
            assert names[0] == names[1], f"{path}: {found!r} is not a {names[0]}"
        if isinstance(expected, torch.Tensor):
            if self._first_meeting(expected, found, path):
                self._tensors(expected, found, path)
        elif isinstance(expected, float):
            limit = max(self.tolerance, TOLERANCES[torch.float32])
            close = math.isclose(expected, found, rel_tol=limit, abs_tol=limit / 100)
            assert close or repr(expected) == repr(found), f"{path}: {found} is not {expected}"
        elif isinstance(expected, int | str | bytes | set | torch.device):
            assert expected == found, f"{path}: {found!r} is not {expected!r}"
        elif isinstance(expected, tuple):
            self._sequences(expected, found, path)
        elif isinstance(expected, np.ndarray | np.generic):
            self._tensors(torch.tensor(expected), torch.tensor(found), path)
        elif self._first_meeting(expected, found, path):
            self._objects(expected, found, path)

    def _first_meeting(self, expected, found, path):
        pair = (expected, found)
        met = [self._partners.setdefault(id(value), pair) for value in pair]
        assert met[0] is met[1], f"{path} is another object's alias in only one world"
        return met[0] is pair

    def _objects(self, expected, found, path):
        if isinstance(expected, list | deque):
            self._sequences(expected, found, path)
        elif isinstance(expected, dict):
            assert len(expected) == len(found), f"{path}: keys {[*found]} are not {[*expected]}"
            if "hooks" not in path.rpartition("[")[2]:  # Their keys come from a global counter.
                for (key, value), (its_key, its) in zip(
                    expected.items(), found.items(), strict=True
                ):
                    self.same(key, its_key, f"a key of {path}")
                    label = "tensor" if isinstance(key, torch.Tensor) else repr(key)
                    self.same(value, its, f"{path}[{label}]")
        elif isinstance(expected, torch.Generator):
            assert torch.equal(expected.get_state(), found.get_state()), path
        elif isinstance(expected, FunctionType | type | RemovableHandle):
            return
        elif hasattr(expected, "__dict__"):
            ours, theirs = vars(expected), vars(found)
            assert ours.keys() == theirs.keys(), f"{path}: {ours.keys() ^ theirs.keys()} differ"
            for name, value in ours.items():
                # A module is mostly empty tables, and passing over them saves much time.
                if type(value) not in CONTAINERS or value or value != theirs[name]:
                    self.same(value, theirs[name], f"{path}[{name!r}]")

    def _sequences(self, expected, found, path):
        assert len(expected) == len(found), f"{path}: {len(found)} items, not {len(expected)}"
        for index, pair in enumerate(zip(expected, found, strict=True)):
            self.same(*pair, f"{path}[{index}]")

    def _tensors(self, expected, found, path):
        ours, theirs = _metadata(expected), _metadata(found)
        assert ours == theirs, f"{path} has the metadata {theirs}, not {ours}"
        if expected.is_leaf:
            self.same(expected.grad, found.grad, f"{path}.grad")
        if expected.is_meta:
            return
        ours, theirs = (
            (expected.to_dense(), found.to_dense()) if expected.is_sparse else (expected, found)
        )
        if not torch.equal(ours, theirs):
            limit = max(self.tolerance, TOLERANCES[ours.dtype]) if ours.dtype in TOLERANCES else 0
            close = limit and torch.allclose(theirs, ours, limit, limit / 10, equal_nan=True)
            assert close, f"{path} is\n{theirs}\nand not\n{ours}"
