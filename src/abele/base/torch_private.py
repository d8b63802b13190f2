"""Every private torch API that the project uses, so that a new torch breaks one file at most."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from threading import Lock, get_ident
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._library import simple_registry
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree
from torch.utils._mode_utils import no_dispatch

Operator = OpOverload
Subclass = TypeVar("Subclass", bound=Tensor)

_CPU = torch.device("cpu")

disabled_torch_function: Any = torch._C._disabled_torch_function_impl
without_function_modes: Any = torch._C.DisableTorchFunction
without_dispatch_modes: Any = _python_dispatch._disable_current_modes
without_autocast: Any = torch._C._DisableAutocast
is_autocasting: Any = torch._C._is_any_autocast_enabled
replaying_views: Any = torch.autograd._force_original_view_tracking
"""Makes autograd differentiate a change to a view by replaying the view, not by `as_strided`."""
copy_each: Any = torch._foreach_copy_
"""Copies a list of tensors into another in one call, so that no signal handler runs part-way."""


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees every operator below autograd, without importing Dynamo as torch's own class does."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        hide_from_dynamo(cls.__torch_dispatch__)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of `function` and all that it calls, at no cost to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, with_callees)


class without_dynamo:
    """Keep Dynamo, which wakes whenever no dispatch mode is on the stack, out of this thread."""

    def __enter__(self) -> None:
        self._callback = torch._C._dynamo.eval_frame.set_eval_frame(None)

    def __exit__(self, *_: object) -> None:
        torch._C._dynamo.eval_frame.set_eval_frame(self._callback)


_stance_lock = Lock()
_stances: list[Any] = []


@contextmanager
def compiled_functions_uncompiled() -> Iterator[None]:
    """Make what `torch.compile` returned run its Python code, without importing Dynamo for that.

    Dynamo would give up for good on each function that it met under a dispatch mode. Its stance is
    the whole process's, so the latest is undone first, whichever thread leaves.
    """

    def undo_latest() -> None:
        with _stance_lock:
            _stances.pop().__exit__(None, None, None)

    with without_dynamo(), ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            with _stance_lock:
                _stances.append(torch.compiler.set_stance("force_eager"))
            stack.callback(undo_latest)
        yield


def hollow_tensor(cls: type[Subclass], like: Tensor, device: torch.device = _CPU) -> Subclass:
    """An instance of `cls` on `device` with the geometry of `like` and no memory."""
    made: Any = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(made, like.is_conj())
        torch._C._set_neg(made, like.is_neg())
    return made


def reshape_hollow(tensor: Tensor, like: Tensor) -> None:
    """Give a hollow tensor the geometry of `like`, in place."""
    with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        storage: Any = tensor.untyped_storage()
        tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


def schema(operator: Operator) -> torch.FunctionSchema:
    return operator._schema


def operator_name(operator: Operator) -> str:
    """The name without its namespace and overload, such as `add_`."""
    return operator._schema.name.partition("::")[2]


@cache
def is_composite(operator: Operator) -> bool:
    """Whether torch defines `operator` only in terms of others."""
    name, has_kernel = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not has_kernel(name, "CPU")
    )


@cache
def runs_on_cpu(operator: Operator) -> bool:
    """Whether `operator` has a kernel for the CPU, or one for every device."""
    has_kernel: Any = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(operator.name()) and has_kernel(operator.name(), "CPU")


def decompose(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the C++ definition of a composite operator."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def fast_callable(operator: Any) -> Any:
    """What `operator(...)` forwards to, which saves a Python frame."""
    return operator._op if isinstance(operator, Operator) else operator


def newest_autograd_number() -> int:
    """The number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_autograd_number() -> int | None:
    """The number of the autograd node whose backward pass is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def checked_for_nan() -> str | None:
    """The name of the running autograd node, if anomaly detection looks at what it returns."""
    node = torch._C._current_autograd_node()
    checked = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
    return node.name() if checked and node is not None else None


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters."""
    return module._parameters


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's children."""
    return module._modules


TENSOR_TABLES = ("_parameters", "_buffers")
"""The attributes of a module that `own_parameters` and `own_buffers` give."""


def mark_as_parameter(tensor: Any) -> None:
    """Make `isinstance(tensor, Parameter)` true of an instance of a tensor subclass."""
    tensor._is_param = True


BatchNorm = torch.nn.modules.batchnorm._NormBase
"""The base of every layer that keeps running statistics."""


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers."""
    return module._buffers


@contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """Stop `torch.distributions` from reading its arguments' values to check them."""
    before = torch.distributions.Distribution._validate_args
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(before)


