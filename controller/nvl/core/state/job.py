"""A job, and the nodes that it has.

The fields of `Job` are the stored format: add only fields that have defaults.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from nvl.core.state.goodput import Goodput
from nvl.core.state.group import Group
from nvl.core.state.holdings import Holdings
from nvl.core.state.node import Exit, Hold, is_person
from nvl.core.state.outside import NVLCTL
from nvl.core.state.policy import MAX_AVOIDED_NODES
from nvl.core.state.reasons import JobReason
from nvl.core.state.replica import Replica
from nvl.core.state.suspects import Suspect
from nvl.options.spec import JobSpec


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class JobPhase(StrEnum):
    """`JobState` in more detail: the first six are all pending. operator.proto explains each."""

    QUEUED = auto()
    REQUEUED = auto()
    DEPENDENT = auto()
    HELD = auto()
    UNCONFIRMED = auto()
    UNRECORDED = auto()
    RUNNING = auto()
    FINISHED = auto()


@dataclass(frozen=True, slots=True)
class Slice:
    rack_id: str
    #: In rank order.
    members: tuple[str, ...]
    spares: tuple[str, ...] = ()


class Seat(NamedTuple):
    """A node's place in a job."""

    job_id: str
    slice_index: int
    #: None for a spare.
    rank: int | None


def members_of(slices: Mapping[int, Slice]) -> list[str]:
    """In rank order."""
    return [name for _, part in sorted(slices.items()) for name in part.members]


@dataclass(frozen=True, slots=True)
class Generation:
    number: int
    at: float
    reason: str
    #: The nodes that lost their ranks to this generation, by rank.
    replaced: dict[int, str]
    #: It began because a node was lost or taken away.
    is_recovery: bool = False
    reason_code: JobReason = JobReason.UNSPECIFIED


@dataclass(frozen=True, slots=True)
class Crash:
    """The member that failed first."""

    rank: int
    node: str
    generation: int
    exit: Exit


@dataclass(frozen=True, slots=True)
class Notice:
    """A warning that some ranks are about to be stopped, by a time limit or a drain."""

    ranks: tuple[int, ...]
    until: float
    is_time_limit: bool = False


@dataclass(frozen=True, slots=True)
class Boost:
    """What was decided for a reduced replica's power."""

    #: For each of its GPUs: the usual limit, and the raised one.
    usual_watts: float = 0
    watts: float = 0
    #: Why there is none.
    remark: str = ""


