"""The error for a model that cannot be read or run."""

from abele.errors import AbeleError


class ModelError(AbeleError):
    """An ONNX model is malformed, or asks for something that a static program cannot do."""
