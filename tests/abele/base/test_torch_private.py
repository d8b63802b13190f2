"""What the project assumes of torch's private APIs, so that a new torch fails here first."""

import functools
import os

import pytest
import torch
from torch import nn

from abele.base import torch_private as private

aten = torch.ops.aten


class Log(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append((func, private.running_autograd_number()))
        return func(*args, **(kwargs or {}))


class Hollow(torch.Tensor):
    __torch_function__ = private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError(func)


def test_modes_can_be_left():
    x = torch.ones(2)
    with Log() as log, torch.device("meta"):
        with private.without_dispatch_modes(), private.without_function_modes():
            assert torch.ones(1).is_cpu
        x.sin()
    assert log.seen == [(aten.sin.default, None)]


def test_a_backward_operator_knows_its_forward_one():
    y = torch.ones((), requires_grad=True).sin()
    number = private.newest_autograd_number()
    with Log() as log:
        y.backward()
    assert (aten.cos.default, number) in log.seen


def test_changed_views_are_replayed():
    with private.replaying_views(True):
        y = torch.ones(2, 2, requires_grad=True) * 2
        y[0].mul_(3)
    with Log() as log:
        y.sum().backward()
    assert aten.as_strided.default not in dict(log.seen)


def test_hollow_tensors():
    tensor = private.hollow_tensor(Hollow, torch.empty(2, 3, device="meta").t())
    assert (tensor.shape, tensor.stride(), tensor.is_cpu) == ((3, 2), (1, 3), True)
    private.reshape_hollow(tensor, torch.empty(1, 6, device="meta"))
    assert tensor.shape == (1, 6)
    with pytest.raises(LookupError):
        tensor.sin()
    assert not isinstance(tensor, nn.Parameter)
    private.mark_as_parameter(tensor)
    assert isinstance(tensor, nn.Parameter)


def test_operators():
    x = torch.ones(2, 2)
    assert private.operator_name(aten.add_.Tensor) == "add_"
    assert private.schema(aten.add_.Tensor).arguments[0].alias_info.is_write
    assert private.is_composite(aten.linear.default)
    assert not private.is_composite(aten.mm.default)
    assert private.has_kernel(aten.mm.default, "CPU")
    assert private.decompose(aten.linear.default, (x, x), {}).tolist() == [[2, 2], [2, 2]]
    assert private.fast_callable(aten.neg.default)(x).sum() == -4
    assert private.schema_refusal(aten.mm.default, (x, x), {}) == ""
    assert "mat2" in private.schema_refusal(aten.mm.default, (x, "text"), {})


def test_copying_a_list():
    targets = [torch.zeros(2), torch.zeros((), dtype=torch.int64)]
    private.copy_each(targets, [torch.ones(2), torch.tensor(2**40 + 1)])
    assert [x.tolist() for x in targets] == [[1, 1], 2**40 + 1]


def test_the_tables_of_a_module_are_live():
    layer = nn.InstanceNorm1d(2, affine=True, track_running_stats=True)
    assert isinstance(layer, private.BatchNorm)
    private.own_parameters(layer)["bias"] = private.own_buffers(layer)["running_var"] = None
    assert layer.bias is layer.running_var is None
    layer.register_forward_pre_hook(print)
    assert list(private.forward_pre_hooks(layer).values()) == [print]


def test_distributions_are_validated_again_afterwards():
    with private.unvalidated_distributions():
        torch.distributions.Normal(0.0, -1.0)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def test_a_scheduler_accepts_a_marked_optimizer(recwarn):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    private.mark_as_stepped(optimizer)
    scheduler.step()
    assert not recwarn


def test_gradient_hooks_can_be_seen_and_held_back():
    x, y = (torch.ones((), requires_grad=True) for _ in range(2))
    assert not private.has_gradient_hooks(x)
    x.register_hook(lambda grad: grad * 2)
    y.register_post_accumulate_grad_hook(lambda _: None)
    assert private.has_gradient_hooks(x)
    assert private.has_gradient_hooks(y)
    with private.without_gradient_hooks(x):
        assert torch.autograd.grad(x * 1, x)[0] == 1
    assert torch.autograd.grad(x * 1, x)[0] == 2


def test_autocast_can_be_seen_and_left():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with private.without_autocast():
            assert (private.is_autocasting(), (x @ x).dtype) == (False, torch.float32)
        assert (private.is_autocasting(), (x @ x).dtype) == (True, torch.bfloat16)


def test_a_tensor_inside_vmap_is_a_wrapper():
    seen = []
    torch.vmap(lambda row: seen.append(private.is_transformed(row)) or row)(torch.ones(2))
    assert seen == [True]
    assert not private.is_transformed(torch.ones(2))


def test_a_hollow_tensor_keeps_the_flags_of_a_conjugate():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    like = torch.empty(2, dtype=torch.complex64, device="meta").conj()
    assert private.hollow_tensor(Hollow, like).is_conj()
    assert private.hollow_tensor(Hollow, like.imag).is_neg()


def test_anomaly_detection_names_the_node():
    x, names = torch.ones((), requires_grad=True), []
    for enabled in (False, True):
        y = x.sin()
        y.register_hook(lambda _: names.append(private.checked_for_nan()))
        with torch.autograd.set_detect_anomaly(enabled):
            y.backward()
    assert names == [None, "SinBackward0"]


def test_compiled_functions_can_be_left_uncompiled():
    function = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")
    with private.compiled_functions_uncompiled():
        assert function(torch.zeros(())) == 0
    assert function(torch.zeros(())) == 1


def test_inductors_cache_moves_unless_the_user_chose_it(tmp_path, monkeypatch):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    default = cache_dir()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == default
    with private.inductor_cache_in(tmp_path / "ours"):
        assert cache_dir() == str(tmp_path / "ours")
    assert cache_dir() == default
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "chosen"))
    with private.inductor_cache_in(tmp_path / "ours"):
        assert cache_dir() == str(tmp_path / "chosen")


