"""All that differs between operating systems. `posix.py` and `windows.py` define the same names."""

import sys

if sys.platform == "win32":
    from abele.base.system.windows import *  # noqa: F403
else:
    from abele.base.system.posix import *  # noqa: F403
