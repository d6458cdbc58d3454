"""A rollout, which runs a site's action on many nodes in turn, and the commands about it.

The fields of `Rollout` and `Visit` are the stored format: add only fields that have defaults.
"""

from dataclasses import dataclass, field
from enum import StrEnum, auto


class Stage(StrEnum):
    EMPTYING = auto()
    ACTING = auto()
    RETURNING = auto()
    CHECKING = auto()


@dataclass(slots=True)
class Visit:
    """One node's turn."""

    stage: Stage = Stage.EMPTYING
    #: The job whose spare or member it was, and whose spare it is to be again.
    job_id: str = ""
    #: When its action began, and whether that ends with a reboot.
    began_at: float = 0
    reboots: bool = False
    #: What went wrong, as the end of a sentence that starts with the node's name.
    problem: str = ""


@dataclass(slots=True)
class Rollout:
    number: int
    action: str
    reason: str
    actor: str
    started_at: float
    at_once: int
    #: For each node, from the start of its action until it is ready again.
    timeout_seconds: float
    #: Each of its nodes is in just one of these five.
    waiting: list[str]
    visits: dict[str, Visit] = field(default_factory=dict)
    done: list[str] = field(default_factory=list)
    #: Each with why, as in `Visit.problem`.
    failed: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    #: Why it takes no more nodes.
    stopped: str = ""
    finished_at: float | None = None

    @property
    def hold_reason(self) -> str:
        return f"rollout {self.number} of {self.action}: {self.reason}"

    @property
    def is_active(self) -> bool:
        return bool(self.visits) or not (self.stopped or self.finished_at)


@dataclass(frozen=True, slots=True)
class StartRollout:
    action: str
    reason: str
    actor: str
    nodes: tuple[str, ...] = ()
    racks: tuple[str, ...] = ()
    at_once: int = 4
    timeout_seconds: float = 3600


@dataclass(frozen=True, slots=True)
class StopRollout:
    actor: str


@dataclass(frozen=True, slots=True)
class ResumeRollout:
    actor: str
    retries: bool = False
