"""Work lists and timers: what the core has yet to review, now or later. None of it is stored."""

import heapq
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from nvl.core.state.job import Job
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.queue import Order

#: In `WorkLists.checks`, when the site's checks may have changed.
EVERY_RACK = ""
ROLLOUT = "rollout"


class Agenda:
    """A set of names to review. Reviews are idempotent, so an early or extra one is harmless."""

    def __init__(self) -> None:
        #: On the serving clock.
        self.now = 0.0
        self._due: dict[str, None] = {}
        self._heap: list[tuple[float, str]] = []
        self._earliest: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._due)

    def __contains__(self, name: str) -> bool:
        return name in self._due

    def add(self, name: str) -> None:
        self._due[name] = None

    def discard(self, name: str) -> None:
        self._due.pop(name, None)

    def add_in(self, name: str, seconds: float) -> None:
        """Only a name's earliest time is kept: each review must ask again for what it awaits."""
        if (at := self.now + seconds) < self._earliest.get(name, float("inf")):
            self._earliest[name] = at
            heapq.heappush(self._heap, (at, name))

    def has_elapsed(self, name: str, remaining_seconds: float) -> bool:
        """Whether a wait is over. If not, `name` is reviewed again when it will be."""
        if remaining_seconds > 1e-6:
            self.add_in(name, remaining_seconds)
            return False
        return True

    @property
    def next_at(self) -> float:
        """No later than the next review."""
        return self._heap[0][0] if self._heap else float("inf")

    def advance(self) -> None:
        """Make due whatever has been waiting until now."""
        while self._heap and self._heap[0][0] <= self.now:
            at, name = heapq.heappop(self._heap)
            if self._earliest.get(name) == at:
                del self._earliest[name]
                self.add(name)

    def take(self) -> list[str]:
        due, self._due = self._due, {}
        return list(due)


@dataclass(slots=True)
class QueuePass:
    """How far the scheduler has come through the queue, and what it has found there.

    While nothing changes but that jobs join, it carries on from here.
    """

    reached: Order | None = None
    #: Jobs that have since joined ahead of that.
    late: list[Job] = field(default_factory=list)
    #: By scheduler, the jobs that have had nodes reserved; and those where one awaits nodes due.
    heads: dict[str, list[Job]] = field(default_factory=dict)
    paused: set[str] = field(default_factory=set)
    #: By what a job asks of a slice, the fewest slices that were too many.
    too_many: dict[object, int] = field(default_factory=dict)


@dataclass(slots=True)
class WorkLists:
    """`Cluster` fills these as records change, and `step` works through them."""

    #: By id, racks whose NVLink faults are to be judged.
    racks: Agenda = field(default_factory=Agenda)
    nodes: Agenda = field(default_factory=Agenda)
    #: Of hosts, such as mounts, whose faults nodes may share.
    parts: Agenda = field(default_factory=Agenda)
    #: By id.
    jobs: Agenda = field(default_factory=Agenda)
    outside_jobs: Agenda = field(default_factory=Agenda)
    services: Agenda = field(default_factory=Agenda)
    #: It has only the name `ROLLOUT`, and comes after recovery and before the queue.
    rollout: Agenda = field(default_factory=Agenda)
    #: By id, racks that gained a free node or lost a spare.
    spares: Agenda = field(default_factory=Agenda)
    #: By id: runs of checks, and racks in which a check may be due. They come after the queue.
    check_runs: Agenda = field(default_factory=Agenda)
    checks: Agenda = field(default_factory=Agenda)
    #: Racks whose free nodes are being left for a waiting job instead of becoming spares.
    racks_short_of_spares: dict[str, None] = field(default_factory=dict)

    #: After a change of policy: names that have yet to go on an agenda, in order.
    backlog: deque[tuple[Agenda, Iterator[str]]] = field(default_factory=deque)

    #: The scheduler must go through the queue from its start.
    queue_changed: bool = True
    queue_pass: QueuePass = field(default_factory=QueuePass)
    #: When to go through the queue although nothing has changed. Each name is one kind of wait.
    queue_timers: Agenda = field(default_factory=Agenda)
    #: How many more waiting jobs this step may serve, and whether some were left for the next.
    queue_allowance: int = 0
    queue_is_unfinished: bool = False
    #: When to look for unconfirmed jobs again, on the serving clock.
    confirm_at: float = 0

    #: For the alerts at the end of a step. By node, a job that has left it; and by id, the jobs
    #: whose spares may have changed.
    displaced: dict[str, Job] = field(default_factory=dict)
    changed_jobs: dict[str, Job] = field(default_factory=dict)
    #: By node, the outside scheduler's jobs that its trouble has just hurt, or made way for.
    harmed: dict[str, list[OutsideJob]] = field(default_factory=dict)

    def set_time(self, serving: float) -> None:
        jobs = (
            self.jobs,
            self.outside_jobs,
            self.services,
            self.rollout,
            self.check_runs,
            self.checks,
        )
        for agenda in (self.racks, self.nodes, self.parts, *jobs, self.spares, self.queue_timers):
            agenda.now = serving

    def offer_spares(self) -> None:
        """Free nodes that were being left for a waiting job may no longer be needed."""
        for rack_id in self.racks_short_of_spares:
            self.spares.add(rack_id)
