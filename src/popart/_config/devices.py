"""PopART's devices. An "IPU" is a lease from the engine's pool; the simulated kinds need none."""

import gc
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Self

import torch

from abele import devices as pool
from popart.enums import DeviceConnectionType, DeviceSelectionCriterion, DeviceType, SyncPattern
from popart.errors import popart_exception, poplar_exception, translated
from popart.reserved import lower_first

_RETRY_SECONDS = 0.2
_SIMULATED_TILES = 4
_SIZE_KEYS = ("numIPUs", "tilesPerIPU", "ipuVersion")
_KEYS = {
    DeviceType.IpuModel: (*_SIZE_KEYS, "compileIPUCode"),
    DeviceType.Sim: (*_SIZE_KEYS, "compileIPUCode"),
    DeviceType.OfflineIpu: (*_SIZE_KEYS, "syncPattern", "gatewayMode"),
}


class DeviceInfo:
    """A device. `with device:` detaches it at the end, and so does dropping the last reference."""

    def __init__(
        self,
        type: DeviceType,
        numIpus: int = 1,
        tiles: int = 0,
        version: str = "",
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> None:
        self.type, self.numIpus, self.connectionType = type, numIpus, connectionType
        self.tilesPerIPU = self.tilesPerIpu = tiles
        """The number that was asked for. The host has no tiles."""
        self.version = self.ipuVersion = version
        self.numWorkerContexts = 0
        self.detachments = 0
        """While this count stays the same, so do the `torch_devices` of an attached device."""
        self._attached = connectionType == DeviceConnectionType.Always

    @property
    def id(self) -> int:
        """The number that `acquireDeviceById` takes, or 0 if the device needs no lease."""
        return 0

    @property
    def driverIds(self) -> list[int]:
        """The devices of the pool that this one occupies."""
        return []

    @property
    def isAttached(self) -> bool:
        """Whether the device is held now."""
        return self._attached

    @property
    def torch_devices(self) -> Sequence[torch.device]:
        """What does the work of each IPU."""
        return [torch.device("cpu")] * self.numIpus

    def attach(self) -> bool:
        """Take the device if it is free, and say whether it is now attached."""
        self._attached = self.type != DeviceType.OfflineIpu
        return self._attached

    def tryAttachUntilTimeout(self) -> bool:
        """`attach`, waiting as long as `setOnDemandAttachTimeout` said."""
        return self.attach()

    def detach(self) -> None:
        """Give the device up. A session that needs it takes it again."""
        self._attached = False
        self.detachments += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    def __repr__(self) -> str:
        return f"DeviceInfo(type={self.type}, id={self.id}, numIpus={self.numIpus})"


class _Leased(DeviceInfo):
    """A block of the pool's devices: whichever of those that start at `firsts` is free."""

    def __init__(
        self,
        count: int,
        firsts: Sequence[int],
        tiles: int,
        connection: DeviceConnectionType,
        timeout: float,
    ) -> None:
        super().__init__(DeviceType.Ipu, count, tiles, "", connection)
        self._firsts, self._first, self._timeout = firsts, firsts[0], timeout
        self._lease: pool.Lease | None = None

    @property
    def id(self) -> int:
        return _blocks().index((self.numIpus, self._first))

    @property
    def driverIds(self) -> list[int]:
        return list(range(self._first, self._first + self.numIpus))

    @property
    def isAttached(self) -> bool:
        return self._lease is not None

    @property
    def torch_devices(self) -> Sequence[torch.device]:
        if self._lease:
            return self._lease.torch_devices
        names = pool.device_names()
        return [torch.device(names[id]) for id in self.driverIds]

    @translated()
    def attach(self) -> bool:
        if not self._take():
            gc.collect()  # The holder may be a session that only a reference cycle keeps alive.
        return self._take()

    def tryAttachUntilTimeout(self) -> bool:
        deadline = time.monotonic() + self._timeout
        self.attach()
        while not self._take() and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        return self.isAttached

    def detach(self) -> None:
        super().detach()
        if self._lease:
            self._lease.release()
        self._lease = None

    def _take(self) -> bool:
        holders = [] if self._lease else pool.holders()
        for first in self._firsts:
            if self._lease is None and not any(holders[first : first + self.numIpus]):
                with suppress(pool.DevicesUnavailable):
                    self._lease, self._first = pool.acquire(self.numIpus, first), first
        return self.isAttached


@translated()
def _blocks() -> list[tuple[int, int]]:
    """The size and first member of each device, in order of id: singles, then pairs, and so on."""
    size = pool.pool_size()
    counts = [1 << power for power in range(size.bit_length())]
    return [(count, first) for count in counts for first in range(0, size - count + 1, count)]


class DeviceManager:
    """Hands out devices. There is one manager in a process."""

    _instance: ClassVar[Any] = None
    _timeout: float = 0

    def __new__(cls) -> Self:
        cls._instance = cls._instance or super().__new__(cls)
        return cls._instance

    def setOnDemandAttachTimeout(self, attachTimeout: float) -> None:
        """How many seconds the devices handed out from now on wait for their turn."""
        self._timeout = attachTimeout

    def createCpuDevice(self) -> DeviceInfo:
        """A device that needs no lease."""
        return DeviceInfo(DeviceType.Cpu)

    def createIpuModelDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        """A device of `numIPUs` that needs no lease. No IPU is simulated."""
        return _described(DeviceType.IpuModel, options, _SIMULATED_TILES)

    def createSimDevice(self, options: Mapping[str, Any]) -> DeviceInfo:
        """As `createIpuModelDevice`."""
        return _described(DeviceType.Sim, options, _SIMULATED_TILES)

    def createOfflineIPUDevice(self, opts: Mapping[str, Any]) -> DeviceInfo:
        """A device for sessions that compile but never run."""
        return _described(DeviceType.OfflineIpu, opts, 0)

    def createOfflineIpuFromDeviceInfo(self, deviceInfo: DeviceInfo) -> DeviceInfo:
        """An offline device of the same size."""
        return self.createOfflineIPUDevice({"numIPUs": deviceInfo.numIpus})

    def createOfflineIpuFromSystemString(self, system: str, numIpus: int) -> DeviceInfo:
        """An offline device of `numIpus`."""
        return self.createOfflineIPUDevice({"numIPUs": numIpus, "ipuVersion": system})

    def enumerateDevices(
        self,
        pattern: SyncPattern = SyncPattern.Full,
        numIpus: int = 1,
        deviceType: DeviceType = DeviceType.Ipu,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        tilesPerIPU: int = 0,
    ) -> list[DeviceInfo]:
        """Every device of that size, busy or free. None is attached."""
        if deviceType != DeviceType.Ipu:
            return []
        return [
            _Leased(count, [first], tilesPerIPU, connectionType, self._timeout)
            for count, first in _blocks()
            if count == numIpus
        ]

    def tryAcquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo | None:
        """A free device, or None. An OnDemand one is chosen when it is first used."""
        if numIpus < 1 or numIpus & (numIpus - 1):
            raise popart_exception(
                f"The number of IPUs requested must be a power of two, but is {numIpus}."
            )
        firsts = [first for count, first in _blocks() if count == numIpus]
        if selectionCriterion == DeviceSelectionCriterion.Random:
            random.SystemRandom().shuffle(firsts)
        return self._connected(numIpus, firsts, tilesPerIpu, connectionType)

    def acquireAvailableDevice(
        self,
        numIpus: int = 1,
        tilesPerIpu: int = 0,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
        selectionCriterion: DeviceSelectionCriterion = DeviceSelectionCriterion.First,
    ) -> DeviceInfo:
        """As `tryAcquireAvailableDevice`, but finding none is an error."""
        device = self.tryAcquireAvailableDevice(
            numIpus, tilesPerIpu, pattern, connectionType, selectionCriterion
        )
        if device is None:
            raise popart_exception(
                f"Failed to acquire device with {numIpus} IPUs. Ensure that there are sufficient "
                f"IPUs available: ABELE_DEVICES gives {pool.pool_size()}, and `abele devices` "
                "shows who holds them."
            )
        return device

    def tryAcquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo | None:
        """That device, or None if it is busy."""
        blocks = _blocks()
        if not 0 <= id < len(blocks):
            raise poplar_exception(f"No such device set id: '{id}'. There are {len(blocks)} ids.")
        count, first = blocks[id]
        return self._connected(count, [first], 0, connectionType)

    def acquireDeviceById(
        self,
        id: int,
        pattern: SyncPattern = SyncPattern.Full,
        connectionType: DeviceConnectionType = DeviceConnectionType.Always,
    ) -> DeviceInfo:
        """As `tryAcquireDeviceById`, but a busy device is an error."""
        device = self.tryAcquireDeviceById(id, pattern, connectionType)
        if device is None:
            raise popart_exception(
                f"Failed to acquire device with id '{id}'. `abele devices` shows who holds it."
            )
        return device

    def _connected(
        self, count: int, firsts: Sequence[int], tiles: int, connection: DeviceConnectionType
    ) -> DeviceInfo | None:
        if connection == DeviceConnectionType.Never:
            raise popart_exception(
                "A device that is never connected cannot be acquired. Use createOfflineIPUDevice."
            )
        if not firsts:
            return None
        device = _Leased(count, firsts, tiles, connection, self._timeout)
        return device if connection == DeviceConnectionType.OnDemand or device.attach() else None


def _described(kind: DeviceType, options: Mapping[str, Any], default_tiles: int) -> DeviceInfo:
    for key in options:
        if key not in _KEYS[kind]:
            raise popart_exception(f"Invalid option `{key}'. Choose from {', '.join(_KEYS[kind])}.")
    count, tiles = str(options.get("numIPUs", 1)), str(options.get("tilesPerIPU", default_tiles))
    if not (count.isdecimal() and tiles.isdecimal() and int(count)):
        raise popart_exception(
            f"numIPUs ({count}) must be a positive integer, and tilesPerIPU ({tiles}) an integer."
        )
    is_offline = kind == DeviceType.OfflineIpu
    connection = DeviceConnectionType.Never if is_offline else DeviceConnectionType.Always
    version = str(options.get("ipuVersion", "ipu2"))
    return DeviceInfo(kind, int(count), int(tiles), version, connection)


def syncPatternToString(pattern: SyncPattern) -> str:
    """A pattern's name, such as "singlePipeline"."""
    return lower_first(pattern.name)


def syncPatternFromString(text: str) -> SyncPattern:
    """The inverse of `syncPatternToString`."""
    patterns = {syncPatternToString(pattern): pattern for pattern in SyncPattern}
    if text not in patterns:
        raise popart_exception(f"Unknown sync pattern {text!r}. Choose {', '.join(patterns)}.")
    return patterns[text]
