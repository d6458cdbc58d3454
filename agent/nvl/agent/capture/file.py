"""Writing a capture's file, and reading one that may be damaged or not a capture at all."""

import json
import re
import stat
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nvl.agent.capture.model import FORMAT, KIND, Capture
from nvl.common.errors import BadInput, NvlError
from nvl.common.files import replace_file
from nvl.common.text import printable, read_text, shorten

MAX_BYTES = 16 << 20
# Millions of tiny values fit in that size, and would be slow to check.
_MAX_VALUES = 500_000
_MARK = re.compile(rf'\s*\{{.*?"kind"\s*:\s*"{KIND}"', re.DOTALL)
_ANSWER_KEYS = {"value", "filled", "error", "errno", "hangs"}


def check_writable(path: Path) -> None:
    """Only an empty file or a capture, even a damaged one, may be replaced."""
    try:
        found = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        if not path.parent.is_dir():
            raise BadInput(f"cannot write {path}: there is no folder {path.parent}") from None
        return
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
    may_be_one = stat.S_ISREG(found.st_mode) and found.st_size <= MAX_BYTES
    if not may_be_one or (found.st_size and not _MARK.match(read_text(path, MAX_BYTES))):
        raise BadInput(f"{path} exists and is not a capture; choose another name")


def save(path: Path, capture: Capture) -> None:
    check_writable(path)
    text = _layout(capture.model_dump(exclude_defaults=True)) + "\n"
    if len(text) > MAX_BYTES or text.count(",") > _MAX_VALUES:
        raise NvlError("this machine's capture is too large to be replayed; none was written")
    try:
        # It is often made by root, and sent by someone else.
        replace_file(path, text.encode(), mode=0o644)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def load(path: Path) -> Capture:
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise BadInput(f"{path} is empty; make a capture with `nvl-agent capture FILE`")
    if not _MARK.match(text):
        raise BadInput(f"{path} is not a capture; make one with `nvl-agent capture FILE`")
    if text.count(",") > _MAX_VALUES:
        raise damaged(path, f"it holds more than {_MAX_VALUES:,} values")
    try:
        stored = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"it is cut short or is not JSON at line {error.lineno}, column {error.colno}"
        raise damaged(path, cause) from None
    except (RecursionError, ValueError):
        raise damaged(path, "a value is too long or nested too deeply") from None
    if isinstance(number := stored.get("format"), int) and number > FORMAT:
        raise BadInput(
            f"{path} was made by a newer release of nvlctl (format {shorten(str(number), 20)}; "
            f"this one reads up to {FORMAT}); replay it with that release"
        )
    try:
        return Capture.model_validate(stored)
    except ValidationError as error:
        raise damaged(path, first_cause(error)) from None


def first_cause(error: ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    return f"{shorten('.'.join(map(str, first['loc'])), 160)}: {first['msg']}"


def damaged(path: Path, cause: str) -> BadInput:
    return BadInput(f"{path} is damaged: {printable(shorten(cause, 300))}; get it again")


def _layout(value: Any, indent: str = "") -> str:
    """JSON with a line for each answer, so that a person can read it and search it."""
    inner = indent + "  "
    if isinstance(value, dict) and not value.keys() <= _ANSWER_KEYS:
        rows = [f"{inner}{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)
