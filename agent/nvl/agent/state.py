"""Reading and writing the agent's state files, which are JSON with a format version."""

import json
from pathlib import Path
from typing import Any

import structlog

from nvl.common.errors import NvlError
from nvl.common.files import replace_file

log = structlog.get_logger()

#: Rises when a release writes something that the one before it could not read.
FORMAT = 1


def save(path: Path, state: dict[str, Any], *, durable: bool = False) -> None:
    replace_file(path, json.dumps({"format": FORMAT, **state}).encode(), durable=durable)


def load(path: Path) -> dict[str, Any] | None:
    """None if the file is absent, or was cut short by a loss of power."""
    try:
        state = json.loads(path.read_bytes())
        written_in = int(state.pop("format"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError):
        log.warning("state_unreadable", path=str(path))
        return None
    if written_in > FORMAT:
        raise NvlError(
            f"{path} was written by a newer release of nvlctl (format {written_in}; this one "
            f"reads up to {FORMAT}). It is untouched: run the newer release"
        )
    return dict(state)
