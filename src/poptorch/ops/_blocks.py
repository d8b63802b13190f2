"""Annotations that divide a model into blocks. Outside an executor they do nothing."""

import builtins
import functools
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from abele.base.torch_private import forward_pre_hooks
from poptorch._config.option_store import whole_number
from poptorch._errors import Error
from poptorch._trace.placement import current_placement

F = TypeVar("F", bound=Callable[..., Any])


class Block(nn.Module):
    """A context manager that puts the ops inside it in the block `user_id`, on IPU `ipu_id`."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None):
        super().__init__()
        self._user_id = user_id
        self._ipu_id = ipu_id

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Open a block that lasts until the next one opens."""
        if placement := current_placement():
            placement.open(user_id, None if ipu_id is None else whole_number("ipu_id", ipu_id, 0))

    @staticmethod
    def useAutoId() -> None:
        """Number the unnamed blocks that follow "0", "1" and so on."""
        if placement := current_placement():
            placement.restart_auto_ids()

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: object) -> None:
        if placement := current_placement():
            placement.close()


class _BlockHook:
    """The forward pre-hook that `BeginBlock` adds. A class, so that it can be pickled."""

    def __init__(self, user_id: str | None, ipu_id: int | None):
        self._user_id = user_id
        self._ipu_id = ipu_id

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        Block.start(self._user_id, self._ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class _Function(nn.Module):
    """A plain callable as a module, so that it can carry a hook."""

    def __init__(self, function: Callable[..., Any], user_id: str | None, ipu_id: int | None):
        super().__init__()
        self._function = function
        self._user_id = user_id
        self._ipu_id = ipu_id

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def BeginBlock(
    layer_to_call: Callable[..., Any], user_id: str | None = None, ipu_id: int | None = None
) -> nn.Module:
    """Open a block each time a module is called, and return that module.

    The block lasts until the next one opens. A callable that is not a module is wrapped in one.
    """
    if isinstance(layer_to_call, nn.Module):
        module = layer_to_call
    elif callable(layer_to_call):
        module = _Function(layer_to_call, user_id, ipu_id)
    else:
        raise Error(f"BeginBlock needs a module or a function, but it was given {layer_to_call!r}.")
    if _block_hooks(module):
        raise Error(
            f"This {type(module).__name__} module has already been assigned to a block. "
            "Call poptorch.removeBlocks() on it before assigning it again."
        )
    module.register_forward_pre_hook(_BlockHook(user_id, ipu_id))
    return module


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[[F], F]:
    """A decorator that runs a function or method inside a `Block`."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return cast(F, in_block)

    return decorate


def removeBlocks(module: nn.Module) -> None:
    """Undo `BeginBlock` on a module and all its submodules."""
    for submodule in module.modules():
        for key in _block_hooks(submodule):
            del forward_pre_hooks(submodule)[key]


def module_repr(m: nn.Module) -> str:
    """A module's repr, with each module's forward pre-hooks, such as blocks, before its name."""
    lines = m.extra_repr().splitlines()
    children = [
        f"({name}): {module_repr(child)}"
        for name, child in m.named_modules(remove_duplicate=False)
        if name and "." not in name
    ]
    inside = "".join(lines)
    if children or len(lines) > 1:
        inside = "\n" + textwrap.indent("\n".join(lines + children), "  ") + "\n"
    hooks = "".join(f"{hook!r} " for hook in forward_pre_hooks(m).values())
    return f"{hooks}{type(m).__name__}({inside})"


def print(m: nn.Module) -> None:
    """Print `module_repr(m)`."""
    builtins.print(module_repr(m))


def _block_hooks(module: nn.Module) -> list[int]:
    return [key for key, hook in forward_pre_hooks(module).items() if isinstance(hook, _BlockHook)]
