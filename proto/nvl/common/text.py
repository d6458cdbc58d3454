"""Reading text as people save it, and showing text that cannot be trusted."""

import io
import re
from pathlib import Path

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from nvl.common.errors import BadInput

# Control characters, line separators, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# In order of preference. Latin-1 accepts any bytes, so there is always an answer.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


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
    # With these settings the first encoding that fits is taken. Left to judge which text looks
    # likelier, the library misreads short ones such as passwords.
    found = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=99,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    )
    return str(found.best()).replace("\r\n", "\n").replace("\r", "\n")


def decode_stream(stream: io.BufferedReader) -> io.TextIOWrapper:
    """For text of any length, which is UTF-8 unless a BOM says otherwise. It may keep the BOM."""
    encoding, _ = identify_sig_or_bom(stream.peek(4)[:4])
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
