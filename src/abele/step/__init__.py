"""Makes a model's step (forward, gradients, accumulation, update) into a program."""

from abele.ir.layout import Layout
from abele.rules.exceptions import checked_finite
from abele.step.assembly import Step
from abele.step.capturing import capture_step
from abele.step.model import (
    Accumulated,
    Forward,
    Gradient,
    Input,
    Keep,
    Model,
    Output,
    Scaling,
    Source,
    Updated,
    Variable,
)
from abele.step.synthesis import Distribution, synthetic

__all__ = [
    "Accumulated",
    "Distribution",
    "Forward",
    "Gradient",
    "Input",
    "Keep",
    "Layout",
    "Model",
    "Output",
    "Scaling",
    "Source",
    "Step",
    "Updated",
    "Variable",
    "capture_step",
    "checked_finite",
    "synthetic",
]
