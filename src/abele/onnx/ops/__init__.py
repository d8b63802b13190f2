"""The ops, by family. Importing a family registers its ops."""

from abele.onnx.ops import (  # noqa: F401
    binary,
    control,
    effects,
    indexing,
    linear,
    losses,
    normalization,
    quantization,
    randomness,
    recurrent,
    reductions,
    replicas,
    resizing,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    unary,
    windows,
)
