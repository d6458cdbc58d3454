"""What the detector knows, as plain data for people to look at. None is never zero."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from nvl.scaleout.detection.layout import UNKNOWN
from nvl.scaleout.detection.localise import STALE_SECONDS
from nvl.scaleout.detection.ports import HISTORY_WINDOWS, Ports
from nvl.scaleout.detection.symptoms import (
    BLIND,
    COLUMNS,
    RATE,
    STATE,
    STATE_ACTIVE,
    STATE_NAMES,
    Symptom,
)

Metric = Literal["use", "loss", "stall"]
_METRICS = ("use", "loss", "stall")


@dataclass(frozen=True)
class Status:
    """Counts of ports. Only those that are reporting can be down, busy or blind."""

    ports: int
    reporting: int
    down: int
    busy: int
    blind: int
    cabled: int
    leaves: int
    rails: tuple[int, ...]


@dataclass(frozen=True)
class Heatmap:
    metric: Metric
    rails: tuple[int, ...]
    #: By rack or node, a share from 0 to 1 for each rail: the mean use, or the worst loss or stall.
    rows: dict[str, tuple[float | None, ...]]


class Point(NamedTuple):
    """One window, and how long ago it ended."""

    age_seconds: float
    use: float | None
    loss: float | None
    stall: float | None


@dataclass(frozen=True)
class PortDetail:
    node: str
    nic: str
    rack: str
    leaf: str | None
    leaf_port: str | None
    rail: int | None
    plane: int | None
    state: str | None
    rate_bytes_per_second: int | None
    blind: tuple[str, ...]
    #: Confirmed on this port, whichever part is blamed.
    symptoms: tuple[str, ...]
    #: Oldest first, and at most HISTORY_WINDOWS.
    history: tuple[Point, ...]


class View:
    def __init__(self, ports: Ports, now: float, absent: Iterable[str]) -> None:
        self._ports = ports
        self._layout = ports.layout
        self._now = now
        self._is_fresh = ports.heard_at > now - STALE_SECONDS
        self._is_fresh[[port for node in absent for port in self._layout.ports_of(node)]] = False

    def status(self) -> Status:
        ports, layout, fresh = self._ports, self._layout, self._is_fresh
        state = ports.values[:, STATE]
        return Status(
            ports=layout.size,
            reporting=int((fresh & (state >= 0)).sum()),
            down=int((fresh & (state >= 0) & (state < STATE_ACTIVE)).sum()),
            busy=int((fresh & (ports.busy_at == ports.heard_at)).sum()),
            blind=int((fresh & (ports.values == BLIND).any(axis=1)).sum()),
            cabled=int(layout.is_cabled.sum()),
            leaves=len(np.unique(layout.leaf[layout.is_cabled])),
            rails=tuple(np.unique(layout.rail[layout.rail != UNKNOWN]).tolist()),
        )

    def heatmap(self, metric: Metric, *, by_node: bool = False, rack: str | None = None) -> Heatmap:
        """Of each port's latest window."""
        ports, layout = self._ports, self._layout
        shown = layout.scope({} if rack is None else {"rack": rack}) & (layout.rail != UNKNOWN)
        at = np.flatnonzero(shown)
        latest = ports.history[
            at, (ports.windows[at] - 1) % HISTORY_WINDOWS, _METRICS.index(metric)
        ]
        groups, row = np.unique((layout.node if by_node else layout.rack)[at], return_inverse=True)
        rails, column = np.unique(layout.rail[at], return_inverse=True)
        known = self._is_fresh[at] & ~np.isnan(latest)
        cells = row[known], column[known]
        totals, counts = np.zeros((2, len(groups), len(rails)))
        (np.add if metric == "use" else np.maximum).at(totals, cells, latest[known])
        np.add.at(counts, cells, 1)
        values = np.where(counts, totals / (counts.clip(1) if metric == "use" else 1), np.nan)
        names = layout.names if by_node else layout.rack_names
        rows = {names[g]: tuple(map(_known, v)) for g, v in zip(groups, values, strict=True)}
        return Heatmap(metric, tuple(rails.tolist()), rows)

    def ports(self, node: str) -> list[PortDetail]:
        """None for a node that is not known."""
        return [self._port(port) for port in self._layout.ports_of(node)]

    def _port(self, port: int) -> PortDetail:
        ports, layout = self._ports, self._layout
        socket, values = layout.sockets[port], ports.values[port].tolist()
        count, is_fresh = int(ports.windows[port]), self._is_fresh[port]
        ring = [
            window % HISTORY_WINDOWS for window in range(max(0, count - HISTORY_WINDOWS), count)
        ]
        return PortDetail(
            node=layout.node_name(port),
            nic=layout.nics[port],
            rack=layout.rack_names[layout.rack[port]],
            leaf=socket.leaf.name if socket else None,
            leaf_port=socket.port or None if socket else None,
            rail=_number(layout.rail[port]),
            plane=_number(layout.plane[port]),
            state=STATE_NAMES.get(values[STATE]) if is_fresh else None,
            rate_bytes_per_second=_number(values[RATE]) if is_fresh else None,
            blind=tuple(name for name, v in zip(COLUMNS, values, strict=True) if v == BLIND),
            symptoms=tuple(s.word for s in Symptom if ports.symptoms.confirmed[s, port]),
            history=tuple(
                Point(
                    float(self._now - ports.history_at[port, i]),
                    *map(_known, ports.history[port, i]),
                )
                for i in ring
            ),
        )


def _known(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _number(value: int) -> int | None:
    return int(value) if value >= 0 else None
