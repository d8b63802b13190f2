"""`abele.compile` on a GPU's tensors, against eager PyTorch on the same device.

Without a GPU, the first test runs the others in a process that has a stand-in for one.
"""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import abele
from abele.backends.gpu import executable
from abele.jit.executor import Workspace
from abele.jit.tracing.attempt import History
from abele.jit.tracing.capture import capture
from abele.jit.variant import Variant

STAND_IN = sys.modules.get("stand_in_gpu")
aten = torch.ops.aten


@pytest.mark.skipif(STAND_IN is not None, reason="This is that process.")
def test_all_of_these_on_a_stand_in(pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "stand_in_gpu", __file__]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " passed" in run.stdout


@pytest.fixture
def gpu(monkeypatch):
    if STAND_IN is None and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("abele.jit.function.Compiled._is_paced", lambda _: False)
    monkeypatch.setattr("abele.backends.gpu.chooser.WORTH_FUSING", float("inf"))
    torch.manual_seed(0)
    return STAND_IN.DEVICE if STAND_IN else torch.device("cuda", 0)


@pytest.fixture(params=["replay", "auto", "native"])
def mode(request, gpu, monkeypatch):
    if STAND_IN and request.param == "native":
        pytest.skip("Inductor has no kernels for the stand-in.")
    monkeypatch.setenv("ABELE_BACKEND", request.param)


def same(ours, theirs, tolerance=1e-4):
    def placed(items):
        leaves = torch.utils._pytree.tree_leaves(items)
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        return [x.device for x in tensors], [
            x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in leaves
        ]

    (devices, values), (expected_devices, expected) = placed(ours), placed(theirs)
    assert devices == expected_devices
    torch.testing.assert_close(values, expected, rtol=10 * tolerance, atol=tolerance)


def compare(make, arguments, calls=8, tolerance=1e-4, least=5):
    """`make` gives a step and a function for its state. Says what became of the compiled one."""
    (ours, our_state), (eager, state) = (torch.manual_seed(0) and make() for _ in range(2))
    step = abele.compile(ours, strict=True)
    for number in range(calls):
        given = arguments(number)
        same((step(*given), our_state()), (eager(*given), state()), tolerance)
    report = abele.explain(step)
    assert report.compiled_calls >= least, report
    return report


