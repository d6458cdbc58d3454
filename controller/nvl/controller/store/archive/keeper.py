"""The `Archive`, which fills the history from the writer's commits, and runs the queries to it.

It lasts as long as the process. One thread writes the file, and two others read it.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from sqlite3 import Connection
from typing import Any, NoReturn, TypeVar

import structlog

from nvl.controller.config.controller import ControllerConfig
from nvl.controller.store.archive.database import Database, Source
from nvl.controller.store.archive.entries import Entry
from nvl.controller.store.archive.unarchived import Unarchived, entries_in
from nvl.controller.store.interface import StoreError
from nvl.controller.store.writer import Writer

log = structlog.get_logger()

T = TypeVar("T")

HISTORY_FILE = "history.sqlite"

_PAUSE_SECONDS = 1
_WRITTEN_AT_ONCE = 500
# Large batches compress better. Meanwhile the next leader would find these in the store's window.
_SHARED_AT_ONCE, _SHARE_SECONDS = 500, 600
#: How long a look-up waits for a history that is catching up.
_LOOK_UP_SECONDS = 5


class Archive:
    def __init__(self, config: Callable[[], ControllerConfig]) -> None:
        self._config = config
        self.file = Database(config().state_dir / HISTORY_FILE)
        self._writing = ThreadPoolExecutor(1, "history")
        # A look-up by name must not wait for a year's sum.
        self._scanning, self._looking = (ThreadPoolExecutor(1, "history") for _ in range(2))
        self._sharing = None
        if etcd := config().etcd:
            from nvl.controller.store.archive.sharing import Sharing

            self._sharing = Sharing(etcd, self.file, self._on_thread)
        self._lock = asyncio.Lock()
        self._writer: Writer | None = None
        self._share_at = 0.0
        self._has_pulled = self._lacks_window = self._has_damaged_file = False
        self._failure = ""

    @property
    def problem(self) -> str:
        """For `nvlctl status`."""
        unarchived = self._writer and self._writer.unarchived
        if self._failure and unarchived and unarchived.has_lost:
            return f"{self._failure}. Jobs, events and incidents are being lost to the history"
        if self._has_damaged_file and not self._failure:
            return (
                "the history was damaged, and has begun again; `nvlctl restore` a backup to fill "
                f"it in, and then remove {self.file.damaged_path}"
            )
        return self._failure

    async def run(self) -> NoReturn:
        try:
            while True:
                try:
                    async with self._lock:
                        await self._catch_up(pulls=True)
                        await self._share()
                    self._failure = ""
                except StoreError as error:
                    if not self._failure:
                        log.error("history_failed", cause=str(error))
                    self._failure = str(error)
                await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            if self._sharing:
                await self._sharing.close()

    async def follow(self, writer: Writer) -> None:
        """Run it for the length of the writer's term."""
        self._writer, self._has_pulled, self._share_at = writer, False, 0
        try:
            await asyncio.Event().wait()
        finally:
            self._writer = None

    def close(self) -> None:
        self.file.interrupt()
        for thread in (self._scanning, self._looking, self._writing):
            thread.shutdown(cancel_futures=True)
        self.file.close()

    async def settle(self) -> None:
        """Returns once the file has all that was committed before. Raises `StoreError`."""
        async with self._lock:
            await self._catch_up(pulls=not self._has_pulled)

    async def scan(self, query: Callable[[Connection], T]) -> T:
        """Raises `StoreError` rather than answer from a history that has fallen behind."""
        await self.settle()
        return await asyncio.wrap_future(self._scanning.submit(self._read, query))

    async def look_up(self, query: Callable[[Connection], T]) -> T:
        """For a quick query, to which a history that has fallen behind may still have an answer."""
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_LOOK_UP_SECONDS):
                await self.settle()
        return await asyncio.wrap_future(self._looking.submit(self._read, query))

    async def merge(self, entries: Iterable[Entry], made_at: float) -> int:
        """Adds a backup's entries, which are read on a thread. Returns how many were not valid."""
        await self.settle()
        if await self._on_thread(self.file.mark, "gap_until") <= made_at:
            await self._on_thread(self.file.set_mark, "gap_until", 0)
        invalid, rest = 0, iter(entries)
        while some := await self._on_thread(lambda: [*islice(rest, _WRITTEN_AT_ONCE)]):
            async with self._lock:
                invalid += await self._on_thread(self.file.write, some, Source.BACKUP)
                await self._keep_in_bounds()
        async with self._lock:
            self._share_at = 0
            await self._catch_up(pulls=True)
            await self._share()
        return invalid

    def _read(self, query: Callable[[Connection], T]) -> T:
        with self.file.reading() as db:
            return query(db)

    async def _on_thread(self, call: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._writing.submit(call, *arguments))

    def _open(self) -> None:
        self._lacks_window |= self.file.open()
        self._has_damaged_file = self.file.damaged_path.is_file()

    async def _catch_up(self, *, pulls: bool) -> None:
        writer = self._writer
        await self._on_thread(self._open)
        if self._sharing and (pulls or self._lacks_window):
            # First, so that the store's records, which are newer, replace those of the log.
            await self._sharing.pull()
            self._has_pulled = writer is self._writer
        # Before any write, since that may fail until a lower bound has made room.
        await self._keep_in_bounds()
        if writer and self._lacks_window:
            window = await self._on_thread(entries_in, dict(writer.stored))
            await self._on_thread(self.file.write, window, Source.STORE)
        self._lacks_window = False
        if writer and writer.unarchived:
            await self._write(writer.unarchived)

    async def _write(self, unarchived: Unarchived) -> None:
        """No more than is there now, or a busy cluster would keep a query waiting for ever."""
        rest = iter(unarchived.unwritten().items())
        while some := dict(islice(rest, _WRITTEN_AT_ONCE)):
            await self._on_thread(self.file.write, some.values(), Source.STORE)
            unarchived.note_written(some)
            if not self._sharing:
                unarchived.release(some)
            await self._keep_in_bounds()
        if unarchived.has_lost:
            await self._on_thread(self.file.set_mark, "gap_until", time.time())
            unarchived.has_lost = False

    async def _keep_in_bounds(self) -> None:
        bounds = self._config().history
        before = time.time() - bounds.days * 86400
        while await self._on_thread(self.file.drop_some, before, bounds.max_mib << 20):
            pass

    async def _share(self) -> None:
        if not (self._sharing and self._writer and (unarchived := self._writer.unarchived)):
            return
        written = unarchived.written()
        is_due = len(written) >= _SHARED_AT_ONCE or time.monotonic() >= self._share_at
        if is_due or unarchived.spilled_bytes:
            await self._sharing.push(self._config().history)
            unarchived.release(written)
            self._share_at = time.monotonic() + _SHARE_SECONDS
