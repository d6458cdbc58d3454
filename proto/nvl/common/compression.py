"""Reading a stream that may be gzipped."""

import gzip
import io
import zlib
from typing import cast

#: What reading damaged gzip data raises. Data that is cut off raises EOFError.
GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)

_MAGIC = b"\x1f\x8b"


def unzipped(stream: io.BufferedReader) -> io.BufferedReader:
    """The stream itself, unless it is gzipped."""
    # A pipe may have only one byte ready.
    if (start := stream.peek(2)[:2]) and _MAGIC.startswith(start):
        return cast("io.BufferedReader", gzip.GzipFile(fileobj=stream))
    return stream
