"""The stored records of nodes and racks, and each node's contact with its agent.

The fields of all but `Contact` are the stored format: add only fields that have defaults.
"""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from nvl.core.state.checks import CheckResult
from nvl.core.state.findings import Finding, HostFinding, Noted, Verdict
from nvl.core.state.hardware import Hardware
from nvl.core.state.outside import OutsideNode
from nvl.core.state.progress import Progress
from nvl.core.state.reasons import NodeReason
from nvl.core.state.replica import Serving
from nvl.core.state.suspects import Suspicion


class Health(StrEnum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"
    FAILED = "failed"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Hold:
    reason: str
    since: float
    #: When work that is still running is taken off.
    deadline: float | None = None
    #: Or sooner, once it has saved a checkpoint.
    at_checkpoint: bool = False
    #: An undrain has left it in place while it lifted another.
    is_passed_over: bool = False


@dataclass(frozen=True, slots=True)
class PlannedHold:
    """A drain that has yet to begin."""

    owner: str
    starts_at: float
    hold: Hold


def is_person(owner: str) -> bool:
    """Of a hold. A facility's or a scheduler's name has a colon, which no person's has."""
    return ":" not in owner


class Limit(StrEnum):
    """A bound on what one run may use."""

    MEMORY = "memory"
    PROCESSES = "processes"


@dataclass(frozen=True, slots=True)
class Exit:
    """How a member's run ended."""

    job_id: str
    launch: int
    #: Negative for a signal; None when the node is to blame, and `last_lines` says what it did.
    status: int | None
    at: float
    last_lines: str = ""
    #: Its command never began, and `last_lines` says why.
    not_started: bool = False
    #: Empty if its agent did not say.
    user: str = ""
    exceeded: Limit | None = None

    def is_of(self, job_id: str, launch: int, user: str) -> bool:
        """Once a job is forgotten, another user may submit one with its id."""
        return (self.job_id, self.launch) == (job_id, launch) and self.user in ("", user)


@dataclass(frozen=True, slots=True)
class PastRun:
    """A run that an agent has on record, and its place in its job."""

    job_id: str
    launch: int
    generation: int
    rank: int
    gpus: tuple[int, ...]
    master_addr: str
    master_port: int
    exit: Exit | None
    #: After either, its exit status says nothing of whether its work is done.
    was_warned: bool = False
    was_stopped: bool = False


@dataclass(frozen=True, slots=True)
class RunHistory:
    """The latest run of each job that an agent has on record."""

    #: By job id.
    runs: Mapping[str, PastRun]
    #: It has every job that has run on its node since then.
    complete_since: float = math.inf


class TaskKind(StrEnum):
    REMEDIATION = "remediation"
    BURN_IN = "burn-in"
    #: The node's BMC does this one, and its agent the others.
    POWER_CYCLE = "power-cycle"
    MAINTENANCE = "maintenance"


class Power(StrEnum):
    """What a BMC says of its node."""

    ON = "on"
    OFF = "off"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Task:
    """A command that is meant to bring a failed node back, or a rollout's action."""

    id: int
    kind: TaskKind
    deadline: float
    action: str = ""


@dataclass(slots=True)
class Failure:
    """Why a node is out of service, and how far along its way back it is."""

    cause: Noted
    boot_id: str
    #: Since when it has read clean after a reboot or reset.
    clean_since: float | None = None
    #: A fault of its rack did this: the node needs a reset, but is not to blame.
    is_shared: bool = False
    was_reset: bool = False
    #: The commands that have been run. Each is run only once for a failure.
    tried: list[TaskKind] = field(default_factory=list)


@dataclass(slots=True)
class Node:
    name: str
    rack_id: str | None = None
    hardware: Hardware = field(default_factory=Hardware)
    address: str = ""
    agent_version: str = ""
    boot_id: str = ""
    not_ready: str = ""
    #: Who says so, while `not_ready` is set: the agent, unless this names another cause.
    not_ready_code: NodeReason = NodeReason.NOT_READY
    #: Findings that hold for as long as the agent reports them.
    conditions: tuple[Finding, ...] = ()
    #: Findings that happened once, in this boot.
    logged: list[Noted] = field(default_factory=list)
    #: By boot id, the last kernel log sequence taken, so that no line counts twice.
    log_cursors: dict[str, int] = field(default_factory=dict)
    failure: Failure | None = None
    silent: bool = False
    #: By owner. An owner's further holds are under "OWNER#NUMBER".
    holds: dict[str, Hold] = field(default_factory=dict)
    exit: Exit | None = None
    #: Its tray's identity, as of the last whole reading.
    serial: str = ""
    #: By "CODE PCI", how many kernel log lines this boot has had.
    line_counts: dict[str, int] = field(default_factory=dict)
    #: Since when it has had an NVLink fault that is not yet blamed on either it or its rack.
    suspect_since: float | None = None
    #: Its rack's NVLink fabric is out of service.
    is_fenced: bool = False
    #: It is silent, and has already been counted against the automation budget for that.
    is_counted_lost: bool = False
    #: How often a person has cleared it.
    cleared: int = 0
    #: The job and launch that it was running when it was last cleared of a fatal fault.
    cleared_under: tuple[str, int] | None = None
    task: Task | None = None
    #: Read it as `is_outside`. It follows from the policy, whatever is stored.
    is_slurms: bool = False
    #: What is wrong with its own scale-out ports, by the key of the alert that says so.
    port_findings: dict[str, Finding] = field(default_factory=dict)
    #: While it is silent, the jobs that it was running when it was last heard.
    silent_with: list[str] = field(default_factory=list)
    #: Who has said that it is off, and why. That holds until it is heard again.
    marked_down: str = ""
    marked_down_at: float = 0
    #: That was its BMC, and not a person.
    is_off: bool = False
    #: It has been cleared, and takes no work until its burn-in has passed.
    owes_burn_in: bool = False
    #: By id, when each of the latest jobs in a row failed here first.
    failed_jobs: dict[str, float] = field(default_factory=dict)
    #: Why it is given work only when no other node will do.
    chosen_last: str = ""
    suspicion: Suspicion | None = None
    #: By the check's name.
    checks: dict[str, CheckResult] = field(default_factory=dict)
    #: The checks that it is to have when it is next idle, and whether it takes no work until then.
    owed_checks: list[str] = field(default_factory=list)
    awaits_checks: bool = False
    #: By the part that the agent names, or for a tool's report, by "report/CODE".
    host_findings: dict[str, HostFinding] = field(default_factory=dict)
    planned_holds: list[PlannedHold] = field(default_factory=list)

    @property
    def is_outside(self) -> bool:
        """Its rack belongs to an outside scheduler."""
        return self.is_slurms

    @property
    def owned_holds(self) -> list[tuple[str, Hold]]:
        return [(owner_of(key), hold) for key, hold in self.holds.items()]

    def put_hold(self, owner: str, hold: Hold) -> None:
        """It replaces the owner's hold of the same reason, and stacks on any other."""
        same = (k for k, h in self.holds.items() if (owner_of(k), h.reason) == (owner, hold.reason))
        keys = (owner, *(f"{owner}#{number}" for number in range(2, len(self.holds) + 2)))
        self.holds[next(same, None) or next(key for key in keys if key not in self.holds)] = hold

    @property
    def position(self) -> tuple[int, str]:
        """Sorts a rack's nodes by tray."""
        return self.hardware.tray or 0, natural(self.name)

    @property
    def is_down_by_hand(self) -> bool:
        """A person has marked it down, and so needs no alert, and has asked for what follows."""
        return bool(self.marked_down) and not self.is_off

    @property
    def lasting_findings(self) -> tuple[Finding, ...]:
        """Those that hold until whoever reported them says otherwise."""
        if not self.host_findings:
            return self.conditions
        return (*self.conditions, *(each.counts_as for each in self.host_findings.values()))

    @property
    def findings(self) -> list[Finding]:
        logged = (noted.finding for noted in self.logged)
        return [*self.lasting_findings, *logged, *self.port_findings.values()]

    @property
    def fatal_findings(self) -> list[Finding]:
        """All but its ports'. Log lines come first."""
        found = [*(noted.finding for noted in self.logged), *self.lasting_findings]
        return [finding for finding in found if finding.verdict is Verdict.FATAL]

    def first(self, verdict: Verdict) -> Finding | None:
        if not (self.conditions or self.logged or self.port_findings or self.host_findings):
            return None
        return next((finding for finding in self.findings if finding.verdict is verdict), None)

    @property
    def draining_findings(self) -> Iterator[Finding]:
        """What keeps new work off it, although running work may stay."""
        return (f for f in self.findings if f.drains and f.verdict is Verdict.DEGRADED)

    @property
    def draining_for(self) -> Finding | None:
        if not (self.conditions or self.logged or self.host_findings):
            return None
        return next(self.draining_findings, None)

    @property
    def awaits_reset(self) -> bool:
        """It has failed, and has had neither a reboot nor a reset since."""
        failure = self.failure
        return failure is not None and failure.boot_id == self.boot_id and not failure.was_reset

    @property
    def health(self) -> Health:
        if self.failure:
            return Health.FAILED
        if self.silent or self.not_ready or self.rack_id is None or self.first(Verdict.FATAL):
            return Health.UNKNOWN
        return Health.DEGRADED if self.first(Verdict.DEGRADED) else Health.HEALTHY

    @property
    def is_unproven(self) -> bool:
        return self.owes_burn_in or self.awaits_checks

    @property
    def is_fit(self) -> bool:
        """For new work, whichever scheduler has it."""
        return not self.holds and self.is_sound

    @property
    def is_sound(self) -> bool:
        """Nothing but a hold could keep new work off it."""
        if self.is_fenced or self.is_unproven:
            return False
        health = self.health
        return health is Health.HEALTHY or (health is Health.DEGRADED and not self.draining_for)

    @property
    def is_first_choice(self) -> bool:
        return self.health is Health.HEALTHY and not self.chosen_last


def owner_of(hold_key: str) -> str:
    return hold_key.partition("#")[0]


@dataclass(slots=True)
class Contact:
    """The running controller's link with a node's agent. Never stored."""

    #: On the serving clock.
    heard_at: float
    connected: bool = False
    #: The jobs that have live processes on the node, or had when it was last heard.
    live_jobs: frozenset[str] = frozenset()
    #: The latest inquiry that its agent has been sent, and the latest that it has answered.
    inquiry: int = 0
    answered_inquiry: int = 0
    #: Its `suspect_since` when its rack was asked about that fault, and that inquiry.
    rack_inquiry: tuple[float, int] | None = None
    #: Its run has been killed for exceeding a limit, but has not yet ended.
    is_over_limit: bool = False
    #: Its member's run was launched while the agent was away, so it cannot have begun yet.
    missed_launch: bool = False
    #: The commands that its agent's config has.
    tasks: frozenset[TaskKind] = frozenset()
    #: Some process, a job's or not, is using its GPUs.
    gpus_in_use: bool = False
    #: Whether the host's IMEX daemon runs, if its agent can tell.
    imex_running: bool | None = None
    #: The job and generation whose port is in use here, and a port that is free.
    port_taken: tuple[str, int, int] | None = None
    #: When it last changed its NVLink domain, and was last heard again after being silent, on the
    #: serving clock.
    relocated_at: float = -math.inf
    returned_at: float = -math.inf
    #: By job, the latest generation of the runs in its last report.
    generations: dict[str, int] = field(default_factory=dict)
    #: None unless its agent has been asked for it, because the store's records are out of date.
    run_history: RunHistory | None = None
    #: Its run's latest progress, and when that came, on the serving clock.
    progress: Progress | None = None
    progress_at: float = 0
    #: As of the last look, if an outside scheduler knows the node.
    outside: OutsideNode | None = None
    #: For each host of `nvlctl run` that is there, its job's id and its user's.
    hosts: frozenset[tuple[str, int]] = frozenset()
    #: On the serving clock: when its agent first and last connected, and by unfinished job, when
    #: that job's host last came or went.
    first_connected_at: float = math.inf
    connected_at: float = 0
    host_changes: dict[str, float] = field(default_factory=dict)
    #: Its agent has told the outside scheduler's prolog or epilog that it is unfit.
    has_failed_hook: bool = False
    #: Its agent can run checks; one has processes there; and how the latest ended.
    can_check: bool = False
    is_checking: bool = False
    check_exit: Exit | None = None
    #: What its BMC has said since its agent was last heard.
    power: Power = Power.UNKNOWN
    #: Why its runs get no limits on their memory and processes.
    uncontained: str = ""
    serving: Serving | None = None
    #: The maintenance actions that its agent's config has, and whether each ends with a reboot.
    actions: Mapping[str, bool] = field(default_factory=dict)


@dataclass(slots=True)
class RackFault:
    """Why a rack's NVLink fabric is out of service."""

    #: The links, and so the switch chips, that are to blame. Empty if the whole NVLink fabric is.
    links: tuple[int, ...]
    #: The nodes that have shown it.
    witnesses: list[str]
    evidence: str
    clean_since: float | None = None
    since: float = 0


@dataclass(slots=True)
class Rack:
    """One NVLink domain. A chassis that is partitioned has several, all of one name."""

    id: str
    #: It differs from `label` only while another chassis has that name.
    name: str
    label: str
    fault: RackFault | None = None
    #: By switch tray, what it last said was wrong with it.
    switch_findings: dict[str, tuple[Finding, ...]] = field(default_factory=dict)
    #: The name under which its alerts are firing.
    alerted_as: str = ""
    #: The keys of the scale-out alerts on parts that its nodes share.
    scale_out_alerts: list[str] = field(default_factory=list)
    #: Its serial number, if its nodes can read one.
    chassis: str = ""
    #: The latest addresses that its nodes have given up, or taken away with them.
    past_addresses: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Chassis:
    """A name that a person gave a rack. It outlasts the rack's NVLink domain."""

    serial: str
    name: str


@dataclass(slots=True)
class Tray:
    """A compute tray's recent failures and unplanned reboots, under whichever host names."""

    serial: str
    failed_at: list[float] = field(default_factory=list)
    #: The failure that reached the limit. The tray stays out of service until a person clears it.
    barred_for: Finding | None = None
    rebooted_at: list[float] = field(default_factory=list)


@functools.lru_cache(maxsize=2**17)
def natural(name: str) -> str:
    """A sort key that puts node8 before node66."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)
