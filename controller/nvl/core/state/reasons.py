"""The codes that stand beside each sentence about a job or a node. Programs read only these.

reasons.proto says what each means. They are the stored format: add to them, and remove nothing.
"""

from enum import StrEnum, auto


class JobReason(StrEnum):
    UNSPECIFIED = auto()

    # Why it waits
    QUOTA = auto()
    TOO_LARGE = auto()
    NODES_OUT_OF_SERVICE = auto()
    CLUSTER_FULL = auto()
    FRAGMENTED = auto()
    NODES_DUE = auto()
    MAKING_ROOM = auto()
    UNREACHABLE = auto()
    UNCONFIRMED = auto()
    UNRECORDED = auto()
    MAY_HAVE_RUN = auto()
    NAME_TAKEN = auto()
    USER_REVOKED = auto()
    RELEASED = auto()
    AWAITING_HOSTS = auto()
    OUTSIDE_QUEUE = auto()
    AWAITING_PODS = auto()
    DEPENDENCY = auto()
    MAINTENANCE = auto()

    # Why a generation began
    PLACED = auto()
    SWAPPED = auto()
    SLICE_MOVED = auto()
    REDUCED = auto()
    FULL_SIZE = auto()
    RETRY = auto()
    NODE_BACK = auto()
    NODE_FAULT = auto()
    RECOVERY_FAILED = auto()
    START_FAILED = auto()
    PORT_IN_USE = auto()
    STALLED = auto()
    WARNING_WITHDRAWN = auto()
    FOUND_RUNNING = auto()
    POD_RESTARTED = auto()

    # While it runs
    WARNED = auto()
    RECOVERY_WITHHELD = auto()
    RETRY_DELAYED = auto()
    SPANS_RACKS = auto()
    NO_FREE_NODE = auto()
    EVICTION_REFUSED = auto()

    # Why it went back to the queue
    NO_REPLACEMENT = auto()
    MOVED = auto()
    PREEMPTED = auto()

    # Why it ended
    COMPLETED = auto()
    CRASHED = auto()
    TIME_LIMIT = auto()
    CANCELLED = auto()
    FORGOTTEN = auto()
    OUT_OF_MEMORY = auto()
    TOO_MANY_PROCESSES = auto()
    DEPENDENCY_FAILED = auto()
    UNATTENDED = auto()
    RETIRED = auto()


class NodeReason(StrEnum):
    RACK_FAULT = auto()
    FAILED = auto()
    FAILED_TOO_OFTEN = auto()
    AWAITING_REPAIR = auto()
    REPAIRING = auto()
    PROBATION = auto()
    BLAME_PENDING = auto()
    DRAINING = auto()
    DEGRADED = auto()
    CHOSEN_LAST = auto()
    DRAINED = auto()
    MARKED_DOWN = auto()
    SILENT = auto()
    DISCONNECTED = auto()
    NOT_READY = auto()
    REREADING = auto()
    IMEX_DOWN = auto()
    NO_DOMAIN = auto()
    OUTSIDE_SCHEDULER = auto()
    UNKNOWN_JOB = auto()
    STOPPING = auto()
    AWAITING_CHECKS = auto()
    POWERED_OFF = auto()
