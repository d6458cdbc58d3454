"""What a job asks for and what it has.

The fields of `Job` are the stored format: add only fields that have defaults.
"""

from dataclasses import dataclass, field
from enum import StrEnum

from nvl.core.node import Exit


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Recovery(StrEnum):
    RESTART = "restart"
    IN_PLACE = "in-place"


@dataclass(frozen=True, slots=True)
class JobSpec:
    name: str
    user: str
    nodes: int
    command: tuple[str, ...]
    #: None asks for the default, which is settled on submission.
    slice_size: int | None = None
    spares: int | None = None
    priority: int = 0
    restartable: bool = False
    recovery: Recovery = Recovery.RESTART
    retries: int = 0
    directory: str = "/"
    environment: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, slots=True)
class Slice:
    rack_id: str
    #: In rank order.
    members: tuple[str, ...]
    spares: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Generation:
    number: int
    at: float
    reason: str
    #: The nodes that lost their ranks to this generation, by rank.
    replaced: dict[int, str]
    #: It began because a node was lost or taken away.
    is_recovery: bool = False


@dataclass(frozen=True, slots=True)
class Crash:
    """The member that failed first."""

    rank: int
    node: str
    generation: int
    exit: Exit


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

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def slice_count(self) -> int:
        return self.spec.nodes // self.slice_size

    @property
    def is_finished(self) -> bool:
        return self.state not in (JobState.PENDING, JobState.RUNNING)

    def node_at(self, rank: int, generation: int) -> str | None:
        """The node that had a rank in a generation, if the history reaches back that far."""
        if not self.history or not self.history[0].number <= generation <= self.generation:
            return None
        for later in self.history:
            if later.number > generation and rank in later.replaced:
                return later.replaced[rank]
        return self.ranks[rank]