def trainer(model, optimizer, loss=functional.cross_entropy):
    def step(x, y):
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        return value.detach()

    def state():
        grads = [x.grad for x in model.parameters()]
        return model.state_dict(), grads, optimizer.state_dict()["state"]

    return step, state


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(9, 16), nn.RMSNorm(16), nn.Linear(16, 3)

    def forward(self, tokens):
        x = self.embedding(tokens) + torch.arange(16, device=tokens.device) / 16
        heads = self.norm(x).unflatten(2, (2, 8)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.head(mixed.transpose(1, 2).flatten(2).mean(1))


def convolving():
    layers = nn.Conv1d(5, 4, 3, bias=False), nn.BatchNorm1d(4), nn.ReLU()
    return nn.Sequential(nn.Embedding(9, 6), *layers, nn.Flatten(), nn.Linear(16, 3))


def batches(gpu):
    return lambda _: (torch.randint(9, (4, 5)).to(gpu), torch.randint(3, (4,)).to(gpu))


@pytest.mark.parametrize(("model", "kind"), [(Attending, "Adam"), (convolving, "SGD")])
def test_training_with_a_changing_rate(gpu, mode, model, kind):
    def make():
        net = model().to(gpu)
        options = {"eps": 1e-3} if kind == "Adam" else {"momentum": 0.9}
        optimizer = getattr(torch.optim, kind)(net.parameters(), 0.01, **options)
        train, state = trainer(net, optimizer)

        def step(x, y):
            optimizer.param_groups[0]["lr"] *= 0.9
            return train(x, y).item()

        return step, state

    compare(make, batches(gpu), calls=10)


def test_the_graph_is_recorded_again_only_when_a_tensor_first_moves(gpu, monkeypatch):
    recorded, record = [], executable.GpuExecutable._record
    monkeypatch.setattr(executable.GpuExecutable, "_record", lambda x: recorded.append(record(x)))
    state, inputs = [torch.zeros(3).to(gpu)], [torch.full((3,), 1.0 * n).to(gpu) for n in range(20)]
    step = abele.compile(lambda x: state[0].add_(x) * 2, strict=True)
    results = [step(x) for x in inputs[:10]]
    assert len(recorded) == 1
    old, state[0] = state[0], state[0].clone()
    results += [step(x) for x in inputs[10:]]
    assert len(recorded) == 2
    assert [x[0].item() for x in results] == [n * (n + 1) for n in range(20)]
    assert (old[0].item(), state[0][0].item()) == (45, 190)


def test_each_result_is_on_the_device_that_eager_has_it_on(gpu, mode):
    def make():
        count, weight = torch.zeros(2, dtype=torch.int64), torch.randn(3, 3).to(gpu)

        def step(x):
            count.add_(1)
            y = x.to(gpu.type) @ weight * count[0] + torch.tensor([1.0, 2, 3], device=gpu)
            weight.t()[0].copy_(x[0])
            made = torch.ones(2, device=gpu), torch.zeros_like(y, device="cpu"), x.new_ones(1)
            return y, y.cpu()[1], y > 0, y.t(), made, x + torch.rand(3), y.device.type == "cpu"

        return step, lambda: (count, weight)

    ours, our_state = torch.manual_seed(0) and make()
    eager, state = torch.manual_seed(0) and make()
    step = abele.compile(ours, strict=True)
    for number in range(8):
        x = torch.randn(2, 3)
        results = [torch.manual_seed(number) and each(x) for each in (step, eager)]
        same((results[0], our_state()), (results[1], state()))
    assert abele.explain(step).compiled_calls == 6


def test_a_branch_takes_either_way_and_writes_once(gpu, mode):
    def make():
        total = torch.zeros(3).to(gpu)

        def step(x):
            total.add_(x)
            return total * 2 if x.sum() > 0 else total - 1

        return step, lambda: total

    report = compare(make, lambda n: (torch.full((3,), n % 3 - 0.5).to(gpu),), calls=20, least=15)
    assert len(report.variants) == 2


def test_a_backward_pass_outside_the_function(gpu, mode):
    ours = Attending().to(gpu)
    eager, step = copy.deepcopy(ours.cpu()).to(gpu), abele.compile(ours.to(gpu), strict=True)
    for number in range(8):
        x, y = batches(gpu)(number)
        for model in step, eager:
            functional.cross_entropy(model(x), y).backward()
        same(*([x.grad for x in model.parameters()] for model in (ours, eager)))
    assert abele.explain(step).compiled_calls == 6
    assert not abele.explain(step).variants[0].eager_reason


def test_autocast_gives_eagers_types(gpu, mode):
    def make():
        model = Attending().to(gpu)

        def step(x, _):
            with torch.autocast(gpu.type, torch.float16):
                scores = model(x)
            return scores.detach(), torch.autograd.grad(scores.float().sum(), model.head.weight)

        return step, tuple

    compare(make, batches(gpu), tolerance=1e-2)


def test_operators_that_only_a_gpu_has_are_recorded_as_portable_ones(gpu):
    def function(on_gpu, x, weight, mean, variance):
        args = (x, weight, weight, mean, variance, True, 0.1, 1e-5)
        y = (aten.cudnn_batch_norm if on_gpu else aten.native_batch_norm)(*args)[0].half()
        y = aten._softmax(y, 1, True) if on_gpu else y.float().softmax(1)
        return y.detach(), torch.autograd.grad(y[:, 0].sum(), (x, weight))

    tensors = [torch.rand(shape).to(gpu) for shape in [(4, 3, 2, 2), 3, 3, 3]]
    ours, theirs = ([x.clone().requires_grad_(n < 2) for n, x in enumerate(tensors)] for _ in "ab")
    # The stand-in has no such operators, so there can be no eager call first.
    plan = capture(function, (True, *ours), {}, History())
    assert not hasattr(plan, "reason"), plan.reason
    variant, found = Variant(plan, "", Workspace(), "auto"), plan.match(function, (True, *ours), {})
    variant.prepare(None)
    result = plan.finish(found[2], variant.compute(found)[1])
    same((result, ours), (function(False, *theirs), theirs), 1e-3)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: functional.dropout(x), "draws from a GPU's generator"),
        (lambda x: x + torch.rand(2, device=x.device), "draws from a GPU's generator"),
        (lambda x: functional.scaled_dot_product_attention(x, x, x, None, 0.5), "dropout draws"),
        (lambda x: torch.tensor([x.sum(), x.max()]), "made of tensors on a GPU"),
        (lambda x: x + torch.cuda.memory_allocated(), "memory_allocated is called"),
    ],
)
def test_what_is_not_certain_runs_eagerly_and_says_why(gpu, function, reason):
    step = abele.compile(function)
    with pytest.warns(abele.EagerWarning, match=reason):
        for _ in range(4):
            step(torch.ones(1, 1, 2, 2).to(gpu))
    assert not abele.explain(step).compiled_calls
    assert reason in str(abele.explain(step))


