"""Averaging the node's clocks, power and traffic, for the controller to compare with its peers'."""

from statistics import fmean

from nvl.common.tables import BLIND, SLOWDOWNS, Table
from nvl.proto.v1 import control_pb2 as pb

_MEMORY_SECONDS = 20
_STALE_SECONDS = 60


class LoadWatch:
    def __init__(self) -> None:
        self._means: dict[str, float] = {}
        self._began_at = self._last_at = 0.0

    def describe(self, gpus: Table | None, rate: float | None, now: float, load: pb.Load) -> None:
        def column(name: str) -> list[int]:
            if gpus is None or now - gpus.read_at_seconds > _STALE_SECONDS:
                return []
            return [value for value in gpus.column(name) if value < BLIND]

        power, use = column("power_milliwatts"), column("utilization_percent")
        readings = {
            "clock_mhz": min(column("clock_mhz"), default=None),
            "power_watts": fmean(power) / 1000 if power else None,
            "utilization": fmean(use) / 100 if use else None,
            "bytes_per_second": rate,
        }
        if not self._means:
            self._began_at = self._last_at = now
        span = min(now - self._began_at, _MEMORY_SECONDS)
        weight, self._last_at = min(1, (now - self._last_at) / span) if span else 1, now
        self._means = {
            name: (1 - weight) * self._means.get(name, value) + weight * value
            for name, value in readings.items()
            if value is not None
        }
        for name, mean in self._means.items():
            setattr(load, name, mean)
        if any(events & bit for events in column("clock_events") for bit in SLOWDOWNS):
            load.is_throttled = True
