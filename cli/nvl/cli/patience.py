"""Riding out a controller's restart in commands that run for a long time."""

import time
from collections.abc import Callable
from typing import TypeVar

from nvl.cli.output import note
from nvl.common.errors import Unreachable

T = TypeVar("T")

POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 300


def patiently(call: Callable[[], T]) -> T:
    deadline = None
    while True:
        try:
            return call()
        except Unreachable as error:
            if deadline is None:
                deadline = time.monotonic() + _PATIENCE_SECONDS
                note(f"trying again for up to {_PATIENCE_SECONDS} s: {error}")
            elif time.monotonic() > deadline:
                raise
            time.sleep(POLL_SECONDS)
