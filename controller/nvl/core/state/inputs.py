"""Every input to the core, and the exceptions with which it refuses one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nvl.core.state.alert import AlertName, Detection, Severity
from nvl.core.state.checks import Check
from nvl.core.state.events import EventKind
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.group import GroupFacts
from nvl.core.state.hardware import GpuSample, Hardware
from nvl.core.state.node import Exit, Power, RunHistory, TaskKind
from nvl.core.state.outside import OutsideNode
from nvl.core.state.outside_job import JobFacts
from nvl.core.state.policy import Policy
from nvl.core.state.progress import Progress
from nvl.core.state.replica import Serving
from nvl.core.state.rollout import ResumeRollout, StartRollout, StopRollout
from nvl.core.state.service import ScaleService, StopService, SubmitService, UpdateService
from nvl.core.state.suspects import Diagnosis
from nvl.options.spec import JobSpec


class Refused(Exception):
    """The cluster's state forbids the input. Nothing has changed."""


class NotFound(Refused):
    pass


class Invalid(Refused):
    pass


@dataclass(frozen=True, slots=True)
class Instant:
    unix: float
    #: Seconds for which this controller has been serving. How long a node has been silent is
    #: measured on this clock.
    serving: float


@dataclass(frozen=True, slots=True)
class Logged:
    #: A boot id, followed by "/SOURCE" for findings that are not the kernel log's.
    stream: str
    sequence: int
    finding: Finding

    @property
    def boot_id(self) -> str:
        return self.stream.partition("/")[0]


@dataclass(frozen=True, slots=True)
class TaskEnd:
    id: int
    #: Empty if the command succeeded.
    problem: str = ""
    last_lines: str = ""


@dataclass(frozen=True, slots=True)
class Run:
    """A live run, or a node's last. An agent that does not know a figure gives 0."""

    job_id: str
    launch: int
    generation: int = 0
    job_name: str = ""
    user: str = ""
    job_number: int = 0
    nodes: int = 0
    was_stopped: bool = False
    was_warned: bool = False


@dataclass(frozen=True, slots=True)
class HostFault:
    finding: Finding
    #: As in `HostFinding`.
    settle_seconds: float


@dataclass(frozen=True, slots=True)
class Report:
    """An agent's full report of its node's state."""

    node: str
    boot_id: str
    hardware: Hardware
    address: str = ""
    agent_version: str = ""
    not_ready: str = ""
    conditions: tuple[Finding, ...] = ()
    logged: tuple[Logged, ...] = ()
    live_jobs: frozenset[str] = frozenset()
    exits: tuple[Exit, ...] = ()
    answered_inquiry: int = 0
    is_over_limit: bool = False
    line_counts: Mapping[str, int] = field(default_factory=dict)
    #: The last `Node.cleared` that it has acted on. None from an agent that cannot.
    cleared: int | None = None
    tasks: frozenset[TaskKind] = frozenset()
    task_end: TaskEnd | None = None
    gpus_in_use: bool = False
    run_history: RunHistory | None = None
    runs: tuple[Run, ...] = ()
    imex_running: bool | None = None
    #: As in `Contact`.
    port_taken: tuple[str, int, int] | None = None
    hosts: frozenset[tuple[str, int]] = frozenset()
    has_failed_hook: bool = False
    #: The group and generation of the last file that it wrote for a pod, before it connected.
    pod_generation: tuple[str, int] | None = None
    can_check: bool = False
    is_checking: bool = False
    check_exit: Exit | None = None
    #: By part. None for one that the agent has yet to check.
    host_faults: Mapping[str, HostFault | None] = field(default_factory=dict)
    uncontained: str = ""
    serving: Serving | None = None
    actions: Mapping[str, bool] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PowerReading:
    """The BMC's answer about a node that is not heard."""

    node: str
    power: Power
    #: On the serving clock.
    asked_at: float


@dataclass(frozen=True, slots=True)
class PowerOrderFailed:
    node: str
    cause: str


@dataclass(frozen=True, slots=True)
class HistoryRead:
    incident: int
    samples: tuple[GpuSample, ...]


@dataclass(frozen=True, slots=True)
class SwitchReport:
    rack_id: str
    #: By switch tray, for those that have any.
    findings: Mapping[str, tuple[Finding, ...]]


@dataclass(frozen=True, slots=True)
class Heartbeat:
    node: str


@dataclass(frozen=True, slots=True)
class Disconnected:
    node: str


