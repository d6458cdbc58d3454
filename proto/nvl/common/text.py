"""Reading text as people save it, and showing text that cannot be trusted."""

import codecs
import io
import re
from pathlib import Path

from nvl.common.errors import BadInput

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Tried in this order, after the one that a BOM names. Latin-1 accepts any bytes, so the library
# never comes to guess. Those that guess misread short texts such as passwords.
_ENCODINGS = ("utf-8", "windows-1252", "latin-1")


def printable(text: str) -> str:
    """The text on one line, with whatever a terminal would act on spelt as an escape."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def decode(data: bytes) -> str:
    """Text with plain newlines, from UTF-8, UTF-16 or Windows-1252, with or without a BOM."""
    # ASCII reads the same either way, and spares the agent and each command the library's import.
    text = data.decode() if data.isascii() else _decode_with_library(data)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode_with_library(data: bytes) -> str:
    from bs4.dammit import UnicodeDammit

    # It takes a file that holds only a BOM for text, so an empty secret would pass for one.
    if data in (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""
    return UnicodeDammit(data, user_encodings=_ENCODINGS).unicode_markup or ""


def decode_stream(stream: io.BufferedReader) -> io.TextIOWrapper:
    """For text of any length, which is UTF-8 unless a BOM says otherwise. The BOM is left in."""
    from bs4.dammit import EncodingDetector

    _, encoding = EncodingDetector.strip_byte_order_mark(stream.peek(4)[:4])
    return io.TextIOWrapper(stream, encoding or "utf-8", errors="replace")


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit_bytes:
        raise BadInput(f"{path} is larger than the limit of {limit_bytes:,} bytes")
    return decode(data)
