"""How much work a replayed job saves, and what restarts and checkpoints cost it."""

import math
from dataclasses import dataclass

from nvl.core.state.policy import Policy

#: Unless told otherwise, a repaired node waits as long as it does under a real controller.
PROBATION_SECONDS = Policy.probation_seconds


@dataclass(frozen=True)
class Costs:
    """Assumptions, each in seconds but the last. docs/planning.md explains them."""

    restart: float = 180
    checkpoint: float = 20
    checkpoint_interval: float = 1800
    #: The share of its speed that a job loses while a slice of it spans racks.
    spanning_loss: float = 0.43


@dataclass
class WorkPeriod:
    """One unbroken run: a restart if it has run before, then work and checkpoints in turn."""

    began: float
    working_from: float
    speed: float
    costs: Costs

    def ends_at(self, work: float) -> float:
        seconds, costs = work / self.speed, self.costs
        if math.isinf(seconds):
            return seconds
        saves = max(0, math.ceil(seconds / costs.checkpoint_interval) - 1)
        return self.working_from + seconds + saves * costs.checkpoint

    def saved_at(self, now: float) -> float:
        """Its last checkpoint, or else its start."""
        saves, _ = self._cycles(now)
        cycle = self.costs.checkpoint_interval + self.costs.checkpoint
        return self.working_from + saves * cycle if saves else self.began

    def work(self, now: float) -> tuple[float, float]:
        """What it has saved, and what it has done since."""
        saves, since = self._cycles(now)
        interval = self.costs.checkpoint_interval
        return saves * interval * self.speed, min(since, interval) * self.speed

    def _cycles(self, now: float) -> tuple[float, float]:
        cycle = self.costs.checkpoint_interval + self.costs.checkpoint
        return divmod(max(0, now - self.working_from), cycle)
