"""What Abele offers, asked of the packages themselves.

A thing has no effect if its docstring, or that of the class that defines it, says so.
"""

import dis
import functools
import importlib
import inspect
import re
from types import ModuleType
from typing import Any, NamedTuple, Self

from abele_tools.run.imports import STAND_INS

PACKAGES = ("poptorch", "poptorch_geometric", "popart", "popart_core", "popdist")

_POPXL = "PopXL is not part of Abele. Write the model with poptorch or popart.Builder"
_PROFILES = "PopVision's reports describe an IPU. Use Options.enableProfiling instead"
_TENSORFLOW = "Graphcore's TensorFlow is not part of Abele"
ABSENT = {
    "popxl": _POPXL,
    "popxl_addons": _POPXL,
    "popart._internal": _POPXL,
    "popart.ir": _POPXL,
    "pva": _PROFILES,
    "gcprofile": _PROFILES,
    "libpvti": "Use poptorch.profiling.Channel or torch.profiler",
    "pvti": "Use poptorch.profiling.Channel or torch.profiler",
    "gcipuinfo": "There is no IPU to ask. `abele devices` shows the device pool",
    "poplar": "Poplar needs an IPU",
    "popef": "It reads Poplar's executables. Use compileAndExport and poptorch.load",
    "model_runtime": "It runs Poplar's executables. Use compileAndExport and poptorch.load",
    "poprt": "It compiles for an IPU. Run the ONNX model with popart.InferenceSession",
    "tensorflow.python.ipu": _TENSORFLOW,
    "ipu_tensorflow_addons": _TENSORFLOW,
    "tensorflow.compiler.plugin.poplar": _TENSORFLOW,
    "tensorflow.contrib.ipu": _TENSORFLOW,
    "tensorflow.keras.ipu": _TENSORFLOW,
    "tensorflow.python.keras.ipu": _TENSORFLOW,
    "keras.ipu": _TENSORFLOW,
    "popdist.tensorflow": _TENSORFLOW,
}
"""The rest of Graphcore's SDK, and what to do without it."""

POPART_KEYS_IN_USE = frozenset(
    {
        "automaticLossScalingSettings.enabled",
        "cachePath",
        "enableEngineCaching",
        "enableFloatingPointChecks",
        "enableStochasticRounding",
        "engineOptions",
        "groupNormStridedChannelGrouping",
        "syntheticDataMode",
        "updatableNamedBuffers",
    }
)
"""The keys of `Options._Popart.set` that poptorch reads."""

_SAYS_IDLE = re.compile(r"(?<!most )\b(has|have) no effect|^Deprecated", re.I)
_CAMEL_CASE = re.compile(r"[a-z]+[A-Z]")


class Thing(NamedTuple):
    """A module, class or function of the API, or an instance of one of its classes."""

    label: str
    value: Any
    is_instance: bool = False
    is_idle: bool = False
    owner: "Thing | None" = None


class Missing(Exception):
    """The API has no such name. The message says so to the user."""


class NotInstalled(Missing):
    """A package of the API needs a library that is not installed, so it cannot be asked."""


def absent(module: str) -> str | None:
    """What to say of a module of the SDK that Abele does not have."""
    for name, advice in ABSENT.items():
        if f"{module}.".startswith(f"{name}."):
            return f"{name}: {advice}."
    return None


def root(name: str) -> Thing | None:
    if name in PACKAGES:
        try:
            return Thing(name, importlib.import_module(name))
        except ModuleNotFoundError as error:
            raise NotInstalled(
                f"{name} needs {error.name}. Install it, and its names can be checked."
            ) from None
    return Thing(name, None) if name == "horovod" else None


def member(owner: Thing, name: str, certain: bool = True) -> Thing | None:
    """`owner.name`, or None if that cannot be followed.

    An instance may have attributes that its class has not, so one is missing only if `certain`.
    """
    label, value = f"{owner.label}.{name}", owner.value
    if owner.label == "horovod":
        if label not in STAND_INS:
            raise Missing(f"{label}: Abele stands in only for {', '.join(STAND_INS)}.")
        return Thing(label, importlib.import_module(STAND_INS[label]))
    if isinstance(value, ModuleType):
        found = _of_module(value, name, label)
        return Thing(label, found, is_idle=_says_idle(found))
    if not isinstance(value, type) or name.startswith("__"):
        return None
    definer = next((each for each in value.__mro__ if name in _own_names(each)), None)
    if definer is None:
        if certain and not (hasattr(value, name) or _is_open(value) or _assigns(value, name)):
            raise Missing(f"{label} does not exist in Abele.")
        return None
    found = vars(definer).get(name)
    idle = owner.is_idle or _says_idle(definer) or _says_idle(found)
    idle &= name != "engineOptions"  # They can ask for a profile.
    if isinstance(found, property):
        return _instance(label, _returned(found.fget), idle)
    if field := getattr(value, "__dataclass_fields__", {}).get(name):
        return _instance(label, field.type, idle)
    return Thing(label, found if inspect.isfunction(found) else None, False, idle, owner)


