"""Keeping a controller's file of the history and the log in etcd in step."""

import time
import zlib
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import structlog

from nvl.controller.config.etcd import EtcdConfig
from nvl.controller.store.archive import entries, marks
from nvl.controller.store.archive.database import Database, Source
from nvl.controller.store.archive.etcd_log import EtcdLog, Head

log = structlog.get_logger()

#: Before it is deflated. etcd takes 1.5 MiB at most.
_BATCH_BYTES = 900_000
#: About how many times smaller a batch is than its rows. Rows that the log has no room for are not
#: sent, since they would take room in etcd until it is next compacted.
_COMPRESSION = 4


class Sharing:
    """Its calls must take turns with each other, and with all other writes to the file."""

    def __init__(
        self, config: EtcdConfig, file: Database, on_thread: Callable[..., Awaitable[Any]]
    ) -> None:
        self._log, self._file, self._on_thread = EtcdLog(config), file, on_thread
        self._head = Head()

    async def close(self) -> None:
        await self._log.close()

    async def pull(self) -> None:
        self._head = head = await self._log.head()
        taken = await self._on_thread(self._resume, head)
        while taken < head.last and (batches := await self._log.read(taken)):
            for taken, batch in batches:
                await self._on_thread(self._take, taken, batch)

    async def push(self, most_bytes: int, expired_at: float) -> None:
        """Call straight after `pull`. Returns once etcd has had every row."""
        await self._on_thread(self._file.share_only_newest, most_bytes * _COMPRESSION)
        while some := await self._on_thread(self._file.unshared, _BATCH_BYTES):
            batch = await self._on_thread(zlib.compress, entries.pack(filter(None, some.values())))
            self._head = await self._log.append(self._head, batch, most_bytes, expired_at)
            await self._on_thread(self._note_pushed, some, self._head)

    def _resume(self, head: Head) -> int:
        """The number of the last batch of this log that the file has."""
        file = self._file
        origin, taken = (
            file.change(marks.get, "log_origin"),
            int(file.change(marks.get, "log_taken")),
        )
        if origin != head.origin or taken > head.last:
            if taken:
                # etcd has been lost, or put back.
                file.share_again()
            file.change(marks.put, "log_taken", taken := 0)
            file.change(marks.put, "log_origin", head.origin)
        if 0 < taken < head.dropped:
            file.change(marks.note_gap, min(head.dropped / 1e6, time.time()))
        return taken

    def _take(self, number: int, batch: bytes) -> None:
        try:
            self._file.write(entries.unpack(zlib.decompress(batch)), Source.ETCD)
        except (zlib.error, ValueError) as error:
            log.warning("history_batch_invalid", number=number, cause=str(error))
        self._file.change(marks.put, "log_taken", number)

    def _note_pushed(self, pushed: Iterable[int], head: Head) -> None:
        self._file.note_shared(pushed)
        self._file.change(marks.put, "log_origin", head.origin)
        self._file.change(marks.put, "log_taken", head.last)
