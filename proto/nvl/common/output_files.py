"""Which file a rank's output goes to. Agents, the controller and readers must agree on it."""

import posixpath
import re
from collections.abc import Callable

#: A file for each start, so that a member which is cut off never shares one with its replacement.
DEFAULT_PATTERN = "nvl-%x-%j/%t.%g.log"
CHUNK_BYTES = 65536
#: Begins the last line of a file to which no more could be written. It is a stored format.
CUT_SHORT = b"nvl-agent: this file lacks output: "

_NO_FILE = "/dev/null"
_FIELD = re.compile("%([0-9]?)(.)")


def settle(pattern: str, directory: str, nodes: int) -> str:
    """The pattern that is used. No two ranks share a file, since NFS corrupts such appends."""
    if not pattern:
        return DEFAULT_PATTERN if directory.strip("/") else _NO_FILE
    if pattern == _NO_FILE:
        return pattern
    if pattern.endswith("/"):
        return pattern + DEFAULT_PATTERN
    if nodes == 1 or _fields(pattern) & {"t", "n", "N"}:
        return pattern
    stem, extension = posixpath.splitext(pattern)
    return f"{stem}.%t{extension}"


def is_shared(pattern: str) -> bool:
    """Whether other generations or other jobs may append to the same file."""
    return not _fields(pattern) >= {"j", "g"}


def path_of(
    pattern: str,
    directory: str,
    *,
    name: str,
    id: str,
    user: str,
    node: str,
    rank: int,
    launch: int,
) -> str:
    """From a settled pattern. Empty if it asks for no file."""
    values = {"x": name, "j": id, "u": user, "N": node, "g": str(launch)}
    values["t"] = values["n"] = str(rank)

    def fill(found: re.Match[str]) -> str:
        value = values.get(found[2], found[2])
        return value.zfill(int(found[1] or 0)) if value.isdigit() else value

    return "" if pattern == _NO_FILE else posixpath.join(directory, _FIELD.sub(fill, pattern))


def start_of_last(lines: int, read: Callable[[int, int], bytes], start: int, end: int) -> int:
    """Where the last lines begin. `read` takes an offset and a count of bytes."""
    if lines == 0:
        return end
    # The final newline ends the last line. It does not begin another.
    end -= 1
    while end > start:
        begin = max(start, end - CHUNK_BYTES)
        block = read(begin, end - begin)
        if (count := block.count(b"\n")) >= lines:
            return begin + len(block.rsplit(b"\n", lines)[0]) + 1
        end, lines = begin, lines - count
    return start


def _fields(pattern: str) -> set[str]:
    return {letter for _, letter in _FIELD.findall(posixpath.normpath(pattern))}