def result(callee: Thing) -> Thing | None:
    """What calling it gives, if that is an instance of a class of the API."""
    kind = callee.value if isinstance(callee.value, type) else _returned(callee.value)
    if kind is Self:
        return callee.owner if callee.owner and callee.owner.is_instance else None
    if callee.is_instance or not _is_ours(kind):
        return None
    package = kind.__module__.partition(".")[0]
    label = callee.label if kind is callee.value else f"{package}.{kind.__name__}"
    return Thing(label, kind, True, _says_idle(kind))


def unknown_keywords(callee: Thing, keywords: list[str]) -> list[str]:
    if callee.is_instance or not callable(callee.value):
        return []
    try:
        parameters = inspect.signature(callee.value).parameters
    except (TypeError, ValueError):
        return []
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return []
    return [name for name in keywords if name not in parameters]


def is_executor(thing: Thing) -> bool:
    """Whether it reads the attributes that it does not have from the user's module."""
    return thing.is_instance and thing.value is importlib.import_module("poptorch").PoplarExecutor


def is_settings(thing: Thing) -> bool:
    """Whether it refuses to have an attribute of an unknown name set."""
    from popart._config.tuning import Settings

    return thing.is_instance and issubclass(thing.value, Settings)


@functools.cache
def idle_members(package: str) -> frozenset[str]:
    """The names of options that have no effect, and could hardly be any other library's."""
    module = importlib.import_module(package)
    options = module.Options if package == "poptorch" else module.SessionOptions
    owners, verdicts = [Thing(package, options, True)], dict[str, bool]()
    for owner in owners:
        for name in {name for each in owner.value.__mro__ for name in _own_names(each)}:
            if thing := member(owner, name):
                if _CAMEL_CASE.match(name):
                    verdicts[name] = verdicts.get(name, True) and thing.is_idle
                if thing.is_instance:
                    owners.append(thing)
    return frozenset(name for name, idle in verdicts.items() if idle)


def _of_module(module: ModuleType, name: str, label: str) -> Any:
    if hasattr(module, name):
        return getattr(module, name)
    try:
        return importlib.import_module(f"{module.__name__}.{name}")
    except ImportError:
        raise Missing(absent(label) or f"{label} does not exist in Abele.") from None


def _own_names(kind: type) -> set[str]:
    return {*vars(kind), *inspect.get_annotations(kind), *getattr(kind, "__members__", ())}


def _assigns(kind: type, name: str) -> bool:
    """Whether one of its methods sets such an attribute, as a loader's sets `collate_fn`."""
    return any(
        instruction.opname == "STORE_ATTR" and instruction.argval == name
        for base in kind.__mro__
        for method in filter(inspect.isfunction, vars(base).values())
        for instruction in dis.get_instructions(method)
    )


def _is_open(kind: type) -> bool:
    """Whether its instances make up methods. Those of `Options` make up only values."""
    from poptorch._config.option_store import OptionStore

    return "__getattr__" in dir(kind) and not issubclass(kind, OptionStore)


def _is_ours(kind: Any) -> bool:
    return isinstance(kind, type) and kind.__module__.partition(".")[0] in PACKAGES


def _instance(label: str, kind: Any, idle: bool) -> Thing:
    return Thing(label, kind, True, idle) if _is_ours(kind) else Thing(label, None, False, idle)


def _returned(function: Any) -> Any:
    kind = inspect.get_annotations(function).get("return") if callable(function) else None
    return getattr(function, "__globals__", {}).get(kind) if isinstance(kind, str) else kind


def _says_idle(thing: Any) -> bool:
    if not isinstance(thing, type | property) and not inspect.isfunction(thing):
        return False
    summary = (thing.__doc__ or "").partition("\n")[0]
    return _SAYS_IDLE.search(summary) is not None
