"""Alerts, events and counters, and the changes that a step hands to the store.

The fields of each record are the stored format: add only fields that have defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nvl.core.job import Job
from nvl.core.node import Node, Rack

#: The actor of whatever automation does.
CONTROLLER = "controller"


class AlertName(StrEnum):
    NODE_FAILED = "NodeFailed"
    NODE_SILENT = "NodeSilent"
    JOB_FAILED = "JobFailed"
    JOB_STALLED = "JobStalled"
    PACKET_LOSS = "ScaleOutPacketLoss"
    CONGESTION = "ScaleOutCongestion"


class Severity(StrEnum):
    #: Automation has coped, or can.
    WARNING = "warning"
    #: A person must act now.
    CRITICAL = "critical"


@dataclass(frozen=True, slots=True)
class Alert:
    name: AlertName
    #: The labels that name the blamed part.
    subject: dict[str, str]
    severity: Severity
    annotations: dict[str, str]
    starts_at: float
    ends_at: float | None = None
    #: When it began as a warning, if it has since become critical.
    warned_at: float | None = None

    @property
    def key(self) -> str:
        return alert_key(self.name, self.subject)

    @property
    def labels(self) -> dict[str, str]:
        return {"alertname": self.name.value, "severity": self.severity.value, **self.subject}


def alert_key(name: AlertName, subject: Mapping[str, str]) -> str:
    return ",".join([name, *(f"{label}={value}" for label, value in sorted(subject.items()))])


@dataclass(frozen=True, slots=True)
class Event:
    sequence: int
    at: float
    actor: str
    kind: str
    message: str
    evidence: str = ""
    job: str | None = None
    nodes: tuple[str, ...] = ()


@dataclass(slots=True)
class Counters:
    """The last number given out, of each kind."""

    job: int = 0
    event: int = 0
    port: int = 0


Record = Node | Rack | Job | Alert | Counters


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
