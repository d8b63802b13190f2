"""Compares what two training runs did to the same weights."""

from typing import Any

import numpy as np

from abele.onnx import read_tensor, to_numpy
from popart._model import files
from popart.errors import popart_exception, translated


class NumericsReport:
    """Takes the models before and after run A, then those before and after run B."""

    def __init__(self, A0: files.Source, A1: files.Source, B0: files.Source, B1: files.Source):
        a0, a1, b0, b1 = map(_weights, (A0, A1, B0, B1))
        self._errors = {}
        for id in a0:
            if any(id not in each or each[id].shape != a0[id].shape for each in (a1, b0, b1)):
                raise popart_exception(f"Not all four models have a weight '{id}' of one shape.")
            a, b = a1[id] - a0[id], b1[id] - b0[id]
            size = np.linalg.norm(a) * np.linalg.norm(b)
            self._errors[id] = float(np.sum((a - b) ** 2) / (size + 1e-8))

    def getRelativeErrors(self) -> dict[str, float]:
        """For each weight, |a - b|^2 / (|a| |b|), where a and b are its changes in the two runs."""
        return dict(self._errors)

    def report(self, id: str) -> str:
        """One weight's relative error, as a line of text."""
        return f"{id}: relative error {self._errors[id]:.3g}"

    def fullReport(self) -> str:
        """`report` for every weight."""
        return "\n".join(map(self.report, self._errors))


@translated()
def _weights(source: files.Source) -> dict[str, Any]:
    initializers = files.read_model(source).graph.initializer
    return {each.name: to_numpy(read_tensor(each)).astype(np.float64) for each in initializers}
