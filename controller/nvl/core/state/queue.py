"""The waiting jobs, in the order in which they are served."""

import bisect
from collections.abc import Hashable, Iterator
from operator import itemgetter
from typing import NamedTuple

from nvl.core.state.job import Job

Order = tuple[int, bool, int, str]


class _Entry(NamedTuple):
    order: Order
    job: Job
    kind: Hashable


_order = itemgetter(0)


def needs_of(job: Job) -> Hashable:
    """The same nodes would do for jobs that have the same needs."""
    if job.generation or job.slices or job.destination or job.group or job.requeued_at is not None:
        return job.id
    spec = job.spec
    return spec.nodes, job.slice_size, spec.preemptible, job.choice, spec.time_limit_seconds


class Queue:
    """A user's jobs with the same needs are one *kind*. If the first cannot start, none can.

    So only that one is *in front*, and worth the scheduler's look.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._all: list[_Entry] = []
        self._kinds: dict[Hashable, list[_Entry]] = {}
        self._front: list[_Entry] = []

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._entries

    def __iter__(self) -> Iterator[Job]:
        return (entry.job for entry in self._all)

    def in_front(self) -> Iterator[Job]:
        return (entry.job for entry in self._front)

    def next_in_front(self, after: Order | None) -> Job | None:
        index = bisect.bisect_right(self._front, after, key=_order) if after else 0
        return self._front[index].job if index < len(self._front) else None

    def is_in_front(self, job: Job) -> bool:
        entry = self._entries.get(job.id)
        return entry is not None and self._kinds[entry.kind][0] is entry

    def position(self, job: Job) -> int:
        """From 1."""
        return bisect.bisect_right(self._all, self._entries[job.id].order, key=_order)

    def add(self, job: Job) -> bool:
        """Returns whether it has joined, or changed its place or its kind."""
        entry = _Entry(job.queue_order, job, (needs_of(job), job.spec.user))
        old = self._entries.get(job.id)
        if old and (old.order, old.kind) == (entry.order, entry.kind):
            return False
        self.discard(job)
        self._entries[job.id], alike = entry, self._kinds.setdefault(entry.kind, [])
        bisect.insort(self._all, entry, key=_order)
        bisect.insort(alike, entry, key=_order)
        if alike[0] is entry:
            if len(alike) > 1:
                _remove(self._front, alike[1])
            bisect.insort(self._front, entry, key=_order)
        return True

    def discard(self, job: Job) -> bool:
        """Returns whether it has left."""
        if (entry := self._entries.pop(job.id, None)) is None:
            return False
        alike = self._kinds[entry.kind]
        if alike[0] is entry:
            _remove(self._front, entry)
            if len(alike) > 1:
                bisect.insort(self._front, alike[1], key=_order)
            else:
                del self._kinds[entry.kind]
        _remove(alike, entry)
        _remove(self._all, entry)
        return True


def _remove(entries: list[_Entry], entry: _Entry) -> None:
    del entries[bisect.bisect_left(entries, entry.order, key=_order)]
