"""Goodput: how much of a job's time became useful work, and what the rest was lost to."""

from dataclasses import dataclass, field
from enum import StrEnum


class Cause(StrEnum):
    START_UP = "start-up"
    FAULTS = "faults"
    CRASHES = "crashes"
    STALLS = "stalls"
    DRAINS = "drains"
    MOVES = "moves"
    PREEMPTION = "preemption"
    CHECKPOINTS = "checkpoints"
    ENDING = "ending"


@dataclass(slots=True)
class Goodput:
    """Each second up to `since` is either useful or lost. Its fields are the stored format."""

    #: When it last began or ceased to work. None until it first starts.
    since: float | None = None
    is_working: bool = False
    #: What stopped it last.
    cause: Cause = Cause.START_UP  #: The useful time: work that no restart has undone.
    kept_seconds: float = 0
    #: How much of that its last checkpoint holds. None until it has told of one.
    saved_seconds: float | None = None
    lost_seconds: dict[Cause, float] = field(default_factory=dict)
    #: How much of this generation's time spent saving checkpoints has been counted.
    saving_seconds: float = 0

    def stop(self, cause: Cause, at: float) -> None:
        """While it is stopped, the first cause stands."""
        if self.is_working and self.since is not None:
            self.kept_seconds += max(0, at - self.since)
            self.since, self.is_working, self.cause = max(at, self.since), False, cause

    def resume(self, at: float, *, is_undone: bool) -> None:
        """`is_undone` means from its last checkpoint. A later call corrects an earlier one."""
        since = at if self.since is None else self.since
        self._lose(self.cause, at - since)
        if is_undone:
            saved = min(self.saved_seconds or 0, self.kept_seconds)
            self._lose(self.cause, self.kept_seconds - saved)
            self.kept_seconds = saved
        self.since, self.is_working = max(at, since), True

    def undo(self, seconds: float) -> None:
        seconds = min(seconds, self.kept_seconds)
        self._lose(self.cause, seconds)
        self.kept_seconds -= seconds

    def save(self, at: float, saving_seconds: float = 0) -> None:
        if self.is_working and self.since is not None:
            self.kept_seconds += max(0, at - self.since)
            self.since = max(at, self.since)
        stood = min(saving_seconds - self.saving_seconds, self.kept_seconds)
        if stood > 0:
            self._lose(Cause.CHECKPOINTS, stood)
            self.kept_seconds, self.saving_seconds = self.kept_seconds - stood, saving_seconds
        self.saved_seconds = self.kept_seconds

    def as_of(self, unix: float, *, is_idle: bool) -> tuple[float, dict[Cause, float]]:
        """The useful and the lost seconds.

        `is_idle` means that it was told to resume, and has not yet.
        """
        rest, lost = max(0, unix - (self.since or unix)), dict(self.lost_seconds)
        if self.is_working and not is_idle:
            return self.kept_seconds + rest, lost
        return self.kept_seconds, lost | {self.cause: lost.get(self.cause, 0) + rest}

    def _lose(self, cause: Cause, seconds: float) -> None:
        if seconds > 0:
            self.lost_seconds[cause] = self.lost_seconds.get(cause, 0) + seconds
