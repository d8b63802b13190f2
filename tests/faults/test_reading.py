"""However a trained module is read or changed, it has its training, and keeps the change."""

import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils import dlpack

import poptorch

ONES = torch.ones(2)


class Descending(nn.Module):
    """Each update lowers `weight`, `bias` and `count` by 1. Nothing changes `gain`."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
        self.count, self.gain = nn.Buffer(torch.zeros(2)), nn.Buffer(torch.ones(2))

    def forward(self, x):
        self.count.sub_(1)
        return poptorch.identity_loss((self.weight + self.bias) * x * self.gain, "sum")


def trained(model):
    trainer = poptorch.trainingModel(model, None, torch.optim.SGD(model.parameters(), 1))
    trainer(ONES)
    return trainer


def values(model):
    return {name: tensor[0].item() for name, tensor in model.state_dict().items()}


def as_data(tensor):
    (other := torch.zeros(2)).data = tensor
    return other


READERS = {
    "tensor": torch.tensor,
    "as_tensor": lambda old: torch.as_tensor(old, dtype=torch.float64),
    "asarray": lambda old: torch.asarray(old, copy=True, requires_grad=False),
    "new_tensor": ONES.new_tensor,
    "Tensor": torch.Tensor,
    "Parameter": nn.Parameter,
    "data": lambda old: old.data,
    "as data": as_data,
    "numpy": lambda old: old.numpy(force=True),
    "DLPack": lambda old: torch.from_dlpack(dlpack.to_dlpack(old)),
    "copy_": lambda old: torch.zeros(2).copy_(old),
    "storage": lambda old: torch.empty(0).set_(old.untyped_storage()),
    "vmap": torch.vmap(torch.clone),
    "TorchScript": lambda old: torch.jit.CompilationUnit("def f(x):\n return 1*x\n").f(old),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", ["weight", "count"])
def test_an_old_reference_has_the_training_for_every_reader(name, backend):
    old = getattr(model := Descending(), name)
    trainer, seen = trained(model), {}
    for updates, (reader, read) in enumerate(READERS.items(), 1):
        seen[reader] = read(old)[0].item() + updates
        trainer(ONES)
    assert seen == dict.fromkeys(READERS, 0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_weight_gets_its_own_memory_back(mode):
    model = Descending()
    alias, address = model.weight.detach(), model.weight.data_ptr()
    with mode():
        trainer = trained(model)
        kept = torch.tensor(model.count.tolist())
    assert (model.weight.data_ptr(), alias[0], kept[0]) == (address, -1, -1)
    assert model.weight.requires_grad and not model.weight.is_inference()
    alias.fill_(9)
    trainer(ONES)
    assert alias[0] == 9 and model.weight[0] == -2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.gain.fill_(1),
        lambda model: model.gain.data.copy_(ONES),
        lambda model: setattr(model, "gain", ONES.clone()),
        lambda model: model.load_state_dict({"gain": ONES}, strict=False),
    ],
)
def test_copying_a_changed_constant_keeps_the_training(change, caplog):
    trainer = trained(model := Descending())
    change(model)
    trainer.copyWeightsToDevice()
    trainer(ONES)
    assert values(model) == {"weight": -2, "bias": -2, "count": -2, "gain": 1}
    assert not caplog.records


def test_copying_an_unchanged_module_undoes_the_training_and_says_so(caplog):
    trainer = trained(model := Descending())
    trainer.copyWeightsToDevice()
    trainer(ONES)
    assert model.weight[0] == -1 and "undoes the training" in caplog.text


def test_using_a_constant_fetches_nothing():
    trainer = trained(model := Descending())
    assert model.gain.sum() == 2 and trainer.copyWeightsToHostIfNeeded()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dropped", [False, True])
def test_a_new_parameter_is_not_overwritten_by_the_old_ones_training(size, dropped):
    old = (model := Descending()).weight
    trainer = trained(model)
    model.weight = nn.Parameter(torch.full((size,), 7.0))
    if dropped:
        del trainer
        gc.collect()
    else:
        trainer.destroy()
    assert (model.weight[0], old[0], model.bias[0]) == (7, -1, -1)


def test_a_parameter_that_is_put_in_between_calls_gets_the_later_training():
    trainer = trained(model := Descending())
    model.load_state_dict(dict.fromkeys(values(model), ONES) | {"weight": 7 * ONES})
    model.bias = nn.Parameter(5 * ONES)
    trainer.copyWeightsToDevice()
    trainer(ONES)
    assert values(model) == {"weight": 6, "bias": 4, "count": 0, "gain": 1}


def test_a_removed_parameter_is_named_and_costs_no_training(caplog):
    trainer = trained(model := Descending())
    prune.identity(model, "weight")
    trainer(ONES)
    with pytest.raises(poptorch.Error, match="weight has been removed"):
        trainer.copyWeightsToDevice()
    trainer.destroy()
    assert (model.weight_orig[0], model.bias[0]) == (-2, -2)
    assert caplog.text.count("weight has been removed") == 1


def test_two_trainers_can_share_a_constant():
    first, second = Descending(), Descending()
    second.gain = first.gain
    trainers = trained(first), trained(second)
    first.gain.fill_(2)
    for trainer in trainers:
        trainer.copyWeightsToDevice()
        trainer(ONES)
    assert values(first) == values(second) == {"weight": -3, "bias": -3, "count": -2, "gain": 2}
    assert type(first.gain) is torch.Tensor
