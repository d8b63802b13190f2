"""The executor's smaller members: random state, buffers, hooks, timings and private names."""

import copy
import dataclasses
import gc
import time

import pytest
import torch
from reference import options_for
from regressor import Counter, Regressor, assert_equal, batch
from small_models import Lambda
from torch import nn

import poptorch
from poptorch import _impl, poptorch_core


def test_a_saved_random_state_replays_the_stream():
    executor, x = poptorch.inferenceModel(nn.Dropout(), options_for(2, 1, 2)), torch.ones(4, 50)
    executor.compile(x)
    assert executor.rng_state is None
    first, state = executor(x), executor.rng_state
    second = executor(x)
    assert not torch.equal(first, second)
    executor.detachFromDevice()
    executor.rng_state = state
    assert_equal(executor(x), second)
    executor.rng_state = state[:1]
    assert executor.rng_state == state[:1]
    assert_equal(executor(x), first)
    executor.detachFromDevice()
    assert_equal(executor(x), second)
    with pytest.raises(ValueError, match="only the seed"):
        executor.rng_state = list(range(100))


def test_only_named_buffers_are_copied():
    options = poptorch.Options().updatableNamedBuffers(["gain"])
    executor, one = poptorch.inferenceModel(Counter(), options), torch.ones(1)
    assert executor(one) == 1
    executor.gain.fill_(5)
    executor.copyNamedBuffersToDevice()
    assert executor(one) == 6
    assert executor.total == 0
    executor.copyWeightsToHost()
    assert executor.total == 6
    with pytest.raises(poptorch.Error, match=r"lists \['gian'\]"):
        poptorch.inferenceModel(Counter(), options.clone().updatableNamedBuffers(["gian"]))(one)


def test_an_offline_executor_never_overwrites_the_host():
    model = Regressor()
    before = copy.deepcopy(model.state_dict())
    executor = poptorch.trainingModel(model, poptorch.Options().useOfflineIpuTarget())
    executor.compile(*batch())
    executor.copyWeightsToHost()
    executor.destroy()
    assert_equal(model.state_dict(), before)


def test_inference_follows_a_trainer_that_is_loaded_or_dropped():
    model, (x, target) = Regressor(), batch()
    trainer, follower = poptorch.trainingModel(model), poptorch.inferenceModel(model)
    trainer(x, target), follower(x)
    trainer.load_state_dict(Regressor().state_dict())
    torch.testing.assert_close(follower(x), model(x))
    trainer(x, target)
    del trainer
    gc.collect()
    torch.testing.assert_close(follower(x), model(x))


def test_changes_to_inputs_reach_the_caller(backend):
    def change(parts):
        parts["a"][:, 0] += parts["b"].mul_(2)
        return parts["a"].sum()

    parts = {"a": torch.randn(4, 2).double(), "b": torch.arange(4)}
    expected = copy.deepcopy(parts)
    change(expected)
    options = options_for(2, 1, 2).outputMode(poptorch.OutputMode.Final)
    poptorch.inferenceModel(Lambda(change), options)(parts)
    torch.testing.assert_close(parts, expected, rtol=1e-6, atol=1e-6)


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class PairParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        return struct.x, struct.y

    def reconstruct(self, original_structure, tensor_iterator):
        return Pair(next(tensor_iterator), next(tensor_iterator))


def test_a_type_of_the_users_own_needs_a_parser(caplog):
    swap, pair = Lambda(lambda pair: Pair(pair.y, pair.x + 1)), Pair(*batch())
    executor = poptorch.inferenceModel(swap)
    executor.compile(pair)
    assert "the tensors in a Pair are compiled in as constants" in caplog.text
    with pytest.raises(poptorch.Error, match="registerCustomArgParser"):
        executor(Pair(*batch()))
    poptorch.registerCustomArgParser(Pair, PairParser())
    try:
        executor = poptorch.inferenceModel(swap, options_for(2))
        executor(Pair(*batch()))
        assert_equal(vars(executor(pair)), {"x": pair.y, "y": pair.x + 1})
    finally:
        poptorch.registerCustomArgParser(Pair, None)


