"""Adding up the GPUs that each user's jobs had in a period."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from nvl.core.state.holdings import Span
from nvl.core.state.job import Job
from nvl.core.state.outside_job import OutsideJob


class Use(NamedTuple):
    """All that `usage` needs of a job. The history stores it as a JSON list."""

    user: str
    #: Each is since, until, its members' GPUs and its spare GPUs.
    spans: Sequence[Sequence[float]] = ()
    #: Over its whole life. None if it has never told of a step or a checkpoint.
    goodput: float | None = None
    #: It is a `nvlctl run`, whose GPUs are counted with the outside job that it runs in.
    is_inner: bool = False
    #: Each is since, until, and the GPUs of each node.
    stays: Sequence[tuple[float, float, Mapping[str, int]]] = ()


@dataclass(slots=True)
class Total:
    """In GPU-seconds."""

    jobs: int = 0
    held: float = 0
    spare: float = 0
    #: Of the members of jobs whose goodput is known, and the useful part of that.
    measured: float = 0
    useful: float = 0


def use_of(job: Job | OutsideJob, now: float) -> Use:
    """What it still has counts up to `now`."""
    if isinstance(job, OutsideJob):
        stays = [(stay.since, stay.until or now, stay.gpus) for stay in job.stays.all]
        return Use(job.facts.user, stays=stays)
    spans = [
        (span.since, following.since, span.gpus, span.spare_gpus)
        for span, following in pairwise([*job.holdings.spans, Span(now, 0, 0)])
        if span.gpus or span.spare_gpus
    ]
    goodput = None
    if job.reports_steps or job.goodput.saved_seconds is not None:
        is_idle = job.reports_steps and job.stepped_generation != job.generation
        kept, lost = job.goodput.as_of(now, is_idle=is_idle)
        goodput = kept / ((kept + sum(lost.values())) or 1)
    return Use(job.spec.user, spans, goodput, job.allocation is not None)


def add_up(uses: Iterable[tuple[float, Use]], since: float, until: float) -> dict[str, Total]:
    """By user. Each use comes with the time at which its job ended, and the latest come first."""
    totals = defaultdict[str, Total](Total)
    nodes = _SharedNodes(totals)
    for ended_at, use in uses:
        total, counts = totals[use.user], False
        for start, end, gpus, spare_gpus in use.spans:
            if (seconds := min(end, until) - max(start, since)) > 0:
                counts = True
                total.spare += seconds * spare_gpus
                if not use.is_inner:
                    total.held += seconds * (gpus + spare_gpus)
                if use.goodput is not None:
                    total.measured += seconds * gpus
                    total.useful += seconds * gpus * use.goodput
        nodes.go_back_to(ended_at)
        for start, end, by_node in use.stays:
            if (start := max(start, since)) < (end := min(end, until, ended_at)):
                counts = True
                nodes.add(start, end, use.user, by_node)
        total.jobs += counts and not use.is_inner
    nodes.go_back_to(-math.inf)
    return {user: total for user, total in totals.items() if total.jobs}


@dataclass(slots=True)
class _Node:
    at: float
    gpus: int
    #: By user, how many jobs are on it.
    jobs: Counter[str] = field(default_factory=Counter)


class _SharedNodes:
    """An outside scheduler does not say which GPUs a job has, so a node's jobs share its GPUs
    evenly. Time is swept backwards, so that only the jobs of one moment are in memory.
    """

    def __init__(self, totals: Mapping[str, Total]) -> None:
        self._totals = totals
        self._nodes: dict[str, _Node] = {}
        self._changes: list[tuple[float, int, int, str, Mapping[str, int]]] = []
        self._count = 0

    def add(self, start: float, end: float, user: str, gpus: Mapping[str, int]) -> None:
        self._count += 1
        heapq.heappush(self._changes, (-end, self._count, 1, user, gpus))
        heapq.heappush(self._changes, (-start, self._count, -1, user, gpus))

    def go_back_to(self, moment: float) -> None:
        while self._changes and (at := -self._changes[0][0]) > moment:
            *_, change, user, by_node = heapq.heappop(self._changes)
            for name, gpus in by_node.items():
                node = self._nodes.get(name) or self._nodes.setdefault(name, _Node(at, gpus))
                each = (node.at - at) * node.gpus / (node.jobs.total() or 1)
                for owner, count in node.jobs.items():
                    self._totals[owner].held += each * count
                node.at, node.gpus = at, max(node.gpus, gpus)
                node.jobs += Counter({user: change})
                if not node.jobs:
                    del self._nodes[name]
