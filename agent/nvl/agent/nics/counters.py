"""Turning a port's raw counters, which wrap, reset and stick, into totals that only rise."""

import functools
from collections import Counter

from nvl.agent.nics import ethtool, rdma
from nvl.common.tables import BLIND, MISSING

_STALLED = "stalled_microseconds"
#: These move on a healthy port too, so they are no reason to send at once.
_ROUTINE = (_STALLED, "pausing_microseconds", "rx_corrected_bits_phy", *rdma.MARKS)

#: The members of one port are paused together, and share a cable, so a sum would count twice.
_SHARED_BY_MEMBERS = (_STALLED, "pausing_microseconds", "link_down_events_phy")

ERROR_COLUMNS = (
    "members_down",
    *rdma.NARROW,
    *rdma.HARDWARE,
    *(column for column in ethtool.STATISTICS if column not in _ROUTINE),
)
COLUMNS = (
    *("state", "rate_bytes_per_second", "rail", "plane"),
    *rdma.TRAFFIC,
    *_ROUTINE,
    *ERROR_COLUMNS,
)

_WRAP = 2**32
#: 1.4% of the time stalled, at 400 Gb/s.
_FAST_TICKS_PER_SECOND = _WRAP / 50
_FAST_FOR_SECONDS = 10
#: A port that has sent this much and never waited does not count its waits, as on a GB300.
_SURE_TO_WAIT_BYTES = 1e14

_column_of = functools.cache(ethtool.column_of)


class Totals:
    """One port's counters since the agent began to watch it."""

    def __init__(self, port: rdma.Port, tick_bytes: int) -> None:
        self.port = port
        self._tick_bytes = tick_bytes
        self._last: dict[str, int] = {}
        #: The same by interface, and by virtual function.
        self._last_statistics: dict[str, dict[str, int]] = {}
        self._last_functions: dict[str, dict[str, int]] = {}
        self._totals: dict[str, int] = {}
        self._rate = 0
        self._stalled_seconds = 0.0
        self._wait_is_stuck = False
        self._wait_read_at = self._ran_fast_at = float("-inf")

    @property
    def wrap_seconds(self) -> float | None:
        """The least time in which the wait counter could wrap: 0.69 s at 400 Gb/s."""
        has_wait = self._rate and rdma.WAIT in self._last and not self._wait_is_stuck
        return _WRAP * self._tick_bytes / self._rate if has_wait else None

    @property
    def runs_fast(self) -> bool:
        return self._wait_read_at - self._ran_fast_at < _FAST_FOR_SECONDS

    def row(self, reading: rdma.PortReading, now: float) -> list[int]:
        counters = reading.counters
        if any(counters[c] < self._last.get(c, 0) for c in rdma.TRAFFIC if c in counters):
            # Traffic counters never wrap, so the port was reset: this is a new baseline.
            self._last.clear()
            self._last_statistics.clear()
        self._rate = reading.rate_bytes_per_second or 0
        values = {"state": reading.state, "rate_bytes_per_second": reading.rate_bytes_per_second}
        if self.port.is_bond:
            values["members_down"] = len(reading.members_down)
        # Ethernet has no credits, so its wait counter says nothing of how long it is paused.
        if rdma.WAIT in counters and self.port.link_layer != "Ethernet":
            self.take_wait(counters[rdma.WAIT], now)
            stalled = BLIND if self._wait_is_stuck else round(self._stalled_seconds * 1e6)
            is_zero = not (counters[rdma.WAIT] or stalled)
            if self._rate and not (is_zero and counters.get("tx_bytes", 0) > _SURE_TO_WAIT_BYTES):
                values[_STALLED] = stalled
        rises = Counter({c: _rise(self._last, c, v) for c, v in counters.items() if c != rdma.WAIT})
        rises.update(self._function_rises(reading.functions))
        for column, rise in self._wire_rises(reading.statistics).items():
            if self.port.is_shared or column not in ethtool.TRAFFIC:
                rises[column] = max(rises[column], rise)
        for column, rise in rises.items():
            total = self._add(column, rise)
            values[column] = BLIND if column in reading.saturated else total
        return self.bare_row(values)

    def _function_rises(self, functions: dict[str, dict[str, int]]) -> Counter[str]:
        """Functions come and go with containers, and each starts from a new baseline."""
        rises: Counter[str] = Counter()
        for function, counters in functions.items():
            last = self._last_functions.get(function, {})
            rises.update({column: _rise(last, column, v) for column, v in counters.items()})
        self._last_functions = {function: dict(own) for function, own in functions.items()}
        return rises

    def _wire_rises(self, statistics: dict[str, dict[str, int]]) -> dict[str, int]:
        by_column: dict[str, dict[str, int]] = {}
        for interface, counters in statistics.items():
            last = self._last_statistics.setdefault(interface, {})
            for name, value in counters.items():
                # Priorities are paused together, and counters overlap: a sum would count twice.
                if column := _column_of(name):
                    rises = by_column.setdefault(column, {})
                    rises[interface] = max(rises.get(interface, 0), _rise(last, name, value))
        return {
            column: max(rises.values()) if column in _SHARED_BY_MEMBERS else sum(rises.values())
            for column, rises in by_column.items()
        }

    def bare_row(self, values: dict[str, int | None]) -> list[int]:
        values = values | {"rail": self.port.rail, "plane": self.port.plane}
        return [
            MISSING if (v := values.get(column)) is None else min(v, BLIND) for column in COLUMNS
        ]

    def take_wait(self, value: int, now: float) -> None:
        # Firmware may clamp this counter or wrap it. All ones twice running is a clamp.
        was_stuck = self._wait_is_stuck
        self._wait_is_stuck = value == self._last.get(rdma.WAIT) == _WRAP - 1
        ticks = _rise(self._last, rdma.WAIT, value)
        if self._rate and not was_stuck:
            self._stalled_seconds += ticks * self._tick_bytes / self._rate
            if ticks > _FAST_TICKS_PER_SECOND * (now - self._wait_read_at):
                self._ran_fast_at = now
        self._wait_read_at = now

    def _add(self, column: str, rise: int) -> int:
        total = self._totals[column] = (self._totals.get(column, 0) + rise) % BLIND
        return total


def _rise(baselines: dict[str, int], name: str, value: int) -> int:
    last, baselines[name] = baselines.get(name, value), value
    if value >= last:
        return value - last
    # An error counter that falls from far below its top was cleared, not wrapped.
    wraps = name == rdma.WAIT or (name in rdma.WRAPPING and last > _WRAP * 3 // 4)
    return value + _WRAP - last if wraps and last < _WRAP else 0
