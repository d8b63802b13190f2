from functools import partial

import numpy as np
import pytest
import torch
from stepping import assert_like_eager
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from abele import capture
from abele.functional.substitutes import call_substituted, eager_substitutes, torch_patched

GRU = nn.GRU(4, 3).requires_grad_(False)


class Substituting(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return call_substituted(eager_substitutes(), func, *args, **kwargs or {})


def set_data(x, labels):
    y = x.clone()
    y.data = x * 2
    return y


def assign_at_a_scalar(x, labels):
    y = x.clone()
    y[labels[0]] = x[labels[1]]
    return y


def packed(x, labels):
    sequence = rnn.pack_padded_sequence(x, torch.tensor([5, 3]))
    return rnn.pad_packed_sequence(GRU(sequence)[0])[0]


CASES = {
    "data": set_data,
    "tolist": lambda x, labels: x * torch.arange(3).tolist()[2],
    "numpy": lambda x, labels: x * torch.arange(3).numpy()[2].item(),
    "asarray": lambda x, labels: x * np.asarray(torch.arange(3), np.float32)[2].item(),
    "one_hot": lambda x, labels: x * functional.one_hot(labels, 4),
    "gaussian": lambda x, labels: functional.gaussian_nll_loss(x, x * 2, x.abs(), full=True),
    "tensor_split": lambda x, labels: x.tensor_split(torch.arange(1, 3)),
    "tensor": lambda x, labels: x.sum() * torch.tensor([[labels[0], 2], [7, labels[1]]]),
    "ctc": lambda x, labels: functional.ctc_loss(x.log_softmax(2), labels, [5, 4], [1, 1]),
    "scalar index": assign_at_a_scalar,
    "recurrent": lambda x, labels: GRU(x),
    "packed": packed,
    "checkpoint": lambda x, labels: checkpoint(torch.sin, x, use_reentrant=False),
}


@pytest.mark.parametrize("case", CASES)
def test_substitutes_keep_the_eager_meaning_with_no_front_end(case):
    def function(x, labels):
        if capture.active() is None:
            return CASES[case](x, labels)
        with torch_patched(), Substituting():
            return CASES[case](x, labels)

    assert_like_eager(function, torch.randn(5, 2, 4), torch.tensor([3, 1]))


def test_tables_are_tried_in_turn_and_then_the_function():
    tables = [{abs: lambda x: "first" if x == 1 else NotImplemented}, {}]
    tables.append({abs: lambda x: "last" if x > 0 else NotImplemented})
    assert [call_substituted(tables, abs, x) for x in (1, 2, -3)] == ["first", "last", 3]


def test_ctc_takes_its_arguments_by_position_or_by_name():
    # A function mode is handed them in one form, but `abele.compile` passes on the caller's.
    ctc = partial(call_substituted, eager_substitutes(), functional.ctc_loss)
    x, labels = torch.randn(5, 2, 4).log_softmax(2), torch.tensor([3, 2])
    expected = functional.ctc_loss(x, labels, [5, 4], [1, 1], 1, "sum")
    assert ctc(x, labels, [5, 4], [1, 1], 1, "sum") == expected
    named = {"input_lengths": [5, 4], "target_lengths": [1, 1], "blank": 1, "reduction": "sum"}
    assert ctc(x, labels, **named) == expected
