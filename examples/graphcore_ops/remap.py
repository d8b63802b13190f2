"""The custom op of Graphcore's GPT-2 application: `abele run --ops remap.py train_gpt2.py ...`.

BERT and GPT-2 also load `residual_add_inplace_pattern`, which advises Graphcore's compiler on
memory and defines no op. It needs no port, and this file stands in for it too.
"""

from torch import Tensor

from abele import custom_ops


@custom_ops.register("ai.graphcore", "RemapCE")
def remap(x: Tensor, grain_size: int, debug_str: str = "") -> Tensor:
    """A copy of `x`. On an IPU it is spread over the tiles, `grain_size` elements at a time."""
    return x.clone()
