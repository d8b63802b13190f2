"""How to port a Poplar op, shown on GPT-2's: `abele run --ops remap.py train_gpt2.py ...`.

Abele has its own port of this op, so GPT-2 also runs without this file, which replaces that port.
"""

from torch import Tensor

from abele import custom_ops


@custom_ops.register("ai.graphcore", "RemapCE")
def remap(x: Tensor, grain_size: int, debug_str: str = "") -> Tensor:
    """A copy of `x`. On an IPU it is spread over the tiles, `grain_size` elements at a time."""
    return x.clone()
