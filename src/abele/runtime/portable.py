"""A session's native code as sections of a container, so that a like machine needs no compiler."""

import logging
import tempfile
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from abele import ops
from abele.backends import native
from abele.backends.native import cache
from abele.errors import CompilerError
from abele.ir.graph import calls, inputs, outputs
from abele.runtime.session import Session
from abele.step import Step

logger = logging.getLogger("abele")

LIBRARY, KEY = "native library", "native key"
"""The sections: a shared library, and the checksum of its source, flags and kind of machine."""

_UPDATES = 2
"""Goes up when an optimizer's operators change, and with them the digest of every trainer."""


def code_sections(session: Session) -> dict[str, bytes]:
    """The native code, built now if need be. There is none where the session can only replay."""
    chooser = session.chooser
    if chooser.mode == "replay":
        return {}
    try:
        source, path = chooser.code()
        return {KEY: native.program_key(source).encode(), LIBRARY: path.read_bytes()}
    except (CompilerError, OSError) as error:
        if chooser.mode == "native":
            raise CompilerError(str(error)) from error
        logger.warning("Saving without native code, which loading will have to build. %s", error)
        return {}


def adopt_code(session: Session, sections: Mapping[str, bytes]) -> bool:
    """Give the session the code in `sections`, if that is what it would build on this machine.

    A library can do anything when it is loaded, so the sections must come from a trusted file.
    """
    if session.chooser.mode == "replay" or not {KEY, LIBRARY} <= sections.keys():
        return False
    try:
        source = native.generate(session.step.program)
        if native.program_key(source).encode() != sections[KEY]:
            logger.info("The saved native code is for another program, processor or Abele")
            return False
        with tempfile.TemporaryDirectory(prefix="abele-") as folder:
            library = Path(folder, "program.so")
            library.write_bytes(sections[LIBRARY])
            # Under a key of its own, it can never be taken for code that this machine built.
            session.chooser.offer(source, cache.keep(cache.checksum(sections[LIBRARY]), library))
    except (CompilerError, OSError) as error:
        logger.warning("The saved native code cannot be used. %s", error)
        return False
    return True


def program_metadata(step: Step) -> dict[str, Any]:
    """What a file keeps for `is_another_program`."""
    return {"program": program_digest(step), "updates": _UPDATES}


def is_another_program(step: Step, metadata: Mapping[str, Any]) -> bool:
    """Whether a file was saved for something else. One with other updates cannot say."""
    if step.optimizer is not None and metadata.get("updates", 1) != _UPDATES:
        logger.info("The file's trainer is from another Abele, so its program is not compared")
        return False
    return bool(program_digest(step) != metadata.get("program"))


def program_digest(step: Step) -> str:
    """A name for the step's operators, shapes and layout that is the same in every process."""
    program = step.program
    parts: list[object] = [step.layout, program.slots]
    for phase in program.phases:
        steps = [item if isinstance(item, int) else item.name for item in phase.steps]
        parts.append((steps, phase.micro_batches, phase.replicas))
    parts += [(item.reads, item.writes, _described(item.graph)) for item in program.segments]
    return sha256(repr(parts).encode()).hexdigest()


def _described(graph: fx.Graph) -> list[Any]:
    numbers = {node: f"%{number}" for number, node in enumerate([*inputs(graph), *calls(graph)])}

    def plain(item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.shape, item.dtype
        return numbers[item] if isinstance(item, fx.Node) else item

    lines: list[Any] = [[numbers[node] for node in outputs(graph)]]
    for node in calls(graph):
        # A guard's message names the user's file, which may have moved.
        args = node.args[:2] if node.target is ops.guard else node.args
        lines.append((str(node.target), fx.node.map_aggregate((args, dict(node.kwargs)), plain)))
    return lines
