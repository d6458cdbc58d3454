"""Writing to a file that is named on the command line, where a slip must destroy nothing."""

import re
from pathlib import Path
from typing import NamedTuple

from nvl.common.compression import GZIP_ERRORS, unzipped
from nvl.common.errors import BadInput


class Kind(NamedTuple):
    name: str
    #: How such a file begins, once it is unpacked.
    start: bytes


BACKUP = Kind("a backup", rb'\{"kind": "nvlctl backup"')
# A tar file begins with its first member's name.
BUNDLE = Kind("a support bundle", rb"nvlctl-support-")
_PICTURE = Kind("a picture by nvlctl", rb'<svg xmlns=[^>]* role="img"[^>]* font-family=')


def check_replaceable(path: Path, kind: Kind) -> None:
    """Only an earlier file of that kind may be replaced, or an empty one such as mktemp makes."""
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise BadInput(f"{path} must be a plain file in a folder that exists")
    if path.exists() and path.stat().st_size and not re.match(kind.start, _start_of(path)):
        raise BadInput(f"{path} exists and is not {kind.name}; choose another name, or remove it")


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        try:
            return unzipped(file).read(256)
        except GZIP_ERRORS:
            return b""


def write_svg(path: Path, image: str) -> None:
    """It may go to a pipe or a device too."""
    try:
        if path.is_file():
            check_replaceable(path, _PICTURE)
        path.write_text(image, "utf-8")
    except OSError as error:
        raise BadInput(f"--svg: cannot write {path}: {error.strerror}") from None