@contextmanager
def announced_as_compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries do not look at values."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def forward_pre_hooks(module: torch.nn.Module) -> dict[int, Any]:
    """The live table of a module's own forward pre-hooks."""
    return module._forward_pre_hooks


def has_kernel(operator: Operator, key: str) -> bool:
    """Whether `operator` has a kernel of its own for a dispatch key, such as "Autograd"."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def schema_refusal(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """Why `operator` would not take these arguments, or nothing if it would."""
    try:
        torch._C._check_schema_allow_fake_script_object(operator._schema, *args, **kwargs)
    except RuntimeError as error:
        return str(error).partition("\n")[0].partition(" Declaration:")[0]
    return ""


def compile_with_inductor(module: torch.fx.GraphModule, examples: list[Any]) -> Any:
    """Inductor's kernels for a graph of ATen operators, without going through Dynamo."""
    import torch._inductor

    return torch._inductor.compile(module, examples)


HigherOrderOperator = torch._ops.HigherOrderOperator


def compile_with_aot_autograd(
    module: torch.fx.GraphModule, examples: Sequence[Any], compiler: Callable[..., Any]
) -> Callable[..., Any]:
    """Give `compiler` the forward and backward passes of Dynamo's graph, as ATen operators."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    backend = aot_autograd(
        fw_compiler=lambda part, _: make_boxed_func(compiler(part)),
        partition_fn=min_cut_rematerialization_partition,
    )
    return backend(module, examples)


@contextmanager
def inductor_cache_in(folder: Path) -> Iterator[None]:
    """Make Inductor keep what it compiles in `folder`, unless the user has chosen a place.

    Importing Dynamo, as any optimizer does, writes torch's default place into the variable.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    before = cache_dir()
    if before == os.path.abspath(default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    try:
        yield
    finally:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = before


pack_padded: Any = torch._pack_padded_sequence
pad_packed: Any = torch._pad_packed_sequence


@contextmanager
def checkpoints_marked(mark: Callable[[], None]) -> Iterator[None]:
    """In this thread, make `torch.utils.checkpoint` call `mark`, its function, and `mark` again."""
    module: Any = torch.utils.checkpoint

    def around(*_: Any, **__: Any) -> Iterator[None]:
        mark()
        yield
        mark()

    def reentrant(function: Any, _preserve: bool, *args: Any) -> Any:
        with contextmanager(around)():
            return function(*args)

    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" * hasattr(module, f"{name}_impl")
    with _replaced(module, name, around), _replaced(module.CheckpointFunction, "apply", reentrant):
        yield


def causal_masks_detected(can_read: Callable[[Tensor], bool]) -> AbstractContextManager[None]:
    """In this thread, let transformers look for a causal mask only among those they `can_read`."""
    module: Any = torch.nn.modules.transformer
    original = module._detect_is_causal_mask

    def detect(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> Any:
        return original(mask if mask is not None and can_read(mask) else None, is_causal, size)

    return _replaced(module, "_detect_is_causal_mask", detect)


mask_is_left_aligned: Any = torch._nested_tensor_from_mask_left_aligned
"""What `TransformerEncoder` asks of a padding mask before it takes its nested-tensor path."""


@contextmanager
def _replaced(owner: Any, name: str, new: Any) -> Iterator[None]:
    old, own, thread = getattr(owner, name), name in vars(owner), get_ident()
    setattr(owner, name, lambda *a, **k: (new if get_ident() == thread else old)(*a, **k))
    try:
        yield
    finally:
        setattr(owner, name, old) if own else delattr(owner, name)


def mark_as_stepped(optimizer: Any) -> None:
    """Stop schedulers from warning that they run before the optimizer's `step()` has."""
    optimizer._opt_called = True


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether `register_hook` or `register_post_accumulate_grad_hook` is in use on `tensor`."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@contextmanager
def without_gradient_hooks(tensor: Tensor) -> Iterator[None]:
    """Keep autograd from calling what `register_hook` has added to `tensor`."""
    hooks: Any = tensor._backward_hooks or {}
    saved = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(saved)


is_transformed: Any = torch._C._functorch.is_functorch_wrapped_tensor
"""Whether a tensor is the wrapper that `vmap` or `torch.func.grad` puts around another."""


def has_step_code(optimizer: Any) -> bool:
    """Whether an optimizer has step hooks, or a `step` of its own that is not a scheduler's."""
    step = vars(optimizer).get("step")
    if code := getattr(step, "__code__", None):
        step = code.co_filename != torch.optim.lr_scheduler.__file__
    return bool(step or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def times_written(tensor: Tensor) -> int:
    """A count of in-place changes. It misses those through `.data` and to inference tensors."""
    return 0 if tensor.is_inference() else tensor._version


_guards: Any = torch._C._dynamo.guards

pytree: Any = _pytree
"""Flattens nested tuples, lists and dicts, and puts them together again."""
Engine: Any = torch._C._ImperativeEngine
InferenceMode: Any = torch._C._InferenceMode
STATELESS_CLASSES = (OpOverload, torch._ops.OpOverloadPacket)
_SELF_CONTAINED = """_dynamo _compile _ops _library _jit_internal _guards _logging _VF compiler fx
    overrides accelerator cuda backends profiler amp.autocast_mode autograd.grad_mode jit._trace
    autograd.profiler utils._contextlib utils._python_dispatch utils._foreach_utils
    utils._config_module _subclasses.fake_impls"""
SELF_CONTAINED_MODULES = tuple(f"torch.{name}" for name in _SELF_CONTAINED.split())
"""Modules whose Python handles only tensors and torch's own settings, or just passes a call on."""
BEFORE_EACH_DISPATCH = vars(simple_registry)
"""The globals of the Python that torch runs before it hands an operator to a dispatch mode."""

empty_strided: Callable[..., Tensor] = _guards._empty_strided_cpu
"""Takes a shape, strides and a dtype, in half the time of torch's public function."""
count_changes: Callable[[Sequence[Tensor]], None] = torch._C._increment_version
"""Tells autograd that some tensors have been changed in place."""

_SCOPED_SETTINGS = ("grad_enabled", "autocast", "multithreading", "view_replay", "sdp_use", "fwd")
_SETTERS = ("set_", "manual_seed", "seed", "init_", "push_", "pop_")


def changes_settings(function: Any, name: str) -> bool:
    """Whether one of torch's C functions changes a setting, beyond those that blocks switch."""
    setter = name.lstrip("_").startswith(_SETTERS) or name.endswith("_default_hooks")
    functorch = "functorch" in str(getattr(function, "__module__", ""))
    return setter and not functorch and not any(word in name for word in _SCOPED_SETTINGS)


def is_own(item: Any) -> bool:
    """Whether a class or a function that is written in C belongs to torch."""
    module = getattr(item, "__module__", None) or getattr(
        getattr(item, "__self__", None), "__module__", None
    )
    return str(module).partition(".")[0] == "torch" and "distributed" not in str(module)


def settings_check() -> Callable[[], bool]:
    """A test of whether grad mode, autocast, the default dtype and the like are as they are now."""
    check: Callable[[], bool] = _guards.GlobalStateGuard().check
    return check


def tensors_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test of whether its arguments are distinct tensors with the metadata of these."""
    made = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = made.check
    return check


_MODES_IN_PYTHON = (
    torch._C._len_torch_function_stack,
    torch.is_anomaly_enabled,
    partial(torch._C._autograd._top_saved_tensors_default_hooks, False),
)


def has_modes() -> bool:
    """Whether a mode, a transform or a hook on saved tensors would see the operators called now."""
    dispatched = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    return bool(dispatched or torch._C._are_functorch_transforms_active() or has_outer_modes())


def has_outer_modes() -> Any:
    """The same, for only those that `tensors_check` does not notice."""
    functions, anomalies, hooks = _MODES_IN_PYTHON
    return functions() or anomalies() or hooks() or forward_ad._current_level >= 0


outside_transforms: Any = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor's elements lie in its device's memory as its strides say."""
    odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    plain = not tensor.is_meta and tensor.layout is torch.strided and not odd
    return plain and torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def version(tensor: Tensor) -> int | None:
    """How often autograd has been told of a change to a tensor, if it is told."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, number: int | None) -> None:
    if number is not None and tensor._version != number:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def base(tensor: Tensor) -> Tensor:
    """The tensor that autograd knows `tensor` as a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def keep_saved_result(tensor: Tensor) -> None:
    """If the operator that made `tensor` saved it for the backward pass, give that a copy."""
    node: Any = base(tensor).grad_fn
    if hasattr(node, "_raw_saved_result"):
        with suppress(RuntimeError):  # It is stale or freed already, or has hooks of its own.
            if node._saved_result is not None:
                node._raw_saved_result.register_hooks(Tensor.clone, lambda copy: copy)


def tensor_at(
    address: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device = _CPU
) -> Tensor:
    """A contiguous tensor in memory that something else owns."""
    with torch.inference_mode(False):
        size = torch.Size(shape).numel() * dtype.itemsize
        storage: Any = torch._C._construct_storage_from_data_pointer(address, device, size)
        return torch.empty(0, dtype=dtype, device=device).set_(storage).view(tuple(shape))


def generator_id(generator: Any) -> int:
    return int(generator._cdata)


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the Python that only `torch.func` needs."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def is_unused(storage: Any) -> bool:
    """Whether no tensor, array or process can see the memory of a storage."""
    alone = torch._C._storage_Use_Count(storage._cdata) == 1
    return alone and storage.resizable() and not storage.is_shared()


def is_only_gradient(grad: Any) -> bool:
    """Whether no other tensor, array or process can see the memory of a tensor's `.grad`."""
    storage = grad.untyped_storage()
    alone = grad._use_count() == 2 == torch._C._storage_Use_Count(storage._cdata)
    return alone and storage.resizable() and not (grad.requires_grad or grad.is_shared())


@contextmanager
def autocast_kept(device_type: str) -> Iterator[None]:
    """Leave a device's autocast as it was, whatever the block does."""
    enabled, dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device_type, enabled)
        torch.set_autocast_dtype(device_type, dtype)


def set_arguments(node: torch.fx.Node, args: Any, kwargs: Any) -> None:
    node._update_args_kwargs(args, kwargs)


@contextmanager
def autocast_device_renamed(name: str, real: str) -> Iterator[None]:
    """In this thread, make autocast take the device type `name` to mean `real`."""

    def renaming(function: Any) -> Any:
        def rename(item: Any) -> Any:
            return real if isinstance(item, str) and item == name else item

        return lambda *a, **k: function(*map(rename, a), **{key: rename(k[key]) for key in k})

    with (
        _replaced(torch.autocast, "__init__", renaming(torch.autocast.__init__)),
        _replaced(torch, "is_autocast_enabled", renaming(torch.is_autocast_enabled)),
        _replaced(torch, "get_autocast_dtype", renaming(torch.get_autocast_dtype)),
    ):
        yield


def cumulative_batch_norms(run: Callable[[Any, Tensor], Tensor]) -> AbstractContextManager[None]:
    """In this thread, call `run(layer, x)` for a BatchNorm that would read its count of batches."""
    base = torch.nn.modules.batchnorm._BatchNorm
    original = base.forward

    def forward(layer: Any, input: Tensor) -> Tensor:
        counts = layer.training and layer.track_running_stats
        if not counts or layer.momentum is not None or layer.num_batches_tracked is None:
            return original(layer, input)
        layer._check_input_dim(input)
        return run(layer, input)

    return _replaced(base, "forward", forward)


AROUND_DDP_FORWARD = ("_pre_forward", "_post_forward")
"""What `DistributedDataParallel.forward` calls on its module's arguments, and on the result."""


def reduced_parameters(model: Any) -> list[Tensor]:
    """Those whose gradients a `DistributedDataParallel` was made to average."""
    buckets = model.reducer._get_zeros_like_grad_buckets()
    return [parameter for bucket in buckets for parameter in bucket.parameters()]


def special_ddp_feature(model: Any) -> str:
    """What a `DistributedDataParallel` does beyond averaging gradients on the CPU, if anything."""
    features = {
        "a GPU": model.device_type != "cpu",
        "find_unused_parameters": model.find_unused_parameters,
        "static_graph": model.static_graph,
        "mixed_precision": model.mixed_precision,
        "a communication hook": getattr(model, "_comm_hooks", 1) or "buffer_hook" in vars(model),
        "join": model._join_config.enable,
        "delayed reduction": model._delay_all_reduce_params,
        "compiled reduction": model._use_python_reducer,
        "private methods of its own": any(
            getattr(type(model), name) is not getattr(DistributedDataParallel, name)
            for name in (*AROUND_DDP_FORWARD, "_run_ddp_forward", "_sync_buffers")
        ),
        "an optimizer in the backward pass": any(
            "_in_backward_optimizers" in vars(parameter) for parameter in model._module_parameters
        ),
    }
    return next(filter(features.get, features), "")


def gloo_timeout(group: Any) -> timedelta | None:
    """How long the group waits for a peer, if Gloo serves its tensors on the CPU."""
    backend = group._get_backend(torch.device("cpu"))
    return backend.options._timeout if backend.name() == "gloo" else None


def reset_reducer(model: Any) -> None:
    """Stop a `DistributedDataParallel` from waiting for the gradients of a forward pass."""
    model.reducer._reset_state()
