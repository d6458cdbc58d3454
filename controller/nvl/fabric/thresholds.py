"""Packet loss and congestion on one port, by thresholds with persistence and hysteresis."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nvl.core.inputs import RaiseAlert, ResolveAlert
from nvl.core.records import AlertName, Severity

# Each sees the same lost packets from another side, so the largest counts and not their sum.
LOSS_COUNTERS = ("port_rcv_errors", "port_xmit_discards", "packet_seq_err", "retrans_pkts")

# Counters are read at slightly different moments, so a rate exactly at its threshold wobbles.
_TOLERANCE = 0.95


@dataclass(frozen=True)
class Thresholds:
    """docs/configuration.md explains each."""

    loss_ratio: float = 1e-4
    stall_fraction: float = 0.2
    min_packets_per_second: float = 10_000
    fire_after_seconds: float = 8
    resolve_after_seconds: float = 12


class Window(NamedTuple):
    """How much each of a port's readable counters rose, and over how long."""

    seconds: float
    rises: Mapping[str, int]


class _Level(NamedTuple):
    value: float
    threshold: float
    evidence: str


class PortWatch:
    """Judges one port. What cannot be measured neither fires nor resolves an alert."""

    def __init__(self, node: str, nic: str, thresholds: Thresholds) -> None:
        self._subject = {"node": node, "nic": nic}
        self._thresholds = thresholds
        self._above_seconds = dict.fromkeys((AlertName.PACKET_LOSS, AlertName.CONGESTION), 0.0)
        self._below_seconds = dict(self._above_seconds)

    def observe(self, window: Window) -> list[RaiseAlert | ResolveAlert]:
        """What should now be firing or resolved, whether or not it already is."""
        verdicts = (
            self._judge(AlertName.PACKET_LOSS, self._loss(window), window.seconds),
            self._judge(AlertName.CONGESTION, self._stall(window), window.seconds),
        )
        return [verdict for verdict in verdicts if verdict]

    def _loss(self, window: Window) -> _Level | None:
        packets = max(window.rises.get("tx_packets", 0), window.rises.get("rx_packets", 0))
        counters = [name for name in LOSS_COUNTERS if name in window.rises]
        if not counters or packets <= self._thresholds.min_packets_per_second * window.seconds:
            return None
        worst = max(counters, key=window.rises.__getitem__)
        lost = window.rises[worst]
        evidence = f"{worst} rose by {lost:,} over {packets:,} packets in {window.seconds:.1f} s"
        return _Level(min(1, lost / packets), self._thresholds.loss_ratio, evidence)

    def _stall(self, window: Window) -> _Level | None:
        if "stalled_microseconds" not in window.rises:
            return None
        stalled = window.rises["stalled_microseconds"] / 1e6
        evidence = f"the port waited for credit for {stalled:.1f} s of {window.seconds:.1f} s"
        return _Level(min(1, stalled / window.seconds), self._thresholds.stall_fraction, evidence)

    def _judge(
        self, name: AlertName, level: _Level | None, seconds: float
    ) -> RaiseAlert | ResolveAlert | None:
        if level is None:
            self._above_seconds[name] = 0
            return None
        above = level.value >= level.threshold * _TOLERANCE
        below = level.value < level.threshold / 2
        # One long window, as after a gap in the samples, does not show that anything persists.
        credit = min(seconds, self._thresholds.fire_after_seconds * 0.9) or seconds
        self._above_seconds[name] = self._above_seconds[name] + credit if above else 0
        self._below_seconds[name] = self._below_seconds[name] + seconds if below else 0
        if above and self._above_seconds[name] >= self._thresholds.fire_after_seconds:
            return self._alert(name, level)
        if below and self._below_seconds[name] >= self._thresholds.resolve_after_seconds:
            return ResolveAlert(name, self._subject)
        return None

    def _alert(self, name: AlertName, level: _Level) -> RaiseAlert:
        port = f"{self._subject['nic']} on {self._subject['node']}"
        if name is AlertName.PACKET_LOSS:
            severity = Severity.CRITICAL
            summary = f"{port} is losing {level.value:.3%} of its packets"
            action = (
                "Check the cable and both transceivers. `nvlctl node drain --evict` moves work."
            )
        else:
            severity = Severity.WARNING
            summary = f"{port} is stalled {level.value:.0%} of the time"
            action = (
                "Look for a slow receiver or an overloaded uplink. Nothing is drained for this."
            )
        annotations = {"summary": summary, "evidence": level.evidence, "action": action}
        return RaiseAlert(name, self._subject, severity, annotations)
