"""Operations that a model may use inside an executor. Each also works in plain PyTorch."""

from poptorch.ops._annotations import (
    Attribute,
    NameScope,
    identity_loss,
    ipu_print_tensor,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from poptorch.ops._blocks import BeginBlock, Block, BlockFunction, removeBlocks
from poptorch.ops._custom_op import custom_op
from poptorch.ops._flow import CPU, cond, for_loop
from poptorch.ops._indexing import (
    ctc_beam_search_decoder,
    dynamic_slice,
    dynamic_update,
    fps,
    nearest,
)
from poptorch.ops._multi_conv import MultiConv

__all__ = [
    "CPU",
    "Attribute",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "identity_loss",
    "ipu_print_tensor",
    "nearest",
    "nop",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]
