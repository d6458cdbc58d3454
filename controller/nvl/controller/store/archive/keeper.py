"""The `Archive`, which fills the history from the writer's commits, and runs the queries to it.

It lasts as long as the process. One thread writes the file, and two others read it.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import structlog

from nvl.common import service
from nvl.controller.config.controller import ControllerConfig
from nvl.controller.store.archive import in_backups, marks
from nvl.controller.store.archive.database import MOST_SKIPPED, Connection, Database, Source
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
#: How long a look-up or a restore waits for a history that is catching up.
_PATIENCE_SECONDS = 5
#: How many times faster than real time the history's clock may go, to reach the machine's.
_CLOCK_SPEED = 2
_CLOCK_SAVED_SECONDS = 60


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
        self._failures: dict[object, str] = {}
        self._merge_problem = ""
        #: What ages are counted by, so that a clock which jumps ahead does not empty the history.
        self._clock, self._clock_set_at = 0.0, time.monotonic()
        self._kept: in_backups.Kept | None = None
        self._has_spool = asyncio.Event()
        in_backups.remove_uploads(config().state_dir)
        if in_backups.waiting(config().state_dir):
            self._has_spool.set()

    @property
    def is_merging(self) -> bool:
        return self._has_spool.is_set()

    @property
    def problem(self) -> str:
        """For `nvlctl status`."""
        unarchived = self._writer and self._writer.unarchived
        failure = next(iter(self._failures.values()), "")
        if failure and unarchived and unarchived.has_lost:
            return f"{failure}. Jobs, events and incidents are being lost to the history"
        if failure:
            return failure
        said = [self._merge_problem]
        if self.is_merging:
            percent = self._kept.percent if self._kept else 0
            said.append(f"a backup's history is being merged, and is {percent}% done")
        elif self._has_damaged_file:
            said.append(
                "the history was damaged, and has begun again; `nvlctl restore` a backup to fill "
                f"it in, and then remove {self.file.damaged_paths[0]}*"
            )
        if count := len(self.file.skipped):
            said.append(
                f"the history skips {count:,}{' or more' * (count >= MOST_SKIPPED)} of its "
                "entries as damaged or from a newer release; `nvlctl restore` a backup to mend them"
            )
        return "; also, ".join(filter(None, said))

    async def run(self) -> None:
        """Ends only when it is cancelled, whatever becomes of the history."""
        try:
            await service.run_together(self._keep_up(), self._merge_spools())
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
        try:
            async with self._lock:
                await self._catch_up(pulls=not self._has_pulled)
        except Exception as error:
            raise StoreError(_explain(error)) from error

    async def try_to_settle(self) -> None:
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self.settle()

    async def scan(self, query: Callable[[Connection], T]) -> T:
        """Raises `StoreError` rather than answer from a history that has fallen behind."""
        await self.settle()
        return await asyncio.wrap_future(self._scanning.submit(self._read, query))

    async def look_up(self, query: Callable[[Connection], T]) -> T:
        """For a quick query, to which a history that has fallen behind may still have an answer."""
        await self.try_to_settle()
        return await asyncio.wrap_future(self._looking.submit(self._read, query))

    def merge(self, spool: in_backups.Spool) -> None:
        """Has a finished spool merged in the background, even if the controller restarts."""
        spool.keep()
        self._merge_problem = ""
        self._has_spool.set()

    async def _keep_up(self) -> NoReturn:
        async def step() -> None:
            await self._catch_up(pulls=True)
            await self._share()

        while True:
            await self._insist(step)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _insist(self, step: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Tries until it works. Meanwhile `problem` says why it does not."""
        while True:
            try:
                async with self._lock:
                    result = await step(*arguments)
            except Exception as error:
                if step not in self._failures:
                    is_bug = not isinstance(error, StoreError)
                    log.error("history_failed", cause=str(error), exc_info=is_bug)
                self._failures[step] = _explain(error)
                await asyncio.sleep(_PAUSE_SECONDS)
            else:
                self._failures.pop(step, None)
                return result

    async def _merge_spools(self) -> NoReturn:
        while True:
            await self._has_spool.wait()
            try:
                while paths := in_backups.waiting(self.file.path.parent):
                    await self._merge(paths[0])
            except Exception as error:
                self._note_unmerged(str(error))
            self._kept = None
            self._has_spool.clear()

    async def _merge(self, path: Path) -> None:
        """After a restart it begins again, which does no harm."""

        async def begin() -> None:
            await self._catch_up(pulls=True)
            arguments = kept.made_at, kept.complete_since
            await self._on_thread(self.file.change, marks.note_backup, *arguments)

        async def write(some: list[Entry]) -> int:
            await self._keep_in_bounds()
            return await self._on_thread(self.file.write, some, Source.BACKUP)

        async def end() -> None:
            await self._catch_up(pulls=True)
            if kept.problem:
                await self._on_thread(self.file.change, marks.note_gap, kept.made_at)
            # The restore ended a term, so the controller that needs these may be another.
            await self._push()

        log.info("history_merging", file=str(path))
        with path.open("rb") as file:
            self._kept = kept = in_backups.Kept(file)
            await self._insist(begin)
            invalid = 0
            while some := await self._on_thread(kept.take, _WRITTEN_AT_ONCE):
                invalid += await self._insist(write, some)
            await self._insist(end)
        await self._on_thread(path.unlink)
        log.info("history_merged", file=str(path))
        if kept.problem or invalid:
            self._note_unmerged(kept.problem or f"{invalid:,} of its entries cannot be read")

    def _note_unmerged(self, cause: str) -> None:
        log.error("history_not_merged", cause=cause)
        self._merge_problem = f"not all of a backup's history was restored: {cause}"

    def _read(self, query: Callable[[Connection], T]) -> T:
        with self.file.reading() as db:
            return query(db)

    async def _on_thread(self, call: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._writing.submit(call, *arguments))

    def _open(self) -> None:
        self._lacks_window |= self.file.open()
        self._has_damaged_file = any(path.is_file() for path in self.file.damaged_paths)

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
            await self._on_thread(self.file.change, marks.note_gap, time.time())
            unarchived.has_lost = False

    def _advance_clock(self, db: Connection) -> None:
        now, saved, monotonic = time.time(), marks.get(db, "clock"), time.monotonic()
        clock, most = self._clock or saved or now, (monotonic - self._clock_set_at) * _CLOCK_SPEED
        self._clock, self._clock_set_at = max(clock - most, min(now, clock + most)), monotonic
        if abs(self._clock - saved) > _CLOCK_SAVED_SECONDS:
            marks.put(db, "clock", self._clock)

    def _expired_at(self) -> float:
        return min(self._clock, time.time()) - self._config().history.days * 86400

    async def _keep_in_bounds(self) -> None:
        # A full disk may refuse the mark, and dropping is what makes room.
        with contextlib.suppress(StoreError):
            await self._on_thread(self.file.change, self._advance_clock)
        before, most_bytes = self._expired_at(), self._config().history.max_mib << 20
        while await self._on_thread(self.file.drop_some, before, most_bytes):
            pass

    async def _share(self) -> None:
        if not (self._sharing and self._writer and (unarchived := self._writer.unarchived)):
            return
        written = unarchived.written()
        is_due = len(written) >= _SHARED_AT_ONCE or time.monotonic() >= self._share_at
        if is_due or unarchived.spilled_bytes:
            await self._push()
            unarchived.release(written)
            self._share_at = time.monotonic() + _SHARE_SECONDS

    async def _push(self) -> None:
        if self._sharing:
            await self._sharing.push(self._config().history.etcd_mib << 20, self._expired_at())


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, StoreError) else f"the history has failed ({error!r})"
