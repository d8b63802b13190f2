"""A pytest plugin that makes torch's spare device type stand in for CUDA, in this process for good.

Its tensors are plain ones with a device of their own, so dispatch, autograd's threads, autocast and
optimizers treat them as a GPU's. Its kernels are the CPU's, and refuse mixed devices as CUDA's do.
Its "CUDA graph" keeps to the memory that it was recorded with, and may not touch the host.
"""

import copy
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

from abele.backends.gpu.executable import GpuExecutable
from abele.ir.graph import map_tensors, tensors_of
from abele.jit.tracing import placement

__name__ = "abele.stand_in_gpu"  # A capture does not watch Abele's code, as it cannot a kernel.

aten = torch.ops.aten
_graph = SimpleNamespace(running=False)

_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ACROSS = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)
_KERNELS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_memory = []


class Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


def _storage(x, device):
    storage = x.untyped_storage()
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )


def _on_cpu(x):
    if x.is_cpu:
        return x
    place = x.storage_offset(), x.shape, x.stride()
    return torch.empty(0, dtype=x.dtype).set_(_storage(x, torch.device("cpu")), *place)


def _on_device(x):
    _memory.append(x)
    made = torch._C._acc.create_empty_tensor((0,), x.dtype)
    place = x.storage_offset(), x.shape, x.stride()
    aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNELS, made, _storage(x, DEVICE), *place
    )
    return made


def _kernel(operator, *args, **kwargs):
    if operator.is_view or operator.overloadpacket is aten.set_:
        return operator.redispatch(_CPU_KERNELS, *args, **kwargs)
    tensors = list(tensors_of((args, kwargs)))
    if _graph.running:
        assert operator is not aten._local_scalar_dense.default
        assert not any(x.is_cpu and x.dim() for x in tensors)
    across = operator in _ACROSS or "device" in kwargs
    if not across and any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device in {operator}")
    twins = {id(x): _on_cpu(x) for x in tensors}
    given = {id(twins[id(x)]): x for x in tensors}
    args, kwargs = map_tensors(lambda x: twins[id(x)], (args, kwargs))
    leaves = (kwargs.get("device") or DEVICE).type == "cpu"
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    result = operator(*args, **kwargs)
    return map_tensors(lambda x: given.get(id(x), x if leaves else _on_device(x)), result)


def _autocast(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype(DEVICE.type)
    args = map_tensors(lambda x: x.to(dtype) if x.dtype == torch.float32 else x, args)
    with torch._C._DisableAutocast():
        return operator(*args, **kwargs)


def _through_the_cpu(operator, *args):
    """For a composite that would choose a kernel which only GPUs have."""
    return map_tensors(lambda x: x.to(DEVICE), operator(*map_tensors(torch.Tensor.cpu, args)))


def _replay(recorded):
    _graph.running = True
    try:
        recorded._iteration()
    finally:
        _graph.running = False


def _record(executable):
    executable._graph = SimpleNamespace(replay=partial(_replay, copy.copy(executable)))


backend_registration._setup_privateuseone_for_python_backend("spare", Module())
DEVICE = torch.device("spare", 0)
_libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_libraries[0].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _operator in aten.linear.default, aten.scaled_dot_product_attention.default:
    _libraries[1].impl(_operator, partial(_autocast, _operator), "AutocastPrivateUse1")
_libraries[1].impl(aten.gru.input, partial(_through_the_cpu, aten.gru.input), "AutogradPrivateUse1")
for _name in torch._C._dispatch_get_all_op_names():
    _has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, _name)
    if _name.startswith("aten::") and any(map(_has, _KERNELS)):
        _packet, _, _overload = _name.removeprefix("aten::").partition(".")
        _operator = getattr(getattr(aten, _packet), _overload or "default")
        if _has("CPU") or not (_operator.is_view or torch.Tag.inplace_view in _operator.tags):
            _libraries[1].impl(_operator, partial(_kernel, _operator), "PrivateUse1")

placement.GPU_TYPES.add(DEVICE.type)
GpuExecutable._record = _record
torch.cuda.device = lambda _: nullcontext()
