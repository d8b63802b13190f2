"""Lightning: compiles all from `training_step` to the optimizer's update, with its hooks."""

import pkgutil
from functools import partial
from typing import Any

from abele.integrations.steps import Steps
from abele.jit.tracing import purity

_EPOCH = "self.trainer.fit_loop.epoch_progress.current.completed"
_BATCH = "self.trainer.fit_loop.epoch_loop.batch_progress.current.ready"
_RATE = "argument 0.param_groups[0]['lr']"
_METRIC = "trainer.connectors.logger_connector.result:_ResultMetric"

_wrappers: dict[tuple[type, ...], type] = {}


def adapt(trainer: Any, steps: Steps) -> None:
    loop = "fit_loop.epoch_loop"
    counters = _EPOCH, _BATCH, "argument 1", "argument 2['batch_idx']", _RATE
    steps.replace(trainer, f"{loop}.automatic_optimization.run", counters)
    steps.replace(trainer, f"{loop}.manual_optimization.run", ["argument 0['batch_idx']"])
    for name in ("validation_step", "test_step", "predict_step"):
        steps.replace(trainer, f"strategy.{name}", ["argument 1"])
    strategy = trainer.strategy
    strategy.setup = partial(_set_up, strategy, strategy.setup)
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    try:
        record = pkgutil.resolve_name(f"{package}.{_METRIC}")
        purity.MOVES.add(record.to)  # Each `self.log` does that, by way of a deep copy.
        purity.SETTING_UP.add(record)  # The first `self.log` of each name makes one.
        # It looks at all of a batch, so each file name in one would be a variant.
        purity.QUESTIONS.add(pkgutil.resolve_name(f"{package}.utilities.data:extract_batch_size"))
    except (ImportError, AttributeError):
        steps.give_up("fit", "Abele cannot follow self.log in this version of Lightning")


def _set_up(strategy: Any, usual: Any, /, *args: Any, **kwargs: Any) -> None:
    """Each `fit` makes an empty class for each optimizer's wrapper, which no variant would know."""
    usual(*args, **kwargs)
    for wrapper in getattr(strategy, "_lightning_optimizers", ()):
        kind = type(wrapper)
        wrapper.__class__ = _wrappers.setdefault(kind.__bases__, kind)
