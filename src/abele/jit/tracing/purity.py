"""The functions that a capture cannot watch, and knows to depend on their arguments alone."""

import builtins
import contextvars
import functools
import inspect
import itertools
import json
import operator
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
from torch import Tensor


def _named(module: Any, names: str) -> set[Any]:
    return {getattr(module, name) for name in names.split() if hasattr(module, name)}


BLIND = _named(builtins, "isinstance issubclass callable super object slice property classmethod")
BLIND |= {staticmethod, functools.partial, types.MethodType, types.SimpleNamespace, weakref.ref}
BLIND |= {itertools.repeat, operator.is_, operator.is_not}
BLIND |= {contextvars.copy_context, threading.get_ident}
"""These keep their arguments, or look only at their types."""

SHALLOW = _named(builtins, "iter next enumerate zip list tuple reversed bool map")
SHALLOW |= {deque, *_named(itertools, "chain islice zip_longest product cycle pairwise")}
"""These hand on the elements of their arguments without looking at them."""

TESTING = {any, all, filter}
"""These ask whether each element is true."""

_DEEP = _named(builtins, "abs ascii bin bytes chr complex dict divmod float format frozenset hash")
_DEEP |= _named(builtins, "hex int max min ord pow range repr round set sorted str sum")
_DEEP |= _named(operator, "add sub mul truediv floordiv mod pow neg abs matmul and_ or_ xor not_")
_DEEP |= _named(operator, "lt le eq ne gt ge index truth contains getitem itemgetter")
_DEEP |= {OrderedDict, defaultdict, functools.reduce, *SHALLOW, *TESTING}
_PURE_MODULES = {"math", "cmath", "itertools", "_abc", "_sre", "_string"}
_PURE_NAMES = ("fromkeys", "__new__", "bisect_left", "bisect_right")

_NUMPY = """all any arange argmax argmin array asarray clip concatenate cumprod cumsum dot eye full
    interp isclose isscalar linspace max mean median min ones prod round stack std sum tril triu var
    where zeros zeros_like ones_like dtype finfo iinfo float32 float64 int32 int64"""
NUMPY = _named(np, _NUMPY)

SEALED = {inspect.signature}
"""Python that depends only on its argument's code or on what is installed, and is not watched."""
PARSING = {json.loads}
"""Python that makes new objects from a text alone."""
QUESTIONS: set[Any] = set()
"""Frameworks' functions that change nothing and return a value. The checks call them again."""
SETTING_UP: set[Any] = set()
"""Frameworks' classes that a step makes once, in a call that is eager with no warning."""
MOVES: set[Any] = set()
"""Frameworks' methods that only move their object's tensors to a device, and return the object."""
MAPPING = {map, functools.reduce, itertools.starmap, itertools.accumulate}
"""These call a function, and hand on its results without looking at them."""
CALLS_BACK = {*MAPPING, filter, *_named(itertools, "filterfalse takewhile dropwhile groupby")}
ARITHMETIC = {abs, round, pow, min, max}
FORMATTING = {str, repr, format, str.format, Tensor.__format__, Tensor.__repr__}
PADDING = _named(str, "ljust rjust center strip lstrip rstrip upper lower zfill")
TENSOR_MEMORY = {"data_ptr", "const_data_ptr", "untyped_storage", "set_", "_use_count", "apply_"}
TENSOR_MEMORY |= {"map_", "map2_", "is_set_to", "_make_subclass", "as_subclass", "_is_view"}
"""Methods of tensors that reach past their values."""
SEEDING = {"manual_seed", "seed", "set_rng_state", "get_rng_state"}
"""Functions of `torch.random`."""


def is_pure(function: Any, module: str, name: str) -> bool:
    return function in _DEEP or module in _PURE_MODULES or name in _PURE_NAMES