def test_hooks_surround_forward_even_if_it_fails():
    seen = []

    def fail():
        seen.append("forward")
        raise KeyError

    with (
        poptorch.registerPostCompileHook(lambda: seen.append("after")),
        poptorch.registerPreCompileHook(lambda: seen.append("first")),
        poptorch.registerPreCompileHook(lambda: seen.append("second")),
        pytest.raises(KeyError),
    ):
        poptorch.inferenceModel(Lambda(fail))()
    poptorch.inferenceModel(nn.Identity())(torch.ones(1))
    assert seen == ["first", "second", "forward", "after"]


def test_timestamps_come_from_the_clock_in_order():
    options = options_for(3, 2).logCycleCount(True)
    executor, data = poptorch.trainingModel(Regressor(), options), batch(6)
    assert executor.getPerfCounters()["input"] == [[]]
    executor.compile(*data)
    assert executor.getLatency() == (0, 0, 0)
    with pytest.raises(poptorch.Error, match="at least once"):
        executor.cycleCount()
    before = time.perf_counter()
    executor(*data)
    after, counters = time.perf_counter(), executor.getPerfCounters()
    assert [list(map(len, lists)) for lists in counters.values()] == [[6, 6]] * 2 + [[1, 1]] * 2
    moments = [before, *(lists[0][0] for lists in counters.values()), after]
    assert moments == sorted(set(moments))
    assert executor.cycleCount() == pytest.approx(executor.getComputeLatency()[2] * 1e9)
    assert executor.getLatency()[0] == pytest.approx(moments[4] - moments[1], abs=1e-6)
    assert executor.compilationTime().total_seconds() > 0


def test_synthetic_data_replaces_the_inputs():
    model = Lambda(lambda x, labels: (x.add_(0), labels))
    executor = poptorch.inferenceModel(model, options_for(2).enableSyntheticData(True))
    x = torch.full((2, 5000), 7.0)
    noise, labels = executor(x, torch.tensor([-9, 9]))
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.05)
    assert labels.tolist() == [0, 0]
    assert (x == 7).all()
    assert executor.getPerfCounters()["output"] == [[], []]


def test_the_private_names_that_libraries_use():
    model, data = Regressor(), batch()
    optimizer = poptorch.optim.SGD(model.parameters(), 0.1)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    assert (executor._executable, executor._executable_inputs) == (None, None)
    assert (executor._user_model, executor._optimizer, executor._training) == (
        model,
        optimizer,
        True,
    )
    executor(*data)
    assert executor._executable and executor._executable_inputs.args[0] is data[0]
    for name in ("PoptorchRegressor", "Regressor"):
        _impl.unwrapModelIfNecessary(model)
        assert type(model) is Regressor
        if name == "Regressor":
            executor.destroy()
        _impl.rewrapModelIfNecessary(model)
        assert type(model).__name__ == name


def test_a_hardware_fault_can_be_rehearsed():
    with pytest.raises(poptorch.RecoverableError) as caught:
        poptorch_core._throwTestError(poptorch_core.TestErrorType.PoplarRecoverableFullReset)
    assert caught.value.recovery_action == "FULL_RESET"


def test_autocast_around_a_call_does_not_change_a_compiled_model():
    executor, x = poptorch.inferenceModel(nn.Linear(8, 2)), torch.randn(2, 8)
    expected = executor(x)
    with torch.autocast("cpu"):
        assert_equal(executor(x), expected)
        assert torch.is_autocast_enabled("cpu")


def test_an_input_that_is_conjugated_lazily(backend):
    z = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert poptorch.inferenceModel(Lambda(lambda z: z.imag * 2))(z).tolist() == [-4, 8]
