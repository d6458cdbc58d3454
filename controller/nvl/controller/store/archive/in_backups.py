"""The history's part of a backup, which is never in memory as a whole."""

import contextlib
import gzip
import tempfile
from collections.abc import Iterator

from nvl.controller.store.archive import entries, queries
from nvl.controller.store.archive.database import Database
from nvl.controller.store.interface import StoreError

# Few enough that the largest records still fit in a line of a backup.
_ROWS_IN_BATCH = 32
_BATCHES_AT_ONCE = 16


class Export:
    """Batches, whose number is known beforehand. Make and read it on a thread.

    A history that cannot be read must not cost the backup of the store, so it only sets `problem`.
    """

    def __init__(self, file: Database) -> None:
        self._file, self._starts = file, range(0)
        self.problem = ""
        try:
            with file.reading() as db:
                self._starts = queries.row_span(db)[::_ROWS_IN_BATCH]
        except StoreError as error:
            self.problem = str(error)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[bytes]:
        for index in range(0, len(self), _BATCHES_AT_ONCE):
            yield from self._batches(self._starts[index : index + _BATCHES_AT_ONCE])

    def _batches(self, starts: range) -> list[bytes]:
        """A slow client must not keep a connection open, since SQLite's log would grow."""
        try:
            with self._file.reading() as db:
                found = (queries.entries_between(db, at, at + _ROWS_IN_BATCH) for at in starts)
                return [*map(entries.pack, found)]
        except StoreError as error:
            self.problem = str(error)
            return [entries.pack(())] * len(starts)


class Spool:
    """Keeps a backup's batches on disk until all of the backup is known to be sound."""

    def __init__(self, file: Database) -> None:
        self._history, self._files = file, contextlib.ExitStack()
        self._packer: gzip.GzipFile | None = None
        self.problem = ""

    def add(self, batch: bytes) -> None:
        if self.problem:
            return
        try:
            self._history.check_room()
            if self._packer is None:
                folder = self._history.path.parent
                self._file = self._files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
                self._packer = self._files.enter_context(gzip.GzipFile("", "wb", 1, self._file))
            self._packer.write(batch + b"\n")
        except OSError as error:
            self.problem = f"cannot keep the backup's history in the state folder ({error})"
            self.close()

    def __iter__(self) -> Iterator[entries.Entry]:
        if self._packer is None or self.problem:
            return
        try:
            self._packer.close()
            self._file.seek(0)
            for batch in gzip.GzipFile("", "rb", fileobj=self._file):
                yield from entries.unpack(batch)
        except (OSError, ValueError) as error:
            self.problem = f"cannot read the backup's history ({error})"

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._files.close()
