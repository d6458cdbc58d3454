"""The backup file: gzip over a line of JSON, and then each record's key, a tab and its JSON.

It is written and read a piece at a time, since it can be gigabytes long. The history comes last,
in batches, each of which is a record of the kind `history`.
"""

import functools
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple, Protocol

from nvl.common.compression import GZIP_ERRORS, unzipped
from nvl.common.errors import BadInput
from nvl.formats.store_version import FORMAT, describe_newer

PIECE_BYTES = 512 << 10
# All three are above what the limits on jobs, nodes and names add up to.
_MAX_RECORDS, _MAX_RECORD_BYTES, _MAX_UNPACKED_BYTES = 2_000_000, 64 << 20, 32 << 30
_KIND, _HISTORY = "nvlctl backup", "history/"
_GZIP_BITS = 16 + zlib.MAX_WBITS


class Backup(NamedTuple):
    made_at: float
    records: Mapping[str, bytes]


class Batches(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[bytes]: ...


def pack(backup: Backup, history: Batches = ()) -> Iterator[bytes]:
    count = len(backup.records) + len(history)
    batches = ((f"{_HISTORY}{number}", batch) for number, batch in enumerate(history))
    head = {"kind": _KIND, "format": FORMAT, "made_at": backup.made_at, "records": count}
    packer = zlib.compressobj(1, wbits=_GZIP_BITS)
    ready = bytearray(packer.compress(json.dumps(head).encode() + b"\n"))
    for key, value in chain(sorted(backup.records.items()), batches):
        ready += packer.compress(b"%s\t%s\n" % (json.dumps(key).encode(), value))
        while len(ready) >= PIECE_BYTES:
            yield bytes(ready[:PIECE_BYTES])
            del ready[:PIECE_BYTES]
    ready += packer.flush()
    yield from (bytes(ready[at : at + PIECE_BYTES]) for at in range(0, len(ready), PIECE_BYTES))


def unpack(
    pieces: Iterable[bytes],
    known: Mapping[str, bytes] | None = None,
    on_history: Callable[[bytes], None] = lambda _: None,
) -> Backup:
    """A record that `known` has too takes no memory of its own, and nor does the history."""
    made_at, lines = _read(pieces)
    same, records = (known or {}).get, {}
    for key, value in lines:
        if key.startswith(_HISTORY):
            on_history(value)
        else:
            records[key] = old if (old := same(key)) == value else value
    return Backup(made_at, records)


def check(pieces: Iterable[bytes]) -> int:
    """Reads it through, keeping nothing, and returns how many records of the store it has."""
    return sum(not key.startswith(_HISTORY) for key, _ in _read(pieces)[1])


def _read(pieces: Iterable[bytes]) -> tuple[float, Iterator[tuple[str, bytes]]]:
    lines = _lines(pieces)
    first = next(lines, b"")
    try:
        head = json.loads(first)
        kind, version, count = head["kind"], int(head["format"]), int(head["records"])
        made_at = float(head["made_at"])
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        kind = None
    if kind != _KIND:
        raise BadInput("the file is not an nvlctl backup; `nvlctl backup` makes one")
    if version > FORMAT:
        raise BadInput(describe_newer("the backup", version))
    return made_at, _records(lines, count)


def _records(lines: Iterable[bytes], count: int) -> Iterator[tuple[str, bytes]]:
    """gzip's checksum finds damage, and the count finds lines lost while it was unpacked."""
    keys = set[str]()
    for number, line in enumerate(lines, 2):
        name, _, value = line.partition(b"\t")
        try:
            json.loads(value)
            # JSON can spell half a character, which no store can hold.
            keys.add(key := str(json.loads(name)).encode().decode())
        except (ValueError, RecursionError):
            raise _damaged(f"line {number} is not a record") from None
        yield key, value
    if len(keys) != count:
        raise _damaged(f"it has {len(keys):,} of its {count} records")


def _lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    file, size = unzipped(io.BufferedReader(_Joined(pieces))), 0
    read_line = functools.partial(file.readline, _MAX_RECORD_BYTES)
    try:
        for number, line in enumerate(iter(read_line, b"")):
            size += len(line)
            if len(line) == _MAX_RECORD_BYTES:
                raise BadInput(
                    f"the file is not an nvlctl backup: it has a line of {len(line) >> 20} MiB or "
                    "more"
                )
            if number > _MAX_RECORDS or size > _MAX_UNPACKED_BYTES:
                most = f"{_MAX_RECORDS:,} lines, and unpacks to {_MAX_UNPACKED_BYTES >> 30} GiB"
                raise BadInput(f"a backup has at most {most}")
            if line := line.rstrip(b"\r\n"):
                yield line
    except GZIP_ERRORS as error:
        raise _damaged(str(error)) from None


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._piece = filter(None, pieces), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._piece.readinto(buffer):
            return size
        self._piece = io.BytesIO(next(self._pieces, b""))
        return self._piece.readinto(buffer)


def _damaged(cause: str) -> BadInput:
    return BadInput(
        f"the backup is damaged or cut off ({cause}); nothing was changed. Use another backup"
    )
