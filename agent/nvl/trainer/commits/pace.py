"""When to vote, commit and save. Every worker works it out alike, from what all have measured."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

#: Of the time. It leaves room for noise under the 2% that is promised.
_COMMIT_SHARE = 0.015
#: Of the time in which the disk is busy, and the least time between checkpoints.
_WRITING_SHARE, _LEAST_SAVING_SECONDS = 0.05, 1
#: A warning is heard only at a vote.
_VOTING_SECONDS = 1


class Measures(NamedTuple):
    """In seconds, on the slowest worker. 0 is for what is not yet known."""

    step: float = 0
    #: What a commit takes from training, and how long its copy then travels.
    cost: float = 0
    copying: float = 0
    writing: float = 0


class Plan(NamedTuple):
    commits: bool
    saves: bool


@dataclass
class Pace:
    every: int | None
    checkpoint_every: int | None
    has_folder: bool
    #: Whether a commit has any use.
    is_wanted: bool
    committed: int = 0
    saved: int = 0
    measures: Measures = field(default_factory=Measures)
    _has_committed: bool = False
    _next_vote: int = 0

    @property
    def interval(self) -> int | None:
        """In steps. None until it is known."""
        step, cost, copying, _ = self.measures
        if self.every or not (step and cost):
            return self.every
        return math.ceil(max(cost / _COMMIT_SHARE, copying) / step)

    def is_vote_due(self, step: int) -> bool:
        is_fixed = _crosses(self.every, self.committed, step)
        return (
            is_fixed or _crosses(self.checkpoint_every, self.saved, step) or step >= self._next_vote
        )

    def plan(self, step: int, *, is_writing: bool) -> Plan:
        if self.every:
            commits = _crosses(self.every, self.committed, step)
        else:
            interval = self.interval
            commits = step >= self.committed + interval if interval else not self._has_committed
        if self.checkpoint_every:
            saves = _crosses(self.checkpoint_every, self.saved, step)
        else:
            writing, since = self.measures.writing, (step - self.saved) * self.measures.step
            is_due = not writing or since >= max(writing / _WRITING_SHARE, _LEAST_SAVING_SECONDS)
            saves = commits and is_due and self.has_folder and not is_writing
        return Plan(saves or (commits and self.is_wanted), saves)

    def note(self, step: int, done: Plan) -> None:
        """Call after each vote has been begun."""
        if done.commits:
            self.committed, self._has_committed = step, True
        if done.saves:
            self.saved = step
        # The next vote waits for this commit's copy.
        seconds = max(_VOTING_SECONDS, self.measures.copying * done.commits)
        self._next_vote = step + (int(seconds / self.measures.step) if self.measures.step else 0)
        if self.is_wanted and not self.every:
            self._next_vote = min(self._next_vote, self.committed + (self.interval or 0))


def _crosses(every: int | None, last: int, step: int) -> bool:
    return bool(every and step // every > last // every)
