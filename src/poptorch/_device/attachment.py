"""What PopTorch calls hardware: an executor's hold on devices of Abele's pool."""

import contextlib
import os
from collections.abc import Iterator

import torch

from abele import devices
from abele.errors import AbeleError
from poptorch._errors import Error
from poptorch._logging import TRACE, backend_logger
from poptorch.enums import ConnectionType
from poptorch.options import Options

# Programs tune themselves to the version, and most were written for the second generation.
_IPU_VERSION = 2
_ACQUIRED = "Acquired %d IPU(s): running on device Id %s"


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Whether the pool has `num_ipus` devices, busy or free, and no IPU-model variable is set."""
    return not _model_in_environment() and devices.pool_size() >= max(num_ipus, 1)


def ipuHardwareVersion() -> int:
    """The IPU generation that programs should assume for the pool's devices, which is 2."""
    if not ipuHardwareIsAvailable():
        raise AssertionError(
            "No IPU hardware available: ABELE_DEVICES is 0, or an IPU-model variable is set."
        )
    return _IPU_VERSION


def uses_ipu_model(options: Options) -> bool:
    """Whether the options or the environment ask for the IPU model, which takes no device."""
    return bool(options.use_model) if options.exists("use_model") else _model_in_environment()


class Attachment:
    """Whether one executor is attached, and to which devices."""

    def __init__(self, options: Options):
        self._first_id: int | None = getattr(options, "ipu_id", None)
        self._on_model = uses_ipu_model(options)
        self._lease: devices.Lease | None = None
        self._on_demand: bool = options.connection_type == ConnectionType.OnDemand
        self.offline: bool = options.connection_type == ConnectionType.Never
        self.torch_devices: tuple[torch.device, ...] = ()
        if options.exists("use_model"):
            state = "Enabled" if self._on_model else "Disabled"
            backend_logger.info("From the user configuration: Ipu model: %s", state)
        if self._on_model and self.offline:
            raise Error(
                "ConnectionType.Never (an offline target) cannot be used with the IPU model. "
                "Unset POPTORCH_IPU_MODEL and POPTORCH_SMALL_IPU_MODEL, or call useIpuModel(False)."
            )

    @property
    def attached(self) -> bool:
        """Whether `acquire` has been called since the last `release`."""
        return bool(self.torch_devices)

    @contextlib.contextmanager
    def compiling(self, count: int) -> Iterator[None]:
        """Take `count` devices before or after the code inside, as the connection type says."""
        if self._on_demand and not self._on_model:
            backend_logger.debug(
                _ACQUIRED + " is assumed while compiling; no device is held until that is over",
                count,
                self._first_id or 0,
            )
        elif not self.offline:
            self.acquire(count)
        yield
        backend_logger.debug("Finished Poplar compilation's counterpart: the model is ready to run")
        if not self.offline and not self.attached:
            self.acquire(count)

    def acquire(self, count: int) -> None:
        """Take `count` devices, waiting for them if POPTORCH_WAIT_FOR_IPU says so."""
        if self.offline:
            raise AssertionError(
                "Trying to attach to an offline device: the connection type is Never."
            )
        if self.attached:
            raise Error("Device is already attached")
        if self._on_model:
            self.torch_devices = (torch.device("cpu"),) * count
            return
        lease = None
        try:
            lease = devices.acquire(count, self._first_id, _is_on("POPTORCH_WAIT_FOR_IPU"), _waits)
            self._lease, self.torch_devices = lease, lease.torch_devices
        except AbeleError as error:
            if lease:
                lease.release()
            raise Error(str(error)) from None
        backend_logger.debug(_ACQUIRED, count, _ids(lease))
        backend_logger.debug("Attached to device %s", _ids(lease))

    def release(self) -> None:
        """Give the devices back, if any are held."""
        if not self.attached:
            return
        if self._lease:
            self._lease.release()
        held = _ids(self._lease) if self._lease else "(the IPU model)"
        self._lease, self.torch_devices = None, ()
        backend_logger.debug("Detached from device %s", held)


def _waits(holders: str) -> None:
    backend_logger.log(TRACE, "No IPU available, sleeping until one is free")
    backend_logger.warning("Waiting for a device: %s", holders)


def _ids(lease: devices.Lease) -> str:
    return ", ".join(map(str, lease.ids))


def _model_in_environment() -> bool:
    return _is_on("POPTORCH_IPU_MODEL") or _is_on("POPTORCH_SMALL_IPU_MODEL")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")
