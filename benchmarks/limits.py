"""How close a training step comes to what the machine's arithmetic and memory allow."""

import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from step_workloads import Job
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.flop_counter import FlopCounterMode
from workloads import Workload

import poptorch

_SIZE = 1024


class Work(NamedTuple):
    flops: float
    """The operations in matrix products and convolutions. One in float64 counts as two."""
    traffic: float
    """The bytes of reading and writing each weight and moment once an update."""


@dataclass(frozen=True)
class Limits:
    flops: float
    """The best float32 matrix-product rate of MKL, oneDNN and Abele, per second."""
    bandwidth: float
    """Bytes read and written per second by a pass over 32 MB."""

    def share(self, work: Work, seconds: float) -> str:
        """The least time that `work` could take, as a share of `seconds`."""
        shares = {
            "arithmetic": work.flops / self.flops / seconds,
            "memory": work.traffic / self.bandwidth / seconds,
        }
        name = max(shares, key=shares.__getitem__)
        return f"{shares[name]:.0%} of {name}"


def measure_limits() -> Limits:
    x, layer = torch.randn(_SIZE, _SIZE), nn.Linear(_SIZE, _SIZE, bias=False)
    os.environ["ABELE_BACKEND"] = "native"
    ours = poptorch.inferenceModel(layer)
    del os.environ["ABELE_BACKEND"]
    weight = layer.weight.detach()
    products = [lambda: x @ weight, lambda: ours(x)]
    if torch.backends.mkldnn.is_available():
        blocked, blocked_weight = x.to_mkldnn(), weight.to_mkldnn()
        products.append(lambda: nn.functional.linear(blocked, blocked_weight))
    memory = torch.ones(8 << 20)
    return Limits(
        2 * _SIZE**3 / min(map(_best_time, products)),
        2 * memory.nbytes / _best_time(lambda: memory.mul_(1.0)),
    )


def _best_time(call: Callable[[], object]) -> float:
    times = []
    for _ in range(30):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def work_of_update(workload: Workload) -> Work:
    batch = [tensor[: workload.micro_batch] for tensor in workload.batch()]
    tensors = 1 if workload.optimizer == "SGD" else 3
    traffic = 2 * tensors * sum(weight.nbytes for weight in workload.model().parameters())
    return Work(count_products(lambda: workload.model()(*batch).backward()), traffic)


def work_of_call(job: Job) -> Work:
    """The mean for a call of its step, with the Python around it."""
    updated: list[Tensor] = []

    def note(optimizer: Optimizer, *_: object) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                updated.extend([weight, *optimizer.state[weight].values()])

    with register_optimizer_step_post_hook(note):
        flops = count_products(lambda: list(islice(job.loop(job.step), job.calls)))
    flops *= 1 + any(tensor.dtype == torch.float64 for tensor in updated)
    return Work(flops / job.calls, 2 * sum(tensor.nbytes for tensor in updated) / job.calls)


def count_products(run: Callable[[], object]) -> int:
    """The operations in the matrix products and convolutions of `run`, done plainly."""
    plain = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    grouped = {torch.ops.aten.convolution_backward: _convolution_backward}
    counter = FlopCounterMode(display=False, custom_mapping=grouped)
    counter.mod_tracker = _NoLayers()
    with plain, sdpa_kernel(SDPBackend.MATH), counter:
        run()
    return counter.get_total_flops()


class _NoLayers(nullcontext):
    """Stands in for torch's tracker of modules, whose hooks fail under `autograd.grad`."""

    parents = ("Global",)


def _convolution_backward(grad, _input, weight, *rest, out_shape) -> int:
    # Torch's own count ignores groups.
    return 2 * grad.numel() * weight[1:].numel() * sum(rest[-1][:2])
