"""transformers: compiles a `Trainer`'s steps, and tells when `generate` cannot gain."""

import pkgutil
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any
from unittest.mock import patch

from abele.integrations.steps import NOT_FOUND, Steps, derives_from, report_eager
from abele.jit.tracing import purity

_GIVEN_CACHES = ("cache", "past_key_values")
_RATES = "argument 0[0]['lr']", "argument 0[1]['lr']"


def adapt(trainer: Any, steps: Steps) -> None:
    for name in ("training_step", "_clip_grad_norm"):
        steps.replace(trainer, name)
    # All of `generate` would be one program, and each length of answer a variant.
    if not getattr(trainer.args, "predict_with_generate", False):
        steps.replace(trainer, "prediction_step")
    if hasattr(trainer, "_run_epoch"):
        update = steps.add("optimizer.step", _update, _RATES)
        trainer._run_epoch = partial(_run_epoch, trainer, trainer._run_epoch, update)
    else:
        steps.give_up("optimizer.step", NOT_FOUND)
    with suppress(ImportError, AttributeError):  # A step that needs it will then say so.
        purity.SEALED.add(pkgutil.resolve_name("accelerate.utils.imports:_is_package_available"))


def _update(_: Any, step: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first argument is the optimizer's groups, so that its rates have a known name."""
    return step(*args, **kwargs)


def _run_epoch(trainer: Any, run: Any, update: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`train` makes the optimizer, and schedulers patch its `step`, so ours is there only now."""
    optimizer = trainer.optimizer
    usual = optimizer.step
    with patch.object(
        optimizer, "step", wraps(usual)(partial(update, optimizer.param_groups, usual))
    ):
        return run(*args, **kwargs)


def with_checked_generate(compiled: Any, strict: bool) -> Any:
    """`compiled` is what `jit.compile` has just made, of anything."""
    wrapped = derives_from(compiled, "peft", "PeftModel") and hasattr(type(compiled), "generate")
    if wrapped or derives_from(compiled, "transformers", "GenerationMixin"):
        base: Any = type(compiled)
        compiled.__class__ = _checking(base, wrapped, strict)
    return compiled


@cache
def _checking(base: Any, wrapped: bool, strict: bool) -> type:
    @wraps(base.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        subject = f"{base.__name__}.generate"
        if wrapped:
            cure = "peft calls the inner model. Use abele.compile(model.get_base_model())."
            report_eager(subject, cure, strict)
        elif not _has_static_cache(self, *args[1:2], **kwargs):
            cure = 'Its shapes change at each token. Pass cache_implementation="static".'
            report_eager(subject, cure, strict)
        else:
            return base.generate(self, *args, **kwargs)
        return self._abele_compiled.__wrapped__.generate(*args, **kwargs)

    members = {"__slots__": (), "__module__": base.__module__, "generate": generate}
    return type(base.__name__, (base,), members)


def _has_static_cache(model: Any, /, generation_config: Any = None, **kwargs: Any) -> bool:
    for name in _GIVEN_CACHES:
        if kwargs.get(name) is not None:
            return bool(getattr(kwargs[name], "is_compileable", False))
    configs = generation_config, model.generation_config
    kinds = [kwargs.get("cache_implementation")]
    kinds += [getattr(config, "cache_implementation", None) for config in configs]
    kind = next(filter(None, kinds), "dynamic")
    return kind not in ("dynamic", "dynamic_full", "offloaded", "quantized")
