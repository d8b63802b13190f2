"""PyTorch as a PopTorch model sees it while it is compiled: IPU tensors, 32-bit dtypes, losses.

Integers that the model sees as int32 are held as int64. So every operator accepts them as indices,
and an int64 that outgrows 32 bits is an error on its way out rather than a wrapped number.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from abele import ops
from abele.base import torch_private
from abele.capture import Traced, current
from abele.functional.substitutes import call_substituted, torch_patched
from abele.ir.graph import map_tensors, tensors_of
from poptorch._errors import Error
from poptorch._structures import rebuild
from poptorch._trace.eager_forms import HELD, EagerForms, stand_for
from poptorch._trace.host_draws import HostDraws
from poptorch._trace.losses import LOSS_FUNCTIONS, Losses
from poptorch._trace.promotion import call_mixed, is_in_place
from poptorch._trace.sparse import call_with_sparse, is_sparse
from poptorch._trace.substitutes import DEVICE, layers_patched, substitutes
from poptorch.options import Options

Function = TypeVar("Function", bound=Callable[..., Any])

_CPU = torch.device("cpu")

_dialect: ContextVar["Dialect | None"] = ContextVar("dialect", default=None)


def current_dialect() -> "Dialect | None":
    """The dialect in force, while an executor runs a model's `forward` in this thread."""
    return _dialect.get()


def isRunningOnIpu() -> bool:
    """Whether an executor is running the model's Python code, which it does once, to compile it."""
    return _dialect.get() is not None


def held_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a model computes with values of `dtype`."""
    return HELD.get(dtype, dtype)


def held(tensor: Tensor) -> Tensor:
    with torch_private.without_function_modes():
        return tensor.to(held_dtype(tensor.dtype))


def returned(tensor: Tensor, name: str) -> Tensor:
    """A result in the dtype in which it leaves the model."""
    if tensor.dtype != torch.int64:
        return tensor.float() if tensor.dtype == torch.float64 else tensor
    narrow = tensor.to(torch.int32)
    message = f"An integer in {name} does not fit in 32 bits, which is the size of integer results."
    return ops.guard(narrow, narrow == tensor, message)


def one_operation(function: Function) -> Function:
    """Make the dialect apply to the arguments and results of `function`, and not to its body."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if isRunningOnIpu() and has_torch_function_unary(None):
            return handle_torch_function(call, (), *args, **kwargs)
        return function(*args, **kwargs)

    return cast(Function, call)


@contextmanager
def _in_force(dialect: "Dialect | None") -> Iterator[None]:
    token = _dialect.set(dialect)
    try:
        yield
    finally:
        _dialect.reset(token)


class Dialect(TorchFunctionMode):
    """`twins` pairs each parameter and buffer with the tensor that stands for it."""

    def __init__(
        self,
        twins: Iterable[tuple[Tensor, Any]],
        options: Options,
        training: bool,
        draws: HostDraws,
    ):
        super().__init__()
        self.losses, self._draws = Losses(), draws
        self.overlapped: dict[str, list[Tensor]] = {"input": [], "output": []}
        """The tensors that the model has said are its inputs and outputs."""
        self._substitutes = substitutes(options, training)
        self._forms = EagerForms()
        self._hosts: dict[int, Tensor] = {}
        self._known: set[int] = set()
        for real, twin in twins:
            self._pair(real, twin)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Make torch behave in this thread as PopTorch's models expect."""
        with (
            _in_force(self),
            torch_private.announced_as_compiling(),
            torch_private.unvalidated_distributions(),
            torch_patched(),
            layers_patched(),
            self,
        ):
            yield

    @contextmanager
    def on_host(self) -> Iterator[None]:
        """Let code use the module's own tensors, although their twins are in their places."""
        with _in_force(None), _OnHost(self._hosts), self._draws.ignored():
            yield

    def twin(self, tensor: Tensor) -> Tensor:
        """What the model computes with in place of `tensor`."""
        recorder = current()
        if isinstance(tensor, Traced):
            return tensor if tensor.tape is recorder.tape else recorder.traced(tensor)
        if torch_private.is_transformed(tensor):
            return tensor
        if id(tensor) not in self._known:
            with recorder.paused():
                converted = held(tensor)
            self._pair(tensor, recorder.traced(converted))
        return recorder.traced(tensor)

    def check_overlapped(self, kind: str, actual: Iterable[Tensor]) -> None:
        """Check what the model has said against its `actual` inputs or outputs."""
        if not set(map(id, self.overlapped[kind])) <= set(map(id, actual)):
            raise Error(
                f"poptorch.set_overlap_for_{kind} applied on a node which is not a tensor {kind} "
                "to the model. Apply it to the tensor that forward takes or returns."
            )

    def _pair(self, real: Tensor, twin: Traced) -> None:
        current().substitute(real, twin)
        stand_for(twin, real)
        self._known.add(id(real))
        self._hosts[id(twin)] = real

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == DEVICE and not isinstance(args[0], Traced):
            return _CPU
        if any(map(is_sparse, tensors_of((args, kwargs)))):
            return call_with_sparse(self, func, args, kwargs or {})
        args, kwargs = map_tensors(self.twin, (args, kwargs or {}))
        changes = kwargs.get("inplace") or is_in_place(getattr(func, "__name__", ""))
        if changes and args and isinstance(args[0], Traced):
            # An IPU differentiates values, so programs put an in-place dropout after a ReLU.
            torch_private.keep_saved_result(args[0])
        call = self._forms.call(func, args, kwargs)
        if func is not Tensor.view:  # It would reinterpret the bits as another dtype.
            args = tuple(_translated(item, func is Tensor.to) for item in args)
            kwargs = {key: _translated(item, key == "device") for key, item in kwargs.items()}
        result = call_mixed(func, partial(call_substituted, self._substitutes, func), args, kwargs)
        if func in LOSS_FUNCTIONS:
            return self.losses.mark(result)
        call.wrap_changes()
        results = list(tensors_of(result))
        finished = call.finished(results, _held_view if func is Tensor.view else held)
        if any(new is not old for new, old in zip(finished, results, strict=True)):
            return rebuild(result, iter(finished))
        return result


def _held_view(view: Tensor) -> Tensor:
    return current().converted_view(view, HELD[view.dtype]) if view.dtype in HELD else view


class _OnHost(TorchFunctionMode):
    def __init__(self, hosts: dict[int, Tensor]):
        super().__init__()
        self._hosts = hosts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(lambda x: self._hosts.get(id(x), x), (args, kwargs or {}))
        return func(*args, **kwargs)


def _translated(item: Any, may_name_device: bool) -> Any:
    if isinstance(item, torch.dtype):
        return held_dtype(item)
    is_device = isinstance(item, torch.device) or (may_name_device and isinstance(item, str))
    return _CPU if is_device else item
