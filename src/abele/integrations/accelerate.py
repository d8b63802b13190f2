"""Importing this lets accelerate, and so the `Trainer` of transformers, name the backend "abele".

accelerate takes only the backends in an enumeration of its own, and has no way to register another.
"""

from typing import Any

from accelerate.utils import DynamoBackend  # type: ignore[import-untyped]

_NAME = "ABELE"
_backends: Any = DynamoBackend

if _NAME not in _backends.__members__:
    _member: Any = str.__new__(_backends, _NAME)
    _member._name_ = _member._value_ = _NAME
    _backends._member_map_[_NAME] = _backends._value2member_map_[_NAME] = _member
