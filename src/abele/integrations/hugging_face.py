"""transformers: compiles a `Trainer`'s steps, and tells when `generate` cannot gain."""

from functools import cache, wraps
from typing import Any

from abele.integrations.steps import Steps, derives_from, report_eager

_GIVEN_CACHES = ("cache", "past_key_values")


def adapt(trainer: Any, steps: Steps) -> None:
    for name in ("training_step", "prediction_step", "_clip_grad_norm"):
        steps.replace(trainer, name)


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
