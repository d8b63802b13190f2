"""The losses of `builder.aiGraphcore`, and how any node of that domain is added."""

from collections.abc import Sequence
from typing import Any

from onnx import GraphProto, helper

from abele.onnx import GRAPHCORE
from popart._model.annotations import make_attribute
from popart._model.checks import check_counts
from popart._model.draft import Draft
from popart._model.opsets import real, tensor_ids
from popart.debug import Debug
from popart.enums import ReductionType
from popart.tensorinfo import onnx_code

Ids = Sequence[str]


class Losses:
    """A reduced loss has the shape [], and can be a training session's loss."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def identityloss(
        self, args: Ids, reduction: ReductionType = ReductionType.Mean, debugContext: Debug = ""
    ) -> str:
        """x, reduced over all its elements."""
        return self._loss("IdentityLoss", args, 1, reduction, debugContext)

    def l1loss(
        self,
        args: Ids,
        lambda_: float | None = None,
        reduction: ReductionType = ReductionType.Mean,
        debugContext: Debug = "",
        **named: float,
    ) -> str:
        """lambda * abs(x), reduced over all its elements."""
        factor = {"lambda": real(named.pop("lambda", lambda_))}
        if named:
            raise TypeError(f"l1loss() has no parameter {min(named)!r}")
        return self._loss("L1", args, 1, reduction, debugContext, **factor)

    def nllloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        ignoreIndex: int | None = None,
        inputIsLogProbability: bool = False,
        debugContext: Debug = "",
    ) -> str:
        """From probabilities (classes last) and labels: the negative log-likelihood."""
        options = {"ignoreIndex": ignoreIndex, "inputIsLogProbability": int(inputIsLogProbability)}
        return self._loss("Nll", args, 2, reduction, debugContext, **options)

    def ctcloss(
        self,
        args: Ids,
        reduction: ReductionType = ReductionType.Mean,
        blank: int = 0,
        outDataType: str = "UNDEFINED",
        zeroInfinity: bool = False,
        debugContext: Debug = "",
    ) -> str:
        """From log-probabilities, targets and the lengths of both: the CTC loss."""
        options = {
            "blank": blank,
            "outDataType": onnx_code(outDataType),
            "zeroInfinity": int(zeroInfinity),
        }
        return self._loss("Ctc", args, 4, reduction, debugContext, **options)

    def _loss(
        self,
        op_type: str,
        args: Ids,
        inputs: int,
        reduction: ReductionType,
        debug: Debug,
        **attributes: Any,
    ) -> str:
        if not isinstance(reduction, ReductionType):
            raise TypeError(f"reduction must be a ReductionType, not {reduction!r}")
        name = reduction.name.replace("NoReduction", "None")
        return self._one(op_type, args, inputs, debug, reduction=name, **attributes)

    def _one(
        self,
        op_type: str,
        args: Ids,
        inputs: int | tuple[int, int],
        debug: Debug,
        /,
        **attributes: Any,
    ) -> str:
        return self._add(op_type, args, inputs, 1, debug, **attributes)[0]

    def _add(
        self,
        op_type: str,
        args: Ids,
        inputs: int | tuple[int, int],
        outputs: int,
        debug: Debug,
        /,
        **attributes: Any,
    ) -> list[str]:
        """Add a node that takes a number or a range of `inputs`. None is an unset attribute."""
        ids = tensor_ids(args)
        least, most = (inputs, inputs) if isinstance(inputs, int) else inputs
        check_counts(op_type, "inputs", len(ids), least, most)
        protos = [
            (helper.make_attribute if isinstance(value, GraphProto) else make_attribute)(
                name, value
            )
            for name, value in attributes.items()
            if value is not None
        ]
        return self._draft.add_node((GRAPHCORE, op_type, 1), ids, protos, outputs, debug)
