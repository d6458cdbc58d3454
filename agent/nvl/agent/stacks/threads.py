"""Making calls that may never return, as reads of a process that is stuck in a driver do."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

_AT_ONCE = 4
#: A call that has taken this long no longer keeps the next one waiting.
_TURN_SECONDS = 0.25


def for_each(call: Callable[[int], T], pids: Iterable[int], deadline: float) -> dict[int, T]:
    """The results that are in by the deadline. Calls that raise OSError have none."""
    results: dict[int, T] = {}
    turns, threads = threading.Semaphore(_AT_ONCE), []

    def run(pid: int, has_turn: bool) -> None:
        try:
            with contextlib.suppress(OSError):
                results[pid] = call(pid)
        finally:
            if has_turn:
                turns.release()

    for pid in pids:
        if time.monotonic() >= deadline:
            break
        has_turn = turns.acquire(timeout=_TURN_SECONDS)
        threads.append(threading.Thread(target=run, args=(pid, has_turn), daemon=True))
        threads[-1].start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(results)
