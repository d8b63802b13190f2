"""PopTorch Geometric: PyTorch Geometric (PyG) models and batches with static shapes."""

import poptorch

try:
    import torch_geometric as _torch_geometric  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("poptorch_geometric needs PyG: pip install torch_geometric")
    raise

from poptorch_geometric import override as _override
from poptorch_geometric.collate import make_exclude_keys as make_exclude_keys
from poptorch_geometric.dataloader import FixedSizeDataLoader as FixedSizeDataLoader
from poptorch_geometric.dataloader import FixedSizeStrategy as FixedSizeStrategy
from poptorch_geometric.dataloader import OverSizeStrategy as OverSizeStrategy
from poptorch_geometric.fixed_size_options import FixedSizeOptions as FixedSizeOptions
from poptorch_geometric.types import PyGArgsParser as PyGArgsParser
from poptorch_geometric.types import registerCustomArgParsers as registerCustomArgParsers
from poptorch_geometric.utils import TrainingStepper as TrainingStepper
from poptorch_geometric.utils import set_aggregation_dim_size as set_aggregation_dim_size

__version__ = poptorch.__version__

registerCustomArgParsers()
_override.install()
