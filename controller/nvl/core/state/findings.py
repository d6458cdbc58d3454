"""Findings: what is wrong with a node, and how much that counts.

Their fields are the stored format: add only fields that have defaults.
"""

from dataclasses import dataclass
from enum import IntEnum, StrEnum


class Verdict(StrEnum):
    IGNORE = "ignore"
    APP_FAULT = "app_fault"
    DEGRADED = "degraded"
    FATAL = "fatal"


class Scope(StrEnum):
    """Where the cause of a finding can lie."""

    LOCAL = "local"
    #: In this node, or in the NVLink fabric that its rack shares.
    FABRIC = "fabric"
    #: The GPU asks to be reset or rebooted. Whatever came before says why.
    RECOVERY = "recovery"


class Remedy(StrEnum):
    #: No command would help.
    NONE = ""
    RESET = "reset"
    REBOOT = "reboot"


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    verdict: Verdict
    summary: str
    pci: str = ""
    evidence: str = ""
    action: str = ""
    scope: Scope = Scope.LOCAL
    #: The NVLinks concerned.
    links: tuple[int, ...] = ()
    remedy: Remedy = Remedy.NONE
    #: Its node takes no new work, and what runs there stays.
    drains: bool = False
    #: It is fatal, and counts as degraded only until its node is empty.
    is_deferred: bool = False

    def __str__(self) -> str:
        return f"{self.summary} on {self.pci}" if self.pci else self.summary

    @property
    def key(self) -> tuple[str, str, Verdict, tuple[int, ...]]:
        """Findings with one key say the same thing again."""
        return self.code, self.pci, self.verdict, self.links


@dataclass(frozen=True, slots=True)
class Noted:
    """A finding, and when the controller learnt of it."""

    finding: Finding
    at: float


class Spread(IntEnum):
    """How many nodes have a fault of the same part."""

    OWN = 0
    #: Enough of one rack that they are not to blame.
    RACK = 1
    #: So many that keeping work off them would stop the cluster.
    FLEET = 2


@dataclass(slots=True)
class HostFinding:
    """A fault of a disk or a mount, a failure of the site's check, or a tool's report."""

    finding: Finding
    #: It is milder while the fault may be, or is, one that nodes share.
    counts_as: Finding
    since: float
    #: How long others may take to show the same fault. 0 if it is this node's own in any case.
    settle_seconds: float = 0
    is_settled: bool = True
    spread: Spread = Spread.OWN
    #: Who made the report, if it is one.
    reporter: str = ""

    @property
    def is_own(self) -> bool:
        return self.is_settled and self.spread is Spread.OWN
