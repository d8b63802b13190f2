import pytest
import torch
from small_models import Lambda, WithLoss, assert_trains_like_eager, infer
from torch import distributions, nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils import checkpoint

import poptorch

HALF, FLOAT = torch.float16, torch.float32


def test_tensors_are_on_the_ipu_and_every_spelling_of_it_works():
    def function(x):
        assert (x.device.type, x.is_ipu, poptorch.isRunningOnIpu()) == ("ipu", True, True)
        assert "<unavailable>" in f"{x} {x!r}"
        devices = ["ipu", "ipu:0", torch.device("ipu"), x.device, "cpu"]
        with torch.autocast(x.device.type, enabled=False):
            made = [torch.ones(2, device=d) + on_host.to(d) + x.new_ones(2) for d in devices]
        return sum(made) + x.cpu() + on_host.to(x)

    on_host = torch.ones(2)
    assert infer(function, torch.ones(2)).tolist() == [17, 17]
    assert not poptorch.isRunningOnIpu()


def test_64_bit_types_become_32_bit_ones():
    def function(x, labels):
        assert (x.dtype, labels.dtype, x.argmax().dtype) == (FLOAT, torch.int32, torch.int32)
        assert x.frexp().exponent.dtype == torch.int32
        return x.double(), labels.long(), x.gather(0, labels.int()), labels.to(torch.int16)

    results = infer(function, torch.rand(2, dtype=torch.float64), torch.tensor([1, 0]))
    assert [x.dtype for x in results] == [FLOAT, torch.int32, FLOAT, torch.int16]


def test_an_integer_that_does_not_fit_is_an_error():
    with pytest.raises(poptorch.Error, match="does not fit in 32 bits"):
        infer(lambda x: x * x, torch.tensor([1 << 20]))


def test_bits_are_those_of_32_bit_values():
    def function(x):
        return (x.view(torch.int32) & -0x10000).view(FLOAT)

    x = torch.randn(4)
    assert torch.equal(infer(function, x), function(x))


LAYERS = {
    "linear": lambda: nn.Linear(4, 2),
    "convolution": lambda: nn.Conv1d(4, 2, 3),
    "transposed convolution": lambda: nn.ConvTranspose1d(4, 2, 3),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "layer norm": lambda: nn.LayerNorm(4),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
}


