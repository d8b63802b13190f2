import threading
from collections import defaultdict

import numpy as np
import pytest
import torch

import popart

ART = popart.AnchorReturnType


@pytest.fixture
def negation(start):
    def make(dtype="FLOAT", batches=2, **options):
        builder = popart.Builder()
        y = builder.aiOnnx.neg([builder.addInputTensor(dtype, [2], "x")])
        builder.addInputTensor("FLOAT", [1], "unused")
        return start(builder, [y], batches=batches, **options)

    return make


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": np.zeros(3, np.float32)}, "Tensor x. Expected 4, but received 3"),
        ({"x": np.zeros(4)}, "Type discrepancy for tensor x"),
        ({"x": np.zeros(8, np.float32)[::2]}, "not c-contiguous"),
        ({"unused": np.zeros(1)}, "No tensor x provided"),
        ({"Neg:0": np.zeros(4)}, "not an input of the model"),
    ],
)
def test_a_wrong_array_is_named(negation, inputs, message):
    with pytest.raises(popart.popart_exception, match=message):
        negation().run(inputs)


def test_wide_integers_are_narrowed_only_if_they_fit(negation):
    running = negation("INT32", batches=1)
    assert running.run({"x": np.array([1, 2])})["Neg:0"].tolist() == [-1, -2]
    with pytest.raises(popart.popart_exception, match="does not fit"):
        running.run({"x": np.array([1, 2**31])})


def test_arrays_are_used_in_place_from_a_cursor_that_wraps(negation):
    session, x = negation().session, np.arange(6, dtype=np.float32)
    anchors = session.initAnchorArrays()
    stepio = popart.PyStepIO({"x": x}, anchors)
    stepio.enableRuntimeAsserts(False)
    session.run(stepio)
    assert (-anchors["Neg:0"]).tolist() == [[0, 1], [2, 3]]
    x[0] = 9
    session.run(stepio)
    assert (-anchors["Neg:0"]).tolist() == [[4, 5], [9, 1]]


@pytest.mark.parametrize("art", ["All", "Final", "Sum"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_stepio_that_is_used_again_sees_new_contents(start, backend, art, dtype):
    builder = popart.Builder()
    y = builder.aiOnnx.neg([builder.addInputTensor("INT32", [2], "x")])
    sessions = [start(builder, {y: ART(art)}, batches=2).session for _ in range(2)]
    x, anchors = np.zeros((2, 2), dtype), sessions[0].initAnchorArrays()
    stepio = popart.PyStepIO({"x": x}, anchors)
    with torch.inference_mode():
        sessions[0].run(stepio)
    for session in [sessions[0], *sessions]:
        x += [[1, 2], [3, 4]]
        session.run(stepio)
        assert (-anchors[y] == {"All": x, "Final": x[1], "Sum": x.sum(0)}[art]).all()


@pytest.mark.parametrize("offset", [0, 2, 4])
def test_an_anchor_may_share_memory_with_an_input(start, backend, offset):
    builder = popart.Builder()
    y = builder.aiOnnx.neg([builder.addInputTensor("FLOAT", [2], "x")])
    session, memory = (
        start(builder, {y: ART("All"), "x": ART("Sum")}, batches=2).session,
        np.arange(8, dtype=np.float32),
    )
    anchors = {y: memory[offset : offset + 4], "x": np.empty(2, np.float32)}
    session.run(popart.PyStepIO({"x": memory[:4]}, anchors))
    assert (anchors[y].tolist(), anchors["x"].tolist()) == ([0, -1, -2, -3], [2, 4])


def test_an_array_for_an_initializer_gets_one_warning(linear, start, normal, capsys):
    running = start(linear()[0], ["MatMul:0"])
    for _ in range(2):
        running.run({"x": normal(2, 3), "w": normal(3, 2)})
    assert capsys.readouterr().err.count("The arrays for ['w'] are not used") == 1


def test_a_read_only_input_is_accepted(negation):
    x = np.frombuffer(np.float32([1, 2, 3, 4]).tobytes(), np.float32)
    assert negation().run({"x": x})["Neg:0"].sum() == -10


class Callbacks:
    """Serves pieces of an array through one reused buffer, and gathers what comes back."""

    def __init__(self, pieces, shapes, declines=False):
        self.pieces, self.shapes, self.declines = list(pieces), shapes, declines
        self.buffer, self.prefetched, self.results = np.empty_like(pieces[0]), 0, defaultdict(list)

    def give(self, id, prefetch):
        if prefetch and self.declines:
            return None
        self.prefetched += prefetch
        self.buffer[:] = self.pieces[0]
        return self.buffer

    def take(self, id):
        self.results[id].append(np.empty(self.shapes[id], np.float32))
        return self.results[id][-1]

    def stepio(self):
        return popart.PyStepIOCallback(self.give, lambda id: self.pieces.pop(0), self.take, str)


@pytest.mark.parametrize(
    ("prefetch", "declines", "prefetched"), [(True, False, 12), (True, True, 0), (False, False, 0)]
)
def test_callbacks_give_what_arrays_do(
    linear, start, normal, backend, prefetch, declines, prefetched
):
    anchors = {
        "MatMul:0": ART("All"),
        "Gradient___x": ART("EveryN", 4),
        "Gradient___w": ART("Sum"),
        "UpdatedVar___w": ART("All"),
        "w": ART("Final"),
    }
    options = {"accumulationFactor": 2, "replicatedGraphCount": 2, "batches": 4}
    by_arrays, by_callbacks = (
        start(
            linear()[0], anchors, "ReduceSumSquare:0", enablePrefetchDatastreams=prefetch, **options
        )
        for _ in range(2)
    )
    x = normal(16, 2, 3) / 4
    callbacks = Callbacks(
        x, {id: by_arrays.session.getInfo(id).shape() for id in anchors}, declines
    )
    by_callbacks.session.run(callbacks.stepio())
    for id, expected in by_arrays.run({"x": x}).items():
        np.testing.assert_allclose(np.ravel(callbacks.results[id]), expected.ravel(), atol=1e-6)
    assert (callbacks.pieces, callbacks.prefetched) == ([], prefetched)


def test_the_next_batch_is_fetched_while_this_one_is_still_in_flight(negation):
    fetched = threading.Event()

    def give(id, prefetch):
        if prefetch:
            fetched.set()
        return np.zeros(2, np.float32)

    def take(id):
        assert fetched.wait(60)
        return np.empty(2, np.float32)

    negation().session.run(popart.PyStepIOCallback(give, str, take, str))
    assert fetched.is_set()


def test_a_callback_that_fails_or_gives_nothing_ends_the_run(negation):
    def fails_ahead(id, prefetch):
        return np.zeros(2 // (not prefetch), np.float32)

    def take(id):
        return np.empty(2, np.float32)

    session = negation().session
    with pytest.raises(ZeroDivisionError):
        session.run(popart.PyStepIOCallback(fails_ahead, str, take, str))
    with pytest.raises(popart.popart_exception, match="gave no data for x"):
        session.run(popart.PyStepIOCallback(lambda id, prefetch: None, str, take, str))
