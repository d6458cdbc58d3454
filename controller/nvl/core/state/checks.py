"""Checks: commands that test idle nodes, and what has come of them.

Their fields are the stored format: add only fields that have defaults.
"""

import zlib
from dataclasses import dataclass, field
from enum import StrEnum, auto

#: The check whose command is in each agent's own config.
BURN_IN = "burn-in"
#: The name of any check that a person gives as a command.
COMMAND = "command"


class CheckScope(StrEnum):
    NODE = auto()
    PAIR = auto()
    RACK = auto()


class Occasion(StrEnum):
    SCHEDULE = auto()
    NEW = auto()
    REPAIR = auto()
    SUSPECT = auto()


@dataclass(frozen=True, slots=True)
class Check:
    """docs/configuration.md explains the fields that a site sets."""

    name: str
    command: tuple[str, ...]
    scope: CheckScope = CheckScope.NODE
    user: str = "nobody"
    directory: str = "/"
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    umask: int | None = None
    timeout_seconds: float = 600
    tolerance: float = 0.1
    unit: str = ""
    minimum: float | None = None
    when: tuple[Occasion, ...] = ()
    every_seconds: float = 86400
    holds_new_nodes: bool = False

    @property
    def is_sites(self) -> bool:
        """Only the site's own checks fail nodes."""
        return self.name != COMMAND

    @property
    def needs_value(self) -> bool:
        return bool(self.unit) or self.minimum is not None

    def signature(self, size: int) -> int:
        """Values can be compared only if this is the same. `size` is the trial's nodes."""
        # A person's environment is never the same twice.
        setting = sorted(self.environment.items()) if self.is_sites else self.directory
        return zlib.crc32(repr((self.command, setting, size)).encode())


class Ending(StrEnum):
    #: With status 0 on every node. Its value may still be too low.
    COMPLETED = auto()
    FAILED = auto()
    HUNG = auto()
    #: These two say nothing of its nodes.
    BROKEN = auto()
    INTERRUPTED = auto()


@dataclass(slots=True)
class Trial:
    """One run of a check's command, on a node, a pair or a rack."""

    #: Agents know it as a job of this id.
    id: str
    nodes: tuple[str, ...]
    round: int
    port: int
    deadline: float
    launch: int = 1
    #: None while it runs.
    ending: Ending | None = None
    value: float | None = None
    digest: str = ""
    #: Unless it completed: what it did, as the end of a sentence, and the end of its output.
    cause: str = ""
    last_lines: str = ""
    #: Once its run is over: why it did not pass. Empty if it did.
    flaw: str = ""

    @property
    def is_conclusive(self) -> bool:
        """It has ended, and says something of its nodes."""
        return self.ending in (Ending.COMPLETED, Ending.FAILED, Ending.HUNG)


@dataclass(slots=True)
class CheckRun:
    """One check on some nodes, in rounds of trials."""

    id: str
    check: Check
    #: In tray order.
    nodes: list[str]
    started_at: float
    #: Empty if the controller began it.
    actor: str = ""
    is_by_operator: bool = True
    trials: list[Trial] = field(default_factory=list)
    #: By node that it could not test, why not.
    untested: dict[str, str] = field(default_factory=dict)
    finished_at: float | None = None
    #: By node, the evidence.
    suspects: dict[str, str] = field(default_factory=dict)
    #: Why the check is broken, or what it found that is no one node's fault.
    problem: str = ""
    is_broken: bool = False
    #: It gave a number, and there was nothing to compare that with.
    lacks_peers: bool = False

    @property
    def testing(self) -> list[str]:
        """The nodes that it has now."""
        is_over = self.finished_at is not None
        return [] if is_over else [name for name in self.nodes if name not in self.untested]

    def trial_on(self, node: str) -> Trial | None:
        """The one that the node should be running."""
        return next((t for t in self.trials if t.ending is None and node in t.nodes), None)


class Outcome(StrEnum):
    PASSED = auto()
    FAILED = auto()
    #: The check was broken, or could not tell.
    UNKNOWN = auto()


@dataclass(frozen=True, slots=True)
class CheckResult:
    """A node's latest result of one check."""

    at: float
    outcome: Outcome
    value: float | None = None
    unit: str = ""
    #: Why it did not pass.
    detail: str = ""
    #: The latest values with which it has passed, oldest first, and what makes them comparable.
    past: tuple[float, ...] = ()
    signature: int = 0
    #: What its peers gave when it last passed.
    usual: float | None = None
