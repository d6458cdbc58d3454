"""Averaging the node's clocks, power and traffic, for the controller to compare with its peers'."""

from collections.abc import Mapping
from statistics import fmean

from nvl.agent.nics.rdma import ACTIVE
from nvl.common.tables import BLIND, SLOWDOWNS, Table
from nvl.proto.v1 import control_pb2 as pb

_MEMORY_SECONDS = 20


class LoadWatch:
    def __init__(self) -> None:
        self._means: dict[str, float] = {}
        self._began_at = self._last_at = 0.0

    def describe(
        self, tables: Mapping[str, Table], rates: Mapping[str, float], now: float, load: pb.Load
    ) -> None:
        """`tables` are fresh, and `rates` has the bytes a second that are sent, by table."""

        def of_gpus(column: str) -> list[int]:
            values = tables["gpus"].column(column) if "gpus" in tables else ()
            return [value for value in values if value < BLIND]

        power, use = of_gpus("power_milliwatts"), of_gpus("utilization_percent")
        capacity = _capacity(tables["ports"]) if "ports" in rates else 0
        readings = {
            "clock_mhz": min(of_gpus("clock_mhz"), default=None),
            "power_watts": fmean(power) / 1000 if power else None,
            "utilization": fmean(use) / 100 if use else None,
            "bytes_per_second": sum(rates.values()) if rates else None,
            "port_capacity": capacity or None,
            "port_utilization": rates["ports"] / capacity if capacity else None,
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
        if any(events & bit for events in of_gpus("clock_events") for bit in SLOWDOWNS):
            load.is_throttled = True


def _capacity(ports: Table) -> float:
    """A collective spreads its traffic evenly, and so goes at the pace of its slowest rail."""
    if not {"state", "rate_bytes_per_second"} <= {*ports.columns}:
        return 0
    pairs = zip(ports.column("state"), ports.column("rate_bytes_per_second"), strict=True)
    rates = [rate for state, rate in pairs if state == ACTIVE and rate < BLIND]
    return min(rates, default=0) * len(rates)