@dataclass(frozen=True, slots=True)
class Submit:
    job_id: str
    spec: JobSpec
    is_by_operator: bool = True


@dataclass(frozen=True, slots=True)
class Cancel:
    job_id: str
    actor: str


@dataclass(frozen=True, slots=True)
class Update:
    """None leaves a setting as it is."""

    job_id: str
    actor: str
    restartable: bool | None = None
    priority: int | None = None
    #: 0 lifts the limit.
    time_limit_seconds: float | None = None
    is_by_operator: bool = True


@dataclass(frozen=True, slots=True)
class Release:
    job_id: str
    actor: str


@dataclass(frozen=True, slots=True)
class Attended:
    """An interactive job's user has a shell in it, or is waiting for one."""

    job_id: str


@dataclass(frozen=True, slots=True)
class PromptEnded:
    """The shell that an interactive job was submitted for has exited."""

    job_id: str
    status: int


@dataclass(frozen=True, slots=True)
class ShellOpened:
    job_id: str
    node: str
    #: The end of a sentence that starts with the user's name.
    what: str


@dataclass(frozen=True, slots=True)
class Checkpointed:
    job_id: str
    at: float


@dataclass(frozen=True, slots=True)
class Drain:
    nodes: tuple[str, ...]
    reason: str
    actor: str
    evict: bool = False
    #: From now, until running work is taken off.
    deadline_seconds: float | None = None
    #: Racks, by name, all of whose nodes are meant too.
    racks: tuple[str, ...] = ()
    at_checkpoint: bool = False
    #: Off for a dry run, which should show where evicted work ends up.
    warns: bool = True
    #: When it is to begin, if not now. A deadline then counts from that time.
    starts_at: float | None = None


@dataclass(frozen=True, slots=True)
class Undrain:
    nodes: tuple[str, ...]
    owner: str
    actor: str
    racks: tuple[str, ...] = ()
    #: With neither, the one reason that the nodes share is meant.
    reason: str = ""
    is_all: bool = False


@dataclass(frozen=True, slots=True)
class MarkDown:
    nodes: tuple[str, ...]
    reason: str
    actor: str
    racks: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ReportFinding:
    nodes: tuple[str, ...]
    code: str
    actor: str
    #: None withdraws the report.
    verdict: Verdict | None = None
    evidence: str = ""
    drains: bool = False

    @property
    def plain_code(self) -> str:
        return self.code.strip().lower().replace("-", "_")


@dataclass(frozen=True, slots=True)
class NoteIncident:
    name: str
    actor: str
    text: str = ""
    ticket: str | None = None


@dataclass(frozen=True, slots=True)
class ClearNodes:
    nodes: tuple[str, ...]
    actor: str
    reason: str = ""
    skips_burn_in: bool = False


@dataclass(frozen=True, slots=True)
class RemoveNodes:
    nodes: tuple[str, ...]
    actor: str


@dataclass(frozen=True, slots=True)
class RenameRack:
    rack: str
    name: str
    actor: str


@dataclass(frozen=True, slots=True)
class RemoveRack:
    rack: str
    actor: str


@dataclass(frozen=True, slots=True)
class CreateToken:
    digest: str
    nodes: tuple[str, ...]
    seconds: float
    actor: str
    is_by_admin: bool = True


@dataclass(frozen=True, slots=True)
class Enrol:
    node: str
    token_digest: str
    key_digest: str
    peer: str
    #: In place of a token, an outside scheduler has said that the caller is this node's agent.
    vouched_by: str = ""


@dataclass(frozen=True, slots=True)
class Revoke:
    role: str
    names: tuple[str, ...]
    actor: str
    is_by_admin: bool = True


