import itertools

import pytest
import torch

from abele.capture import Recorder
from abele.ir.graph import calls, compute, map_tensors, tensors_of
from abele.rules.optimizers import FOREACH

SHAPES = [(3, 3), (), (5,)]


def assert_recorded_as_eager(operator, args, kwargs, **tolerances):
    """Compares the results, and what the arguments hold afterwards."""
    known = {}

    def placeholder(real):
        traced = recorder.input_like(real)
        known[recorder.node(traced)] = real
        return traced

    with Recorder(FOREACH).recording() as recorder, torch.no_grad():
        traced = map_tensors(placeholder, (args, kwargs))
        nodes = list(map(recorder.node, tensors_of([operator(*traced[0], **traced[1]), traced])))
    for node in calls(recorder.tape.graph):
        assert "foreach" not in str(node.target) and "fused" not in str(node.target)
        known[node] = compute(node, known.__getitem__)
    copies = map_tensors(torch.clone, (args, kwargs))
    expected = list(tensors_of([operator(*copies[0], **copies[1]), copies]))
    torch.testing.assert_close([known[node] for node in nodes], expected, **tolerances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_every_operator_on_lists(dtype):
    operators = [operator for operator in FOREACH if "foreach" in str(operator)]
    assert len(operators) > 130
    for operator in operators:
        shapes = [(3, 3)] * 3 if "_mm" in str(operator) else SHAPES
        args, kwargs = [], {}
        for argument in operator._schema.arguments:
            given = {
                "List[Tensor]": [(torch.rand(shape) * 0.8 + 0.1).to(dtype) for shape in shapes],
                "List[number]": [0.5, 2, -0.3],
                "Tensor": torch.rand(3).double() if argument.name == "scalars" else torch.rand(()),
                "number": 0.7,
            }.get(str(argument.type))
            if given is not None:
                kwargs.update({argument.name: given}) if argument.kwarg_only else args.append(given)
        assert_recorded_as_eager(operator, args, kwargs)


def test_lists_of_different_lengths_are_refused():
    with Recorder(FOREACH).recording(), pytest.raises(RuntimeError, match="lists"):
        torch._foreach_add([torch.ones(2)], [torch.ones(2)] * 2)


ADAM = {"beta1": [0.9], "beta2": [0.99], "eps": [1e-3], "amsgrad": [False, True]}
FUSED = {
    torch._fused_adam_: (5, ADAM),
    torch._fused_adamw_: (5, ADAM),
    torch._fused_adagrad_: (3, {"lr_decay": [0.1], "eps": [1e-3]}),
    torch._fused_sgd_: (
        3,
        {"momentum": [0, 0.9], "dampening": [0.1]}
        | dict.fromkeys(["nesterov", "is_first_step"], (False, True)),
    ),
}
COMMON = [
    {"lr": 0.1, "weight_decay": 0, "maximize": False},
    {"lr": torch.tensor(0.1), "weight_decay": 0.2, "maximize": True},
    *(
        {"lr": 0.1, "weight_decay": 0.2, "maximize": False}
        | {"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(found)}
        for found in (0.0, 1.0)
    ),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("operator", FUSED, ids=lambda operator: operator.__name__)
def test_fused_optimizers(operator, dtype):
    count, choices = FUSED[operator]
    for common, *chosen in itertools.product(COMMON, *choices.values()):
        options = common | dict(zip(choices, chosen, strict=True))
        lists = [[torch.rand(shape).to(dtype) for shape in SHAPES] for _ in range(count)]
        if options.get("amsgrad") is False or options.get("momentum") == 0:
            lists[-1] = []
        if "momentum" not in options:
            lists.append([torch.tensor(step) for step in (1.0, 2.0, 70.0)])
        tolerance = 8 * torch.finfo(dtype).eps
        assert_recorded_as_eager(operator, lists, options, rtol=tolerance, atol=tolerance)
