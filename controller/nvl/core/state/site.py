"""Stored site-wide state: silences, facility alarms, and receipts for repeated calls.

The fields of `Site` and of what it holds are the stored format: add only fields that have defaults.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Silence:
    number: int
    #: By label, the values that it may have. An alert must match every label.
    matchers: dict[str, tuple[str, ...]]
    reason: str
    actor: str
    starts_at: float
    ends_at: float


@dataclass(frozen=True, slots=True)
class Response:
    """What the config says to do about a facility's signal."""

    evacuates: bool
    #: Its holds outlast it, until a person lifts them.
    latches: bool = False


@dataclass(slots=True)
class Alarm:
    """A facility's signal that is on."""

    signal: str
    #: By the name that the facility knows: losing its power can give a rack a new NVLink domain.
    rack: str
    evidence: str
    #: The nodes that it has held. A person may have lifted those holds since.
    held: set[str] = field(default_factory=set)
    #: The nodes whose own sensors raise it, if they do. It lasts while any of them does.
    sources: set[str] = field(default_factory=set)


@dataclass(slots=True)
class Site:
    silences: dict[int, Silence] = field(default_factory=dict)
    last_silence: int = 0
    #: By "SIGNAL/RACK".
    alarms: dict[str, Alarm] = field(default_factory=dict)
    #: The receipts of the latest commands, oldest first, by which a repeated call is recognised.
    receipts: list[str] = field(default_factory=list)
