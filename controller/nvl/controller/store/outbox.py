"""Notifications that wait, in order and within a bound, until their receivers accept them."""

import asyncio
import itertools
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from nvl.controller.config.receivers import WEBHOOK
from nvl.core.state.alert import Alert

#: For each receiver.
MAX_NOTIFICATIONS = 5000
#: After so long a wait, only the latest news of an alert is worth delivering.
MERGE_AFTER_SECONDS = 3600

Route = Callable[[Alert], bool]


@dataclass(frozen=True, slots=True)
class Notification:
    """Its fields are the stored format."""

    sequence: int
    #: The same on every attempt, so that a receiver can drop repeats.
    id: str
    alert: Alert
    receiver: str = WEBHOOK
    queued_at: float | None = None

    @property
    def subject(self) -> tuple[str, str]:
        return self.alert.key, self.alert.severity


@dataclass(frozen=True, slots=True)
class OutboxChange:
    added: list[Notification]
    #: Done with, by sequence.
    removed: list[int]
    #: Pushed out by the bound, or for a receiver that is no more, by sequence.
    dropped: list[int]


class Queue:
    """One receiver's notifications."""

    def __init__(self) -> None:
        self.waiting: dict[int, Notification] = {}
        #: Done with but still in the store, from which the next commit deletes them.
        self.done: set[int] = set()
        #: How many it has given up.
        self.lost = 0
        self.arrived = asyncio.Event()
        # By subject, the sequence of the latest that waits.
        self._latest: dict[tuple[str, str], int] = {}

    def __len__(self) -> int:
        return len(self.waiting)

    def oldest(self, count: int) -> list[Notification]:
        """Merges away those that have waited long and are outdated."""
        chosen: list[Notification] = []
        merged: list[Notification] = []
        overdue = time.time() - MERGE_AFTER_SECONDS
        for notification in self.waiting.values():
            if len(chosen) == count:
                break
            is_overdue = notification.queued_at is not None and notification.queued_at < overdue
            is_outdated = self._latest.get(notification.subject, 0) > notification.sequence
            (merged if is_overdue and is_outdated else chosen).append(notification)
        self.finish(merged)
        return chosen

    def finish(self, notifications: Iterable[Notification]) -> None:
        for notification in notifications:
            self.discard(notification.sequence)
            self.done.add(notification.sequence)

    def put(self, notification: Notification) -> None:
        self.waiting[notification.sequence] = notification
        self._latest[notification.subject] = notification.sequence
        self.arrived.set()

    def discard(self, sequence: int) -> bool:
        notification = self.waiting.pop(sequence, None)
        if notification and self._latest.get(notification.subject) == sequence:
            del self._latest[notification.subject]
        return notification is not None


class Outbox:
    """Changes are planned, stored by the caller, and only then applied."""

    def __init__(self, stored: Iterable[Notification], limit: int = MAX_NOTIFICATIONS) -> None:
        #: By receiver, whether it wants an alert. What waits for any other receiver is dropped.
        self.routes: Mapping[str, Route] = {}
        self.queues: defaultdict[str, Queue] = defaultdict(Queue)
        self._limit = limit
        self._last_sequence = 0
        self.apply(OutboxChange([*stored], [], []))

    def __len__(self) -> int:
        return sum(map(len, self.queues.values()))

    def plan(self, notices: Sequence[Alert]) -> OutboxChange:
        change = OutboxChange([], [], [])
        for name, queue in self.queues.items():
            change.removed.extend(queue.done)
            change.dropped.extend(() if name in self.routes else queue.waiting)
        sequences = itertools.count(self._last_sequence + 1)
        for name, wants in self.routes.items():
            added = [
                Notification(next(sequences), f"msg_{uuid.uuid4().hex}", alert, name, time.time())
                for alert in filter(wants, notices)
            ]
            change.added.extend(added)
            waiting = self.queues[name].waiting
            if (excess := len(waiting) + len(added) - self._limit) > 0:
                # Choosing takes a look at them all, so it makes room for many more than these.
                excess += self._limit // 10
                change.dropped.extend(_least_useful([*waiting.values(), *added], excess))
        return change

    def apply(self, change: OutboxChange) -> None:
        for notification in change.added:
            self.queues[notification.receiver].put(notification)
            self._last_sequence = notification.sequence
        for queue in self.queues.values():
            queue.lost += sum(map(queue.discard, change.dropped))
            queue.done.difference_update(change.removed)


def _least_useful(waiting: Collection[Notification], count: int) -> list[int]:
    """First those that a later notification about the same alert outdates, then the oldest."""
    subject = {n.sequence: n.subject for n in waiting}
    latest = set({about: sequence for sequence, about in subject.items()}.values())
    return sorted(subject, key=lambda sequence: (sequence in latest, sequence))[:count]
