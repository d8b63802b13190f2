"""The error for a model that cannot be read or run."""

from abele.errors import AbeleError


class ModelError(AbeleError):
    """An ONNX model is malformed, or asks for something that a static program cannot do."""


class Unsupported(ModelError):
    """A model is valid, but uses ops in a way that cannot be run, whatever its data."""


class NotStatic(ModelError):
    """The shapes of a node's results depend on data, so it cannot be captured by itself."""
