"""The PopTorch API, on the Abele engine."""

import abele
from poptorch import _impl as _impl
from poptorch import _moved as _moved
from poptorch import enums as enums
from poptorch import ops as ops
from poptorch import optim as optim
from poptorch import options as options
from poptorch import poptorch_core as poptorch_core
from poptorch import profiling as profiling
from poptorch._data.accessor import AsynchronousDataAccessor as AsynchronousDataAccessor
from poptorch._data.loader import DataLoader as DataLoader
from poptorch._device.attachment import ipuHardwareIsAvailable as ipuHardwareIsAvailable
from poptorch._device.attachment import ipuHardwareVersion as ipuHardwareVersion
from poptorch._errors import Error as Error
from poptorch._errors import RecoverableError as RecoverableError
from poptorch._errors import UnrecoverableError as UnrecoverableError
from poptorch._errors import createPoptorchError as createPoptorchError
from poptorch._executor.export import (
    importPoptorchMetadataFromFile as importPoptorchMetadataFromFile,
)
from poptorch._logging import setLogLevel as setLogLevel
from poptorch._poplar_executor import PoplarExecutor as PoplarExecutor
from poptorch._poplar_executor import inferenceModel as inferenceModel
from poptorch._poplar_executor import load as load
from poptorch._poplar_executor import trainingModel as trainingModel
from poptorch._structures import ICustomArgParser as ICustomArgParser
from poptorch._structures import registerCustomArgParser as registerCustomArgParser
from poptorch._structures import (
    registerGeometricCustomArgParsers as registerGeometricCustomArgParsers,
)
from poptorch._trace.dialect import isRunningOnIpu as isRunningOnIpu
from poptorch._trace.hooks import registerPostCompileHook as registerPostCompileHook
from poptorch._trace.hooks import registerPreCompileHook as registerPreCompileHook
from poptorch.enums import *  # noqa: F403
from poptorch.ops import *  # noqa: F403
from poptorch.ops import _torch_ops
from poptorch.ops._blocks import BeginBlock as BeginBlock
from poptorch.ops._blocks import Block as Block
from poptorch.ops._blocks import BlockFunction as BlockFunction
from poptorch.ops._blocks import module_repr as module_repr
from poptorch.ops._blocks import print as print
from poptorch.ops._blocks import removeBlocks as removeBlocks
from poptorch.options import *  # noqa: F403

# Libraries choose their code paths by the PopTorch release, so that comes first.
__version__ = f"3.4.0+abele-{abele.__version__}"

_torch_ops.install()
