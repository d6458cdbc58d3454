"""The stored records of alerts and incidents.

Their fields are the stored format: add only fields that have defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nvl.core.state.events import Event
from nvl.core.state.findings import Verdict
from nvl.core.state.hardware import Gpu, GpuSample
from nvl.core.state.job import Job
from nvl.core.state.outside_job import OutsideJob

#: The cause of an incident in which a rack's NVLink fabric took it out of service.
FABRIC_DOWN = "nvlink_fabric"


class AlertName(StrEnum):
    NODE_FAILED = "NodeFailed"
    NODE_SILENT = "NodeSilent"
    NODE_DRAINING = "NodeDraining"
    SHARED_HOST_FAULT = "SharedHostFault"
    RACK_FABRIC_FAULT = "RackFabricFault"
    NVLINK_DEGRADING = "NVLinkDegrading"
    AUTOMATION_HALTED = "AutomationHalted"
    SPARES_EXHAUSTED = "SparesExhausted"
    JOB_FAILED = "JobFailed"
    JOB_STALLED = "JobStalled"
    JOB_SLOWED = "JobSlowed"
    SERVICE_UNREADY = "ServiceUnready"
    ROLLOUT_STOPPED = "RolloutStopped"
    CHECK_BROKEN = "CheckBroken"
    PACKET_LOSS = "ScaleOutPacketLoss"
    CONGESTION = "ScaleOutCongestion"
    CERTIFICATE_EXPIRING = "CertificateExpiring"
    FACILITY = "FacilityAlarm"
    BMCS_UNREADABLE = "BmcsUnreadable"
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

    def is_job(self, job: Job | OutsideJob) -> bool:
        return self.id == job.id if self.id else self.name == job.name


@dataclass(frozen=True, slots=True)
class Detection:
    """What the scale-out detector found. A new controller's detector carries on from it."""

    #: By name, the most serious first.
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


@dataclass(frozen=True, slots=True)
class Note:
    at: float
    author: str
    text: str


@dataclass(slots=True)
class Incident:
    """The history of one alert about hardware. It outlasts the alert."""

    number: int
    alert: Alert
    parts: list[Part]
    timeline: list[Event] = field(default_factory=list)
    #: How many entries the timeline has left out, as repeats or for its bound.
    left_out: int = 0
    #: The nodes that share the blamed part.
    sharers: list[str] = field(default_factory=list)
    #: Of a host's fault, the most nodes that have had it at once.
    most_sharers: int = 0
    ticket: str = ""
    notes: list[Note] = field(default_factory=list)
    #: Of the node that it blames, from before it began. None until that node has been asked.
    history: tuple[GpuSample, ...] | None = None
    #: A code, such as that of the finding behind it. Empty if the alert's name says it all.
    cause: str = ""

    @property
    def opened_at(self) -> float:
        return self.alert.warned_at or self.alert.starts_at

    @property
    def nodes(self) -> list[str]:
        return self.sharers or [part.node for part in self.parts]
