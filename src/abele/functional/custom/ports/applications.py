"""The small ops of the applications in graphcore/examples."""

from torch import Tensor

from abele.functional.custom.ports.table import GRAPHCORE, PORTS


@PORTS.register(GRAPHCORE, "RemapCE")
def remap(
    x: Tensor,
    grain_size: int = 0,
    fwd_grain_size: int = 0,
    bwd_grain_size: int = 0,
    fwd_clone_layout: int = 0,
    bwd_clone_layout: int = 0,
    fwd_after_matmul: int = 0,
    bwd_after_matmul: int = 0,
    debug_str: str = "",
) -> Tensor:
    """A copy. The attributes say how an IPU spreads it, and its gradient, over the tiles."""
    return x.clone()


@PORTS.register(GRAPHCORE, "CopyTensor")
def copy(x: Tensor) -> Tensor:
    return x.clone()


@PORTS.register("com.acme", "ExpMovAvg", changes=[1], per_update=True)
def moving_average(weight: Tensor, average: Tensor, momentum: Tensor) -> None:
    """DINO's teacher follows its student."""
    momentum = momentum.reshape(())
    average.data.copy_(momentum * average + (1 - momentum) * weight)
