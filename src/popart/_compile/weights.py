"""The host's copy of a session's weights and optimizer state."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from abele.distributed import job_of
from abele.onnx import from_numpy, spaced, to_numpy
from abele.runtime.session import Session
from abele.step.names import Name
from popart._compile.network import Network
from popart._io.stepio import check_type, writable
from popart._io.streams import Array
from popart.errors import popart_runtime_error
from popart.groups import VariableSettings


@dataclass
class Held:
    """One initializer, or one tensor of the optimizer's state."""

    value: Tensor
    """As a model file has it: with a first dimension for replica groups, if there are several."""
    slot: Name | None
    """Where the engine keeps it. None if it is frozen or unused."""
    settings: VariableSettings
    owner: str | None = None
    """The weight that optimizer state belongs to."""
    by_replica: Tensor | None = None
    """Every replica's value, if they came from the device and `readWeights` returns them all."""


class HostWeights:
    """Nothing here changes, or reaches the engine, until it is asked to."""

    def __init__(self, network: Network, engine: Session, slots: Mapping[str, Name]) -> None:
        """`slots` says where the engine keeps those of the initializers that are state."""
        self._network, self._engine = network, engine
        self.held = {
            id: Held(value, slots.get(id), network.settings(id))
            for id, value in network.interpreter.initializers.items()
        }

    def add_state(self, id: str, slot: Name, owner: str | None) -> None:
        """Follow a slot of optimizer state. An initializer of the same id gives its first value."""
        settings = self.held[owner].settings if owner else VariableSettings()
        saved, held = self.held.get(id), Held(torch.empty(0), slot, settings, owner or "")
        self.held[id] = held
        self._fetch(held)
        if saved is not None:
            held.value = self._like(id, saved.value)
            self._send(held)

    def to_device(self) -> None:
        with self._engine.held():
            for held in self.held.values():
                self._send(held)

    def from_device(self) -> None:
        with self._engine.held():
            for held in self.held.values():
                self._fetch(held)

    def broadcast(self, root: int) -> None:
        """Take process `root`'s values, on the host and on the device. Every process must call."""
        job = job_of(self._engine.step.layout)
        if not 0 <= root < job.size:
            raise popart_runtime_error(f"There is no rank {root} among {job.size} processes.")
        for held in self.held.values():
            if held.slot is not None:
                held.value, held.by_replica = job.gather(held.value)[root].clone(), None
                self._engine.write(held.slot, job.gather(self._engine.read(held.slot))[root])

    def read(self, arrays: Mapping[str, Array]) -> None:
        """Fill those of `arrays` whose ids are known."""
        for id, array in arrays.items():
            if id in self.held:
                value = to_numpy(self._returned(self.held[id]))
                self._check_array(id, array, value.size)
                writable(id, array).reshape(-1)[:] = value.reshape(-1)

    def write(self, arrays: Mapping[str, Array]) -> None:
        """Copy those of `arrays` whose ids are known: all of them or, after an error, none."""
        values = {}
        for id, array in arrays.items():
            if held := self.held.get(id):
                replicas = self._network.replicas
                value = from_numpy(array)
                if array.size == self._returned(held).numel() != held.value.numel():
                    value = value.view(replicas, -1)[self._representatives(held)]
                self._check_array(id, to_numpy(value), held.value.numel())
                values[id] = value.view(held.value.shape).to(held.value.dtype)
        self._assign(values)

    def restore(self, saved: Mapping[str, Tensor], ignore_unknown: bool) -> None:
        """Take saved values: all of them or, after an error, none."""
        for id in saved:
            if id not in self.held and not ignore_unknown:
                raise popart_runtime_error(f"resetWeights, no tensor '{id}' in tensors")
        self._assign({id: self._like(id, value) for id, value in saved.items() if id in self.held})

    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for id, value in values.items():
            held = self.held[id]
            if held.slot is None and id in self._network.needed and not value.equal(held.value):
                raise popart_runtime_error(
                    f"Initializer '{id}' is compiled into the program, so it cannot change. "
                    "Make a new session."
                )
        for id, value in values.items():
            self.held[id].value, self.held[id].by_replica = value, None

    def _like(self, id: str, value: Tensor) -> Tensor:
        """`value`, once it is known to have the type and shape of what is held."""
        old = self.held[id].value
        if (value.dtype, value.shape) != (old.dtype, old.shape):
            raise popart_runtime_error(
                f"Trying to reset weights using tensor with non matching tensor info: '{id}' is "
                f"{old.dtype} {spaced(old.shape)}, not {value.dtype} {spaced(value.shape)}."
            )
        return value

    def _check_array(self, id: str, array: Array, size: int) -> None:
        dtype = self.held[id].value.dtype
        narrow = self._network.interpreter.narrow(dtype)
        if array.dtype != to_numpy(torch.empty(0, dtype=narrow)).dtype:
            check_type(id, to_numpy(torch.empty(0, dtype=dtype)).dtype, array)
        if array.size != size:
            raise popart_runtime_error(
                f"Tensor {id} has {size} elements, but the array for it has {array.size}."
            )

    def _representatives(self, held: Held) -> list[int]:
        return [members[0] for members in held.settings.groups(self._network.replicas)]

    def _for_each_replica(self, held: Held) -> Tensor:
        groups = held.settings.groups(self._network.replicas)
        if len(groups) == 1:
            return held.value.expand(self._network.replicas, *held.value.shape)
        owners = sorted((replica, at) for at, members in enumerate(groups) for replica in members)
        return torch.stack([held.value[at] for _, at in owners])

    def _returns_all(self, held: Held) -> bool:
        replicas = self._network.replicas
        return held.settings.numReplicasReturningVariable(replicas) > len(
            self._representatives(held)
        )

    def _returned(self, held: Held) -> Tensor:
        if not self._returns_all(held):
            return held.value
        return self._for_each_replica(held) if held.by_replica is None else held.by_replica

    def _send(self, held: Held) -> None:
        if held.slot is not None:
            is_shared = len(self._representatives(held)) == 1
            self._engine.write(held.slot, held.value if is_shared else self._for_each_replica(held))

    def _fetch(self, held: Held) -> None:
        if held.slot is None:
            return
        stack, firsts = self._engine.read(held.slot), self._representatives(held)
        held.value = stack[0] if len(firsts) == 1 else torch.stack([stack[at] for at in firsts])
        is_whole = self._returns_all(held) and len(stack) == self._network.replicas
        held.by_replica = stack if is_whole else None
