"""Alerts, incidents and counters, and the changes that a step hands to the store.

The fields of each record are the stored format: add only fields that have defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nvl.core.state.events import Event
from nvl.core.state.job import Job
from nvl.core.state.node import Chassis, Gpu, Node, Rack, Tray, Verdict
from nvl.core.state.site import Site


class AlertName(StrEnum):
    NODE_FAILED = "NodeFailed"
    NODE_SILENT = "NodeSilent"
    NODE_DRAINING = "NodeDraining"
    RACK_FABRIC_FAULT = "RackFabricFault"
    NVLINK_DEGRADING = "NVLinkDegrading"
    AUTOMATION_HALTED = "AutomationHalted"
    SPARES_EXHAUSTED = "SparesExhausted"
    JOB_FAILED = "JobFailed"
    JOB_STALLED = "JobStalled"
    PACKET_LOSS = "ScaleOutPacketLoss"
    CONGESTION = "ScaleOutCongestion"
    CERTIFICATE_EXPIRING = "CertificateExpiring"
    FACILITY = "FacilityAlarm"
    TEST = "AlertTest"


class Severity(StrEnum):
    #: Automation has coped, or can.
    WARNING = "warning"
    #: An operator must act now.
    CRITICAL = "critical"


@dataclass(frozen=True, slots=True)
class HurtJob:
    name: str
    #: Empty in an alert that release 0.1.0 stored.
    id: str = ""

    def is_job(self, job: Job) -> bool:
        return self.id == job.id if self.id else self.name == job.name


@dataclass(frozen=True, slots=True)
class Detection:
    """What the scale-out detector found. A new controller's detector carries on from it."""

    #: By name, the gravest first.
    symptoms: tuple[str, ...]
    #: Those of them that come and go.
    sporadic: tuple[str, ...] = ()
    #: For the node that is blamed, if one is.
    verdict: Verdict | None = None


@dataclass(frozen=True, slots=True)
class Alert:
    name: AlertName
    #: The labels that name the blamed part.
    subject: dict[str, str]
    severity: Severity
    #: For people. No program reads them.
    annotations: dict[str, str]
    starts_at: float
    ends_at: float | None = None
    #: When it began as a warning, if it has since become critical.
    warned_at: float | None = None
    #: The severities at which a silence has kept it from receivers.
    unsent: tuple[Severity, ...] = ()
    #: The rack that all of it lay within when it began. Receivers know an alert by its labels, so
    #: this never changes.
    rack: str = ""
    #: The jobs that it has hurt, the latest first.
    jobs: tuple[HurtJob, ...] = ()
    detection: Detection | None = None

    @property
    def is_silenced(self) -> bool:
        return self.severity in self.unsent

    @property
    def key(self) -> str:
        return alert_key(self.name, self.subject)

    @property
    def labels(self) -> dict[str, str]:
        rack = {"rack": self.rack} if self.rack else {}
        return {"alertname": self.name.value, "severity": self.severity.value} | self.subject | rack


def alert_key(name: AlertName, subject: Mapping[str, str]) -> str:
    return ",".join([name, *(f"{label}={value}" for label, value in sorted(subject.items()))])


@dataclass(frozen=True, slots=True)
class Part:
    """What a repair ticket needs to know of a blamed part, as it was when the incident began."""

    #: Empty for a part that nodes share.
    node: str
    serial: str
    chassis_serial: str
    tray: int | None
    slot: int | None
    driver_version: str
    #: The GPU to blame, if there is one.
    gpu: Gpu | None
    #: Of a part that nodes share.
    name: str = ""


@dataclass(slots=True)
class Incident:
    """The story of one alert about hardware. It outlasts the alert."""

    number: int
    alert: Alert
    parts: list[Part]
    timeline: list[Event] = field(default_factory=list)
    #: How many entries the timeline has left out, as repeats or for its bound.
    left_out: int = 0
    #: The nodes that share the blamed part.
    sharers: list[str] = field(default_factory=list)

    @property
    def nodes(self) -> list[str]:
        return self.sharers or [part.node for part in self.parts]


@dataclass(slots=True)
class Brakes:
    """What stops automation, beside `observe` mode."""

    #: Who paused it and why, as the end of a sentence.
    paused: str = ""
    is_halted: bool = False
    #: By node, when it was lately put to the budget.
    spent: dict[str, float] = field(default_factory=dict)
    #: The mode as of the last step, so that a change is noticed across a restart.
    mode: str = ""


@dataclass(slots=True)
class Counters:
    """The last number given out, of each kind."""

    job: int = 0
    event: int = 0
    port: int = 0
    incident: int = 0
    task: int = 0
    #: When the first event that noted this happened, which tells one store from another, and the
    #: latest.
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
    """A name that has called, been enrolled, or been revoked."""

    #: As ROLE/NAME.
    identity: str
    key_digest: str = ""
    #: Certificates issued until then are refused.
    revoked_at: float | None = None
    #: Of the certificates that it has called with, the latest issue and the latest end.
    issued_at: float | None = None
    expires_at: float | None = None
    #: The ids of the jobs that its revocation has dealt with.
    jobs: tuple[str, ...] = ()
    #: An operator revoked it while its node was live, so only an admin may give it out again.
    was_live: bool = False


Record = (
    Token
    | Holder
    | Node
    | Rack
    | Chassis
    | Tray
    | Job
    | Alert
    | Incident
    | Brakes
    | Counters
    | Site
)


def name_of(record: Record) -> str:
    """What tells it from others of its type."""
    match record:
        case Node():
            return record.name
        case Rack() | Job():
            return record.id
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


@dataclass(slots=True)
class Changes:
    """What steps have done. All of it must be stored before any of it is let out."""

    #: By type and key; None deletes.
    records: dict[tuple[type[Record], str], Record | None] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    #: Alerts that began or ended, in order.
    notices: list[Alert] = field(default_factory=list)
    #: The nodes whose assignment may have changed, most urgent first.
    reassigned: dict[str, None] = field(default_factory=dict)
    #: A job stands still until one of those has been told.
    is_urgent: bool = False
