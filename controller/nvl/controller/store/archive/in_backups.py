"""The history's part of a backup, which is never in memory as a whole.

Its last batch has no entries. It says since when each kind is complete in the others.
"""

import contextlib
import gzip
import json
import os
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter

from nvl.common.compression import GZIP_ERRORS
from nvl.common.files import sync_folder
from nvl.controller.store.archive import entries, marks, queries, rows
from nvl.controller.store.archive.database import Database
from nvl.controller.store.archive.unarchived import entries_in
from nvl.controller.store.interface import StoreError
from nvl.formats.backup_file import Backup

# Few enough that the largest records still fit in a line of a backup.
_ROWS_IN_BATCH = 32
_BATCHES_AT_ONCE = 16
_LAST = "complete_since"
_LAST_BATCH = TypeAdapter(dict[str, dict[str, float]])

_UPLOAD, _WAITING = "history.upload-", "history.merge-"
_MOST_WAITING = 3
#: A spool begins with room for this: when the backup was made, and what its last batch says.
_HEAD, _HEAD_BYTES = TypeAdapter(tuple[float, dict[str, float]]), 256


class Export:
    """Batches, whose number is known beforehand. Make and read it on a thread.

    A history that cannot be read must not cost the backup of the store, so it only sets `problem`.
    """

    def __init__(self, file: Database, failure: str = "") -> None:
        """`failure` is why the file has fallen behind, if it has."""
        self._file, self._failure = file, failure
        self._count = self._after = self._skipped = 0
        with self._noting_failure(), file.reading() as db:
            self._count = -(-queries.count(db) // _ROWS_IN_BATCH)

    @property
    def problem(self) -> str:
        skipped = f"{self._skipped:,} of its entries cannot be read" if self._skipped else ""
        return self._failure or skipped

    def __len__(self) -> int:
        return self._count + 1

    def __iter__(self) -> Iterator[bytes]:
        for done in range(0, self._count, _BATCHES_AT_ONCE):
            count = min(_BATCHES_AT_ONCE, self._count - done)
            found = iter(self._next_entries(count * _ROWS_IN_BATCH))
            yield from (entries.pack(islice(found, _ROWS_IN_BATCH)) for _ in range(count))
        since = {}
        with self._noting_failure(), self._file.reading() as db:
            since = {kind: at for kind in rows.KINDS if (at := marks.complete_since(db, kind))}
        yield _LAST_BATCH.dump_json({_LAST: {} if self._failure else since})

    def _next_entries(self, limit: int) -> list[entries.Entry]:
        """A slow client must not keep a connection open, since SQLite's log would grow."""
        found = []
        with self._noting_failure(), self._file.reading() as db:
            for row, entry in queries.entries_after(db, self._after, limit):
                found += [entry] if entry else []
                self._after, self._skipped = row, self._skipped + (entry is None)
        return found

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self._failure = str(error)


class Spool:
    """Keeps a backup's batches on disk. Unless it is told to `keep` them, they go with it."""

    def __init__(self, file: Database) -> None:
        self._history, self._folder, self._files = file, file.path.parent, contextlib.ExitStack()
        self._packer: gzip.GzipFile | None = None
        self._since: dict[str, float] = {}
        self.problem = ""

    def add(self, batch: bytes) -> None:
        if self.problem:
            return
        with self._noting_problem():
            self._history.check_room()
            if self._packer is None:
                if len(waiting(self._folder)) >= _MOST_WAITING:
                    raise OSError(f"{_MOST_WAITING} others are still to be merged")
                file = tempfile.NamedTemporaryFile(dir=self._folder, prefix=_UPLOAD)  # noqa: SIM115
                self._file = self._files.enter_context(file)
                file.seek(_HEAD_BYTES)
                self._packer = self._files.enter_context(gzip.GzipFile("", "wb", 1, file))
            if batch.startswith(b'{"%s":' % _LAST.encode()):
                said = _LAST_BATCH.validate_json(batch)[_LAST]
                self._since = {k: at for k, at in said.items() if k in rows.KINDS and at > 0}
            else:
                self._packer.write(batch + b"\n")

    def finish(self, backup: Backup) -> None:
        # A merge of stores keeps only a window's worth, and an old backup has no other history.
        with self._noting_problem():
            window = iter(entries_in(backup.records))
            while some := [*islice(window, _ROWS_IN_BATCH)]:
                self.add(entries.pack(some))
            if self._packer:
                self._packer.close()
                self._file.seek(0)
                self._file.write(json.dumps([backup.made_at, self._since]).encode())
                self._file.flush()
                os.fsync(self._file.fileno())

    def keep(self) -> None:
        """Makes it one of those `waiting`. Call after `finish`."""
        if self._packer:
            with self._noting_problem():
                os.link(self._file.name, self._folder / f"{_WAITING}{time.time_ns()}")
                sync_folder(self._folder)

    def close(self) -> None:
        self._packer = None
        with contextlib.suppress(OSError):
            self._files.close()

    @contextlib.contextmanager
    def _noting_problem(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The store is restored whatever its history is like.
            self.problem = f"cannot keep the backup's history in the state folder ({error})"
            self.close()


class Kept:
    """Reads a spool that was kept. One that is damaged ends early, and sets `problem`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        self.made_at, self.complete_since = 0.0, dict[str, float]()
        self.percent, self.problem = 0, ""
        with self._noting_problem():
            head = file.read(_HEAD_BYTES).rstrip(b"\0")
            self.made_at, self.complete_since = _HEAD.validate_json(head)
        self._entries = self._read()

    def take(self, most: int) -> list[entries.Entry]:
        return [*islice(self._entries, most)]

    def _read(self) -> Iterator[entries.Entry]:
        with self._noting_problem():
            for batch in gzip.GzipFile("", "rb", fileobj=self._file):
                self.percent = self._file.tell() * 100 // self._size
                yield from entries.unpack(batch)

    @contextlib.contextmanager
    def _noting_problem(self) -> Iterator[None]:
        try:
            yield
        except (*GZIP_ERRORS, OSError, ValueError, RecursionError) as error:
            self.problem = f"it cannot be read ({error})"


def waiting(folder: Path) -> list[Path]:
    """The spools that are still to be merged, oldest first."""
    return sorted(folder.glob(f"{_WAITING}*"))


def remove_uploads(folder: Path) -> None:
    """Those that a crash has left."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{_UPLOAD}*"):
            path.unlink()
