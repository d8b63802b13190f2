"""`abele.compile` and `abele.explain`, for frameworks' objects as well as for functions."""

from functools import partial
from typing import Any

from abele import jit
from abele.integrations import hugging_face, lightning, stable_baselines
from abele.integrations.steps import Steps, derives_from

_ADAPTERS = {
    ("lightning", "Trainer"): lightning.adapt,
    ("pytorch_lightning", "Trainer"): lightning.adapt,
    ("transformers", "Trainer"): hugging_face.adapt,
    ("stable_baselines3", "BaseAlgorithm"): stable_baselines.adapt,
}


def compile(function: Any = None, /, *, strict: bool = False) -> Any:
    """Make a function, a method or a module run as native code, with the effects that it has now.

        @abele.compile
        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(net(x), y)
            loss.backward()
            optimizer.step()
            return loss.item()

    What cannot be compiled runs eagerly, with one warning. If `strict`, it raises `CaptureError`.

    A `Trainer` of Lightning or transformers, or an algorithm of stable-baselines3, has its steps
    compiled in place, and is returned.
    """
    if function is None:
        return partial(compile, strict=strict)
    for base, adapt in _ADAPTERS.items():
        if derives_from(function, *base):
            if not hasattr(function, "_abele_steps"):
                adapt(function, steps := Steps(type(function).__name__, strict))
                function._abele_steps = steps
            return function
    compiled = jit.compile(function, strict=strict)
    return hugging_face.with_checked_generate(compiled, strict)


def explain(step: Any) -> Any:
    """A compiled function's variants, why each was made, and what runs eagerly or in PyTorch.

    For a framework's object, it is a dict of these, by the name of each step that has been called.
    """
    steps = getattr(step, "_abele_steps", None)
    return jit.explain(step) if steps is None else steps.explain()
