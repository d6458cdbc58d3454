"""The event log's entries: who changed what, on what evidence, and when.

The fields of `Event` and the kinds are the stored format: add to them, and remove nothing.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

#: The actor of whatever automation does.
CONTROLLER = "controller"


class EventKind(StrEnum):
    # Nodes
    NODE_JOINED = auto()
    NODE_ENROLLED = auto()
    NODE_HEARD = auto()
    NODE_SILENT = auto()
    NODE_DOWN = auto()
    POWER_OFF_ORDERED = auto()
    POWER_OFF_FAILED = auto()
    NODE_REBOOTED = auto()
    NODE_RELOCATED = auto()
    NODE_REMOVED = auto()
    TRAY_REPLACED = auto()

    # Their health
    FAULT_REPORTED = auto()
    REPORT_MADE = auto()
    REPORT_CLEARED = auto()
    APPLICATION_FAULT = auto()
    NODE_DEGRADED = auto()
    NODE_SUSPECTED = auto()
    NODE_FAILED = auto()
    NODE_ABSOLVED = auto()
    NODE_CHOSEN_LAST = auto()
    NODE_TRUSTED = auto()
    GPU_RESET = auto()
    REPAIR_STARTED = auto()
    REPAIR_ENDED = auto()
    NODE_CLEARED = auto()
    NODE_RETURNED = auto()

    # Checks
    CHECK_STARTED = auto()
    CHECK_ENDED = auto()

    # Drains
    NODE_DRAINED = auto()
    NODE_UNDRAINED = auto()

    DRAIN_PLANNED = auto()
    ROLLOUT_STARTED = auto()
    ROLLOUT_ADVANCED = auto()
    ROLLOUT_STOPPED = auto()
    ROLLOUT_FINISHED = auto()
    # Racks
    SWITCH_FAULT = auto()
    RACK_FAILED = auto()
    RACK_RETURNED = auto()
    RACK_RENAMED = auto()
    RACK_REMOVED = auto()
    FACILITY_ALARM = auto()
    FACILITY_CLEARED = auto()
    RACK_HELD = auto()
    RACK_EVACUATED = auto()
    CABLING_IMPORTED = auto()

    # Jobs
    JOB_SUBMITTED = auto()
    JOB_UPDATED = auto()
    JOB_HELD = auto()
    JOB_RELEASED = auto()
    JOB_STARTED = auto()
    JOB_SUCCEEDED = auto()
    JOB_FAILED = auto()
    JOB_CANCELLED = auto()
    SHELL_OPENED = auto()

    # Services
    SERVICE_SUBMITTED = auto()
    SERVICE_SCALED = auto()
    SERVICE_STOPPED = auto()
    UPDATE_STARTED = auto()
    UPDATE_STOPPED = auto()
    UPDATE_FINISHED = auto()
    REPLICA_READY = auto()
    REPLICA_UNREADY = auto()
    REPLICA_LEAVING = auto()
    # Recovery
    MEMBER_SWAPPED = auto()
    SLICE_MOVED = auto()
    MEMBER_REDUCED = auto()
    MEMBER_RESTORED = auto()
    JOB_RESTARTED = auto()
    JOB_REQUEUED = auto()
    SLICES_RELEASED = auto()
    RECOVERY_WITHHELD = auto()
    JOB_STALLED = auto()
    JOB_UNSTALLED = auto()
    JOB_SLOWED = auto()
    JOB_HURT = auto()
    CHECKPOINT_REQUESTED = auto()
    JOB_WARNED = auto()
    WARNING_WITHDRAWN = auto()

    # Making room
    PLAN_MADE = auto()
    PLAN_DROPPED = auto()
    JOB_MOVED = auto()
    JOB_PREEMPTED = auto()
    SPARE_ADDED = auto()
    SPARE_TAKEN = auto()

    # Alerts and automation
    ALERT_FIRED = auto()
    ALERT_RESOLVED = auto()
    INCIDENT_NOTED = auto()
    SILENCE_ADDED = auto()
    SILENCE_ENDED = auto()
    AUTOMATION_PAUSED = auto()
    AUTOMATION_HALTED = auto()
    AUTOMATION_RESUMED = auto()
    MODE_CHANGED = auto()

    # The store and certificates
    STORE_RESTORED = auto()
    STORE_OUTDATED = auto()
    JOB_FOUND = auto()
    TOKEN_MADE = auto()
    CERTIFICATE_REVOKED = auto()

    # What a bridge has done in its outside scheduler. The core stores these, and never reads them.
    SLURM_DRAINED = auto()
    SLURM_RESUMED = auto()
    SLURM_REQUEUED = auto()
    SLURM_RESERVED = auto()
    SLURM_UNRESERVED = auto()
    KUBERNETES_TAINTED = auto()
    KUBERNETES_UNTAINTED = auto()
    KUBERNETES_DELETED = auto()
    KUBERNETES_EVICTED = auto()


@dataclass(frozen=True, slots=True)
class Event:
    sequence: int
    at: float
    actor: str
    kind: EventKind
    #: For people. No program reads it.
    message: str
    evidence: str = ""
    #: Its name, which a later job may take.
    job: str | None = None
    nodes: tuple[str, ...] = ()
    job_id: str | None = None
