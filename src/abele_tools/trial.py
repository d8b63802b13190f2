"""Trains a small model on native code and compares it with eager PyTorch.

`abele doctor` runs this in a process of its own, since a bad compiler's output may crash. The last
line printed has the instruction set, the threads that the code asked for, and those that it got.
"""

import copy
import json
import sys

import torch
from torch import Tensor

import poptorch
from abele.backends.native import NativeExecutable


class _Model(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return poptorch.identity_loss(super().forward(x).tanh().square().mean(), "sum")


def _train() -> None:
    torch.manual_seed(0)
    model, x = _Model(8, 8), torch.randn(4, 8)
    eager = copy.deepcopy(model)
    options = poptorch.Options().useIpuModel(True)
    executor = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), 0.1))
    executor(x)
    eager(x).backward()
    assert eager.weight.grad is not None
    if not torch.allclose(model.weight, eager.weight - 0.1 * eager.weight.grad, atol=1e-5):
        sys.exit(
            "The compiled code gave wrong numbers. Name another compiler in CXX, and remove what "
            "this one built with `abele cache --clear`."
        )
    code = executor._executable and executor._executable.session.chooser.native
    assert isinstance(code, NativeExecutable)
    print(json.dumps(code.resources()))


if __name__ == "__main__":
    try:
        _train()
    except poptorch.Error as error:
        sys.exit(str(error))