@pytest.mark.parametrize(("data", "weights"), [(HALF, FLOAT), (FLOAT, HALF), (HALF, HALF)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_returns_the_dtype_of_its_input(name, data, weights):
    layer, x = LAYERS[name](), torch.randn(3, 4, 4)
    expected = layer(x).detach()
    before = [weight.detach().clone() for weight in layer.to(weights).parameters()]
    (result,), _ = poptorch.trainingModel(WithLoss(layer))(x.to(data))
    torch.testing.assert_close(result, expected.to(data), rtol=0.01, atol=0.01)
    assert {weight.dtype for weight in layer.parameters()} == {weights}
    assert not torch.equal(before[0], next(layer.parameters()))


@pytest.mark.parametrize(
    "function",
    [
        torch.add,
        torch.matmul,
        functional.mse_loss,
        lambda x, y: torch.lerp(x, y, y),
        lambda x, y: torch.einsum("ij,jk", x, y),
        lambda x, y: x.index_add(0, torch.tensor([1, 1]), y),
        lambda x, y: functional.scaled_dot_product_attention(x, y, y),
    ],
)
def test_other_mixtures_are_promoted(function):
    x, y = torch.randn(2, 2).half(), torch.randn(2, 2)
    torch.testing.assert_close(infer(function, x, y), function(x.float(), y))


def test_a_tensor_changed_in_place_keeps_its_dtype():
    def function(y):
        x = torch.zeros(2, dtype=HALF)
        x.index_add_(0, torch.tensor([1, 1]), y)
        x[torch.tensor([0])] = y[:1]
        return x

    torch.testing.assert_close(infer(function, torch.ones(2)), torch.tensor([1, 2], dtype=HALF))


def test_distributions():
    def function(mean):
        normal = distributions.Normal(mean, 2.0)
        waits = distributions.Exponential(0.5).sample(mean.shape)
        return normal.rsample(), waits, distributions.Gamma(mean, 1.0).sample()

    draws = infer(function, torch.full((50, 80), 3.0), options=poptorch.Options().randomSeed(0))
    assert [x.shape for x in draws] == [(50, 80)] * 3
    assert [x.mean().item() for x in draws] == pytest.approx([3, 2, 3], abs=0.15)


def test_hooks_and_custom_gradients_are_part_of_the_graph():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.layer.bias, None

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)
            self.layer.register_forward_pre_hook(lambda _, args: args[0] + 1)
            self.layer.register_forward_hook(lambda _, __, result: result * 2)

        def forward(self, x):
            y = self.layer(x)
            y.register_hook(lambda grad: grad.clamp(-0.2, 0.2))
            return Scaled.apply(y, self.layer)

    assert_trains_like_eager(Model(), torch.randn(2, 3))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_buffer_that_a_hook_changes_reaches_the_module(accumulation):
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            y.register_hook(self.note)
            return poptorch.identity_loss(y, "sum")

        def note(self, grad):
            self.total.add_(grad.sum())

    model, options = Model(3, 3), poptorch.Options()
    model.register_buffer("total", torch.zeros(()))
    options.Training.gradientAccumulation(accumulation)
    poptorch.trainingModel(model, options)(torch.randn(4, 3))
    assert model.total == 4 * 3


class Quantized(nn.Linear):
    """Uses rounded weights and activations, and trains the unrounded weights."""

    def forward(self, x):
        exact = self.weight.data
        self.weight.data = (exact * 4).round() / 4
        y = super().forward(x).exp()
        y.data = y.data.round()
        whole = torch.cat([y, y], 1)
        part = whole[:, 1::2]
        part.data = -part.data
        self.weight.data = exact
        return y * y, part * part, whole


class Clipped(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.2, 0.2)
        return super().forward(x)


@pytest.mark.parametrize("kind", [Quantized, Clipped])
def test_assigning_to_data_leaves_earlier_aliases_alone(kind):
    assert_trains_like_eager(kind(3, 3), torch.randn(2, 3))


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_may_ask_for_sparse_gradients(kind):
    assert_trains_like_eager(kind(5, 3, sparse=True), torch.tensor([[1, 2], [4, 1]]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_torch_checkpoints_repeat_their_dropout_with_the_current_weights(reentrant):
    class Model(nn.Module):
        def __init__(self, marked):
            super().__init__()
            torch.manual_seed(1)
            self.marked, self.first = marked, nn.Linear(4, 4)
            self.block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh(), nn.Linear(4, 4))

        def forward(self, x):
            if self.marked:
                return checkpoint.checkpoint(self.block, self.first(x), use_reentrant=reentrant)
            return self.block(self.first(x))

    x, models = torch.randn(24, 4), [Model(False), Model(True)]
    for model in models:
        options = poptorch.Options().randomSeed(0).deviceIterations(3)
        poptorch.trainingModel(WithLoss(model), options)(x)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())
    models[1](x).sum().backward()
    assert models[1].block[0].weight.grad.any()


class Packing(nn.Module):
    def __init__(self, kind, lengths):
        super().__init__()
        self.layer, self.lengths = kind(3, 2, bidirectional=True), lengths

    def forward(self, x, lengths=None):
        lengths = self.lengths if lengths is None else lengths
        packed, last = self.layer(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(packed, True, padding_value=-1), packed.data, last


@pytest.mark.parametrize(
    ("kind", "lengths"), [(nn.LSTM, [2, 4, 1]), (nn.GRU, torch.tensor([3] * 3))]
)
def test_packed_sequences_of_constant_lengths(kind, lengths):
    assert_trains_like_eager(Packing(kind, lengths), torch.randn(3, 5, 3))


def test_packed_sequences_of_varying_lengths_are_refused():
    with pytest.raises(poptorch.Error, match="packed sequence, for its lengths"):
        poptorch.inferenceModel(Packing(nn.GRU, None))(torch.ones(2, 5, 3), torch.tensor([2, 4]))


@pytest.mark.parametrize("training", [False, True])
def test_the_masks_of_a_transformer_may_be_inputs(training):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).train(training), torch.randn(2, 3, 4)
    causal = torch.ones(3, 3, dtype=torch.bool).triu(1)
    padding = torch.tensor([[False, False, True], [False] * 3])
    executor = poptorch.inferenceModel(encoder)
    for mask in (causal, torch.eye(3).bool().roll(1, 0)):
        torch.testing.assert_close(executor(x, mask, padding), encoder(x, mask, padding))
    torch.testing.assert_close(infer(lambda x: encoder(x, causal), x), encoder(x, causal))


def setting(x, i):
    x = x.clone()
    x[i, ..., -i] = x[-i, :, 0] * 2
    x[:, i] = 7
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[None, 1:, -i],
        lambda x, i: x[..., i, None, :],
        lambda x, i: x[[0, 1], :, i],
        lambda x, i: x[torch.tensor([[True] * 4, [False] * 4, [True] * 4]), i],
        lambda x, i: x[i, i + 1],
        setting,
    ],
)
def test_a_scalar_tensor_as_an_index(function):
    x, executor = torch.randn(3, 4, 5), poptorch.inferenceModel(Lambda(function))
    for i in torch.tensor([1, 2]):
        torch.testing.assert_close(executor(x, i), function(x, i))


