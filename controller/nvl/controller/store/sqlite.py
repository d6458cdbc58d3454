"""The embedded store: versioned records in SQLite, committed atomically and durably."""

import asyncio
import contextlib
import functools
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from nvl.common.files import replace_file, sync_folder
from nvl.controller.store.interface import (
    Deposed,
    StoreError,
    Turn,
    after,
    difference,
    newer_format,
    update,
)
from nvl.formats.store_version import FORMAT

_APPLICATION_ID = int.from_bytes(b"nvlc")
_ROWS_AT_ONCE = 256
_ERASE_SECONDS = 1
_LOCK_WAIT_MILLISECONDS = 5000

_SCHEMA = (
    "CREATE TABLE records (key TEXT PRIMARY KEY, format INTEGER NOT NULL, value BLOB NOT NULL)",
    "CREATE TABLE leadership (epoch INTEGER NOT NULL, term INTEGER NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class SqliteStore:
    """The caller makes sure that only one process opens the file."""

    problem = ""

    def __init__(self, path: Path, latest: Callable[[], Turn] = Turn) -> None:
        self.path, self._latest = path, latest
        self._is_replaced, self._has_log = False, True
        # An fsync can take seconds, and the event loop must keep hearing heartbeats meanwhile.
        self._thread = ThreadPoolExecutor(1, "store")
        with self._explained("open"):
            if path.exists():
                self._inspect()
            else:
                _create(path)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            # Otherwise an ended job's environment stays in the file's free space.
            self._db.execute("PRAGMA secure_delete = ON")

    @contextlib.asynccontextmanager
    async def leading(self, _: Callable[[str], None]) -> AsyncIterator[None]:
        # A commit that the last term began may still be under way.
        await asyncio.wrap_future(self._thread.submit(setattr, self, "_is_replaced", False))
        yield

    async def hold(self) -> NoReturn:
        while True:
            if self._has_log:
                await asyncio.wrap_future(self._thread.submit(self._erase_log))
            await asyncio.sleep(_ERASE_SECONDS)

    def load(self) -> dict[str, bytes]:
        return dict(self._records)

    def begin_term(self) -> Turn:
        with self._explained("write"), self._transaction():
            last = Turn(*self._db.execute("SELECT epoch, term FROM leadership").fetchone())
            turn = last.following(self._latest())
            self._db.execute("UPDATE leadership SET epoch = ?, term = ?", turn)
        if 0 < last.term < last.epoch:
            # The release that counted terms from 1 left ended jobs' environments in free space.
            with contextlib.suppress(sqlite3.Error):
                self._db.execute("VACUUM")
        return turn

    async def commit(self, records: Mapping[str, bytes | None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._commit, records)

    async def dump(self) -> dict[str, bytes]:
        return await asyncio.wrap_future(self._thread.submit(self.load))

    async def peek(self, _: str) -> tuple[Turn, dict[str, bytes]]:
        return Turn(), {}

    async def replace(self, records: Mapping[str, bytes]) -> None:
        await asyncio.wrap_future(self._thread.submit(self._replace, records))

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()

    @functools.cached_property
    def _records(self) -> dict[str, bytes]:
        """Its values are the very ones that the writer keeps, so they take no more memory."""
        with self._explained("read"):
            return dict(self._db.execute("SELECT key, value FROM records"))

    def _erase_log(self) -> None:
        """The log has every version of a record, and so the environments of jobs that have ended.

        Commits queue behind this, so it does not wait for someone who is copying the file.
        """
        self._db.execute("PRAGMA busy_timeout = 0")
        with contextlib.suppress(sqlite3.Error):
            self._has_log = bool(self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
        self._db.execute(f"PRAGMA busy_timeout = {_LOCK_WAIT_MILLISECONDS}")

    def _replace(self, records: Mapping[str, bytes]) -> None:
        changes = difference(self._records, records)
        with self._explained("write"), self._transaction():
            self._put(changes)
            self._db.execute("UPDATE leadership SET epoch = max(epoch + 1, ?)", (after(0),))
        update(self._records, changes)
        self._is_replaced = True

    def _put(self, records: Mapping[str, bytes | None]) -> None:
        rows = [(key, FORMAT, value) for key, value in records.items() if value is not None]
        # Few statements, since this thread waits for the interpreter's lock after each.
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            self._db.execute(
                f"INSERT INTO records VALUES {', '.join(['(?, ?, ?)'] * len(some))} "
                "ON CONFLICT (key) DO UPDATE SET format = excluded.format, value = excluded.value",
                [cell for row in some for cell in row],
            )
        gone = [key for key, value in records.items() if value is None]
        for start in range(0, len(gone), _ROWS_AT_ONCE):
            keys = gone[start : start + _ROWS_AT_ONCE]
            self._db.execute(
                f"DELETE FROM records WHERE key IN ({','.join('?' * len(keys))})", keys
            )

    def _commit(self, records: Mapping[str, bytes | None]) -> None:
        if self._is_replaced:
            raise Deposed("the store has been restored")
        with self._explained("write"), self._transaction():
            self._put(records)
        update(self._records, records)

    def _inspect(self) -> None:
        """Refuses a store that we must not write to, without touching it."""
        if self.path.stat().st_size == 0:
            raise sqlite3.DatabaseError("it is empty")
        # Even a read-only connection makes side files, unless told that the file cannot change.
        has_log = _beside(self.path, "-wal").exists()
        uri = f"{self.path.absolute().as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if not version and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise sqlite3.DatabaseError("it has no tables")
            if db.execute("PRAGMA application_id").fetchone() != (_APPLICATION_ID,):
                raise StoreError(f"{self.path} is not an nvlctl store; check state_dir")
            if version <= FORMAT:
                (newest,) = db.execute("SELECT max(format) FROM records").fetchone()
                version = max(version, newest or 0)
            if version > FORMAT:
                raise newer_format(self.path, version)
            if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._has_log = True
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise StoreError(
                f"cannot {verb} the store {self.path} ({error}); "
                "check that its disk is not full, failing or read-only"
            ) from None
        except sqlite3.DatabaseError as error:
            raise StoreError(
                f"the store {self.path} is damaged ({error}); move {self.path.name}* away, "
                "start the controller, and `nvlctl restore` a backup"
            ) from None


def _create(path: Path) -> None:
    """Whole or not at all, so that an empty file is always a damaged store and never a new one."""
    # What a store that was moved away has left must not be played into this one.
    with contextlib.suppress(FileNotFoundError):
        _beside(path, "-wal").replace(_beside(path, "-wal.orphan"))
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        with contextlib.closing(sqlite3.connect(draft.name, isolation_level=None)) as db:
            db.execute("PRAGMA journal_mode = OFF")
            db.execute("PRAGMA synchronous = OFF")
            for statement in _SCHEMA:
                db.execute(statement)
            db.execute("INSERT INTO leadership VALUES (?, 0)", (after(0),))
        # Job environments go in here. SQLite gives its side files the same mode.
        replace_file(path, draft.read(), mode=0o600, durable=True)
    # The state folder may be as new as the store.
    sync_folder(path.absolute().parent.parent)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)
