"""The way from a model to its step."""

import threading
import time
from dataclasses import replace

from abele.base import settings
from abele.base.collector import without_collection
from abele.base.signals import signals_at_safe_points
from abele.ir.layout import Layout
from abele.step import optim
from abele.step.assembly import Assembly, Step
from abele.step.model import Model
from abele.step.training_assembly import TrainingAssembly

_capturing = threading.RLock()


def capture_step(model: Model, layout: Layout, optimizer: optim.Optimizer | None = None) -> Step:
    """Run `model.forward` once and make the program of one iteration, with an update if asked."""
    start = time.perf_counter()
    with _capturing, without_collection(), signals_at_safe_points():
        if optimizer is None:
            step = Assembly(model, layout).build()
        else:
            step = TrainingAssembly(model, layout, optimizer).build()
    seconds = time.perf_counter() - start
    settings.debug(settings.TIMINGS, f"capture took {seconds:.3f} s")
    return replace(step, captured=(start, seconds))
