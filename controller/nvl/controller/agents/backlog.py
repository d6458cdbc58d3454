"""The backlog of assignments to send to agents, and how many are sent between two steps."""

import math
from collections import OrderedDict

from nvl.core.state.records import Changes

#: However slow the loop or the store is, a whole fleet is told in about this time. It must stay far
#: below `inquiry_seconds`, or members would be replaced for ignoring what they were never asked.
_FLEET_SECONDS = 2
_FEWEST = 32


class Backlog:
    """Steps and assignments take turns, so that a fault never waits until a whole fleet is told."""

    def __init__(self) -> None:
        self._nodes: OrderedDict[str, None] = OrderedDict()
        self._waiting_since: float | None = None

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, changes: Changes) -> None:
        self._nodes.update(changes.reassigned)
        for name in reversed(changes.reassigned) if changes.is_urgent else ():
            self._nodes.move_to_end(name, last=False)

    def take(self, fleet_size: int, now: float, *, is_writer_busy: bool = False) -> list[str]:
        """This turn's share, most urgent first."""
        waited = 0 if self._waiting_since is None else now - self._waiting_since
        count = max(
            1 if is_writer_busy else _FEWEST, math.ceil(fleet_size * waited / _FLEET_SECONDS)
        )
        names = [self._nodes.popitem(last=False)[0] for _ in range(min(count, len(self)))]
        self._waiting_since = now if self._nodes else None
        return names
