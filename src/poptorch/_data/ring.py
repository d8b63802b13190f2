"""A ring of shared-memory slots that carries the tensors of items from one process to another."""

import io
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 64


class PackedItem(NamedTuple):
    """An item on its way: all but its tensors, and the slot's memory if that has been replaced."""

    slot: int
    pickled: bytes
    new_memory: Tensor | None


class _Place(NamedTuple):
    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size

    def within(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.stop].view(self.dtype).view(self.shape)


class _Packer(pickle.Pickler):
    """Pickles an object, leaving a place in a slot instead of each ordinary tensor."""

    def __init__(self, file: io.BytesIO):
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.placed: list[tuple[Tensor, _Place]] = []
        self.size = 0

    def persistent_id(self, obj: Any) -> _Place | None:
        if type(obj) is not Tensor or obj.layout != torch.strided or not obj.is_cpu:
            return None
        if obj.is_quantized or obj.is_nested:
            return None
        place = _Place(self.size, self.size + obj.nbytes, obj.dtype, obj.shape)
        self.placed.append((obj, place))
        self.size = -(-place.stop // _ALIGNMENT) * _ALIGNMENT
        return place


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, memory: Tensor):
        super().__init__(io.BytesIO(pickled))
        self._memory = memory

    def persistent_load(self, place: _Place) -> Tensor:
        return place.within(self._memory).clone()


class Ring:
    """One process fills the slots in turn, and another empties them in the same order."""

    def __init__(self, filled: Any):
        self.indices_mem = filled  # An array that both processes share: true for each filled slot.
        self._memory: dict[int, Tensor] = {}
        self._next_slot = 0

    def has_room(self) -> bool:
        """Whether `put` can be called."""
        return not self.indices_mem[self._next_slot]

    def put(self, item: Any) -> PackedItem:
        """Copy the item's tensors into the next slot, which grows if it has to."""
        slot, file = self._next_slot, io.BytesIO()
        packer = _Packer(file)
        packer.dump(item)
        new_memory = None
        if slot not in self._memory or len(self._memory[slot]) < packer.size:
            new_memory = torch.empty(max(packer.size, _ALIGNMENT), dtype=torch.uint8)
            self._memory[slot] = new_memory.share_memory_()
        for tensor, place in packer.placed:
            place.within(self._memory[slot]).copy_(tensor.detach())
        self.indices_mem[slot] = True
        self._next_slot = (slot + 1) % len(self.indices_mem)
        return PackedItem(slot, file.getvalue(), new_memory)

    def take(self, packed: PackedItem) -> Any:
        """The item, with tensors of its own. Its slot is free again."""
        if packed.new_memory is not None:
            self._memory[packed.slot] = packed.new_memory
        item = _Unpacker(packed.pickled, self._memory[packed.slot]).load()
        self.indices_mem[packed.slot] = False
        return item