def test_such_an_index_is_checked_and_gives_no_view():
    with pytest.raises(poptorch.Error, match="out of range"):
        infer(lambda x, i: x[i], torch.ones(2), torch.tensor(2))
    with pytest.raises(poptorch.Error, match=r"Write x\[i\] = value"):
        infer(lambda x, i: x[i].zero_(), torch.ones(2), torch.tensor(1))


def test_one_hot_needs_its_size_and_checks_its_labels():
    labels = torch.tensor([2, 0])
    assert infer(functional.one_hot, labels, 3).tolist() == [[0, 0, 1], [1, 0, 0]]
    with pytest.raises(poptorch.Error, match="out of range"):
        infer(functional.one_hot, labels, 2)
    with pytest.raises(poptorch.Error, match="one_hot without num_classes"):
        infer(functional.one_hot, labels)


def test_the_ctc_loss_takes_lists_of_lengths():
    def loss(log_p, labels):
        return functional.ctc_loss(log_p, labels, [5, 4], (2, 1))

    arguments = torch.randn(5, 2, 3).log_softmax(2), torch.tensor([[1, 2], [2, 1]])
    torch.testing.assert_close(infer(loss, *arguments), loss(*arguments))


def test_strided_groups():
    norm, x = nn.GroupNorm(2, 6), torch.randn(2, 6, 3)
    nn.init.normal_(norm.weight)
    expected = torch.empty_like(x)
    for group in range(2):
        expected[:, group::2] = functional.group_norm(x[:, group::2], 1, norm.weight[group::2])
    options = poptorch.Options()
    options._Popart.set("groupNormStridedChannelGrouping", True)
    torch.testing.assert_close(poptorch.inferenceModel(norm, options)(x), expected)


def test_inference_does_not_see_batch_norm_change_its_statistics():
    norm = nn.BatchNorm1d(2)
    model = nn.Sequential(norm, Lambda(lambda _: norm.running_mean + 1))
    assert poptorch.inferenceModel(model)(torch.randn(4, 2)).tolist() == [1, 1]


def test_a_floating_point_exception_names_its_layer_and_spares_the_weights():
    options = poptorch.Options()
    options.Precision.enableFloatingPointExceptions(True)
    model = nn.Sequential(nn.Linear(1, 1, bias=False), Lambda(torch.log))
    nn.init.ones_(model[0].weight)
    executor = poptorch.trainingModel(WithLoss(model), options)
    with pytest.raises(poptorch.Error, match=r"log in layer 'module\.1'"):
        executor(-torch.ones(1))
    assert model[0].weight.item() == 1
    assert executor(torch.ones(1))[1] == 0


