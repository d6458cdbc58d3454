"""What is remembered of each port from one sample to the next."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nvl.scaleout.detection import symptoms
from nvl.scaleout.detection.layout import Layout, numbered
from nvl.scaleout.detection.persistence import Persistence, Rules
from nvl.scaleout.detection.symptoms import (
    BLIND,
    MISSING,
    NARROW,
    RATE,
    STATE,
    Ints,
    Symptom,
    Times,
)
from nvl.scaleout.detection.thresholds import Thresholds

HISTORY_WINDOWS = 60
_NARROW_SYMPTOMS = np.array([[Symptom.PHYSICAL_LOSS], [Symptom.BUFFER_LOSS]])
_ANY_RATE = 1
_SHORTEST_WINDOW_SECONDS = 0.001


class Batch(NamedTuple):
    """New readings of some nodes that have `width` ports each."""

    ports: Ints
    #: By port, then as in `symptoms.COLUMNS`.
    values: Ints
    #: By port, on its agent's clock.
    read_at: Times
    width: int


class Ports:
    """Every array is by port, in the layout's order."""

    def __init__(self, layout: Layout) -> None:
        size = layout.size
        self.layout = layout
        self.symptoms = Persistence.blank(size)
        self.values = np.full((size, len(symptoms.COLUMNS)), MISSING, np.int64)
        self.read_at = np.full(size, np.nan)
        self.heard_at = np.full(size, -np.inf)
        self.busy_at = np.full(size, -np.inf)
        self.was_up = np.zeros(size, bool)
        #: It should be up, by evidence other than the cabling.
        self.is_expected = np.zeros(size, bool)
        self.best_rate = np.zeros(size, np.int64)
        #: Then for each of `symptoms.NARROW`: it filled up during the port's present trouble.
        self.filled = np.zeros((size, len(NARROW)), bool)
        #: Then a ring of windows, which `windows` counts: their ends, and use, loss and stall.
        self.history_at = np.zeros((size, HISTORY_WINDOWS))
        self.history = np.full((size, HISTORY_WINDOWS, 3), np.nan, np.float32)
        self.windows = np.zeros(size, np.int64)
        #: A number for its node's job, and one for that job's ports on its rail.
        self.job, self.peers = np.zeros((2, size), np.int64)
        self._due_rate: Ints | None = None

    def adopt(self, old: "Ports") -> Ints:
        """Take over what was known. Returns where each old port now is, or -1 if it has gone."""
        pairs = []
        for host in self.layout.hosts:
            before = {old.layout.nics[port]: port for port in old.layout.ports_of(host.name)}
            for port in self.layout.ports_of(host.name):
                if (old_port := before.get(self.layout.nics[port])) is not None:
                    pairs.append((port, old_port))
        ports, old_ports = np.array(pairs, np.int64).reshape(-1, 2).T
        self.symptoms.adopt(old.symptoms, ports, old_ports)
        for name, array in vars(self).items():
            if isinstance(array, np.ndarray):
                array[ports] = getattr(old, name)[old_ports]
        moved = np.full(old.layout.size, -1)
        moved[old_ports] = ports
        return moved

    def set_jobs(self, jobs: Mapping[str, str]) -> None:
        """Nodes with no known job may all be running one that some other scheduler started."""
        layout = self.layout
        self.job = numbered(jobs.get(host.name) for host in layout.hosts)[1][layout.node]
        self.peers = np.unique(self.job * layout.size + layout.rail_group, return_inverse=True)[1]

    def start_afresh(self, node: str) -> None:
        """It may have had a slower NIC or cable fitted, so its best rate is forgotten too."""
        ports = np.array(self.layout.ports_of(node), np.int64)
        self.symptoms.adopt(Persistence.blank(1), ports, np.zeros_like(ports))
        self.best_rate[ports], self.filled[ports], self._due_rate = 0, False, None

    def expect(self, ports: symptoms.Mask, *, was_up: bool) -> None:
        self.is_expected |= ports
        self.was_up |= ports & was_up
        self._due_rate = None

    @property
    def due_rate(self) -> Ints:
        """The best that a port has had, or that most on its leaf have. 0 if it may be down."""
        if self._due_rate is None:
            layout, best = self.layout, self.best_rate
            top = np.zeros(len(layout.leaf_parts), np.int64)
            np.maximum.at(top, layout.leaf, best)
            at_top = np.bincount(layout.leaf, best == top[layout.leaf])
            usual = top * (2 * at_top > np.bincount(layout.leaf, best > 0))
            # Hosts that share neither a rack nor a known leaf need not be alike.
            due = np.maximum(best, usual[layout.leaf] * (layout.is_racked | layout.is_cabled))
            # A port that is down at first sight may have no cable.
            is_due = self.was_up | self.is_expected | layout.is_cabled
            self._due_rate = np.maximum(due, _ANY_RATE) * is_due
        return self._due_rate

    def take(self, batch: Batch, limits: Thresholds, rules: Rules, now: float) -> None:
        ports = batch.ports
        before, after = self.values.take(ports, axis=0).T.copy(), batch.values.T.copy()
        seconds = (batch.read_at - self.read_at[ports]).astype(np.float32)
        self.values[ports], self.read_at[ports], self.heard_at[ports] = (
            batch.values,
            batch.read_at,
            now,
        )
        self._note_links(ports, after)
        # A first reading, or a clock that went back with a reboot, makes no window.
        if (unusable := ~(seconds >= _SHORTEST_WINDOW_SECONDS)).any():
            before[:, unusable], seconds[unusable] = MISSING, _SHORTEST_WINDOW_SECONDS

        filled = after[NARROW] == BLIND
        if is_filled := filled.any() or self.filled.any():
            filled &= self.filled[ports].T | (before[NARROW] >= 0)
        window = symptoms.Window(before, after, seconds, batch.width, self.due_rate[ports], filled)
        seen = symptoms.measure(window, limits)
        self.symptoms.update(ports, seen, seconds, rules, now)
        if is_filled:
            self.filled[ports] = (filled & self.symptoms.changing[_NARROW_SYMPTOMS, ports]).T
        self.busy_at[ports[seen.is_busy]] = now

        points = np.stack([seen.use, seen.loss, seen.stall], axis=1)
        if unusable.any():
            ports, points = ports[~unusable], points[~unusable]
        places = ports * HISTORY_WINDOWS + self.windows[ports] % HISTORY_WINDOWS
        self.history.reshape(-1, 3)[places] = points
        self.history_at.put(places, now)
        self.windows[ports] += 1

    def _note_links(self, ports: Ints, after: Ints) -> None:
        is_up = after[STATE] >= symptoms.STATE_ACTIVE
        # Its agent may have seen it carry traffic before this controller started.
        was_up, rate = is_up | (after[symptoms.TX_BYTES] > 0), after[RATE] * is_up
        if (was_up > self.was_up[ports]).any() or (rate > self.best_rate[ports]).any():
            self.was_up[ports] |= was_up
            self.best_rate[ports] = np.maximum(self.best_rate[ports], rate)
            self._due_rate = None
