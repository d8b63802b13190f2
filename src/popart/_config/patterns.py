"""The switches for PopART's graph rewrites."""

from collections.abc import Iterable
from typing import Self

from popart.enums import PatternsLevel
from popart.errors import popart_exception

_MINIMAL = """
    MatMulOp MatMulLhsGradOp MatMulRhsGradOp ConvTranspose ConvDataGrad ConvFlipWeightsGradOp CoshOp
    AbsGradOp CosGradOp SinGradOp ExpGradOp Expm1GradOp LogGradOp Log1pGradOp SqrtGradOp
    ReciprocalGradOp DivArg0GradOp DivArg1GradOp PowArg0GradOp PowArg1GradOp Atan2Arg0GradOp
    Atan2Arg1GradOp FmodArg0GradOp MulArgGradOp SubtractArg1GradOp ScanToLoop LoopScanOut
    AllReduceToIdentity ZerosLikeOpPattern
"""
_DEFAULT = """
    InPlace PreUniRepl PostNRepl SoftmaxGradDirect NlllWithSoftmaxGradDirect OpToIdentity SumToAdd
    PadSum SplitOp SplitGradOpToConcat NegativeOneScale InitAccumulate DecomposeBinaryConstScalar
    PackedDataBlock UpsampleToResize ExpandCast TransposeToIdentityOrReshapePattern
    ConvFlipWeightsDoubleFlip RemoveUnnecessaryLossGradCast LambSerialisedWeight
"""
_ALL = """
    LSTMOp SplitGather Slice2SliceSubsample TiedGather TiedGatherAccumulate
    UpdateInplacePrioritiesForIpu
"""
LOWEST_LEVEL = {
    name: level
    for level, names in [
        (PatternsLevel.Minimal, _MINIMAL),
        (PatternsLevel.Default, _DEFAULT),
        (PatternsLevel.All, _ALL),
    ]
    for name in names.split()
}
"""For each pattern, the first level that turns it on."""


def _known(name: str) -> str:
    name = name.replace("SoftMax", "Softmax")
    if name not in LOWEST_LEVEL:
        raise popart_exception(f"Unknown pattern {name}. Choose from {', '.join(LOWEST_LEVEL)}.")
    return name


def _switch(name: str) -> property:
    return property(
        lambda self: self.isPatternEnabled(name),
        lambda self, on: self.enablePattern(name, on),
        doc=f"Whether the pattern {name} is on.",
    )


class Patterns:
    """`Patterns([level])`, or `Patterns(names)` with only those on.

    Only SoftmaxGradDirect changes a result: an NLL loss's logits get the gradient `p - onehot`.
    """

    __slots__ = ("_on",)

    def __init__(self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default) -> None:
        if isinstance(level, PatternsLevel):
            self._on = {name for name, first in LOWEST_LEVEL.items() if int(first) <= int(level)}
        else:
            self._on = set(map(_known, level))

    def enablePattern(self, name: str, on: bool) -> Self:
        """Turn a pattern on or off. Calls can be chained."""
        (self._on.add if on else self._on.discard)(_known(name))
        return self

    def isPatternEnabled(self, name: str) -> bool:
        """Whether a pattern is on."""
        return _known(name) in self._on

    def enableRuntimeAsserts(self, on: bool) -> Self:
        """Has no effect, as no pattern is mandatory."""
        return self

    def __repr__(self) -> str:
        return f"Patterns({sorted(self._on)})"

    InPlace = _switch("InPlace")
    PreUniRepl = _switch("PreUniRepl")
    PostNRepl = _switch("PostNRepl")
    SoftMaxGradDirect = _switch("SoftmaxGradDirect")
    NlllWithSoftMaxGradDirect = _switch("NlllWithSoftmaxGradDirect")
    OpToIdentity = _switch("OpToIdentity")
    SubtractArg1GradOp = _switch("SubtractArg1GradOp")
    MulArgGradOp = _switch("MulArgGradOp")
    MatMulOp = _switch("MatMulOp")
    MatMulLhsGradOp = _switch("MatMulLhsGradOp")
    MatMulRhsGradOp = _switch("MatMulRhsGradOp")
