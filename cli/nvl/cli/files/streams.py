"""Opening a file that is named on the command line, where `-` is standard input."""

import contextlib
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from nvl.common.compression import GZIP_ERRORS, unzipped
from nvl.common.errors import BadInput

STDIN = Path("-")


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[io.BufferedReader]:
    """Gzip is unpacked. An error while the caller reads is raised as `BadInput` too."""
    if path == STDIN and sys.stdin is None:
        raise BadInput("standard input is closed; name a file, or pipe one in")
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as raw:
            yield unzipped(cast("io.BufferedReader", raw))
    except BrokenPipeError:
        raise
    except (OSError, *GZIP_ERRORS) as error:
        cause = getattr(error, "strerror", None) or error
        name = "standard input" if path == STDIN else path
        raise BadInput(f"cannot read {name}: {cause}") from None
