"""What is counted as it happens: events, and how long steps and recoveries take."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from nvl.core.state.events import CONTROLLER, Event, EventKind
from nvl.core.state.job import Job, JobState
from nvl.core.state.records import Changes
from nvl.core.state.view import ClusterView

#: By the kind of event, mildest first.
_RUNGS = {
    EventKind.MEMBER_SWAPPED: "swap",
    EventKind.SLICE_MOVED: "move",
    EventKind.JOB_REQUEUED: "requeue",
}
_RECOVERY_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 30, 60, 120, 300, 900, 3600)
_STEP_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class _Recovery(NamedTuple):
    began: float
    rung: str


class Timings:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._events = Counter("nvl_events", "Events, by kind.", ["kind"], registry=registry)
        self._steps = Histogram(
            "nvl_step_duration_seconds",
            "Time to decide and commit a change.",
            buckets=_STEP_BUCKETS,
            registry=registry,
        )
        self._recoveries = Histogram(
            "nvl_recovery_duration_seconds",
            "From learning of a fault until the job has processes on all of its nodes again.",
            ["rung"],
            buckets=_RECOVERY_BUCKETS,
            registry=registry,
        )
        # A series that first appears at 1 has no increase to show.
        for rung in _RUNGS.values():
            self._recoveries.labels(rung)
        for kind in (*_RUNGS, EventKind.NODE_FAILED, EventKind.JOB_FAILED):
            self._events.labels(kind)
        self._under_way: dict[str, _Recovery] = {}

    def watch(self, cluster: ClusterView, changes: Changes) -> None:
        now = time.time()
        if changes.records:
            self._steps.observe(max(0, now - cluster.now.unix))
        for event in changes.events:
            self._events.labels(event.kind).inc()
            if event.kind in _RUNGS and event.actor == CONTROLLER:
                self._begin(cluster, event)
        for job_id, recovery in list(self._under_way.items()):
            job = cluster.jobs.get(job_id)
            if job is None or job.is_finished:
                del self._under_way[job_id]
            elif _runs_everywhere(cluster, job):
                del self._under_way[job_id]
                self._recoveries.labels(recovery.rung).observe(max(0, now - recovery.began))

    def _begin(self, cluster: ClusterView, event: Event) -> None:
        """A fault during a recovery makes it one longer recovery, on the worse rung."""
        job = cluster.jobs.get(event.job_id or "")
        if job is None:
            return
        new = _Recovery(min(_troubles_began(cluster, event)), _RUNGS[event.kind])
        old = self._under_way.get(job.id, new)
        rung = max(old.rung, new.rung, key=[*_RUNGS.values()].index)
        self._under_way[job.id] = _Recovery(min(old.began, new.began), rung)


def _troubles_began(cluster: ClusterView, event: Event) -> Iterator[float]:
    yield event.at
    for node in filter(None, map(cluster.nodes.get, event.nodes)):
        if node.failure:
            yield node.failure.cause.at
        elif node.silent:
            yield event.at - (cluster.now.serving - cluster.contacts[node.name].heard_at)


def _runs_everywhere(cluster: ClusterView, job: Job) -> bool:
    return job.state is JobState.RUNNING and all(
        job.id in cluster.contacts[name].live_jobs or cluster.exit_of(job, rank)
        for rank, name in enumerate(job.ranks)
    )