def test_a_program_that_fails_on_the_gpu_gives_way_to_eager(gpu, monkeypatch):
    def failing(segment):
        def run(*_):
            raise RuntimeError("no such kernel")

        return run

    monkeypatch.setattr(executable, "_replayed", failing)
    total = torch.zeros(2).to(gpu)
    step = abele.compile(lambda: total.add_(1))
    with pytest.warns(abele.EagerWarning, match="fails on the GPU with .*no such kernel"):
        for _ in range(5):
            step()
    assert total.tolist() == [5, 5]


def encoder(gpu):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(9, 8), layer, nn.Flatten(), nn.Linear(40, 3)).to(gpu)
    return trainer(model, torch.optim.AdamW(model.parameters(), eps=1e-3))


def clipped_recurrence(gpu):
    model = nn.GRU(5, 3, batch_first=True).to(gpu)
    optimizer = torch.optim.RMSprop(model.parameters(), eps=1e-3)

    def step(x, y):
        scores = model(functional.one_hot(x, 9).float().mT)[0][:, -1]
        functional.cross_entropy(scores, y).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        return norm

    return step, lambda: [x.data for x in model.parameters()]


def moving_row(gpu):
    bank, place = torch.zeros(20, 5).to(gpu), [0]
    row = bank[3]

    def step(x, y):
        bank[place[0]] = x[0] + row
        place[0] += 1
        filled = torch.full((2,), place[0] / 2, device=gpu)
        return bank[place[0] - 1] + 0, filled, torch.where(y > 0, 0.5 * place[0], 1.0), y.tolist()

    return step, lambda: bank


def masks(gpu):
    def step(x, y):
        fixed = torch.arange(5, device=gpu) > 1
        scores = x.float()
        scores[x > 4] = 0
        return scores[:, fixed], fixed.nonzero(), scores.argsort(dim=1, stable=True), y[[0, 2]]

    return torch.inference_mode()(step), tuple


@pytest.mark.parametrize("make", [encoder, clipped_recurrence, moving_row, masks])
def test_other_steps(gpu, make):
    compare(lambda: make(gpu), batches(gpu), least=4)


def test_a_check_and_a_scan(gpu):
    step, x = abele.compile(encoder(gpu)[0], strict=True), batches(gpu)(0)
    losses = step.scan(*(torch.stack([part] * 6) for part in x))
    assert losses.device == gpu and losses[-1] < losses[0]
    assert abele.check(step, *x).largest < 1e-4


def test_a_second_order_gradient_makes_the_call_again(gpu):
    step, x = abele.compile(lambda x: (x**3).sum()), torch.ones(2).to(gpu).requires_grad_()
    for _ in range(4):
        (first,) = torch.autograd.grad(step(x), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [6, 6]
    assert abele.explain(step).compiled_calls == 2


@pytest.mark.skipif(STAND_IN is None, reason="On a real GPU every optimizer here does so.")
def test_an_optimizer_may_ask_whether_its_stream_is_being_captured(gpu, monkeypatch):
    stream = torch.Stream("cpu")
    answers = {"current_accelerator": torch.device("cuda"), "current_stream": stream}
    for name, answer in answers.items():
        function = eval("lambda **_: answer", {"__name__": "torch.accelerator", "answer": answer})
        function.__name__ = name
        monkeypatch.setattr(torch.accelerator, name, function)
    compare(lambda: encoder(gpu), batches(gpu), least=4)
