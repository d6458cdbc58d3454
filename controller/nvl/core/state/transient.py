"""Work under way that is never stored: a new controller starts it afresh."""

from collections import Counter
from dataclasses import dataclass, field

from nvl.core.scheduling.packing.search import Search


@dataclass(slots=True)
class Trouble:
    """A running job's unsettled problem."""

    since: float
    inquiry: int = 0
    asked_at: float = 0
    #: The recovery that automation may not make, or cannot.
    withheld: str = ""
    #: The retry that it is waiting for.
    backing_off: str = ""


@dataclass(slots=True)
class Usage:
    """By user, the nodes of the jobs that run or are sure to."""

    members: Counter[str] = field(default_factory=Counter)
    spares: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True, slots=True)
class Start:
    """When this controller began to serve, and when the store that it found was last written."""

    at: float
    known_until: float


@dataclass(frozen=True, slots=True)
class Outage:
    """An unplanned reboot."""

    node: str
    #: When the node was last heard before it, on the serving clock.
    began: float
    #: As its tray's record has it.
    counted_at: float


@dataclass(slots=True)
class DefragSearch:
    """The search for moves that would admit a waiting job."""

    job_id: str
    #: The problem without its costs, which only grow: the same again has the same answer.
    outline: object
    began: float
    #: None once it is over.
    search: Search | None
    #: What came of it, if that was no plan.
    verdict: str = ""
    is_withheld: bool = False
    #: Some jobs' spares have been left out of the problem, so its answer proves nothing.
    is_narrowed: bool = False
