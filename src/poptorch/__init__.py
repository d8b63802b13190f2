"""The PopTorch API, on the Abele engine."""

import abele
from poptorch import enums as enums
from poptorch import optim as optim
from poptorch import options as options
from poptorch import profiling as profiling
from poptorch._errors import Error as Error
from poptorch._errors import RecoverableError as RecoverableError
from poptorch._errors import UnrecoverableError as UnrecoverableError
from poptorch._errors import createPoptorchError as createPoptorchError
from poptorch._logging import setLogLevel as setLogLevel
from poptorch._structures import ICustomArgParser as ICustomArgParser
from poptorch._structures import registerCustomArgParser as registerCustomArgParser
from poptorch.enums import *  # noqa: F403
from poptorch.options import *  # noqa: F403

# Libraries choose their code paths by the PopTorch release, so that comes first.
__version__ = f"3.4.0+abele-{abele.__version__}"
