"""Notifications that wait, in order and within a bound, until the receiver accepts them."""

import asyncio
import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from nvl.core.records import Alert

MAX_NOTIFICATIONS = 5000


@dataclass(frozen=True, slots=True)
class Notification:
    """Its fields are the stored format."""

    sequence: int
    #: The same on every attempt, so that a receiver can drop repeats.
    id: str
    alert: Alert


@dataclass(frozen=True, slots=True)
class OutboxChange:
    added: list[Notification]
    #: Delivered, by sequence.
    removed: list[int]
    #: Pushed out by the bound, by sequence.
    dropped: list[int]


class Outbox:
    """Changes are planned, stored by the caller, and only then applied."""

    def __init__(self, stored: Iterable[Notification], limit: int = MAX_NOTIFICATIONS) -> None:
        self._waiting = {notification.sequence: notification for notification in stored}
        self._last_sequence = max(self._waiting, default=0)
        self._limit = limit
        # Accepted by the receiver but still in the store, from which the next commit deletes them.
        self._delivered: set[int] = set()
        self._arrived = asyncio.Event()

    def __len__(self) -> int:
        return len(self._waiting)

    async def oldest(self) -> Notification:
        while not self._waiting:
            self._arrived.clear()
            await self._arrived.wait()
        return next(iter(self._waiting.values()))

    def mark_delivered(self, notification: Notification) -> None:
        self._waiting.pop(notification.sequence, None)
        self._delivered.add(notification.sequence)

    def plan(self, notices: Sequence[Alert]) -> OutboxChange:
        added = [
            Notification(sequence, f"msg_{uuid.uuid4().hex}", alert)
            for sequence, alert in enumerate(notices, self._last_sequence + 1)
        ]
        excess = len(self._waiting) + len(added) - self._limit
        dropped = _least_useful([*self._waiting.values(), *added], excess) if excess > 0 else []
        return OutboxChange(added, list(self._delivered), dropped)

    def apply(self, change: OutboxChange) -> None:
        for notification in change.added:
            self._waiting[notification.sequence] = notification
            self._last_sequence = notification.sequence
            self._arrived.set()
        for sequence in change.dropped:
            self._waiting.pop(sequence, None)
        self._delivered.difference_update(change.removed)


def _least_useful(waiting: Collection[Notification], count: int) -> list[int]:
    """First those that a later notification about the same alert outdates, then the oldest."""
    subject = {n.sequence: (n.alert.key, n.alert.severity) for n in waiting}
    latest = set({about: sequence for sequence, about in subject.items()}.values())
    return sorted(subject, key=lambda sequence: (sequence in latest, sequence))[:count]
