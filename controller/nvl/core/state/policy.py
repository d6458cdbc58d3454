"""The settings and bounds that decisions depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nvl.core.state.checks import Check
from nvl.core.state.findings import Verdict
from nvl.core.state.outside import OutsideScheduler
from nvl.core.state.site import Response

MAX_UNFINISHED_JOBS = 10_000
MAX_REASON_LENGTH = 500
MAX_HOLDS = 16
#: Of one alert.
MAX_HURT_JOBS = 20
MAX_AVOIDED_NODES = 64
#: Of one job.
MAX_SUSPECTS = 32
#: Of a slice. Any beyond these give way to a waiting job.
USUAL_SPARES = 2
MAX_FINISHED_JOBS = 1000
#: Of the jobs that have run and left those, how many a controller still knows by their ids.
MAX_FORGOTTEN_JOBS = 10_000
#: Stopped ones included; and the replicas of one.
MAX_SERVICES, MAX_REPLICAS = 1000, 1000
#: Of an outside scheduler's jobs: those that have not finished, and of those that have, each of
#: the ones that failed or were harmed, and the rest.
MAX_OUTSIDE_JOBS = 50_000
MAX_FINISHED_OUTSIDE_JOBS = 2000
#: Of one check that a person asks for, and how many such runs stay on record.
MAX_CHECKED_NODES = 1024
MAX_FINISHED_CHECK_RUNS = 100
#: A straggler is named once it has been apart at this many looks in a row.
STRAGGLER_LOOKS = 6
#: An interactive job ends once its user has been gone for this long.
UNATTENDED_SECONDS = 30
MAX_EVENTS = 10_000
MAX_GENERATIONS = 32
MAX_FINDINGS = 32
#: Of one node, from the site's tools; and of one incident.
MAX_REPORTS = 16
MAX_NOTES = 50
MAX_LOG_CURSORS = 8
MAX_CLOSED_INCIDENTS = 1000


class Mode(StrEnum):
    #: Report and alert, but leave recovery to people.
    OBSERVE = "observe"
    ENFORCE = "enforce"


@dataclass(frozen=True)
class Quota:
    """None leaves a limit to the entry for everyone, or else to the default."""

    nodes: int | None = None
    priority: int | None = None


@dataclass(frozen=True)
class Policy:
    """docs/configuration.md explains the settings that a site can change."""

    mode: Mode = Mode.OBSERVE
    silence_seconds: float = 15
    replace_after_seconds: float = 60
    crash_settle_seconds: float = 2
    inquiry_seconds: float = 10
    probation_seconds: float = 600
    degraded_seconds: float = 86400
    keep_slices_seconds: float = 300
    stop_grace_seconds: float = 10
    master_port_first: int = 29500
    master_port_count: int = 1000
    fabric_settle_seconds: float = 2
    fabric_persist_seconds: float = 5
    rack_fault_share: float = 1 / 3
    budget_nodes: int = 40
    budget_share: float = 0.05
    budget_seconds: float = 600
    failure_limit: int = 3
    failure_window_seconds: float = 30 * 86400
    remediation_seconds: float = 1200
    burn_in_seconds: float = 1800
    repairs_at_once: int = 4
    #: How long a failed node must be silent before it is power-cycled. With None it never is.
    power_cycle_seconds: float | None = None
    #: Whether a silent member is switched off before it is replaced.
    switches_off: bool = False
    idle_gpu_seconds: float = 600
    yield_seconds: float = 3
    warning_signal: str = "SIGUSR1"
    warning_seconds: float = 30
    moves_at_once: int = 4
    moves_per_job_hour: int = 2
    search_steps: int = 1_000_000
    stall_seconds: float = 300
    stall_restarts: int = 0
    straggler_seconds: float = 300
    swap_stragglers: bool = False
    #: By name.
    checks: Mapping[str, Check] = field(default_factory=dict)
    checks_at_once: int = 8
    recovery_seconds: float = 300
    power_boost_watts: float = 0
    runbook_url: str = "docs/runbook.md"
    #: By a finding's code.
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    users: Mapping[str, Quota] = field(default_factory=dict)
    #: By chassis serial.
    rack_names: Mapping[str, str] = field(default_factory=dict)
    outside: OutsideScheduler | None = None
    #: By a facility signal's name.
    signals: Mapping[str, Response] = field(default_factory=dict)
    #: After a start, placement waits this long for agents, so that it sees whole racks.
    reconnect_seconds: float = 5
    #: An in-place survivor that crashes this soon after a swap is taken to have crashed because of
    #: the swap.
    aftershock_seconds: float = 60
    job_alert_seconds: float = 3600
    #: Findings this close together may have one cause.
    coincidence_seconds: float = 60

    @property
    def look_seconds(self) -> float:
        return self.straggler_seconds / STRAGGLER_LOOKS

    @property
    def has_groups(self) -> bool:
        """Whether nvlctl chooses nodes on an outside scheduler's racks too."""
        return bool(self.outside and self.outside.has_groups)
