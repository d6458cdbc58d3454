"""Rate limits and load shedding, so that no peer takes the time that handling faults needs."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping

_LOOK_SECONDS = 0.1
#: A loop that is this late, on average, while taking this many samples a second, is overloaded.
_LATE_SECONDS, _MANY_SAMPLES = 0.05, 100
#: Of the streams, the most that are shed in a second.
_SHED_SHARE = 0.2


class Allowance:
    """A token bucket: so many a second, of which `burst` can be saved up."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._left, self._at = burst, time.monotonic()

    def spend(self) -> float:
        """Takes one. Returns how long it will be until that is paid for.

        No more than a burst is ever owed, so a sender that calms down is soon forgiven.
        """
        last, self._at = self._at, time.monotonic()
        left = min(self._burst, self._left + (self._at - last) * self._per_second)
        self._left = max(-self._burst, left - 1)
        return max(0, -self._left / self._per_second)


def allowances(per_second: float, burst: float) -> Mapping[str, Allowance]:
    """By node, so that neither a new stream nor a second one gains an agent any."""
    return defaultdict(lambda: Allowance(per_second, burst))


class Overload:
    """Whether counters are to be shed.

    Never in a small fleet, whose samples cannot be the cause.
    """

    def __init__(self) -> None:
        self._samples = self._to_shed = 0

    def must_shed(self) -> bool:
        """Call for each sample."""
        self._samples += 1
        self._to_shed -= 1
        return self._to_shed >= 0

    async def watch(self) -> None:
        while True:
            began, looks, self._samples = time.monotonic(), 0, 0
            while (seconds := time.monotonic() - began) < 1:
                await asyncio.sleep(_LOOK_SECONDS)
                looks += 1
            is_late = seconds / looks - _LOOK_SECONDS > _LATE_SECONDS
            is_swamped = is_late and self._samples / seconds >= _MANY_SAMPLES
            self._to_shed = round(self._samples * _SHED_SHARE) if is_swamped else 0
