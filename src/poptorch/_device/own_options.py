"""The copy of its options that an executor keeps, with the defaults resolved."""

import torch

from poptorch._config.strategies import is_pipelined
from poptorch._errors import Error
from poptorch.enums import MeanReductionStrategy, OutputMode
from poptorch.options import Options


def own_options(options: Options | None, training: bool) -> Options:
    """A frozen copy of `options`, which are frozen too."""
    if options is None:
        options = Options()
    if not isinstance(options, Options):
        raise TypeError(f"options must be a poptorch.Options, but it is {options!r}.")
    if not training and options.Training.gradient_accumulation != 1:
        raise Error(
            "You must set poptorch.Options().Training.gradientAccumulation to 1 or leave it as its "
            "default value (1) when running a poptorch.inferenceModel()."
            + is_pipelined(options._execution_strategy)
            * " Use poptorch.Options().deviceIterations to process a sufficient number of batches "
            "each run for pipelined execution instead."
        )
    own = options.clone()
    options._freeze()
    if own.defaultOutputMode():
        own.outputMode(OutputMode.Final if training else OutputMode.All)
    own._freeze()
    return own


def suited_to_accumulator(
    options: Options, optimizer: torch.optim.Optimizer, compiled: bool
) -> Options:
    """`options`, with a running mean if a half-precision sum of gradients could overflow."""
    running = MeanReductionStrategy.Running
    if (
        getattr(optimizer, "accum_type", None) != torch.float16
        or getattr(optimizer, "use_combined_accum", False)
        or options.Training.meanAccumulationAndReplicationReductionStrategy == running
    ):
        return options
    if compiled:
        raise ValueError(
            "A half-precision accum_type needs MeanReductionStrategy.Running, but the model "
            "is already compiled for another. Call destroy() first."
        )
    own = options.clone()
    own.Training.setMeanAccumulationAndReplicationReductionStrategy(running)
    own._freeze()
    return own
