"""Makes a model's step (forward, gradients, accumulation, update) into a program."""

from abele.step.assembly import Step, capture_step
from abele.step.model import (
    Accumulated,
    Forward,
    Gradient,
    Input,
    Keep,
    Layout,
    Model,
    Output,
    Updated,
    Variable,
)

__all__ = [
    "Accumulated",
    "Forward",
    "Gradient",
    "Input",
    "Keep",
    "Layout",
    "Model",
    "Output",
    "Step",
    "Updated",
    "Variable",
    "capture_step",
]
