"""Keeps the user's optimizer and an executor's session in step."""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abele.base import torch_private
from abele.runtime import training
from abele.step import optim as engine
from poptorch import optim
from poptorch._logging import backend_logger, logger
from poptorch._optimizer.log import OptimizerWarnings, described
from poptorch._optimizer.reader import Reading, Values, read_optimizer
from poptorch._optimizer.state import OptimizerState, Tensors, refusal


class OptimizerLink:
    """The optimizer of one executor, through all its compilations.

    The moments are in the session from `attach` to `detach`, and on the host otherwise.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, relaxed: bool, lock: threading.RLock):
        self.optimizer = optimizer
        self.reading = read_optimizer(optimizer)
        self.values = self.reading.values
        """What updates use: the reading's, unless a loaded state has brought others."""
        self._lock = lock
        self._warnings = OptimizerWarnings(optimizer, relaxed)
        self._compiled: Reading | None = None
        self._state: OptimizerState | None = None
        self._attached = self._started = False
        self._moments: Tensors | None = None
        """A copy of the session's, unless that has run since."""
        self._settings: Tensors | None = None
        self._loaded_settings: Mapping[str, float] = {}
        self._overruled: object = None
        """A loaded state whose settings a later `set` has replaced."""
        self._warnings.check(optimizer, self.reading.kind)
        self._host_state = optimizer.state
        """Loading or resetting an optimizer replaces this table."""
        self.rates: list[Any] = []
        """Each group's `lr` as the optimizer held it when it was last found unchanged."""
        self._logged: list[str] = []
        self._description = described(optimizer, self.reading)

    def set(self, optimizer: torch.optim.Optimizer, reading: Reading) -> None:
        """Use what was read from `optimizer`."""
        if self._compiled is not None:
            reading.check_replaces(self._compiled)
            if optimizer is not self.optimizer and not reading.groups_like(self._compiled):
                self._warnings.warn(
                    "The new optimizer groups the parameters differently, but each stays in the "
                    "group that it was compiled in. Call destroy() to compile again."
                )
        elif optimizer is not self.optimizer:
            self._moments = None
        self._warnings.check(optimizer, reading.kind)
        if optimizer is not self.optimizer:
            self._host_state = optimizer.state
        self.optimizer, self.reading, self._overruled = optimizer, reading, _loaded(optimizer)
        self.rates = [group["lr"] for group in optimizer.param_groups]
        self._description = described(optimizer, reading)
        self._use(reading.values, {})
        if self._started:
            self._publish()
        self._log()

    def reading_to_compile(self) -> Reading:
        """The reading, with any `param_groups` that have been loaded since it was made."""
        self._warnings.check_unused(self.optimizer)
        loaded = _loaded(self.optimizer)
        if loaded is not None and loaded is not self._overruled:
            self.reading = read_optimizer(self.optimizer)
        return self.reading

    def compiled(self, state: OptimizerState) -> None:
        """Start to serve a session that was made for the present reading."""
        self._state, self._compiled, self._logged = state, self.reading, []
        self._host_state = self.optimizer.state
        training.set_hypers(state.session, *self.values)
        self._log()

    def attach(self) -> None:
        """Give the session its moments. It must have its weights already."""
        assert self._state is not None
        if not self._started:
            training.reset_moments(self._state.session)
            self._inherit(self._state)
        elif self._moments is not None and not self.has_loaded:
            self._write(self._state, self._moments)
        self._started = self._attached = True
        self._publish()
        self.take_loaded()

    def detach(self) -> None:
        self.moments()
        self._attached = False

    def close(self) -> None:
        """Let go of the session. The optimizer keeps its state, for whatever trains it next."""
        with self._lock:
            _, self._settings = final = self._device_state()
            if vars(self.optimizer).get("_device_state") == self._device_state:
                # A cycle through this link would keep the weights until a full garbage collection.
                vars(self.optimizer)["_device_state"] = partial(tuple, final)
            self._state = self._compiled = None
            self._attached = self._started = False

    @property
    def has_loaded(self) -> bool:
        """Whether `load_state_dict` has brought a state that the session does not have yet."""
        return _loaded(self.optimizer) is not None

    def mark_stale(self) -> None:
        self._moments = None

    def take_loaded(self) -> None:
        """Write to the session a state that `load_state_dict` has brought, or refuse all of it."""
        loaded, optimizer, state = _loaded(self.optimizer), self.optimizer, self._state
        if loaded is None or state is None or not self._attached:
            return
        assert isinstance(optimizer, optim.Optimizer) and self._compiled is not None
        moments, settings = loaded[0] or {}, loaded[1] or {}
        if reason := state.mismatch(moments, settings):
            raise refusal(reason)
        if loaded is not self._overruled:
            reading = read_optimizer(optimizer)
            reading.check_replaces(self._compiled)
            self.reading = reading
            self._use(*state.fitted(reading, settings))
        self._write(state, moments)
        optimizer._loaded_state = self._moments = self._overruled = None
        self._host_state = optimizer.state

    def warn_of_changes(self, has_trained: bool) -> None:
        """Say what has been done to the optimizer, since it was read, that updates will not see."""
        optimizer, warn = self.optimizer, self._warnings.warn
        self.rates = [group["lr"] for group in optimizer.param_groups]
        if self.has_loaded or self._compiled is None:
            return
        self._warnings.check_unused(optimizer)
        if optimizer.state is not self._host_state:
            self._host_state = optimizer.state
            if has_trained and any(map(engine.moments_of, self._compiled.rules)):
                warn(
                    "The optimizer's state was replaced, but the executor goes on with its own "
                    "moments. To start afresh, call destroy() and set a new optimizer. To resume, "
                    "load what a poptorch.optim optimizer saved after training."
                )
        try:
            now = read_optimizer(optimizer)
        except (AssertionError, ValueError):  # `setOptimizer` will say what is wrong.
            now = None
        if now is not None and not now.groups_like(self.reading):
            warn(
                "The optimizer's parameter groups have changed, but the executor trains those "
                "that it was compiled for. Call destroy(), and then setOptimizer(optimizer)."
            )
        elif now is None or not now.updates_like(self.reading):
            warn(
                "The optimizer's learning rate or another of its values has changed, but the "
                "executor keeps the old one. Call setOptimizer(optimizer) after each change, such "
                "as a scheduler's step()."
            )

    def moments(self) -> Tensors | None:
        """The newest moments, which must not be changed, or None before the first `attach`."""
        if self._moments is None and self._attached and self._state is not None:
            self._announce("from IPU to host.")
            self._moments = self._state.moments()
        return self._moments

    def resume(self, values: Values, moments: Tensors | None) -> None:
        """Before compilation, take over from a link that had these."""
        self.values, self._moments, self._overruled = values, moments, _loaded(self.optimizer)

    def _use(self, values: Values, loaded_settings: Mapping[str, float]) -> None:
        if self._state is not None and values != self.values:
            training.set_hypers(self._state.session, *values)
        self.values, self._loaded_settings = values, loaded_settings

    def _inherit(self, state: OptimizerState) -> None:
        """Go on from the moments that the optimizer had when it was last used."""
        earlier = getattr(self.optimizer, "_device_state", None)
        moments = earlier()[0] if earlier else self._moments
        self._moments = None
        if not moments or self.has_loaded:
            return
        if reason := state.mismatch(moments, {}):
            logger.warning("The optimizer starts afresh: it has trained before, but %s.", reason)
        else:
            self._write(state, moments)

    def _write(self, state: OptimizerState, moments: Mapping[str, Tensor]) -> None:
        self._announce("from host to IPU memory")
        state.write_moments(moments)

    def _announce(self, direction: str) -> None:
        if isinstance(self.optimizer, optim.Optimizer):
            backend_logger.info("Writing optimiser state tensors %s", direction)

    def _publish(self) -> None:
        torch_private.mark_as_stepped(self.optimizer)
        if isinstance(self.optimizer, optim.Optimizer):
            self.optimizer._device_state = self._device_state

    def _device_state(self) -> tuple[Tensors | None, Tensors | None]:
        if state := self._state:
            state.session.check_readable()
        with self._lock:
            if self._moments is not None:
                logger.debug("Using cached optimiser state dict")
            if self._state is None or not self._started:
                return self._moments, self._settings
            own = self._state.settings(self.values, self.reading.variable)
            return self.moments(), {
                name: torch.tensor(self._loaded_settings.get(name, number), dtype=torch.float32)
                for name, number in own.items()
            }

    def _log(self) -> None:
        if self._state is not None and self._description != self._logged:
            self._logged = self._description
            for line in self._logged:
                backend_logger.debug("%s", line)


def _loaded(optimizer: torch.optim.Optimizer) -> Any:
    return getattr(optimizer, "_loaded_state", None)
