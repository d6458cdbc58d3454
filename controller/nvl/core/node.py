"""What is known of a node and its rack.

The fields of `Node` and `Rack` are the stored format: add only fields that have defaults.
"""

import re
from dataclasses import dataclass, field
from enum import StrEnum


class Verdict(StrEnum):
    IGNORE = "ignore"
    APP_FAULT = "app_fault"
    DEGRADED = "degraded"
    FATAL = "fatal"


class Health(StrEnum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"
    FAILED = "failed"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    verdict: Verdict
    summary: str
    pci: str = ""
    evidence: str = ""
    action: str = ""

    def __str__(self) -> str:
        return f"{self.summary} on {self.pci}" if self.pci else self.summary


@dataclass(frozen=True, slots=True)
class Noted:
    """A finding, and when the controller learnt of it."""

    finding: Finding
    at: float


@dataclass(frozen=True, slots=True)
class Gpu:
    index: int
    uuid: str = ""
    name: str = ""
    pci: str = ""
    serial: str = ""
    link_count: int = 0


@dataclass(frozen=True, slots=True)
class Nic:
    name: str
    guid: str = ""
    link_layer: str = ""


@dataclass(frozen=True, slots=True)
class Hardware:
    domain: str = ""
    standalone: bool = False
    chassis_serial: str = ""
    tray: int | None = None
    slot: int | None = None
    driver_version: str = ""
    gpus: tuple[Gpu, ...] = ()
    nics: tuple[Nic, ...] = ()


@dataclass(frozen=True, slots=True)
class Hold:
    reason: str
    since: float


@dataclass(frozen=True, slots=True)
class Exit:
    """How a member's run ended."""

    job_id: str
    launch: int
    #: Negative for a signal; None when the node is to blame, and `last_lines` says what it did.
    status: int | None
    at: float
    last_lines: str = ""


@dataclass(slots=True)
class Failure:
    """Why a node is out of service, and how far along its way back it is."""

    cause: Noted
    boot_id: str
    #: Since when it has read clean after a reboot.
    clean_since: float | None = None


@dataclass(slots=True)
class Node:
    name: str
    rack_id: str | None = None
    hardware: Hardware = Hardware()
    address: str = ""
    agent_version: str = ""
    boot_id: str = ""
    not_ready: str = ""
    #: Findings that hold for as long as the agent reports them.
    conditions: tuple[Finding, ...] = ()
    #: Findings from this boot's kernel log.
    logged: list[Noted] = field(default_factory=list)
    #: By boot id, the last kernel log sequence taken, so that no line counts twice.
    log_cursors: dict[str, int] = field(default_factory=dict)
    failure: Failure | None = None
    silent: bool = False
    holds: dict[str, Hold] = field(default_factory=dict)
    exit: Exit | None = None

    @property
    def findings(self) -> list[Finding]:
        return [*self.conditions, *(noted.finding for noted in self.logged)]

    def first(self, verdict: Verdict) -> Finding | None:
        return next((finding for finding in self.findings if finding.verdict is verdict), None)

    @property
    def health(self) -> Health:
        if self.failure:
            return Health.FAILED
        if self.silent or self.not_ready or self.rack_id is None:
            return Health.UNKNOWN
        return Health.DEGRADED if self.first(Verdict.DEGRADED) else Health.HEALTHY

    @property
    def in_service(self) -> bool:
        return not self.holds and self.health in (Health.HEALTHY, Health.DEGRADED)


@dataclass(slots=True)
class Contact:
    """The running controller's link with a node's agent. Never stored."""

    #: On the serving clock.
    heard_at: float
    connected: bool = False
    #: The jobs that have live processes on the node.
    live_jobs: frozenset[str] = frozenset()
    answered_inquiry: int = 0
    #: Its member's run was launched while the agent was away, so it cannot have begun yet.
    missed_launch: bool = False


@dataclass(slots=True)
class Rack:
    id: str
    #: Unique. It differs from `label` only while another rack has that name.
    name: str
    label: str


def natural(name: str) -> str:
    """A sort key that puts node8 before node66."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)
