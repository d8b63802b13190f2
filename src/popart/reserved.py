"""The prefixes of the tensor ids that a training session makes, such as `Gradient___w`."""

from collections.abc import Callable

from abele.step import tensor_ids

GRADIENT = tensor_ids.GRADIENT
UPDATED = "UpdatedVar___"
ACCUMULATOR = "Accum___"
RESTORED = "Restored___"
LOSS_SCALING = "lossScaling_"

_REGULAR = (
    "Gradient",
    "UpdatedVar",
    "Accum",
    "Accl",
    "Accl1",
    "Accl2",
    "Accl3",
    "Step",
    "AdamUpdater",
    "LambR1Sq",
    "LambR2Sq",
    "Stashed",
    "Restored",
    "RemoteArg",
)
_IRREGULAR = {
    "AcclToReduce": "AcclIntoReduce___",
    "AcclToUpdate": "AcclIntoUpdate___",
    "AcclFinalOut": "AcclOutOfAcclUpdate___",
    "FinalReducedGrad": "FinalReducedGradient___",
    "LossScaling": LOSS_SCALING,
    "RandomSeed": "randomSeed___",
    "SeedModifier": "randomSeedModifier___",
    "AutomaticLossScale": "AutomaticLossScaleProxy___",
}
_SCALARS = (
    "WeightDecayScaleFactor0",
    "ScaledLearningRate0",
    "ScaledWeightDecay1",
    "ScaledLearningRate1",
    "DampeningScaleFactor1",
    "ScaledMomentum1",
    "LearningRate",
    "WeightDecay",
    "LossScaling",
    "MaxWeightNorm",
    "AdamBeta1",
    "AdamBeta2",
    "AdamEps",
    "Step",
)


def lower_first(name: str) -> str:
    return name[:1].lower() + name[1:]


def _returning(name: str, prefix: str) -> Callable[[], str]:
    def function() -> str:
        return prefix

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Returns `{prefix}`."
    return function


def prefix_functions() -> dict[str, Callable[[], str]]:
    """Every `reserved...Prefix` function, by name."""
    prefixes = {key: f"{key}___" for key in _REGULAR} | _IRREGULAR
    for scope in ("Default", "Specific"):
        prefixes |= {scope + key: f"{lower_first(key)}___{scope.lower()}___" for key in _SCALARS}
    named = {f"reserved{key}Prefix": prefix for key, prefix in prefixes.items()}
    return {name: _returning(name, prefix) for name, prefix in named.items()}
