"""The mistakes that are caught as an op is added, on the line that makes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from abele.onnx import spaced
from popart._model.draft import Draft
from popart.errors import popart_exception

_WINDOWED = ("Conv", "AveragePool", "MaxPool", "LpPool")


def check_counts(op_type: str, what: str, count: int, least: int, most: int) -> None:
    """Check the number of an op's `what`: inputs or outputs."""
    if not least <= count <= most:
        article = "an " if what == "outputs" else ""
        allowed = (
            f"{least}"
            if least == most
            else f"{least} or more"
            if most > 999
            else f"{least} to {most}"
        )
        raise popart_exception(
            f"{op_type} has {article}invalid number of {what} {count}. It takes {allowed}."
        )


def check_shape(shape: Sequence[int]) -> None:
    if min(shape, default=0) < 0:
        raise popart_exception(
            f"Values must be non-negative in each shape dimension, but got {spaced(shape)}."
        )


def check_op(draft: Draft, op_type: str, inputs: Sequence[str], given: Mapping[str, Any]) -> None:
    """Check the attributes of a standard op against its inputs' shapes, where those are known."""
    if op_type in _WINDOWED:
        check_window(draft, inputs, given, is_conv=op_type == "Conv")
    elif op_type == "Pad" and "pads" in given and (shape := draft.shape_of(inputs[0])) is not None:
        _check_padding(given["pads"], len(shape), "dimension")


def check_window(
    draft: Draft, inputs: Sequence[str], given: Mapping[str, Any], *, is_conv: bool
) -> None:
    """Check the strides, dilations, padding and kernel of a convolution or a pool."""
    shape = draft.shape_of(inputs[0])
    if shape is None:
        return
    sizes = shape[2:]
    for name in ("strides", "dilations"):
        if len(given.get(name) or sizes) != len(sizes):
            raise popart_exception(
                f"Length of {name} vector {len(given[name])} != "
                f"number of spatial dimensions {len(sizes)}"
            )
    pads = given.get("pads") or [0] * 2 * len(sizes)
    _check_padding(pads, len(sizes), "spatial dimension")
    kernel = given.get("kernel_shape")
    if is_conv and (weights := draft.shape_of(inputs[1])):
        if kernel and kernel != weights[2:]:
            raise popart_exception(
                f"kernel_shape, {spaced(kernel)}, does not match inferred shape from "
                f"weight input '{inputs[1]}', {spaced(weights[2:])}"
            )
        kernel = weights[2:]
    strides, dilations = (given.get(name) or [1] * len(sizes) for name in ("strides", "dilations"))
    if kernel and len(kernel) == len(sizes) and min(strides) > 0:
        padded = [size + pads[at] + pads[at + len(sizes)] for at, size in enumerate(sizes)]
        result = [
            (size - dilation * (width - 1) - 1) // stride + 1
            for size, width, stride, dilation in zip(
                padded, kernel, strides, dilations, strict=True
            )
        ]
        if min(result) < 0:
            raise popart_exception(
                "Window parameter values combine to give invalid spatial output shape: "
                + spaced(result)
            )


def _check_padding(pads: Sequence[int], rank: int, what: str) -> None:
    if len(pads) != 2 * rank:
        raise popart_exception(
            f"Padding vector (length {len(pads)}) does not have 2 values for each {what} ({rank})."
        )
