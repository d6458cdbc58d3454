"""The history's SQLite file: writing it, keeping it within its bounds, and surviving its damage."""

import contextlib
import shutil
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from enum import Enum
from pathlib import Path

import structlog

from nvl.controller.store.archive import rows
from nvl.controller.store.archive.entries import Entry
from nvl.controller.store.interface import DamagedRecord, StoreError, newer_format
from nvl.formats.store_version import FORMAT

log = structlog.get_logger()

# Few statements, since this thread waits for the interpreter's lock after each.
_ROWS_AT_ONCE = 64
_DROPPED_AT_ONCE = 200
#: Of the disk, which the store needs more. A small disk keeps a tenth free.
_RESERVE_BYTES = 256 << 20
_COLUMNS = (*rows.Row._fields, "is_shared")
_CORRUPT = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB


class Source(Enum):
    """Where entries come from. Its value says when one replaces a row of the same rank."""

    STORE = "excluded.value != value"
    ETCD = "TRUE"
    BACKUP = "FALSE"


class Database:
    """Only `reading` may be used from more than one thread. Everything raises `StoreError`."""

    def __init__(self, path: Path) -> None:
        self.path, self.damaged_path = path, Path(f"{path}.damaged")
        self._db: sqlite3.Connection | None = None
        self._is_damaged = self._is_closing = False

    def open(self) -> bool:
        """Returns whether a file that was in use has been replaced with an empty one."""
        with self._explained("open"):
            is_lost = self._is_damaged or (self._db is not None and not self.path.exists())
            if is_lost:
                self._set_aside()
            if self._db is None:
                self._db = self._connect()
        return is_lost

    def interrupt(self) -> None:
        """Ends the queries that are under way, for good."""
        self._is_closing = True

    def close(self) -> None:
        db, self._db = self._db, None
        if db:
            db.close()

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """A connection of the caller's own, which sees one moment and delays no write."""
        uri = f"{self.path.absolute().as_uri()}?mode=ro"
        with self._explained("read"), contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            db.set_progress_handler(lambda: self._is_closing, 1_000_000)
            db.execute("BEGIN")
            yield db

    def write(self, entries: Iterable[Entry], source: Source) -> int:
        """Returns how many were left out, as not being valid records."""
        found, invalid = [], 0
        for entry in entries:
            try:
                row = rows.row_of(entry)
                row.key.encode()
                if not (0 <= row.at < 1e11 and 0 <= row.number < 2**63):
                    raise ValueError("its time or number is out of range")
                found.append((*row, source is Source.ETCD))
            except (DamagedRecord, LookupError, ValueError) as error:
                log.warning("history_entry_invalid", key=ascii(entry.key[:200]), cause=str(error))
                invalid += 1
        updates = ", ".join(f"{column} = excluded.{column}" for column in _COLUMNS[1:])
        cells = f"({', '.join('?' * len(_COLUMNS))})"
        with self._transaction() as db:
            self.check_room()
            for start in range(0, len(found), _ROWS_AT_ONCE):
                some = found[start : start + _ROWS_AT_ONCE]
                db.execute(
                    f"INSERT INTO entries VALUES {', '.join([cells] * len(some))} "
                    f"ON CONFLICT (key) DO UPDATE SET {updates} "
                    f"WHERE excluded.rank > rank OR excluded.rank = rank AND {source.value}",
                    [cell for row in some for cell in row],
                )
        return invalid

    def check_room(self) -> None:
        """Raises `OSError`."""
        disk = shutil.disk_usage(self.path.parent)
        if disk.free < min(_RESERVE_BYTES, disk.total // 10):
            raise OSError(f"the disk's last {disk.free >> 20} MiB are left to the store")

    def drop_some(self, before: float, most_bytes: int) -> bool:
        """Drops a few of the oldest, if it is past either bound. Returns whether it was."""
        with self._transaction() as db:
            pages, free, size = (
                db.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "freelist_count", "page_size")
            )
            oldest = "SELECT max(at), count(*) FROM (SELECT at FROM entries WHERE kind = ? "
            oldest += f"ORDER BY at LIMIT {_DROPPED_AT_ONCE})"
            found = [db.execute(oldest, (kind,)).fetchone() for kind in rows.KINDS]
            full = [at for at, count in found if count == _DROPPED_AT_ONCE]
            cut = min(full or [at for at, count in found if count], default=0)
            if (pages - free) * size <= most_bytes:
                cut = min(cut, before)
            drop = f"DELETE FROM entries WHERE kind IN {rows.KINDS} AND at <= ?"
            if has_dropped := db.execute(drop, (cut,)).rowcount > 0:
                set_mark(db, "gap_until", max(cut, mark(db, "gap_until")))
        if not has_dropped and free and pages * size > most_bytes:
            with self._explained("write"):
                db.executescript("PRAGMA incremental_vacuum")
        return has_dropped

    def mark(self, name: str) -> float:
        with self._transaction() as db:
            return mark(db, name)

    def set_mark(self, name: str, value: float) -> None:
        with self._transaction() as db:
            set_mark(db, name, value)

    # What etcd has yet to be given

    def unshared(self, most_bytes: int) -> list[Entry]:
        """The oldest, and at least one if there is any."""
        found, size = list[Entry](), 0
        query = "SELECT key, value FROM entries WHERE NOT is_shared ORDER BY at LIMIT 2000"
        with self._transaction() as db, contextlib.closing(db.execute(query)) as cursor:
            for key, value in cursor:
                entry = rows.entry_of(key, value)
                if (size := size + len(key) + len(entry.value) + 8) > most_bytes and found:
                    break
                found.append(entry)
        return found

    def note_shared(self, entries: list[Entry]) -> None:
        with self._transaction() as db:
            for start in range(0, len(entries), 500):
                keys = [entry.key for entry in entries[start : start + 500]]
                places = ", ".join("?" * len(keys))
                db.execute(f"UPDATE entries SET is_shared = TRUE WHERE key IN ({places})", keys)

    def share_only_newest(self, most_bytes: int) -> None:
        with self._transaction() as db:
            db.execute(
                "UPDATE entries SET is_shared = TRUE WHERE rowid IN (SELECT id FROM (SELECT rowid "
                "AS id, sum(length(value)) OVER (ORDER BY at DESC ROWS UNBOUNDED PRECEDING) AS "
                "size FROM entries WHERE NOT is_shared) WHERE size > ?)",
                (most_bytes,),
            )

    def share_again(self) -> None:
        with self._transaction() as db:
            db.execute("UPDATE entries SET is_shared = FALSE WHERE is_shared")

    # The file

    def _connect(self) -> sqlite3.Connection:
        if not self.path.exists():
            self._remove_side_files()
            # Jobs' commands go in here. SQLite gives its side files the same mode.
            self.path.touch(0o600)
        with contextlib.ExitStack() as on_failure:
            db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
            on_failure.callback(db.close)
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise newer_format(self.path, version)
            if not version:
                steps = ("PRAGMA auto_vacuum = INCREMENTAL", "BEGIN", *rows.SCHEMA)
                db.executescript(";".join([*steps, f"PRAGMA user_version = {FORMAT}", "COMMIT"]))
            db.execute("PRAGMA journal_mode = WAL")
            db.execute(f"PRAGMA journal_size_limit = {4 << 20}")
            # The store lets go of a record once it has been written here.
            db.execute("PRAGMA synchronous = FULL")
            on_failure.pop_all()
        return db

    def _set_aside(self) -> None:
        self.close()
        with contextlib.suppress(FileNotFoundError):
            self.path.replace(self.damaged_path)
            log.error("history_damaged", moved_to=str(self.damaged_path))
        self._is_damaged = False

    def _remove_side_files(self) -> None:
        """What a file that is gone has left must not be played into the next."""
        for suffix in ("-wal", "-shm"):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if (db := self._db) is None:
            raise StoreError(f"the history {self.path} is not open")
        with self._explained("write"), db:
            db.execute("BEGIN")
            yield db

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, zlib.error, DamagedRecord) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in _CORRUPT or isinstance(error, zlib.error | DamagedRecord):
                self._is_damaged = True
                raise StoreError(
                    f"the history {self.path} is damaged, and is being replaced; try again"
                ) from None
            raise StoreError(
                f"cannot {verb} the history {self.path} ({error}); "
                "check that its disk is not full, failing or read-only"
            ) from None


def mark(db: sqlite3.Connection, name: str) -> float:
    """0 until it is set."""
    found = db.execute("SELECT value FROM marks WHERE name = ?", (name,)).fetchone()
    value: float = found[0] if found else 0
    return value


def set_mark(db: sqlite3.Connection, name: str, value: float) -> None:
    db.execute("REPLACE INTO marks VALUES (?, ?)", (name, value))
