"""stable-baselines3: compiles acting, and all that an algorithm's `train` does with a batch."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from abele.errors import CaptureError
from abele.integrations.loop_body import with_loop_body
from abele.integrations.steps import Steps
from abele.jit.tracing import purity

_ADDED = ("train", "_excluded_save_params", "_abele_steps")
_IS_IMAGE = "stable_baselines3.common.preprocessing:is_image_space"


def adapt(model: Any, steps: Steps) -> None:
    on_policy = hasattr(model, "rollout_buffer")
    model._excluded_save_params = partial(_not_saved, model._excluded_save_params)
    try:
        if "train" in vars(model):
            raise CaptureError("It has been replaced on this object")
        buffer = "rollout_buffer" if on_policy else "replay_buffer"
        train = with_loop_body(type(model).train, buffer, steps.add("train", _update))
    except CaptureError as error:
        steps.give_up("train", str(error))
    else:
        model.train = partial(train, model)
    for name in ("_predict", "forward" if on_policy else "set_training_mode"):
        steps.replace(model, f"policy.{name}")
    with suppress(ImportError, AttributeError):  # It compares a space's bounds in NumPy.
        purity.QUESTIONS.add(pkgutil.resolve_name(_IS_IMAGE))


def _update(body: Callable[[], bool]) -> bool:
    return body()


def _not_saved(usual: Callable[[], list[str]]) -> list[str]:
    return [*usual(), *_ADDED]
