import collections
import dataclasses
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import poptorch
import poptorch.testing
from poptorch._structures import parser_for, rebuild, tensors_in

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Like a Hugging Face model's output: each value is both a field and an item."""

    loss: torch.Tensor = None

    def __post_init__(self):
        self["loss"] = self.loss


class Rows(list):
    pass


class Box(types.SimpleNamespace):
    pass


class BoxParser(poptorch.ICustomArgParser):
    def yieldTensors(self, struct):
        yield struct.content

    def reconstruct(self, original_structure, tensor_iterator):
        return type(original_structure)(content=next(tensor_iterator))


@pytest.fixture
def parser():
    poptorch.registerCustomArgParser(types.SimpleNamespace, parser := BoxParser())
    yield parser
    poptorch.registerCustomArgParser(types.SimpleNamespace, None)
    assert parser_for(Box()) is None


def test_rebuilding_replaces_every_tensor_and_keeps_every_class(parser):
    x = torch.arange(3.0)
    parts = [
        Pair(x, "text"),
        Output(x),
        Rows([x, None]),
        collections.defaultdict(list, b=x, a=(x, x.shape)),
        x.max(0),
        pack_sequence([x]),
        Box(content=x),
    ]
    before = tensors_in(parts)
    replacements = [torch.tensor(n) for n in range(len(before))]
    rebuilt = rebuild(parts, iter(replacements))
    assert len(before) == 10 and tensors_in(rebuilt) == replacements
    assert list(map(type, rebuilt)) == list(map(type, parts))
    assert (rebuilt[0].right, rebuilt[1].loss, rebuilt[3]["a"][1]) == ("text", 1, x.shape)
    assert all(now is then for now, then in zip(tensors_in(parts), before, strict=True))
    assert parser_for(Box()) is parser


def test_a_parser_must_implement_the_interface():
    with pytest.raises(TypeError, match="ICustomArgParser"):
        poptorch.registerCustomArgParser(Box, BoxParser)


def test_allclose_compares_structure_and_values():
    x = torch.ones(2)
    assert poptorch.testing.allclose((x, [x]), (x, [x + 1e-7]))
    for other in [(x, (x,)), (x, [x, x]), (x, [x + 1]), ([x], [x])]:
        assert not poptorch.testing.allclose((x, [x]), other)
