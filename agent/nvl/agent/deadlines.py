"""Running reads that may hang in firmware or a file system, off the loop and with deadlines."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import structlog

log = structlog.get_logger()

T = TypeVar("T")

_this_thread = threading.local()


class Hung(Exception):
    """A source that never blocks raises this in place of hanging."""


@dataclass
class _Round:
    reads: Sequence[tuple[str, Callable[[], Any]]]
    done: asyncio.Future[None]
    results: list[Any] = field(default_factory=list)
    error: Exception | None = None
    #: The position of the read in progress, and when it began.
    current: tuple[int, float] = field(default_factory=lambda: (0, time.monotonic()))
    is_abandoned: bool = False


class Reader:
    """One thread does all the reading, because a thread for each device costs more than the reads.

    A read that times out blocks that thread, and a new one takes over. The device is then left
    alone until its read returns, so there is never more than one stuck thread for each device.
    """

    def __init__(self, timeout_seconds: float, *, blocks: bool) -> None:
        self._timeout_seconds = timeout_seconds
        self._blocks = blocks
        self._worker: tuple[threading.Thread, queue.SimpleQueue[_Round | None]] | None = None
        self._stuck: dict[str, threading.Thread] = {}

    async def read(self, reads: Sequence[tuple[str, Callable[[], T]]]) -> list[T | None]:
        """Each read comes with its device's name, and gives None while that device hangs."""
        if not self._blocks:
            return [_unless_hung(read) for _, read in reads]
        self._stuck = {name: thread for name, thread in self._stuck.items() if thread.is_alive()}
        while True:
            # After a hang the round starts again, so that its results are of one moment.
            possible = [(name, _nothing if name in self._stuck else read) for name, read in reads]
            if (results := await self._attempt(possible)) is not None:
                return results

    def close(self) -> None:
        if self._worker:
            self._worker[1].put(None)
        self._worker = None

    async def _attempt(self, reads: Sequence[tuple[str, Callable[[], Any]]]) -> list[Any] | None:
        if self._worker is None:
            rounds: queue.SimpleQueue[_Round | None] = queue.SimpleQueue()
            # A daemon, unlike an executor's threads: a hung read must not keep the agent alive.
            self._worker = threading.Thread(target=_work, args=[rounds], daemon=True), rounds
            self._worker[0].start()
        thread, rounds = self._worker
        attempt = _Round(reads, asyncio.get_running_loop().create_future())
        rounds.put(attempt)
        while not attempt.done.done():
            position, began = attempt.current
            remaining = began + self._timeout_seconds - time.monotonic()
            if remaining <= 0 and position < len(reads):
                device = reads[position][0]
                log.warning("read_hangs", device=device, seconds=self._timeout_seconds)
                attempt.is_abandoned, self._stuck[device] = True, thread
                self.close()
                return None
            await asyncio.wait([attempt.done], timeout=remaining if remaining > 0 else None)
        if attempt.error:
            raise attempt.error
        return attempt.results


def is_overdue() -> bool:
    """Whether the read that this thread is doing has been given up on."""
    return hasattr(_this_thread, "attempt") and bool(_this_thread.attempt.is_abandoned)


def _unless_hung(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except Hung:
        return None


def _nothing() -> None:
    return None


def _work(rounds: queue.SimpleQueue[_Round | None]) -> None:
    while attempt := rounds.get():
        _this_thread.attempt = attempt
        try:
            for position, (_, read) in enumerate(attempt.reads):
                attempt.results.append(read())
                attempt.current = position + 1, time.monotonic()
                if attempt.is_abandoned:
                    return
        except Exception as error:
            attempt.error = error
        # The loop may have closed meanwhile.
        with contextlib.suppress(RuntimeError):
            attempt.done.get_loop().call_soon_threadsafe(attempt.done.set_result, None)
