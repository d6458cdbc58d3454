"""Finding the kernel's messages in a log, however it was saved or pasted."""

import json
import re
from collections.abc import Iterator
from typing import IO

from nvl.agent.kernel import xid

_PIECE, _OVERLAP = 8192, 1024
_MAX_RECORD = 4 << 20
_CLUES = re.compile(xid.CLUES)
_DRIVER_START = re.compile(r"NVRM: |nvidia-nvswitch\d|SXid \(")
_OTHER_START = re.compile(
    r"(?<![\w-])[\w-]{1,32} [0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7][: ]"
    r"|\b(?:EDAC |Memory failure: |mce: |MCE: )|\{\d{1,9}\}\[Hardware Error\]"
)
# More than the longest of those starts.
_START_LENGTH = 64
# Another message's field, such as a program's path, that merely holds the kernel's words.
_QUOTING = re.compile(r"""\w(?<!MESSAGE)=["']?[^\s;"]*$""")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]{0,20}[mK]|\ufeff")

_JSON_START = re.compile(r"""[\s\x1e\ufeff]*(?:data: )?(?:\[\s*)?(?:\{\s*)?"[\w@.]+"\s*:""")
# Inside another value, these quotes would be escaped.
_MESSAGE_KEY = re.compile(r'"MESSAGE"\s*:\s*')
_JOURNAL_FIELD = re.compile(r'\s*"[A-Z_][A-Z0-9_]*"\s*:')
_OPEN_ARRAY = re.compile(r'\s*"MESSAGE"\s*:\s*\[[^\]]*$')
_BYTES_LINE = re.compile(r"[\d\s,]*$")
_DECODER = json.JSONDecoder(strict=False)


def messages(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Each that may report an error, with its line's number."""
    for number, piece in _pieces(text):
        for line in _unwrapped(piece) if '"' in piece else (piece,):
            if _CLUES.search(line) and (message := _kernel_message(line)):
                yield number, message


def _pieces(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Lines, with an overlong one cut between messages, and a JSON value kept whole."""
    number, carried = 1, ""
    while piece := text.readline(_PIECE):
        is_cut = len(piece) >= _PIECE and not piece.endswith("\n")
        piece, carried = carried + piece, ""
        if is_cut and _JSON_START.match(piece):
            piece += text.readline(_MAX_RECORD)
        elif is_cut:
            # The end of the piece may hold the start of a message.
            late = _start(piece, len(piece) - _OVERLAP)
            cut = late.start() if late else len(piece) - _START_LENGTH
            piece, carried = piece[:cut], piece[cut:]
        elif "[" in piece and _OPEN_ARRAY.match(piece):
            piece += _rest_of_array(text)
        yield number, piece
        number += piece.count("\n")
    if carried:
        yield number, carried


def _rest_of_array(text: IO[str]) -> str:
    """`journalctl -o json-pretty` gives a message that is not plain text a line for each byte."""
    lines: list[str] = []
    while len(lines) < _PIECE and (line := text.readline(_OVERLAP)):
        lines.append(line)
        if not _BYTES_LINE.match(line):
            break
    return "".join(lines)


def _unwrapped(piece: str) -> Iterator[str]:
    """The lines of the messages in JSON, whose other fields are not the kernel's words."""
    at = 0
    while key := _MESSAGE_KEY.search(piece, at):
        try:
            value, at = _DECODER.raw_decode(piece, key.end())
        except (ValueError, RecursionError):
            # The record was cut short.
            yield piece[key.end() :]
            return
        yield from _as_text(value).split("\n")
    if not at and not _JOURNAL_FIELD.match(piece):
        yield piece


def _as_text(value: object) -> str:
    """The journal gives a string, an array of bytes, or for a repeated field an array of either."""
    if isinstance(value, list) and all(isinstance(n, int) and 0 <= n < 256 for n in value):
        return bytes(value).decode(errors="replace")
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    # JSON can spell half of a surrogate pair, which could not be printed.
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""


def _start(line: str, at: int = 0) -> re.Match[str] | None:
    return _DRIVER_START.search(line, at) or _OTHER_START.search(line, at)


def _kernel_message(line: str) -> str:
    """Unlike the agent, this lets anything stand before them."""
    clean = _TERMINAL_CODES.sub("", line).replace("\N{NO-BREAK SPACE}", " ")
    if (start := _start(clean)) is None:
        return ""
    before = clean[max(0, start.start() - 200) : start.start()]
    return "" if _QUOTING.search(before) else clean[start.start() :]
