"""Copying events to the service's log, a few at a time and after the work that they tell of."""

import asyncio
from collections import deque

import structlog

from nvl.core.state.events import Event
from nvl.core.state.policy import KEPT_EVENTS
from nvl.core.state.records import Changes
from nvl.core.state.view import ClusterView

log = structlog.get_logger()

_AT_ONCE, _PAUSE_SECONDS = 64, 0.01


class EventLog:
    def __init__(self) -> None:
        self._waiting: deque[Event] = deque(maxlen=KEPT_EVENTS)
        self._has_some = asyncio.Event()

    def watch(self, _: ClusterView, changes: Changes) -> None:
        if changes.events:
            self._waiting.extend(changes.events)
            self._has_some.set()

    async def run(self) -> None:
        try:
            while await self._has_some.wait():
                await asyncio.sleep(_PAUSE_SECONDS)
                self._write(_AT_ONCE)
        finally:
            self._write(KEPT_EVENTS)

    def _write(self, most: int) -> None:
        for _ in range(min(most, len(self._waiting))):
            event = self._waiting.popleft()
            details = {
                key: value
                for key in ("job", "job_id", "evidence")
                if (value := getattr(event, key))
            }
            log.info(event.kind.value, message=event.message, actor=event.actor, **details)
        if not self._waiting:
            self._has_some.clear()
