"""A session's native code in a file: exported on request, or kept in the engine cache."""

import hashlib
import reprlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from math import prod
from pathlib import Path

import safetensors.torch
from torch import Tensor

from abele.base import container
from abele.ir.graph import calls
from abele.runtime import portable
from abele.runtime.session import Session
from popart._compile.plan import Plan
from popart._config.devices import DeviceInfo
from popart._model.files import FileName
from popart.enums import DeviceType
from popart.errors import popart_runtime_error
from popart.log import getLogger

_KIND, _WEIGHTS = "popart", "weights"
_log = getLogger("session")


def prepare(plan: Plan, device: DeviceInfo) -> None:
    """Get the program ready to run, through the engine cache if the options ask for that."""
    options, cached = plan.options, None
    if options.enableEngineCaching and device.type in (DeviceType.Ipu, DeviceType.OfflineIpu):
        text = (
            f"{portable.program_digest(plan.engine.step)} {sorted(options.engineOptions.items())}"
        )
        cached = Path(options.cachePath, f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.popef")
        with suppress(container.ContainerError):
            if cached.is_file() and _adopt(plan.engine, container.read(cached, _KIND), cached):
                return
    if cached is None:
        _log.info("Starting compilation")
        plan.engine.prepare()
        _log_compiled(plan.engine.backend == "native")
    else:
        export(plan, cached)
        plan.engine.prepare()


def _log_compiled(native: bool) -> None:
    replay = "a list of PyTorch operators to replay. No native code has been built"
    _log.info(f"Graph compiled to {'native code' if native else replay}")


def export(
    plan: Plan, filename: FileName, weights: Mapping[str, Tensor] = {}, with_code: bool = True
) -> None:
    """Save the native code and `weights`. If `filename` is a folder, make a file in it."""
    path = Path(filename)
    if path.is_dir():
        path /= "executable.popef" if with_code else "variables.popef"
    sections = {}
    if with_code:
        _log.info("Starting compilation")
        sections = dict(portable.code_sections(plan.engine))
        _log_compiled(bool(sections))
    if weights:
        sections[_WEIGHTS] = safetensors.torch.save({id: x.clone() for id, x in weights.items()})
    metadata = portable.program_metadata(plan.engine.step) if with_code else {}
    container.write(path, container.Container(_KIND, metadata, sections))


def load(plan: Plan, filename: FileName) -> bool:
    """Take what a file holds, and say whether that included code that can be used here."""
    if not Path(filename).is_file():
        raise popart_runtime_error(f"Could not open file {filename}")
    saved = container.read(filename, _KIND)
    if "program" in saved.metadata and _is_another_program(plan, saved):
        raise popart_runtime_error(
            f"'{filename}' was compiled for another model, data flow, optimizer or set of options. "
            "Make the session as it was when the file was saved, or export it again."
        )
    if _WEIGHTS in saved.sections:
        weights = safetensors.torch.load(saved.sections[_WEIGHTS])
        missing = sorted(set(plan.engine.step.trained) - weights.keys())
        if missing or weights.keys().isdisjoint(plan.weights.held):
            raise popart_runtime_error(
                f"'{filename}' holds the variables of another model: it has "
                f"{reprlib.repr(sorted(weights))}, and lacks "
                f"{reprlib.repr(missing or sorted(plan.weights.held))}. Load this model's own file."
            )
        plan.weights.restore(weights, ignore_unknown=True)
        plan.weights.to_device()
    return _adopt(plan.engine, saved, filename)


def summary(engine: Session) -> str:
    """The backend, the operators and the memory of a program."""
    program = engine.step.program
    operators = Counter(str(node.target) for each in program.segments for node in calls(each.graph))
    memory: Counter[str] = Counter()
    for slot in program.slots:
        memory[slot.role.name.lower()] += prod(slot.shape) * slot.dtype.itemsize
    lines = [f"Backend: {engine.backend}", "Bytes for one micro-batch on one replica:"]
    lines += [f"  {role}: {size}" for role, size in memory.items()]
    lines += ["Operators:", *(f"  {name}: {count}" for name, count in operators.most_common())]
    return "\n".join(lines)


def _is_another_program(plan: Plan, saved: container.Container) -> bool:
    """A file may also have been saved without the plan's recomputation."""
    return portable.is_another_program(plan.engine.step, saved.metadata) and (
        not plan.is_training
        or portable.is_another_program(plan.without_recomputation(), saved.metadata)
    )


def _adopt(engine: Session, saved: container.Container, filename: FileName) -> bool:
    if not portable.adopt_code(engine, saved.sections):
        return False
    _log.info(f"Loading serialized PopART executable from {filename}")
    engine.prepare()
    return True
