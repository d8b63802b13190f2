"""The CUDA path against eager PyTorch on the CPU. Tests without the `gpu` fixture need none."""

import math
import os
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from native_support import plan
from reference import PlainLoop, assert_same_weights, options_for
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import popart
import poptorch
from abele.backends.gpu import GpuChooser, GpuFrame, chooser, executable
from abele.backends.gpu.lowering import FAULT, lower
from abele.backends.replay import as_function
from abele.base import settings, torch_private
from abele.capture import current, trace
from abele.ir.graph import calls, inputs, value
from abele.ir.program import Segment
from abele.ir.slots import Role, Slot
from abele.ops import check, guard
from abele.rules import bfloat16
from abele.rules.half import HALF

CPU = torch.device("cpu")


@pytest.fixture(params=["replay", "auto", "native"])
def gpu(request, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.setenv("ABELE_DEVICES", ",".join(["cuda:0"] * 4))
    monkeypatch.setenv("ABELE_BACKEND", request.param)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def under_rules(function):
    def recorded(*arguments):
        with current().applying(bfloat16.BFLOAT16), current().applying(HALF):
            return function(*arguments)

    return recorded


def lowered(function, *examples, role=Role.OUTPUT):
    graph = trace(under_rules(function), *examples)
    reads = tuple(range(len(inputs(graph))))
    writes = (
        reads[:1] if role is not Role.OUTPUT else tuple(range(len(graph.output_node().args[0])))
    )
    slots = [Slot("", (), torch.float32, role)] * 8
    (segment,), messages = lower([Segment(graph, reads, writes)], slots, CPU)
    return segment, messages


@pytest.mark.parametrize(("heads", "causal"), [(4, False), (2, True)])
def test_attention_is_rewritten_with_its_gradient(heads, causal):
    def attend(query, key, values, mask):
        mask = None if causal else mask
        result = functional.scaled_dot_product_attention(
            query, key, values, mask, is_causal=causal, enable_gqa=True
        )
        return result, *torch.autograd.grad(result.square().sum(), (query, key, values))

    tensors = [torch.randn(2, n, 5, 3, requires_grad=True) for n in (4, heads, heads)]
    tensors.append(torch.randn(5, 5).index_fill(0, torch.tensor(1), -math.inf))
    segment, _ = lowered(attend, *tensors)
    assert "attention" not in str(segment.graph)
    torch.testing.assert_close(as_function(segment)(*tensors), list(attend(*tensors)))


def operand_types(segment, *words):
    """The dtypes of the first operands of the operators whose names have any of `words`."""
    nodes = [x for x in calls(segment.graph) if any(word in str(x.target) for word in words)]
    return [value(node.args[0]).dtype for node in nodes]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_products_and_their_gradients_stay_in_half(dtype):
    def function(x, weight, bias, kernel):
        y = functional.conv1d(x[:2], kernel).sum() + functional.linear(x, weight, bias).sum()
        y = y + (x @ x.mT).mean()
        return y, *torch.autograd.grad(y, (x, weight, bias, kernel))

    shapes = [(2, 64, 64), (64, 64), (64,), (3, 64, 2)]
    tensors = [(torch.randn(shape) / 8).to(dtype).requires_grad_() for shape in shapes]
    segment, _ = lowered(function, *tensors)
    assert operand_types(segment, "mm", "convolution") == [dtype] * 8
    assert "abele" not in str(segment.graph) and "on_host" not in str(segment.graph)
    expected = [x.to(dtype) for x in function(*(x.float() for x in tensors))]
    torch.testing.assert_close(as_function(segment)(*tensors), expected, rtol=0.03, atol=0.1)


def test_a_product_that_is_wanted_in_float32_stays_there(monkeypatch):
    def function(x, y):
        return x.float() @ x.float(), (x.float() @ y).half(), y @ y

    monkeypatch.setattr(bfloat16, "is_fast", lambda: True)
    monkeypatch.setenv("ABELE_PRODUCTS", "bfloat16")
    segment, _ = lowered(function, torch.ones(64, 64).half(), torch.ones(64, 64))
    assert operand_types(segment, "mm") == [torch.float32] * 3
    assert "on_host" not in str(segment.graph)


def half_attention(heads, causal, masked):
    def attend(query, key, values, mask):
        result = functional.scaled_dot_product_attention(
            query, key, values, mask if masked else None, is_causal=causal, enable_gqa=True
        )
        return result, *torch.autograd.grad(result.square().sum(), (query, key, values))

    tensors = [torch.randn(2, n, 5, 8).half().requires_grad_() for n in (4, heads, heads)]
    return attend, [*tensors, torch.randn(5, 5).half().index_fill(1, torch.tensor(3), -math.inf)]


@pytest.mark.parametrize("case", [(4, False, False), (2, True, False), (2, True, True)], ids=str)
def test_half_attention_reaches_torchs_fused_kernels(case):
    attend, tensors = half_attention(*case)
    segment, _ = lowered(attend, *tensors)
    assert operand_types(segment, "mm", "attention") == [torch.float16] * 2
    with torch.inference_mode(), torch.profiler.profile() as profile:
        results = as_function(segment)(*(x.clone() for x in tensors))
    fused = [x.name for x in profile.events() if "flash_attention" in x.name]
    assert [name.endswith("backward") for name in fused] == [False, False, True]
    torch.testing.assert_close(results, list(attend(*tensors)), rtol=0.01, atol=0.02)


@pytest.mark.long
def test_inductor_calls_fused_attention():
    attend, tensors = half_attention(2, True, False)
    segment, _ = lowered(attend, *tensors)
    segment = Segment(segment.graph, segment.reads, (4, 5, 6, 7))
    expected = list(attend(*tensors))
    results = list(map(torch.empty_like, expected))
    executable._fused(segment, CPU)([x.detach() for x in tensors], results)
    torch.testing.assert_close(results, expected, rtol=0.01, atol=0.02)


def test_a_failed_check_stops_writes_to_the_callers_tensors():
    def step(weight, x):
        check(x > 0, "a branch")
        return weight + x

    segment, messages = lowered(step, torch.ones(1), torch.ones(1), role=Role.BORROWED)
    assert messages == ["a branch"] and "on_host" not in str(segment.graph)
    for x, expected in [(2.0, (3, 0)), (-2.0, (1, 1))]:
        sound = torch.tensor(0, dtype=torch.int32)
        assert tuple(as_function(segment)(torch.ones(1), torch.tensor([x]), sound)) == expected


def test_a_fault_number_names_the_first_failure_and_stops_writes():
    def step(weight, x):
        return weight + guard(x, x > 0, "first") + guard(x, x > 1, "second")

    segment, messages = lowered(step, torch.ones(2), torch.ones(2), role=Role.STATE)
    assert (segment.reads, segment.writes) == ((0, 1, FAULT), (0, FAULT))
    assert messages == ["first", "second"]
    for x, fault, expected in [(2, 0, (5, 0)), (1, 0, (1, 2)), (0, 0, (1, 1)), (2, 2, (1, 2))]:
        number = torch.tensor(fault, dtype=torch.int32)
        weight, number = as_function(segment)(torch.ones(2), torch.full((2,), float(x)), number)
        assert (weight[0], number) == expected


def sine_on_the_cpu():
    """A program, and a GPU's frame for it whose stacks are on the CPU."""
    program, contents = plan([(torch.sin, [torch.ones(2)])])
    frame = GpuFrame(program.slots, CPU)
    for index, slot in enumerate(program.slots):
        frame.bind(index, contents.get(index, torch.zeros(slot.shape)))
    return program, frame


def test_auto_goes_on_when_inductor_fails(monkeypatch, caplog):
    attempts = []

    def fail(*_):
        attempts.append(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        raise RuntimeError("no Triton")

    monkeypatch.setattr(torch_private, "compile_with_inductor", fail)
    monkeypatch.setattr(chooser, "WORTH_FUSING", -1)
    monkeypatch.setenv("ABELE_BACKEND", "auto")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    choice = GpuChooser(*sine_on_the_cpu(), progress=False)
    assert choice.executable() is choice.executable()
    assert choice.backend == "replay"
    assert attempts == [str(settings.cache_dir() / "inductor")]
    assert caplog.text.count("no Triton") == 1
    monkeypatch.setenv("ABELE_BACKEND", "native")
    with pytest.raises(RuntimeError, match="no Triton"):
        GpuChooser(*sine_on_the_cpu(), progress=False).executable()


def test_a_graph_is_recorded_on_a_stream_of_its_own_device(monkeypatch):
    streams = []
    cuda = SimpleNamespace(
        CUDAGraph=object,
        current_stream=object,
        Stream=lambda device: f"a stream on {device}",
        graph=lambda _, stream, capture_error_mode: nullcontext(streams.append(stream)),
    )
    program, frame = sine_on_the_cpu()
    recording = executable.GpuExecutable(program, frame, fused=False, looping=True)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        patch.setattr(executable, "_capture_stream", executable._capture_stream.__wrapped__)
        for index in (0, 1):
            frame.device = torch.device("cuda", index)
            recording._record()
    assert streams == ["a stream on cuda:0", "a stream on cuda:1"]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True)
        self.lstm = nn.LSTM(8, 6, batch_first=True)
        layers = nn.Conv1d(5, 4, 3, bias=False), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2)
        self.head = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))

    def forward(self, tokens, labels):
        scores = self.head(self.lstm(self.encoder(self.embedding(tokens)))[0])
        return scores, functional.cross_entropy(scores, labels)


