"""The file that `save` and `compileAndExport` write.

Its metadata describes the example arguments in JSON, so that `loadExecutable` unpickles nothing.
Only `load` reads the pickled section.
"""

import io
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import abele
from abele.base import container
from abele.base.container import Container, FileName
from abele.runtime import portable
from abele.runtime.session import Session
from poptorch import optim
from poptorch._errors import Error, translated_errors
from poptorch._executor.executable import Executable
from poptorch._logging import logger
from poptorch._optimizer.link import OptimizerLink
from poptorch._optimizer.reader import Values
from poptorch._trace.arguments import Arguments, hollow
from poptorch._trace.grouping import Grouping
from poptorch._trace.variables import Modes
from poptorch.options import Options

_KIND, _PICKLE = "poptorch", "pickle"
_KEYS = {"replay_seconds": "mileage"}
"""The fields of a snapshot that files hold under another name."""
_DTYPES = {str(item): item for item in vars(torch).values() if isinstance(item, torch.dtype)}


class Snapshot(NamedTuple):
    """All that `load` needs to make an executor again. It is pickled as a dict."""

    model: nn.Module
    options: Options
    arguments: Arguments
    modes: Modes
    groupings: dict[str, Grouping | None]
    variables: dict[str, Tensor]
    optimizer: torch.optim.Optimizer | None
    optimizer_values: Values | None
    moments: dict[str, Tensor] | None
    """Those of a `torch.optim` optimizer. One from `poptorch.optim` pickles its own."""
    random_state: tuple[list[int], bool] | None
    replay_seconds: float

    @classmethod
    def take(
        cls, model: nn.Module, executable: Executable, link: OptimizerLink | None, random: bool
    ) -> "Snapshot":
        executable.host_weights.refresh()
        executable.take_loaded_state()
        return cls(
            model,
            executable.options,
            executable.template.hollowed(),
            executable.modes,
            {name: variable.grouping for name, variable in executable.variables.items()},
            executable.changed_variables(),
            link.optimizer if link else None,
            link.values if link else None,
            link.moments() if link and not isinstance(link.optimizer, optim.Optimizer) else None,
            (executable.random.words(), executable.random.chosen) if random else None,
            executable.session.chooser.replay_seconds,
        )

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Snapshot":
        return cls(*(fields[_KEYS.get(name, name)] for name in cls._fields))

    def fields(self) -> dict[str, Any]:
        return {_KEYS.get(name, name): item for name, item in self._asdict().items()}

    def restore_position(self, executable: Executable) -> None:
        """Make a new executable draw the numbers, and use the backend, that the old one would."""
        seed = getattr(executable.options, "random_seed", None)
        if self.random_state and seed == getattr(self.options, "random_seed", None):
            executable.random.replace(*self.random_state)
        executable.session.chooser.replay_seconds = self.replay_seconds


def write_export(filename: FileName, executable: Executable, snapshot: Snapshot | None) -> None:
    """Save the native code, what the arguments are like, and the snapshot or else the options."""
    session, pickled = executable.session, io.BytesIO()
    try:
        torch.save(snapshot.fields() if snapshot else {"options": executable.options}, pickled)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Error(
            f"The model cannot be pickled: {error}. Define its classes and functions at the top "
            "level of a module, or pass export_model=False and use loadExecutable()."
        ) from error
    metadata = {
        "abele": abele.__version__,
        "torch": str(torch.__version__),
        "training": session.step.optimizer is not None,
        "has_model": snapshot is not None,
        **portable.program_metadata(session.step),
        "arguments": _description(executable.template.hollowed()),
    }
    with translated_errors():
        sections = {_PICKLE: pickled.getvalue(), **portable.code_sections(session)}
        container.write(_file(filename), Container(_KIND, metadata, sections))


def _file(filename: FileName) -> Path:
    path = Path(filename)
    return path / "model.poptorch" if path.is_dir() else path


class Export:
    """A file that has been read and verified."""

    def __init__(self, filename: FileName):
        self.name = str(filename)
        with translated_errors():
            try:
                found = container.read(_file(filename), _KIND)
            except container.VersionError as error:
                raise AssertionError(f"PopTorch version mismatch. {error}") from None
        self._metadata, self._sections = found.metadata, dict(found.sections)
        self.pickled = self._sections.pop(_PICKLE, b"")
        self.training = bool(self._metadata.get("training"))

    def check_kind(self, training: bool) -> None:
        if training != self.training:
            maker = "trainingModel" if self.training else "inferenceModel"
            raise Error(f"'{self.name}' was exported by a poptorch.{maker}. Load it into one.")

    def snapshot(self) -> Snapshot:
        """Unpickle the model, which can run any code."""
        if not self._metadata.get("has_model"):
            raise AssertionError(
                f"'{self.name}' was exported with export_model=False, so it holds no model. Wrap "
                "the model yourself, and call its loadExecutable()."
            )
        try:
            fields = torch.load(io.BytesIO(self.pickled), map_location="cpu", weights_only=False)
        except (ImportError, AttributeError, pickle.UnpicklingError) as error:
            raise Error(
                f"The model in '{self.name}' cannot be unpickled: {error}. Its classes must be "
                "importable under the names that they had when it was saved."
            ) from error
        saved = Snapshot.from_fields(fields)
        saved.modes.apply(saved.model)
        return saved

    def arguments(self) -> Arguments | None:
        """Arguments like the examples, unless those had a type that only a pickle can hold."""
        description = self._metadata.get("arguments")
        try:
            return None if description is None else Arguments(*_built(description))
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise Error(
                f"The arguments in '{self.name}' are malformed. Export it again."
            ) from error

    def give_code(self, session: Session) -> None:
        """Spare `session` its compilation, if it is for the exported program."""
        if portable.adopt_code(session, self._sections):
            return
        if portable.is_another_program(session.step, self._metadata):
            logger.warning(
                "The model does not compile to the program that is in '%s': its code, options or "
                "optimizer differ, or the versions do (the file is from Abele %s and torch %s). "
                "It runs as it is defined now.",
                self.name,
                self._metadata.get("abele"),
                self._metadata.get("torch"),
            )


def importPoptorchMetadataFromFile(filename: FileName) -> bytes:
    """The pickled section of an exported file, still pickled, in the format of `torch.save`."""
    return Export(filename).pickled


def _description(arguments: Arguments) -> Any:
    try:
        description = _described(tuple(arguments))
    except TypeError:
        return None
    return description if len(repr(description)) < container.MOST_HEADER_BYTES // 8 else None


def _described(item: Any) -> Any:
    kind = type(item)
    if isinstance(item, Tensor):
        return ["variable" if item.requires_grad else "tensor", [str(item.dtype), *item.shape]]
    if kind in (tuple, list):
        return [kind.__name__, list(map(_described, item))]
    if kind is dict:
        return ["dict", list(map(_described, item.items()))]
    if item is None or kind in (bool, int, float, str):
        return item
    raise TypeError(kind)


def _built(description: Any) -> Any:
    if not isinstance(description, list):
        return description
    kind, parts = description
    if kind in ("tensor", "variable"):
        return hollow(parts[1:], _DTYPES[parts[0]]).requires_grad_(kind == "variable")
    return {"tuple": tuple, "list": list, "dict": dict}[kind](map(_built, parts))
