"""Names a step's layers and tensors for its profile, by the paths along which it found them."""

import re
from ast import literal_eval
from types import CellType, FrameType

from torch import Tensor, nn, optim

from abele.jit.tracing import stack
from abele.jit.tracing.heap import Heap
from abele.report.memory import GRADIENTS, OPTIMIZER, STREAMS, WEIGHTS

_CHILD = re.compile(r"""\._modules\[((['"])(?:\\.|[^\\])*?\2)\]""")
_UNNAMED = re.compile(r"function|self|argument \d+")


def layer_at(heap: Heap, frame: FrameType) -> str:
    """Reading `f_locals` instead would let Python undo what the watcher puts into cells."""
    code = frame.f_code
    if code.co_name not in ("forward", "step") or not code.co_argcount:
        return ""
    owner = stack.variable(frame, 0)
    owner = owner.cell_contents if type(owner) is CellType else owner
    if code.co_name == "step":
        return "update" if issubclass(type(owner), optim.Optimizer) else ""
    known = heap.find(owner)
    return _path(known.label) if known and issubclass(type(owner), nn.Module) else ""


def tensor_names(heap: Heap) -> list[tuple[str, str]]:
    """The name of each of the call's tensors, and its kind in `report.memory`."""
    objects = [(known.item, known.label) for known in heap.known.values()]
    names: dict[int, tuple[str, str]] = {}
    for module, label in objects:
        if issubclass(type(module), nn.Module):
            own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            for name, tensor in own:
                names.setdefault(id(tensor), (f"{_path(label)}.{name}", WEIGHTS))

    def name_of(tensor: Tensor, label: str) -> tuple[str, str]:
        kind = WEIGHTS if isinstance(tensor, nn.Parameter) else STREAMS
        return names.get(id(tensor), (label, GRADIENTS if label.endswith(".grad") else kind))

    for optimizer, _ in objects:
        if issubclass(type(optimizer), optim.Optimizer):
            for weight, state in vars(optimizer).get("state", {}).items():
                if (known := heap.find(weight)) and isinstance(state, dict):
                    owner = name_of(weight, known.label)[0]
                    names |= {id(x): (f"{key} of {owner}", OPTIMIZER) for key, x in state.items()}
    firsts = (region.members[0] for region in heap.recorder.regions.values())
    return [name_of(first.real, first.label) for first in firsts]


def _path(label: str) -> str:
    """`self.agent.net._modules['0']` becomes `net.0`, and `argument 0._modules['fc']` just `fc`."""
    outermost, inner, _ = label.partition("._modules[")
    if inner and _UNNAMED.fullmatch(outermost):
        return _CHILD.sub(_attribute, label).removeprefix(f"{outermost}.")
    return _CHILD.sub(_attribute, label[outermost.rfind(".") + 1 :])


def _attribute(child: re.Match[str]) -> str:
    return f".{literal_eval(child[1])}"
