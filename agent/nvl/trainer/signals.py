"""Handling the two signals that end training: nvlctl's warning, and SIGTERM.

A warning goes to the whole job, so the workers agree on a step and stop there. SIGTERM may reach
one worker alone, or one whose peers are dead, so that worker waits for nobody and tells nobody.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

#: How long a vote may keep SIGTERM waiting.
_PATIENCE_SECONDS = 1

warned = threading.Event()


@dataclass
class _Termination:
    on_terminate: Callable[[], None] | None = None
    came_at: float | None = None
    deferrals: int = 0


_termination = _Termination()


def handle_warnings() -> None:
    """Install the handler. The launcher blocks the signal until this is called."""
    if "NVL_MEMBERSHIP" in os.environ and _may_set_handlers():
        signal.signal(signal.SIGUSR1, lambda *_: warned.set())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])


@contextlib.contextmanager
def before_terminating(on_terminate: Callable[[], None]) -> Iterator[None]:
    """A script that handles SIGTERM itself is left to do so."""
    if not _may_set_handlers() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    _termination.on_terminate = on_terminate
    signal.signal(signal.SIGTERM, _take_sigterm)
    try:
        yield
    finally:
        _termination.on_terminate = None
        if _may_set_handlers():
            _drop_handler()


@contextlib.contextmanager
def deferring_termination() -> Iterator[None]:
    _termination.deferrals += 1
    try:
        yield
    finally:
        _termination.deferrals -= 1
        if _termination.came_at is not None and not _termination.deferrals:
            _terminate()


def is_termination_overdue() -> bool:
    came_at = _termination.came_at
    return came_at is not None and time.monotonic() - came_at > _PATIENCE_SECONDS


def _take_sigterm(*_: object) -> None:
    # A DataLoader's workers get SIGTERM too, and torch would raise an error here at each death.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    _termination.came_at = _termination.came_at or time.monotonic()
    if not _termination.deferrals:
        _terminate()


def _terminate() -> None:
    _termination.deferrals += 1
    try:
        if _termination.on_terminate:
            _termination.on_terminate()
        sys.stdout.flush()
    finally:
        if _may_set_handlers():
            _drop_handler()
            signal.raise_signal(signal.SIGTERM)
        # A container's first process does not die of a signal.
        os._exit(128 + signal.SIGTERM)


def _drop_handler() -> None:
    if signal.getsignal(signal.SIGTERM) is _take_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _may_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


# A forked helper has a copy of the model, and must not save it.
os.register_at_fork(after_in_child=_drop_handler)
