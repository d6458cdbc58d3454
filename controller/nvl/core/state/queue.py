"""The waiting jobs, in the order in which they are served."""

import bisect
from collections.abc import Iterator

from nvl.core.state.job import Job

_Order = tuple[int, bool, int]


class Queue:
    def __init__(self) -> None:
        self._order: dict[str, _Order] = {}
        self._jobs: list[Job] = []

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._order

    def __iter__(self) -> Iterator[Job]:
        """Over a copy, so that jobs may join and leave meanwhile."""
        return iter(self._jobs.copy())

    def add(self, job: Job) -> bool:
        """Returns whether it has joined, or changed its place."""
        if self._order.get(job.id) == job.queue_order:
            return False
        self.discard(job)
        self._order[job.id] = job.queue_order
        bisect.insort(self._jobs, job, key=self._place)
        return True

    def discard(self, job: Job) -> bool:
        if job.id not in self._order:
            return False
        del self._jobs[bisect.bisect_left(self._jobs, self._place(job), key=self._place)]
        del self._order[job.id]
        return True

    def position(self, job: Job) -> int:
        """From 1."""
        return bisect.bisect_right(self._jobs, self._place(job), key=self._place)

    def _place(self, job: Job) -> _Order:
        return self._order[job.id]