@pytest.fixture
def scatter_max():
    """An operator of the name that `torch_scatter` registers, with no kernel."""
    if hasattr(torch.ops.torch_scatter, "scatter_max"):
        yield torch.ops.torch_scatter.scatter_max
        return
    library = torch.library.Library("torch_scatter", "FRAGMENT")
    library.define("scatter_max(Tensor s, Tensor i, int d, Tensor? o, int? n) -> (Tensor, Tensor)")
    yield torch.ops.torch_scatter.scatter_max
    del library


def test_the_operators_of_torch_scatter_are_replaced(scatter_max):
    src, index = torch.tensor([1.0, 5, 2]), torch.tensor([2, 0, 2])
    values, positions = infer(scatter_max, src, index, 0, None, 3)
    assert (values.tolist(), positions.tolist()) == ([5, 0, 2], [1, 3, 2])
    with pytest.raises(poptorch.Error, match="without dim_size"):
        infer(scatter_max, src, index, 0, None, None)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.interpolate(x, scale_factor=1.5, mode="linear"),
        lambda x: functional.interpolate(x[None, None], scale_factor=2, mode="trilinear"),
        lambda x: torch.cat([x, x[:0], x.new_zeros(0, 3, 4)]),
        functional.gelu,
        torch.fft.hfft,
        lambda x: x * torch.tensor([[x.detach().max(), 2, x.argmax(), 0.5]]),
        lambda x: torch.vmap(lambda row: row @ row.t() * torch.arange(3))(x),
        torch.func.grad(lambda x: (x.sin() * x).sum()),
        lambda x: torch.linalg.slogdet(x[..., :3] + 4 * torch.eye(3)).logabsdet,
        lambda x: torch.linalg.lu_solve(*torch.linalg.lu_factor(x[..., :3] + 4 * torch.eye(3)), x),
        lambda x: functional.gaussian_nll_loss(x, x.sin(), x[..., 0].exp(), full=True),
        lambda x: x.tensor_split(torch.tensor([1, 3]), 2),
        lambda x: x.repeat_interleave(torch.tensor([2, 1]), 0),
        lambda x: x * torch.Tensor([1, 2, 3, 4]) * torch.FloatTensor(4).fill_(2),
    ],
)
def test_less_common_operations(function):
    assert_trains_like_eager(nn.Sequential(nn.Linear(4, 4), Lambda(function)), torch.randn(2, 3, 4))


def test_autocast_takes_the_device_type_that_tensors_report():
    def function(x):
        with torch.autocast(x.device.type, torch.bfloat16):
            assert torch.is_autocast_enabled(x.device.type)
            with torch.autocast(device_type=x.device.type, enabled=False):
                exact = x @ x
            return x @ x, exact

    x = torch.randn(3, 3)
    torch.testing.assert_close(infer(function, x), function(x))


def test_batch_norm_can_keep_the_mean_of_all_batches(backend):
    assert_trains_like_eager(nn.BatchNorm1d(5, momentum=None), torch.randn(4, 5))
    layer, x = nn.BatchNorm1d(5, momentum=None), torch.randn(4, 5)
    torch.testing.assert_close(poptorch.inferenceModel(layer)(x), layer(x))


def test_forward_can_differentiate_by_an_input_that_requires_a_gradient(backend):
    class Slope(nn.Linear):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).tanh().sum(), x, create_graph=True)

    assert_trains_like_eager(Slope(3, 2), torch.randn(4, 3, requires_grad=True))


def test_a_list_of_tensors_kept_from_forward_is_explained():
    kept = []
    infer(
        lambda x: kept.extend([x.sum(), x.argmax(), x.any(), torch.ones(()) * 3]) or x,
        torch.ones(2),
    )
    for tensor in kept[:3]:
        with pytest.raises(Exception, match="made while a model was being compiled"):
            torch.tensor([tensor])
    assert torch.tensor(kept[3:]).tolist() == [3]
