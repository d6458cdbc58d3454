"""All the stored records by kind, and the changes that a step hands to the store.

The fields of each record are the stored format: add only fields that have defaults.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nvl.core.state.alert import Alert, Incident
from nvl.core.state.checks import CheckRun
from nvl.core.state.events import Event
from nvl.core.state.incidents import Incidents
from nvl.core.state.job import Job
from nvl.core.state.node import Chassis, Node, Rack, Tray
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.rollout import Rollout
from nvl.core.state.service import Service
from nvl.core.state.site import Site
from nvl.core.state.suspects import Stacks

#: The roles that may submit jobs.
SUBMITTERS = ("user", "operator", "admin")


@dataclass(slots=True)
class Brakes:
    """What stops automation, beside `observe` mode."""

    #: Who paused it and why, as the end of a sentence.
    paused: str = ""
    is_halted: bool = False
    #: By node, when it was last counted against the automation budget.
    spent: dict[str, float] = field(default_factory=dict)
    #: The mode as of the last step, so that a change is noticed across a restart.
    mode: str = ""

    @property
    def flags(self) -> tuple[bool, bool]:
        return bool(self.paused), self.is_halted


@dataclass(slots=True)
class Counters:
    """The last number given out, of each kind."""

    job: int = 0
    event: int = 0
    port: int = 0
    incident: int = 0
    task: int = 0
    #: The times of the first event and of the latest. The first tells one store from another.
    first_event_at: float = 0
    last_event_at: float = 0


@dataclass(frozen=True, slots=True)
class Token:
    digest: str
    nodes: tuple[str, ...]
    made_at: float
    expires_at: float
    actor: str


@dataclass(frozen=True, slots=True)
class Holder:
    """A certificate holder: a name that has called, been enrolled, or been revoked."""

    #: As ROLE/NAME.
    identity: str
    key_digest: str = ""
    #: Certificates issued until then are refused.
    revoked_at: float | None = None
    #: The latest issue time and the latest expiry among the certificates that it has called with.
    issued_at: float | None = None
    expires_at: float | None = None
    #: The ids of the jobs that its revocation has dealt with.
    jobs: tuple[str, ...] = ()
    #: An operator revoked it while its node was live, so only an admin may give it out again.
    was_live: bool = False

    @property
    def is_revoked(self) -> bool:
        """As far as is known: it may have a later certificate that it has not used."""
        is_later = self.key_digest or (self.issued_at or 0) > (self.revoked_at or 0)
        return self.revoked_at is not None and not is_later

    def has_access(self, now: float) -> bool:
        return (self.expires_at or 0) > now and not self.is_revoked


Record = (
    Token
    | Holder
    | Node
    | Rack
    | Chassis
    | Tray
    | Job
    | OutsideJob
    | Service
    | Rollout
    | Stacks
    | CheckRun
    | Alert
    | Incident
    | Brakes
    | Counters
    | Site
)


def name_of(record: Record) -> str:
    """Its key among the records of its type."""
    match record:
        case Node():
            return record.name
        case Rack() | Job() | OutsideJob() | CheckRun() | Service():
            return record.id
        case Stacks():
            return record.job_id
        case Alert():
            return record.key
        case Chassis() | Tray():
            return record.serial
        case Incident():
            return f"{record.number:020}"
        case Token():
            return record.digest
        case Holder():
            return record.identity
    return "last"


class Records:
    """Everything that is stored. Each table is keyed by `name_of`."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.counters = Counters()
        self.brakes = Brakes()
        self.site = Site()
        self.racks: dict[str, Rack] = {}
        self.chassis: dict[str, Chassis] = {}
        self.trays: dict[str, Tray] = {}
        self.nodes: dict[str, Node] = {}
        #: Oldest first.
        self.jobs: dict[str, Job] = {}
        self.outside_jobs: dict[str, OutsideJob] = {}
        #: By the id of a job of either kind.
        self.stacks: dict[str, Stacks] = {}
        self.check_runs: dict[str, CheckRun] = {}
        self.services: dict[str, Service] = {}
        #: Only the latest.
        self.rollouts: dict[str, Rollout] = {}
        self.alerts: dict[str, Alert] = {}
        self.incidents = Incidents()
        self.tokens: dict[str, Token] = {}
        self.holders: dict[str, Holder] = {}
        self._tables: dict[type[Record], dict[str, Any]] = {
            Rack: self.racks,
            Chassis: self.chassis,
            Tray: self.trays,
            Node: self.nodes,
            Job: self.jobs,
            OutsideJob: self.outside_jobs,
            Stacks: self.stacks,
            CheckRun: self.check_runs,
            Service: self.services,
            Rollout: self.rollouts,
            Alert: self.alerts,
            Token: self.tokens,
            Holder: self.holders,
        }
        jobs = []
        for record in records:
            match record:
                case Counters():
                    self.counters = record
                case Brakes():
                    self.brakes = record
                case Site():
                    self.site = record
                case Incident():
                    self.incidents.add(record)
                case Job():
                    jobs.append(record)
                case _:
                    self.put(name_of(record), record)
        self.jobs.update((job.id, job) for job in sorted(jobs, key=lambda job: job.number))

    def put(self, name: str, record: Record) -> None:
        """The records that have no table are changed where they are."""
        if (table := self._tables.get(type(record))) is not None:
            table[name] = record

    def remove(self, name: str, record: Record) -> None:
        if (table := self._tables.get(type(record))) is not None:
            del table[name]


@dataclass(slots=True)
class Changes:
    """What steps have done. All of it must be stored before anyone is told of it."""

    #: By type and key; None deletes.
    records: dict[tuple[type[Record], str], Record | None] = field(default_factory=dict)
    #: As they last were. One may have changed and been deleted within a step.
    deleted: list[Record] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    #: Alerts that began or ended, in order.
    notices: list[Alert] = field(default_factory=list)
    #: The nodes whose assignment may have changed, most urgent first.
    reassigned: dict[str, None] = field(default_factory=dict)
    #: A job cannot go on until one of those nodes has its new assignment.
    is_urgent: bool = False
    #: It has started as many jobs as a step may, and the next will go on.
    has_more_to_place: bool = False
