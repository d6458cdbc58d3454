"""Suspects: the nodes that seem to hang or slow a job, and the stacks that were gathered from it.

Their fields are the stored format: add only fields that have defaults.
"""

from dataclasses import dataclass, field
from enum import StrEnum, auto


class SuspectKind(StrEnum):
    HANG = auto()
    STRAGGLER = auto()


@dataclass(frozen=True, slots=True)
class Suspect:
    node: str
    kind: SuspectKind
    #: Anyone may read it, so it names none of the job's own functions or files. It is the end of a
    #: sentence that starts with the node's name.
    evidence: str
    at: float = 0
    #: Its place among the job's nodes.
    rank: int = 0
    #: The node that had its rank before did the same, so the cause is likelier to be in the job.
    follows_rank: bool = False


@dataclass(frozen=True, slots=True)
class Suspicion:
    """Why a node is avoided, until a check clears it."""

    why: str
    at: float
    #: Empty if a check raised it.
    job_id: str = ""


@dataclass(frozen=True, slots=True)
class StackGroup:
    """Processes that are doing the same thing."""

    nodes: tuple[str, ...]
    processes: int
    #: Such as "waiting in all_reduce", "sleeping" or "stopped by a signal".
    state: str
    #: The innermost first, each as "FUNCTION (FILE:LINE)". Without a Python stack, the program.
    frames: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """What a job's processes showed."""

    #: The suspects' groups first, and then the largest.
    groups: tuple[StackGroup, ...] = ()
    #: By node, as `Suspect.evidence`.
    suspects: dict[str, str] = field(default_factory=dict)
    #: With no suspect, why not, as a clause that anyone may read.
    remark: str = ""
    #: Some process is getting on with work of its own, such as computing or saving.
    is_working: bool = False
    #: What could not be read, or was left out.
    problems: tuple[str, ...] = ()
    #: What NCCL's RAS subsystem and torch's flight recorder said, by the source's name.
    reports: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Stacks:
    """The diagnosis of a job's latest stall. It is a record apart, since it is large."""

    job_id: str
    generation: int
    at: float
    diagnosis: Diagnosis
