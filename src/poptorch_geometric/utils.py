"""Helpers for checking that a model trains under PopTorch as it does in eager PyTorch."""

import copy
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing

import poptorch
from poptorch._structures import rebuild, tensors_in

Arguments = Sequence[Any]

_RTOL, _ATOL = 1.3e-6, 1e-5
"""Torch's tolerances for float32."""


def set_aggregation_dim_size(model: nn.Module, dim_size: int) -> None:
    """Make each message-passing layer of `model` aggregate into `dim_size` nodes."""
    for layer in model.modules():
        if isinstance(layer, MessagePassing):
            layer.register_aggregate_forward_pre_hook(functools.partial(_with_dim_size, dim_size))


def _with_dim_size(dim_size: int, layer: nn.Module, inputs: tuple[dict[str, Any]]) -> Any:
    return inputs[-1] | {"dim_size": dim_size}


class TrainingStepper:
    """Trains `model` eagerly and a copy through PopTorch, and raises AssertionError if they part.

    In training, `forward` must return its output and its loss. Lazy layers must be initialised.

    Args:
        optimizer: The class of both optimizers. They get the parameters and `lr`.
        enable_fp_exception: Make an infinity or NaN in the compiled model an error.
        equal_nan: Let NaN match NaN. Otherwise it does so only in a weight that began as NaN.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.001,
        optimizer: Callable[..., Any] = poptorch.optim.Adam,
        options: poptorch.Options | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        enable_fp_exception: bool = True,
        equal_nan: bool = False,
    ):
        self.lr, self.rtol, self.atol, self.equal_nan = lr, rtol, atol, equal_nan
        self.options = options.clone() if options else poptorch.Options()
        if enable_fp_exception:
            self.options.Precision.enableFloatingPointExceptions(True)
        self.setup_cpu(model, optimizer)
        self.setup_ipu(model, optimizer)
        self._began_as_nan = {name: x.isnan() for name, x in model.named_parameters()}
        self.check_parameters()

    def setup_cpu(self, model: nn.Module, optimizer: Callable[..., Any]) -> None:
        self.cpu_model = model
        self.optimizer = self._optimizer_for(model, optimizer)

    def setup_ipu(self, model: nn.Module, optimizer: Callable[..., Any]) -> None:
        self.ipu_model = copy.deepcopy(model)
        if own := self._optimizer_for(self.ipu_model, optimizer):
            self.training_model = poptorch.trainingModel(self.ipu_model, self.options, own)
        else:
            self.training_model = poptorch.inferenceModel(self.ipu_model, self.options)

    def cpu_step(self, batch: Arguments) -> tuple[Any, Tensor]:
        """One eager update. Returns the output and the loss."""
        out, loss = self.cpu_model(*_cloned(batch))
        if self.optimizer:
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return out, loss

    def ipu_step(self, batch: Arguments, copy_weights: bool = True) -> tuple[Any, Tensor]:
        """One compiled update. Returns the output and the loss."""
        out, loss = self.training_model(*_cloned(batch))
        if copy_weights and self.optimizer:
            self.training_model.copyWeightsToHost()
        return out, loss

    def run(self, num_steps: int, batch: Arguments, padded_batch: Arguments | None = None) -> None:
        """Make `num_steps` updates, and compare outputs, losses and weights after each.

        If there is a `padded_batch`, the compiled model gets it, and its extra rows are ignored.
        """
        self.cpu_model.train()
        self.ipu_model.train()
        for step in range(1, num_steps + 1):
            expected, expected_loss = self.cpu_step(batch)
            actual, loss = self.ipu_step(batch if padded_batch is None else padded_batch)
            if padded_batch is not None:
                pairs = zip(tensors_in(actual), tensors_in(expected), strict=True)
                actual = rebuild(actual, (x[tuple(map(slice, y.shape))] for x, y in pairs))
            self.assert_close(actual, expected, f"The output of step {step}")
            self.assert_close(loss, expected_loss, f"The loss of step {step}")
            self.check_parameters()

    def run_inference(self, batch: Arguments) -> None:
        """Compare the results of the two models in evaluation mode."""
        executor = poptorch.inferenceModel(self.ipu_model.eval(), self.options)
        try:
            actual = executor(*_cloned(batch))
        finally:
            executor.destroy()
        with torch.no_grad():
            self.assert_close(actual, self.cpu_model.eval()(*_cloned(batch)), "The output")

    def check_parameters(self) -> None:
        """Compare the two models' weights."""
        compiled = dict(self.ipu_model.named_parameters())
        for name, expected in self.cpu_model.named_parameters():
            unset = self._began_as_nan[name] & expected.isnan() & compiled[name].isnan()
            pair = (x.detach().masked_fill(unset, 0) for x in (compiled[name], expected))
            self.assert_close(next(pair), next(pair), f"The parameter {name}")

    def assert_close(self, actual: Any, expected: Any, id: str) -> None:
        """Compare the tensors in two results. `id` says what they are."""
        for x, y in itertools.zip_longest(tensors_in(actual), tensors_in(expected)):
            if x is None or y is None:
                raise AssertionError(f"{id} has different numbers of tensors in the two models.")
            torch.testing.assert_close(
                x,
                y,
                rtol=_RTOL if self.rtol is None else self.rtol,
                atol=_ATOL if self.atol is None else self.atol,
                equal_nan=self.equal_nan,
                check_dtype=False,  # PopTorch narrows 64-bit types.
                msg=lambda details: f"{id} differs between PopTorch and eager PyTorch. {details}",
            )

    def benchmark(
        self, num_steps: int, batch: Arguments, devices: str | Iterable[str] = "ipu"
    ) -> dict[str, float]:
        """The seconds that `num_steps` updates take after a first, as "ipu_time" or "cpu_time"."""
        steps: dict[str, Callable[[Arguments], Any]] = {
            "ipu": functools.partial(self.ipu_step, copy_weights=False),
            "cpu": self.cpu_step,
        }
        times = {}
        for device in [devices] if isinstance(devices, str) else devices:
            if device not in steps:
                raise ValueError(f"The devices are 'ipu' and 'cpu', but not {device!r}.")
            steps[device](batch)
            start = time.perf_counter()
            for _ in range(num_steps):
                steps[device](batch)
            times[f"{device}_time"] = time.perf_counter() - start
        return times

    def _optimizer_for(self, model: nn.Module, optimizer: Callable[..., Any]) -> Any:
        parameters = list(model.parameters())
        return optimizer(parameters, lr=self.lr) if parameters else None


def _cloned(batch: Arguments) -> Any:
    """A model may change its arguments, which the other model must not see."""
    return rebuild(batch, (tensor.detach().clone() for tensor in tensors_in(batch)))
