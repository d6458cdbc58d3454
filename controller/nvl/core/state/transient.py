"""Work under way that is never stored: a new controller starts it afresh."""

from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field

from nvl.core.scheduling.packing.search import Search
from nvl.core.state.group import EvictionInquiry, GroupContact
from nvl.core.state.node import Contact, TaskKind
from nvl.core.state.suspects import Diagnosis

_MAX_OUTAGES = 64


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
    #: The problem without its costs. Costs only grow, so the same outline would get the same
    #: answer.
    outline: object
    began: float
    #: None once it is over.
    search: Search | None
    #: What came of it, if that was no plan.
    verdict: str = ""
    is_withheld: bool = False
    #: Some jobs' spares have been left out of the problem, so its answer proves nothing.
    is_narrowed: bool = False


@dataclass(slots=True)
class Gathering:
    """The core's request for a job's stacks. The controller's shell answers it."""

    generation: int
    #: On the serving clock.
    asked_at: float
    #: The job's steps or traffic have stopped.
    is_stalled: bool
    diagnosis: Diagnosis | None = None


@dataclass(slots=True)
class Pace:
    """What a running job's nodes have shown when compared with each other."""

    generation: int
    #: On the serving clock.
    looked_at: float
    #: By node. Each look at which it is apart adds one, and each other takes off two.
    scores: dict[str, int] = field(default_factory=dict)
    #: By signal, the nodes that have been in line, and at how many looks.
    in_line: dict[str, Counter[str]] = field(default_factory=dict)


@dataclass(slots=True)
class PowerOrder:
    """A command for a node's BMC, which the controller's shell sends at most once."""

    #: Otherwise it is to be switched off.
    is_cycle: bool
    #: On the serving clock. It is not sent after this.
    deadline: float
    has_failed: bool = False


@dataclass(slots=True)
class Transient:
    start: Start
    #: By node.
    contacts: dict[str, Contact] = field(default_factory=dict)
    #: Stored nodes whose agents have not called this controller yet.
    unheard: set[str] = field(default_factory=set)
    #: By node, the command for which it waits its turn.
    awaiting_repair: dict[str, TaskKind] = field(default_factory=dict)
    #: By node, until it is heard again.
    power_orders: dict[str, PowerOrder] = field(default_factory=dict)
    outages: deque[Outage] = field(default_factory=lambda: deque(maxlen=_MAX_OUTAGES))
    #: By job id.
    troubles: dict[str, Trouble] = field(default_factory=dict)
    #: By waiting job, when nodes were last chosen to be reserved for it, on the serving clock.
    reserved_at: dict[str, float] = field(default_factory=dict)
    #: By the scheduler of the waiting job.
    defrag_searches: dict[str, DefragSearch] = field(default_factory=dict)
    #: By job id, of the unfinished groups that their scheduler has told of.
    groups: dict[str, GroupContact] = field(default_factory=dict)
    eviction_inquiries: dict[str, EvictionInquiry] = field(default_factory=dict)
    #: These two are by the id of a job of either kind.
    gatherings: dict[str, Gathering] = field(default_factory=dict)
    paces: dict[str, Pace] = field(default_factory=dict)
    #: By interactive job, when its user was last there, on the serving clock.
    attended_at: dict[str, float] = field(default_factory=dict)
    #: The ids of jobs that are no longer on record, but whose runs may be slow to stop.
    forgotten: OrderedDict[str, None] = field(default_factory=OrderedDict)
    #: Agents have shown that the store is older than what they were last told.
    has_gone_back: bool = False
