"""Whether a program has asked for a profile, and which folder gets it."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abele.base import settings
from abele.distributed import seat
from abele.errors import AbeleError

_PREFIX, _DIRECTORY = "autoReport.", "autoReport.directory"
_LONGEST_NAME = 100

_claims: Counter[Path] = Counter()


def requested_folder(
    name: str, engine_options: Mapping[str, Any], directory: str | None = None
) -> Path | None:
    """A folder of its own for the profile of the model `name`, or None if none is wanted.

    One is wanted if `directory` is given, if ABELE_PROFILE is set, or if an `autoReport` switch is
    on in `engine_options` or in POPLAR_ENGINE_OPTIONS, which overrides them.
    """
    options = {**engine_options, **_from_environment()}
    switches = [on for key, on in options.items() if key.startswith(_PREFIX) and key != _DIRECTORY]
    if directory is not None or any(str(on).lower() == "true" for on in switches):
        return folder_for(name, directory or str(options.get(_DIRECTORY, ".")))
    return folder_for(name, directory) if (directory := settings.profile_dir()) else None


def folder_for(name: str, directory: str) -> Path:
    """A folder in `directory` that no other profile of this process or job has."""
    name = re.sub(r"[^\w.+-]", "_", name)[-_LONGEST_NAME:].strip(".") or "model"
    if (place := seat()) and place.size > 1:
        name += f"-rank{place.rank}"
    folder = Path(directory, name).expanduser().absolute()
    _claims[folder] += 1
    return folder if _claims[folder] == 1 else folder.with_name(f"{name}-{_claims[folder]}")


def _from_environment() -> dict[str, Any]:
    text = os.environ.get("POPLAR_ENGINE_OPTIONS", "").lstrip("\ufeff").strip() or "{}"
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise AbeleError(
            f"POPLAR_ENGINE_OPTIONS is {text!r}. Set it to a JSON object, such as "
            '{"autoReport.all": "true", "autoReport.directory": "profiles"}.'
        )
    return options
