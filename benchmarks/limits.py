"""How close a training step comes to what the machine's arithmetic and memory allow."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from workloads import Workload

import poptorch

_SIZE = 1024


@dataclass(frozen=True)
class Limits:
    flops: float
    """The best float32 matrix-product rate of MKL, oneDNN and Abele, per second."""
    bandwidth: float
    """Bytes read and written per second by a pass over 32 MB."""

    def share(self, workload: Workload, seconds: float) -> str:
        """The least time that one update could take, as a share of `seconds`."""
        shares = {
            "arithmetic": _products(workload) / self.flops / seconds,
            "memory": _state_traffic(workload) / self.bandwidth / seconds,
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


def _products(workload: Workload) -> int:
    """The floating-point operations in one update's matrix products and convolutions."""
    batch = [tensor[: workload.micro_batch] for tensor in workload.batch()]
    plain = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    grouped = {torch.ops.aten.convolution_backward: _convolution_backward}
    counter = FlopCounterMode(display=False, custom_mapping=grouped)
    with plain, sdpa_kernel(SDPBackend.MATH), counter:
        workload.model()(*batch).backward()
    return counter.get_total_flops()


def _convolution_backward(grad, _input, weight, *rest, out_shape) -> int:
    # Torch's own count ignores groups.
    return 2 * grad.numel() * weight[1:].numel() * sum(rest[-1][:2])


def _state_traffic(workload: Workload) -> int:
    """The bytes of reading and writing each weight and moment once."""
    tensors = 1 if workload.optimizer == "SGD" else 3
    return 2 * tensors * sum(weight.nbytes for weight in workload.model().parameters())
