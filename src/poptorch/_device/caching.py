"""`enableExecutableCaching`: a folder with one file of native code for each distinct program."""

from pathlib import Path

from abele.base import container
from abele.runtime import portable
from abele.runtime.session import Session
from poptorch._logging import logger

_KIND = "poptorch's executable cache"


def use_cache(session: Session, folder: str) -> None:
    """Give the session its code from `folder`, or build the code now and leave it there.

    An entry that is damaged, or is for another processor or another Abele, is replaced.
    """
    path = Path(folder, f"{portable.program_digest(session.step)[:32]}.abele").expanduser()
    found = _entry(path)
    if found is not None and portable.adopt_code(session, found.sections):
        logger.info("Loaded the executable from the cache: %s", path)
        return
    sections = portable.code_sections(session)
    if found is not None and not sections:
        return  # Another process can use the code that this one cannot.
    try:
        container.write(path, container.Container(_KIND, {}, sections))
    except container.ContainerError as error:
        logger.warning("The executable was not cached. %s", error)
    else:
        logger.info("Saved the executable in the cache: %s", path)


def _entry(path: Path) -> container.Container | None:
    try:
        return container.read(path, _KIND)
    except container.ContainerError as error:
        logger.debug("The executable is not in the cache. %s", error)
        return None