def test_step_code_is_told_from_a_schedulers_wrapper():
    optimizer = torch.optim.SGD([torch.ones(1)], 0.1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not private.has_step_code(optimizer)
    with optimizer.register_step_post_hook(print):
        assert private.has_step_code(optimizer)
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)
    assert private.has_step_code(optimizer)


def test_writes_are_counted_and_tables_are_named():
    layer = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    assert private.own_modules(layer) == {"0": layer[0]}
    tables = [list(vars(layer[0])[name]) for name in private.TENSOR_TABLES]
    assert [names[0] for names in tables] == ["weight", "running_mean"]
    assert private.times_written(torch.ones(1).add_(1)) == 1


def test_the_check_of_tensors_sees_all_metadata_and_repeats():
    x, y = torch.zeros(2, 2), torch.zeros(2, 2)
    check = private.tensors_check([x, y])
    assert check(y, x)
    others = [x, y.t(), y[:1], y.double(), y.clone().requires_grad_(), y.to_sparse(), y.to("meta")]
    assert not any(check(x, other) for other in others)
    for mode in Log(), torch.inference_mode():
        with mode:
            assert not check(x, y)


def test_the_check_of_settings():
    with torch.autocast("cpu", torch.bfloat16):
        unchanged = private.settings_check()
        assert unchanged()
        for other in torch.no_grad(), torch.autocast("cpu", torch.float16):
            with other:
                assert not unchanged()
    assert not unchanged()


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.device("cpu"),
        lambda: torch.autograd.set_detect_anomaly(True),
        torch.autograd.graph.save_on_cpu,
        torch.autograd.forward_ad.dual_level,
    ],
)
def test_modes_that_no_tensor_shows(mode):
    assert not private.has_modes()
    with mode():
        assert private.has_outer_modes()


def test_versions_can_be_advanced_and_put_back():
    x = private.empty_strided((2, 3), (1, 2), torch.int16)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.int16)
    private.count_changes([x])
    assert private.version(x.detach()) == 1
    private.set_version(x, 0)
    assert private.version(x) == 0


def test_a_tensor_at_an_address_shares_that_memory():
    x = torch.arange(6.0)
    private.tensor_at(x[2:].data_ptr(), (2, 2), x.dtype).neg_()
    assert x.tolist() == [0, 1, -2, -3, -4, -5]
    assert private.base(x[2:]) is x


@pytest.mark.parametrize(
    "share", [torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.t, torch.Tensor.share_memory_]
)
def test_a_gradient_that_something_else_can_see(share):
    weight = nn.Parameter(torch.zeros(2, 2))
    weight.grad = torch.zeros(2, 2)
    assert private.is_only_gradient(weight.grad)
    kept = share(weight.grad)
    assert not private.is_only_gradient(weight.grad), kept
