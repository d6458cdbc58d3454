"""The history's SQLite file: writing it, keeping it within its bounds, and surviving its damage."""

import contextlib
import json
import shutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import structlog

from nvl.controller.store.archive import marks, rows
from nvl.controller.store.archive.entries import Entry
from nvl.controller.store.interface import StoreError, newer_format
from nvl.formats.store_version import FORMAT

log = structlog.get_logger()

T = TypeVar("T")

# Few statements, since this thread waits for the interpreter's lock after each.
_ROWS_AT_ONCE = 64
_DROPPED_AT_ONCE = 200
#: For each so many bytes of the size bound, one of the newest events outlasts the oldest jobs.
_BYTES_PER_SPARED_EVENT = 64 << 10
MOST_SKIPPED = 10_000
_DAMAGED_SUFFIXES = ".damaged", ".damaged.2", ".damaged.3"
#: Of the disk, which the store needs more. A small disk keeps a tenth free.
_RESERVE_BYTES = 256 << 20
_COLUMNS = (*rows.Row._fields, "is_shared")
_CORRUPT = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB


class Source(Enum):
    """Where entries come from. Its value says when one replaces a row of the same rank."""

    STORE = "excluded.value != value"
    ETCD = "TRUE"
    BACKUP = "FALSE"


class Connection(sqlite3.Connection):
    #: The keys of the rows that have been found unreadable.
    skipped: set[str]

    def read(self, make: Callable[..., T], key: Any, *cells: Any) -> T | None:
        """None for a row that is damaged, or that only a later release understands."""
        try:
            return make(key, *cells)
        except Exception as error:
            if str(key) not in self.skipped and len(self.skipped) < MOST_SKIPPED:
                self.skipped.add(str(key))
                log.warning("history_row_skipped", key=ascii(key)[:200], cause=ascii(error)[:200])
            return None


class _Malformed(Exception):
    """SQLite can parse the file's schema, but it is not the history's."""