@pytest.mark.parametrize("layout", [(4, 1, 1), (4, 2, 2)])
def test_training_with_a_fault_and_a_detach(gpu, layout):
    model = Mixed()
    optimizer = torch.optim.AdamW(model.parameters(), 0.003, eps=1e-3)
    plain = PlainLoop(model, optimizer, 1, *layout[1:])
    options = options_for(*layout).outputMode(poptorch.OutputMode.All)
    trainer = poptorch.trainingModel(model, options, optimizer)
    rows = 6 * math.prod(layout)

    def train(finished=4):
        tokens, labels = torch.randint(11, (rows, 5)), torch.randint(3, (rows,))
        parts = list(zip(tokens.chunk(4), labels.chunk(4), strict=True))
        expected = torch.cat([plain(*part)[1].flatten() for part in parts[:finished]])
        if finished < 4:
            parts[finished][0][-1, -1] = 11
        torch.testing.assert_close(trainer(tokens, labels)[1], expected, rtol=1e-3, atol=1e-4)

    train()
    train()
    assert trainer._executable.session.frame.device.type == "cuda"
    with pytest.raises(poptorch.Error, match="An index in layer 'embedding'"):
        train(finished=2)
    assert_same_weights(model, plain.model, rtol=1e-3, atol=1e-4)
    optimizer.param_groups[0]["lr"] = 0.001
    trainer.setOptimizer(optimizer)
    train()
    trainer.detachFromDevice()
    assert trainer._executable.session.frame.device == CPU
    plain.buffers = [[x.clone() for x in plain.buffers[0]] for _ in plain.buffers]
    train()
    assert_same_weights(model, plain.model, rtol=1e-3, atol=1e-4)
    trainer.destroy()


class HalfEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(64, 2, 64, 0.0, batch_first=True).half()

    def forward(self, x):
        y = self.layer(x)
        return y, poptorch.identity_loss((y.float() - 1).square().mean(), "sum")


def half_trainer():
    torch.manual_seed(0)
    model = HalfEncoder()
    return poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), 0.01))


def test_no_product_of_a_half_models_training_step_is_widened(monkeypatch):
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    trainer = half_trainer()
    trainer.compile(torch.ones(2, 8, 64).half())
    program = trainer._executable.session.step.program
    (segment,), _ = lower(program.segments, program.slots, CPU)
    assert operand_types(segment, "attention") == [torch.float16] * 2
    assert operand_types(segment, "mm") == [torch.float16] * 11
    trainer.destroy()


def test_a_half_model_trains_on_fused_attention(gpu, monkeypatch):
    batches = torch.randn(5, 2, 8, 64).half()

    def results():
        trainer = half_trainer()
        found = [trainer(batch) for batch in batches]
        trainer.destroy()
        return found

    with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
        on_gpu = results()
    monkeypatch.delenv("ABELE_DEVICES")
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    torch.testing.assert_close(on_gpu, results(), rtol=0.02, atol=0.02)


class WithCuts(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.on_host = poptorch.CPU(lambda x: torch.from_numpy(np.sort(x.numpy())), "sort")

    def forward(self, x):
        (x,) = poptorch.for_loop(3, lambda x: self.layer(x).tanh(), [self.on_host(x)])
        return functional.dropout(x), x.argmax(1)


@pytest.mark.parametrize("make", [WithCuts, lambda: nn.Sequential(nn.Linear(4, 9), nn.Dropout())])
@pytest.mark.parametrize("mode", [poptorch.OutputMode.All, poptorch.OutputMode.Sum])
def test_inference_draws_the_numbers_of_the_cpu(gpu, make, mode, monkeypatch):
    model, batches = make(), torch.randn(3, 12, 4)

    def results():
        options = options_for(3, replicas=2).randomSeed(5).outputMode(mode)
        executor = poptorch.inferenceModel(model, options)
        found = [executor(batch) for batch in batches]
        executor.destroy()
        return found

    on_gpu = results()
    monkeypatch.delenv("ABELE_DEVICES")
    monkeypatch.setenv("ABELE_BACKEND", "replay")
    torch.testing.assert_close(on_gpu, results())


def test_a_popart_session(gpu):
    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [2, 3]))
    weight = builder.addInitializedInputTensor(np.ones((3, 2), np.float32))
    product = builder.aiOnnx.matmul([x, weight])
    loss = builder.aiGraphcore.identityloss([product], popart.ReductionType.Sum)
    with popart.DeviceManager().acquireAvailableDevice(1) as device:
        flow = popart.DataFlow(4, [loss])
        session = popart.TrainingSession(
            builder.getModelProto(), flow, loss, popart.ConstSGD(0.125), device
        )
        session.prepareDevice()
        session.weightsFromHost()
        anchors, before = session.initAnchorArrays(), torch.cuda.memory_allocated()
        session.run(popart.PyStepIO({x: np.ones((4, 2, 3), np.float32)}, anchors))
    assert before > 0
    assert anchors[loss].tolist() == [12, 9, 6, 3]