@dataclass(frozen=True, slots=True)
class RecallRevocations:
    """Revocations from the copy outside the store, in case the store has lost them."""

    #: By ROLE/NAME.
    revoked_at: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class CallersSeen:
    #: By ROLE/NAME, when its certificate was issued, and when it expires.
    lives: Mapping[str, tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Once:
    """A command that is not carried out again when its call is repeated."""

    receipt: str
    command: "Input"


@dataclass(frozen=True, slots=True)
class NewPolicy:
    policy: Policy


@dataclass(frozen=True, slots=True)
class Pause:
    reason: str
    actor: str


@dataclass(frozen=True, slots=True)
class Resume:
    actor: str


@dataclass(frozen=True, slots=True)
class RaiseAlert:
    """From a detector outside the core."""

    name: AlertName
    subject: dict[str, str]
    severity: Severity
    annotations: dict[str, str]


@dataclass(frozen=True, slots=True)
class ResolveAlert:
    name: AlertName
    subject: dict[str, str]


@dataclass(frozen=True, slots=True)
class ScaleOutFault:
    """A part that the scale-out detector blames."""

    name: AlertName
    subject: dict[str, str]
    severity: Severity
    #: At least `summary`, `evidence` and `action`.
    annotations: dict[str, str]
    #: The nodes that it hurts.
    nodes: tuple[str, ...]
    detection: Detection


@dataclass(frozen=True, slots=True)
class ScaleOutFaultEnded:
    name: AlertName
    subject: dict[str, str]
    #: A part that nodes share is blamed in its place.
    has_widened: bool = False


@dataclass(frozen=True, slots=True)
class CablingImported:
    source: str
    leaves: int
    cables: int
    actor: str


@dataclass(frozen=True, slots=True)
class AddSilence:
    matchers: Mapping[str, tuple[str, ...]]
    seconds: float
    reason: str
    actor: str
    starts_at: float | None = None


@dataclass(frozen=True, slots=True)
class EndSilence:
    number: int
    actor: str


@dataclass(frozen=True, slots=True)
class FacilitySignal:
    signal: str
    rack: str
    is_on: bool
    evidence: str = ""
    #: The node whose own sensors say so, if it is not about the whole rack.
    source: str = ""


@dataclass(frozen=True, slots=True)
class OutsideReport:
    #: None for a node that the outside scheduler does not know.
    nodes: Mapping[str, OutsideNode | None]


@dataclass(frozen=True, slots=True)
class OutsideChange:
    """What a bridge has done in its outside scheduler, for the event log."""

    kind: EventKind
    nodes: tuple[str, ...]
    message: str
    #: Of the outside job or the group that it concerns.
    outside_id: str = ""


@dataclass(frozen=True, slots=True)
class OutsideJobs:
    #: By id. None for a job that the outside scheduler no longer knows.
    facts: Mapping[str, JobFacts | None]


@dataclass(frozen=True, slots=True)
class StartRun:
    """`nvlctl run`, inside one of an outside scheduler's jobs."""

    outside_id: str
    #: Random, so that a repeated call starts nothing more. It is normally the new job's id.
    token: str
    spec: JobSpec


@dataclass(frozen=True, slots=True)
class StopRun:
    job_id: str


@dataclass(frozen=True, slots=True)
class GroupReport:
    job_id: str
    facts: GroupFacts


@dataclass(frozen=True, slots=True)
class EvictionAnswer:
    job_id: str
    #: Empty if the scheduler allows it.
    refusal: str


@dataclass(frozen=True, slots=True)
class StacksGathered:
    job_id: str
    #: As in the `Gathering` that it answers.
    asked_at: float
    diagnosis: Diagnosis


@dataclass(frozen=True, slots=True)
class StartCheck:
    #: 32 random hexadecimal digits, so that a repeated call starts nothing more.
    run_id: str
    check: Check
    nodes: tuple[str, ...]
    actor: str
    is_by_operator: bool = True


@dataclass(frozen=True, slots=True)
class StopCheck:
    run_id: str
    actor: str


Input = (
    Report
    | Heartbeat
    | Progress
    | Disconnected
    | SwitchReport
    | PowerReading
    | PowerOrderFailed
    | HistoryRead
    | ScaleOutFault
    | ScaleOutFaultEnded
    | CablingImported
    | Submit
    | Cancel
    | Update
    | Release
    | Attended
    | PromptEnded
    | ShellOpened
    | Checkpointed
    | Drain
    | Undrain
    | MarkDown
    | ReportFinding
    | NoteIncident
    | ClearNodes
    | RemoveNodes
    | RenameRack
    | RemoveRack
    | CreateToken
    | Enrol
    | Revoke
    | RecallRevocations
    | CallersSeen
    | Once
    | NewPolicy
    | Pause
    | Resume
    | RaiseAlert
    | ResolveAlert
    | AddSilence
    | EndSilence
    | FacilitySignal
    | OutsideReport
    | OutsideChange
    | OutsideJobs
    | StartRun
    | StopRun
    | GroupReport
    | EvictionAnswer
    | StacksGathered
    | StartCheck
    | StopCheck
    | SubmitService
    | ScaleService
    | UpdateService
    | StopService
    | StartRollout
    | StopRollout
    | ResumeRollout
)