class Database:
    """Only `reading` may be used from more than one thread. Everything raises `StoreError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damaged_paths = [Path(f"{path}{suffix}") for suffix in _DAMAGED_SUFFIXES]
        self.skipped = set[str]()
        self._db: Connection | None = None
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
    def reading(self) -> Iterator[Connection]:
        """A connection of the caller's own, which sees one moment and delays no write."""
        with self._explained("read"), contextlib.closing(self._connection("ro")) as db:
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
            except Exception as error:
                log.warning("history_entry_invalid", key=ascii(entry.key[:200]), cause=str(error))
                invalid += 1
        updates = ", ".join(f"{column} = excluded.{column}" for column in _COLUMNS[1:])
        cells = f"({', '.join('?' * len(_COLUMNS))})"
        with self._transaction() as db:
            self.check_room()
            mended = [row[:1] for row in found if row[0] in self.skipped]
            db.executemany("DELETE FROM entries WHERE key = ?", mended)
            for start in range(0, len(found), _ROWS_AT_ONCE):
                some = found[start : start + _ROWS_AT_ONCE]
                db.execute(
                    f"INSERT INTO entries VALUES {', '.join([cells] * len(some))} "
                    f"ON CONFLICT (key) DO UPDATE SET {updates} "
                    f"WHERE excluded.rank > rank OR excluded.rank = rank AND {source.value}",
                    [cell for row in some for cell in row],
                )
        self.skipped.difference_update(key for (key,) in mended)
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
            kinds: tuple[str, ...] = rows.KINDS
            cut = min(_few_oldest(db, kinds), before)
            if (pages - free) * size > most_bytes and not _has_any(db, kinds, cut):
                kinds, cut = _least_missed(db, most_bytes // _BYTES_PER_SPARED_EVENT)
            if has_dropped := _has_any(db, kinds, cut):
                marks.note_gap(db, cut, kinds)
                drop = "DELETE FROM entries WHERE kind = ? AND at <= ?"
                has_dropped = db.executemany(drop, [(kind, cut) for kind in kinds]).rowcount > 0
                self._forget_dropped(db)
        if not has_dropped and free and pages * size > most_bytes:
            with self._explained("write"):
                db.executescript("PRAGMA incremental_vacuum")
        return has_dropped

    def change(self, call: Callable[..., T], *arguments: Any) -> T:
        """Calls a function of `marks`, in a transaction."""
        with self._transaction() as db:
            return call(db, *arguments)

    def _forget_dropped(self, db: Connection) -> None:
        if keys := self.skipped.copy():
            query = "SELECT key FROM entries WHERE key IN (SELECT atom FROM json_each(?))"
            self.skipped -= keys - {key for (key,) in db.execute(query, (json.dumps([*keys]),))}

    # What etcd has yet to be given

    def unshared(self, most_bytes: int) -> dict[int, Entry | None]:
        """The oldest by their rows, and at least one if there is any. None if it is unreadable."""
        found, size = dict[int, Entry | None](), 0
        query = "SELECT rowid, key, value FROM entries WHERE NOT is_shared ORDER BY at LIMIT 2000"
        with self._transaction() as db, contextlib.closing(db.execute(query)) as cursor:
            for row, key, value in cursor:
                entry = db.read(rows.entry_of, key, value)
                size += len(key) + len(entry.value) + 8 if entry else 0
                if size > most_bytes and found:
                    break
                found[row] = entry
        return found

    def note_shared(self, row_ids: Iterable[int]) -> None:
        query = "UPDATE entries SET is_shared = TRUE WHERE rowid IN (SELECT atom FROM json_each(?))"
        with self._transaction() as db:
            db.execute(query, (json.dumps([*row_ids]),))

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

    def _connection(self, mode: str) -> Connection:
        uri = f"{self.path.absolute().as_uri()}?mode={mode}"
        db = sqlite3.connect(
            uri, factory=Connection, uri=True, isolation_level=None, check_same_thread=False
        )
        # Or one damaged cell would end the whole query.
        db.text_factory = lambda text: text.decode(errors="surrogateescape")
        db.skipped = self.skipped
        return db

    def _connect(self) -> Connection:
        if not self.path.exists():
            self._remove_side_files()
            # Jobs' commands go in here. SQLite gives its side files the same mode.
            self.path.touch(0o600)
        with contextlib.ExitStack() as on_failure:
            db = self._connection("rw")
            on_failure.callback(db.close)
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise newer_format(self.path, version)
            schema = {sql for (sql,) in db.execute("SELECT sql FROM sqlite_master")}
            if schema and not schema.issuperset(rows.SCHEMA):
                raise _Malformed
            if not schema:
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
        if self.path.exists():
            if not (free := [path for path in self.damaged_paths if not path.exists()]):
                raise StoreError(
                    f"the history {self.path} is damaged yet again; check its disk, and remove "
                    f"{self.damaged_paths[0]}* so that it can begin again"
                )
            self.path.replace(free[0])
            log.error("history_damaged", moved_to=str(free[0]))
        self.skipped.clear()
        self._is_damaged = False

    def _remove_side_files(self) -> None:
        """What a file that is gone has left must not be played into the next."""
        for suffix in ("-wal", "-shm"):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Connection]:
        if (db := self._db) is None:
            raise StoreError(f"the history {self.path} is not open")
        with self._explained("write"), db:
            db.execute("BEGIN")
            yield db

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            # SQLite's complaint about a schema quotes it, and Python may fail to decode that.
            if code in _CORRUPT or isinstance(error, UnicodeDecodeError | _Malformed):
                self._is_damaged = True
                raise StoreError(
                    f"the history {self.path} is damaged, and is being replaced; try again"
                ) from None
            raise StoreError(
                f"cannot {verb} the history {self.path} ({error}); "
                "check that its disk is not full, failing or read-only"
            ) from None


def _least_missed(db: Connection, spared_events: int) -> tuple[tuple[str, ...], float]:
    """Which kinds to drop for room, and up to when.

    Events go first, since anyone can log them quickly, and that must not cost everyone's usage.
    """
    query = "SELECT count(*) FROM (SELECT 1 FROM entries WHERE kind = ? LIMIT ?)"
    (count,) = db.execute(query, (rows.EVENT, spared_events + _DROPPED_AT_ONCE)).fetchone()
    events, others = (rows.EVENT,), (rows.JOB, rows.INCIDENT)
    if count > spared_events:
        return events, _few_oldest(db, events, count - spared_events)
    cut = _few_oldest(db, others)
    return (others, cut) if cut else (events, _few_oldest(db, events))


def _few_oldest(db: Connection, kinds: Iterable[str], few: int = _DROPPED_AT_ONCE) -> float:
    """A time up to which each of these kinds has only a few rows. 0 if they have none."""
    query = "SELECT max(at), count(*) FROM "
    query += "(SELECT at FROM entries WHERE kind = ? AND at < 1e11 ORDER BY at LIMIT ?)"
    found = [db.execute(query, (kind, few)).fetchone() for kind in kinds]
    full = [at for at, count in found if count == few]
    return float(min(full or [at for at, count in found if count], default=0))


def _has_any(db: Connection, kinds: Iterable[str], until: float) -> bool:
    query = "SELECT 1 FROM entries WHERE kind IN (SELECT atom FROM json_each(?)) AND at <= ?"
    return bool(db.execute(f"{query} LIMIT 1", (json.dumps([*kinds]), until)).fetchone())