@dataclass(frozen=True, slots=True)
class Sharding:
    """Fixed for a generation, so that all its members work out the same shard map."""

    gpus_per_node: int
    tensor_parallel: int
    #: By replica.
    boosts: dict[int, Boost] = field(default_factory=dict)
    #: By member that was built with fewer GPUs than the rest, those that it has.
    other_gpus: dict[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def whole(self) -> tuple[int, ...]:
        return tuple(range(self.gpus_per_node))


@dataclass(frozen=True, slots=True)
class Allocation:
    """The nodes that an outside scheduler has given one of its jobs, for `nvlctl run` to use."""

    outside_id: str
    attempt: int
    #: Only this user's tasks may host its members.
    uid: int


@dataclass(frozen=True, slots=True)
class Choice:
    """The nodes that a job's `racks`, `nodelist` and `exclude` meant when it was submitted."""

    #: Empty if it may have any.
    only: frozenset[str] = frozenset()
    never: frozenset[str] = frozenset()
    #: Those that an operator has chosen although people had drained them.
    drained: frozenset[str] = frozenset()

    def allows(self, node: str) -> bool:
        return node in self.only if self.only else node not in self.never


@dataclass(slots=True)
class Job:
    id: str
    #: Rises in order of submission.
    number: int
    spec: JobSpec
    slice_size: int
    spares_wanted: int
    submitted_at: float
    state: JobState = JobState.PENDING
    reason: str = ""
    reason_code: JobReason = JobReason.UNSPECIFIED
    #: By slice index, with gaps only while requeued. A finished job's slices own nothing.
    slices: dict[int, Slice] = field(default_factory=dict)
    generation: int = 0
    #: By rank, as of the latest generation: its node, and the generation at which its run began.
    ranks: list[str] = field(default_factory=list)
    launches: list[int] = field(default_factory=list)
    master_addr: str = ""
    master_port: int = 0
    history: list[Generation] = field(default_factory=list)
    retries_used: int = 0
    crash: Crash | None = None
    requeued_at: float | None = None
    started_at: float | None = None
    finished_at: float | None = None
    #: Since when it has been running, and for how long it had before.
    running_since: float | None = None
    ran_seconds: float = 0
    #: Its last known checkpoint or fresh start: what a stop would set it back to.
    saved_at: float | None = None
    #: The slices that are reserved for it, whoever runs there now.
    destination: dict[int, Slice] = field(default_factory=dict)
    #: Whatever is on its destination has been told to leave, or will be.
    is_promised: bool = False
    #: The job for which it moves or is preempted, and when it was told.
    leaves_for: str = ""
    warned_at: float | None = None
    #: When it was moved in the last hour.
    moved_at: list[float] = field(default_factory=list)
    #: The waiting jobs whose reserved nodes it has borrowed.
    yields_to: list[str] = field(default_factory=list)
    #: The names of the racks for which `SparesExhausted` is firing.
    bare_racks: list[str] = field(default_factory=list)
    #: By member that has lost GPUs, its remaining GPUs.
    kept_gpus: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: Of a degradable job's latest generation.
    sharding: Sharding | None = None
    #: The GPUs in a replica, as nvl.trainer reports them. None for a job without it.
    trainer_parallel: int | None = None
    #: The latest generation to have finished a step.
    stepped_generation: int = 0
    #: While it is not 0, the job is asked for a checkpoint.
    checkpoint_request: int = 0
    #: The generation that was found stalled, until the job is seen to work again.
    stalled_generation: int = 0
    stall_restarts: int = 0
    #: Its record is out of date: it may be running, or over.
    is_unconfirmed: bool = False
    #: Up to when that record was true, and whether the job was running then.
    known_until: float = 0
    was_running: bool = True
    #: It may have run while the store was lost, and so waits for a person.
    is_held: bool = False
    #: For a job that only agents have told of: its nodes, and how each run has ended.
    unrecorded_runs: dict[str, Exit | None] = field(default_factory=dict)
    notice: Notice | None = None
    #: A notice that was withdrawn. Until it would have ended, its ranks may still exit because of
    #: it.
    withdrawn: Notice | None = None
    #: How many generations in a row have crashed soon after they began.
    quick_crashes: int = 0
    #: The nodes on which it could not start, or kept failing first.
    avoids: list[str] = field(default_factory=list)
    #: The generations that some nodes could not start.
    failed_starts: list[int] = field(default_factory=list)
    goodput: Goodput = field(default_factory=Goodput)
    #: If set, it takes no other nodes than these, and is never in nvlctl's queue.
    allocation: Allocation | None = None
    #: If set, its members are pods, which an outside scheduler starts and stops.
    group: Group | None = None
    choice: Choice | None = None
    suspects: list[Suspect] = field(default_factory=list)
    holdings: Holdings = field(default_factory=Holdings)
    #: The ids of the jobs that have yet to succeed before it joins the queue.
    awaits: list[str] = field(default_factory=list)
    replica: Replica | None = None

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def scheduler(self) -> str:
        """Whose racks it runs on."""
        if self.allocation:
            return self.allocation.outside_id.partition("/")[0]
        return self.group.scheduler if self.group else NVLCTL

    @property
    def slice_count(self) -> int:
        return self.spec.nodes // self.slice_size

    @property
    def phase(self) -> JobPhase:
        """A job that is both unconfirmed and held shows as unconfirmed until it is confirmed."""
        if self.state is not JobState.PENDING:
            return JobPhase.RUNNING if self.state is JobState.RUNNING else JobPhase.FINISHED
        if self.unrecorded_runs:
            return JobPhase.UNRECORDED
        if self.is_unconfirmed:
            return JobPhase.UNCONFIRMED
        if self.is_held:
            return JobPhase.HELD
        if self.awaits:
            return JobPhase.DEPENDENT
        return JobPhase.QUEUED if self.requeued_at is None else JobPhase.REQUEUED

    @property
    def is_in_queue(self) -> bool:
        return self.awaits_nodes and not self.allocation

    @property
    def awaits_nodes(self) -> bool:
        return self.phase in (JobPhase.QUEUED, JobPhase.REQUEUED)

    @property
    def is_in_doubt(self) -> bool:
        """Agents know more of it than the store does."""
        return self.phase in (JobPhase.UNCONFIRMED, JobPhase.UNRECORDED)

    @property
    def is_finished(self) -> bool:
        return self.state not in (JobState.PENDING, JobState.RUNNING)

    @property
    def is_unrecorded(self) -> bool:
        return bool(self.unrecorded_runs)

    @property
    def shown_state(self) -> JobState:
        """The core leaves alone a job that only agents have told of, but it is running."""
        return JobState.RUNNING if self.phase is JobPhase.UNRECORDED else self.state

    @property
    def counts_against_quota(self) -> bool:
        """A job that was stopped by a fault or a move keeps its place in its user's allowance."""
        if self.allocation:
            return False
        if self.phase is JobPhase.UNCONFIRMED:
            return self.requeued_at is not None and not self.is_held
        return self.phase in (JobPhase.RUNNING, JobPhase.REQUEUED) or self.is_promised

    @property
    def is_warned(self) -> bool:
        return self.warned_at is not None or self.notice is not None

    @property
    def is_reduced(self) -> bool:
        return bool(self.kept_gpus) and self.state is JobState.RUNNING

    @property
    def works_steadily(self) -> bool:
        """Otherwise it waits for people or requests, and to be idle or uneven is no symptom."""
        return not (self.replica or self.spec.interactive)

    @property
    def service_port(self) -> int:
        """Of a replica. It follows from what agents can tell a controller that lost its store."""
        return self.master_port + 1

    @property
    def reports_steps(self) -> bool:
        return self.trainer_parallel is not None

    @property
    def missing_slices(self) -> list[int]:
        return [index for index in range(self.slice_count) if index not in self.slices]

    @property
    def queue_order(self) -> tuple[int, bool, int, str]:
        return -self.spec.priority, self.requeued_at is None, self.number, self.id

    @property
    def ends_by(self) -> float:
        """When its time limit ends it, if it runs on."""
        limit, since = self.spec.time_limit_seconds, self.running_since
        return math.inf if limit is None or since is None else since + limit - self.ran_seconds

    @property
    def pinned_to(self) -> frozenset[str]:
        """The only nodes that it may have. Empty if it may have any."""
        return self.choice.only if self.choice else frozenset()

    def set_reason(self, code: JobReason, reason: str) -> None:
        self.reason_code, self.reason = code, reason

    def avoid(self, names: Iterable[str]) -> None:
        self.avoids = [*dict.fromkeys([*self.avoids, *names])][-MAX_AVOIDED_NODES:]

    def overrides(self, node: str, owner: str, hold: Hold) -> bool:
        """Whether it may be on the node despite this hold."""
        is_chosen = self.choice is not None and node in self.choice.drained and is_person(owner)
        return is_chosen and max(hold.since, hold.deadline or 0) <= self.submitted_at

    def seats(self) -> dict[str, Seat]:
        seats = {}
        for index, part in self.slices.items():
            for rank, name in enumerate(part.members, start=index * self.slice_size):
                seats[name] = Seat(self.id, index, rank)
            for name in part.spares:
                seats[name] = Seat(self.id, index, None)
        return seats

    def seconds_run(self, unix: float) -> float:
        return self.ran_seconds + max(0, unix - (self.running_since or unix))

    def work_at_stake(self, unix: float) -> float:
        """The work that a stop would lose, in node-seconds.

        It is never 0, so that among jobs that have just begun, the smallest is the cheapest to
        stop.
        """
        return self.spec.nodes * max(1, unix - (self.saved_at or self.started_at or unix))

    def node_at(self, rank: int, generation: int) -> str | None:
        """The node that had a rank in a generation, if the history reaches back that far."""
        if not self.history or not self.history[0].number <= generation <= self.generation:
            return None
        for later in self.history:
            if later.number > generation and rank in later.replaced:
                return later.replaced[rank]
        return self.ranks[rank]
