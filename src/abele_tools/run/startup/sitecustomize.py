"""Python imports this as it starts, because `abele run` or `poprun` put its folder on PYTHONPATH.

A program may start some other Python, which has no Abele. There it only hands over.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _hand_over() -> None:
    """Run the `sitecustomize` that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    paths = [os.path.abspath(path) for path in sys.path]
    later = [path for path in paths[paths.index(here) :] if path != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _hand_over()
finally:
    if importlib.util.find_spec("abele_tools") and importlib.util.find_spec("torch"):
        from abele_tools.run import install

        install()
