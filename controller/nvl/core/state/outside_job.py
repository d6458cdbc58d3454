"""A job that an outside scheduler runs, and what nvlctl has seen happen to it.

The fields of `OutsideJob` and of what it holds are the stored format: add only fields that have
defaults.
"""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from nvl.core.state.holdings import Stays
from nvl.core.state.suspects import Suspect

_MAX_HARMS = 16
#: After its last possible cause, an ended job is looked at for this much longer. Meanwhile it can
#: still be requeued.
GRACE_SECONDS = 60
#: The scheduler gives times in whole seconds.
ROUNDING_SECONDS = 1


class OutsideState(StrEnum):
    #: It has been requeued. A job that has never run is not followed.
    PENDING = auto()
    RUNNING = auto()
    #: Its processes are being cleared away, and the scheduler does not yet say how it ended.
    ENDING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    #: The scheduler ended it for a node that it could not reach.
    LOST_NODE = auto()
    TIMED_OUT = auto()
    CANCELLED = auto()
    #: The scheduler had forgotten it before it could be asked how it ended.
    FORGOTTEN = auto()


@dataclass(frozen=True, slots=True)
class JobFacts:
    """What the scheduler says of a job."""

    #: Both begin with the scheduler's name and a slash. They differ where the scheduler shows
    #: people another name, as for a task of an array.
    id: str
    name: str
    user: str
    uid: int
    state: OutsideState
    nodes: tuple[str, ...] = ()
    #: How often it has been requeued.
    attempt: int = 0
    submitted_at: float = 0
    started_at: float = 0
    ended_at: float | None = None
    #: Negative for a signal.
    status: int = 0
    #: The name that its user gave it.
    title: str = ""
    #: It runs a script, with nobody at a prompt.
    is_batch: bool = True
    may_requeue: bool = True
    #: Free nodes would not let it start: it is held, or its array has enough tasks running.
    is_held: bool = False
    #: How many of its nodes should share a rack, if the scheduler says.
    segment: int = 0


class HarmKind(StrEnum):
    #: A fault after which no work can be trusted.
    FATAL = auto()
    #: Hardware trouble that may have slowed it.
    LESSER = auto()
    #: A GPU error of the kind that programs cause.
    APPLICATION = auto()
    #: A node whose state was not known when the job ended.
    UNSEEN = auto()


@dataclass(frozen=True, slots=True)
class Harm:
    """Something that happened on a job's nodes while it had them."""

    kind: HarmKind
    #: A node, a rack or an alert's key, and what was found there. Together they tell repeats.
    subject: str
    code: str
    summary: str
    at: float
    attempt: int
    #: How long it may take to be found, and so how long after a job's end it may be the cause.
    lag_seconds: float = 0
    #: It was left to `nvlctl run`, which recovers from it or keeps off its node.
    is_in_run: bool = False


@dataclass(frozen=True, slots=True)
class Requeue:
    """A job is to go back to its scheduler's queue, and then start again on the same racks."""

    #: The attempt that it ends, and that attempt's nodes.
    attempt: int
    nodes: tuple[str, ...]
    cause: str
    #: When the scheduler was first seen to have requeued it.
    queued_at: float | None = None


@dataclass(slots=True)
class OutsideJob:
    facts: JobFacts
    #: Oldest first.
    harms: list[Harm] = field(default_factory=list)
    requeue: Requeue | None = None
    #: Once it has ended: the time up to which it counts as having had its nodes.
    had_nodes_until: float | None = None
    #: The id of the `Job` of this attempt's latest `nvlctl run`, and that command's own token.
    run_id: str = ""
    run_token: str = ""
    #: The id of a run that a requeue cut short. The same command carries on under that id.
    interrupted_run_id: str = ""
    is_stalled: bool = False
    suspects: list[Suspect] = field(default_factory=list)
    stays: Stays = field(default_factory=Stays)

    @property
    def id(self) -> str:
        return self.facts.id

    @property
    def name(self) -> str:
        return self.facts.name

    @property
    def has_nodes(self) -> bool:
        return self.facts.state in (OutsideState.RUNNING, OutsideState.ENDING)

    @property
    def is_finished(self) -> bool:
        return not self.has_nodes and self.facts.state is not OutsideState.PENDING

    @property
    def has_failed(self) -> bool:
        return self.facts.state in (OutsideState.FAILED, OutsideState.LOST_NODE)

    @property
    def run_ids(self) -> tuple[str, str]:
        return self.run_id, self.interrupted_run_id

    @property
    def attempt_id(self) -> str:
        return f"{self.id}#{self.facts.attempt}"

    @property
    def present_harms(self) -> list[Harm]:
        return [harm for harm in self.harms if harm.attempt == self.facts.attempt]

    def is_fresh(self, now: float) -> bool:
        return self.had_nodes_until is not None and now < self.had_nodes_until + GRACE_SECONDS

    def is_after(self, harm: Harm, end: float) -> bool:
        """Whether the harm came too late for a job that ended then. Only a job that failed can have
        felt a fault before it was found.
        """
        return harm.at > end + ROUNDING_SECONDS + harm.lag_seconds * self.has_failed

    def add_harm(self, harm: Harm) -> bool:
        """Returns whether it is new. A full list has room only for a fatal one."""
        key = harm.subject, harm.code, harm.attempt
        if any((h.subject, h.code, h.attempt) == key for h in self.harms):
            return False
        if len(self.harms) >= _MAX_HARMS:
            spare = [h for h in self.harms if h.attempt < harm.attempt]
            spare += [h for h in self.harms if harm.kind is HarmKind.FATAL is not h.kind]
            if not spare:
                return False
            self.harms.remove(spare[0])
        self.harms.append(harm)
        return True
