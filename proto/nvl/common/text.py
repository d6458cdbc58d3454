"""Reading text as people save it, and showing text that cannot be trusted."""

import codecs
import contextlib
import io
import re
from pathlib import Path

from nvl.common.errors import BadInput

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# In this order, since one of UTF-32's byte order marks begins with one of UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_LE, codecs.BOM_BE): "utf-16",
}


def printable(text: str) -> str:
    """The text on one line, with whatever a terminal would act on spelt as an escape."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def is_utf8(text: str) -> bool:
    """Python passes on an argument's undecodable bytes as lone surrogates."""
    return text.encode(errors="ignore").decode() == text


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def decode(data: bytes) -> str:
    """Text with plain newlines, from UTF-8, UTF-16 or Windows-1252, with or without a BOM."""
    # The first that fits is taken. Judging which text looks likelier misreads short passwords.
    for encoding in (_marked_encoding(data), "cp1252"):
        with contextlib.suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            break
    else:
        text = data.decode("latin-1")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_stream(stream: io.BufferedReader) -> io.TextIOWrapper:
    """For text of any length, which is UTF-8 unless a BOM says otherwise."""
    return io.TextIOWrapper(stream, _marked_encoding(stream.peek(4)), errors="replace")


def _marked_encoding(start: bytes) -> str:
    return next((name for marks, name in _MARKS.items() if start.startswith(marks)), "utf-8-sig")


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit_bytes:
        raise BadInput(f"{path} is larger than the limit of {limit_bytes:,} bytes")
    return decode(data)
