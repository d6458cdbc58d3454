"""A detector fed by make-believe agents, a second at a time, on the real agent's schedule."""

from array import array
from collections import defaultdict

import numpy as np

from nvl.agent.nics import rdma
from nvl.agent.nics.counters import COLUMNS, ERROR_COLUMNS
from nvl.common.nvl72 import places
from nvl.common.tables import BLIND, MISSING, Table
from nvl.core.state.alert import Alert
from nvl.scaleout.cabling.leaves import Adapter, Cable, CableIndex, Cabling, Leaf
from nvl.scaleout.detection.detector import Detector
from nvl.scaleout.detection.thresholds import Thresholds
from nvl.sim.layout import NIC_NAMES

RATE = 50e9
AT = {name: place for place, name in enumerate(COLUMNS)}
_ERRORS = [AT[name] for name in ERROR_COLUMNS]
_NARROW = [AT[name] for name in rdma.NARROW]
_FULL = np.array([2**bits - 1 for bits in rdma.NARROW.values()])
NIC = {"node": "r001-n03", "nic": "mlx5_1"}
NIC_LOSS, NIC_STALL = (f"{kind} node=r001-n03 nic=mlx5_1" for kind in ("loss", "congestion"))


def racks(count, nics=NIC_NAMES):
    """The nodes as (name, rack, adapters), and their cabling: a leaf for each rack and NIC."""
    nodes, cables = [], defaultdict(list)
    for place in places(count):
        adapters = [Adapter(name, place.nic_guid(number)) for number, name in enumerate(nics)]
        nodes.append((place.name, place.rack_name, adapters))
        for number, adapter in enumerate(adapters):
            cables[place.rack_name, number].append(Cable(str(place.tray + 1), adapter.guid))
    leaves = (Leaf(f"{rack}-leaf{n}", None, None, tuple(c)) for (rack, n), c in cables.items())
    return nodes, Cabling(tuple(leaves))


class Fabric:
    """Set its arrays, which are by port, and `run` it. At first its ports are steadily busy."""

    def __init__(self, nodes, cabling, *, seed=0, period=1, knows_cabling=True, **settings):
        self.random = np.random.default_rng(seed)
        self._nodes, self._period = nodes, period
        self._cabling, self._settings = cabling if knows_cabling else Cabling(), settings
        index = CableIndex(cabling)
        ports = [
            (name, rack, adapter.name, socket.leaf.name if socket else "", position)
            for name, rack, adapters in nodes
            for position, (adapter, socket) in enumerate(
                zip(adapters, index.find(name, adapters), strict=True)
            )
        ]
        self.node, self.rack, self.nic, self.leaf, self.rail = map(
            np.array, zip(*ports, strict=True)
        )
        self._rows = [tuple(adapter.name for adapter in adapters) for *_, adapters in nodes]
        self._starts = np.cumsum([0, *map(len, self._rows)])
        size = len(ports)
        self.plane = np.full(size, -1)
        self.use, self.state, self.rate = np.full(size, 0.55), np.full(size, 4), np.full(size, RATE)
        #: By column, how fast a counter rises.
        self.per_packet = defaultdict(lambda: np.zeros(size))
        self.per_second = defaultdict(lambda: np.zeros(size))
        self.silent, self.unreadable = np.zeros((2, size), bool)
        self.totals = np.zeros((size, len(COLUMNS)))
        self._errors = np.zeros(len(nodes))
        self._sample_at = self.random.uniform(0, period, len(nodes))
        self._send_at = self.random.uniform(0, max(5, period), len(nodes))
        self._sampled = np.zeros((size, len(COLUMNS)), np.uint64)
        self._sampled_at, self._sent_at = np.zeros((2, len(nodes)))
        self._in_flight = []
        self.now = 0
        #: What a controller would have firing, by a name such as "loss leaf=r001-leaf0".
        self.alerts, self.causes = {}, {}
        #: Each firing and resolution, as (time, "+" or "-" and the name).
        self.log = []
        self.restart()

    def restart(self):
        self.detector = Detector(Thresholds(**self._settings))
        self.detector.restore(self.alerts.values())
        self.detector.set_cabling(self._cabling)
        for node in self._nodes:
            self.detector.place(*node)

    def where(self, **labels):
        masks = [np.isin(getattr(self, name), value) for name, value in labels.items()]
        return np.logical_and.reduce([np.ones(len(self.node), bool), *masks])

    def lose(self, ratio, **labels):
        for column in ("port_rcv_errors", "packet_seq_err"):
            self.per_packet[column][self.where(**labels)] = ratio

    def resend(self, ratio, **labels):
        self.per_packet["packet_seq_err"][self.where(**labels)] = ratio

    def stall(self, fraction, **labels):
        self.per_second["stalled_microseconds"][self.where(**labels)] = fraction * 1e6

    def clear(self):
        self.per_packet.clear()
        self.per_second.clear()

    def run(self, seconds):
        """Returns what fired and resolved meanwhile."""
        known = len(self.log)
        for _ in range(seconds):
            for node, table in self.step():
                self.detector.observe(node, table)
            self.judge()
        return [entry for _, entry in self.log[known:]]

    def step(self):
        """One second of traffic. Returns the tables that reach the controller in it."""
        self.now += 1
        sent = self.use * self.rate * (self.state == 4)
        self.totals[:, AT["tx_bytes"] : AT["rx_bytes"] + 1] += sent[:, None]
        self.totals[:, AT["tx_packets"] : AT["rx_packets"] + 1] += sent[:, None] / 4096
        for column, ratio in self.per_packet.items():
            self.totals[:, AT[column]] += self.random.poisson(ratio * sent / 4096)
        for column, rise in self.per_second.items():
            self.totals[:, AT[column]] += rise
        arriving, self._in_flight = self._in_flight, []
        for sample in self._publish():
            (self._in_flight if self.random.random() < 0.5 else arriving).append(sample)
        return arriving

    def _publish(self):
        samples = self._sample_at <= self.now
        self._sample_at[samples] += self._period * self.random.uniform(0.9, 1.1, samples.sum())
        self._sampled_at[samples] = self.now
        values = self.totals.astype(np.uint64)
        values[:, _NARROW] = np.where(
            values[:, _NARROW] >= _FULL, np.uint64(BLIND), values[:, _NARROW]
        )
        errors = np.add.reduceat(values[:, _ERRORS].sum(axis=1) % 2**50, self._starts[:-1])
        values[:, AT["state"]], values[:, AT["rate_bytes_per_second"]] = self.state, self.rate
        values[self.unreadable] = MISSING
        values[:, AT["rail"]], values[:, AT["plane"]] = self.rail, self.plane.astype(np.uint64)
        sampled_ports = samples.repeat(np.diff(self._starts))
        self._sampled[sampled_ports] = values[sampled_ports]
        sends = (self._send_at <= self.now) | (samples & (errors != self._errors))
        self._errors[samples] = errors[samples]
        self._send_at[sends] = self.now + max(5, self._period)
        sends &= (self._sampled_at > self._sent_at) & ~self.silent[self._starts[:-1]]
        self._sent_at[sends] = self._sampled_at[sends]
        for n in np.flatnonzero(sends):
            packed = array("Q", self._sampled[self._starts[n] : self._starts[n + 1]].tobytes())
            yield self._nodes[n][0], Table(self._rows[n], COLUMNS, packed, self._sampled_at[n])

    def judge(self):
        self.causes = {title(c.name, c.labels): c for c in self.detector.judge(self.now)}
        undecided = self.detector.undecided
        for name, cause in self.causes.items():
            if name not in self.alerts:
                self.log.append((self.now, f"+{name}"))
            self.alerts[name] = Alert(
                cause.name,
                cause.labels,
                cause.severity,
                cause.annotations,
                0,
                detection=cause.detection,
            )
        for name, alert in list(self.alerts.items()):
            if name not in self.causes and alert.key not in undecided:
                self.log.append((self.now, f"-{name}"))
                del self.alerts[name]


def title(name, labels):
    kind = {"ScaleOutPacketLoss": "loss", "ScaleOutCongestion": "congestion"}[name]
    return " ".join([kind, *(f"{label}={labels[label]}" for label in sorted(labels, reverse=True))])


def running(count=2, *, layout=None, **settings):
    fabric = Fabric(*(layout or racks(count)), **settings)
    assert fabric.run(max(10, 3 * settings.get("period", 1))) == []
    return fabric


def nodes(first, last, rack="r001"):
    return [f"{rack}-n{number:02}" for number in range(first, last + 1)]


def verdicts(fabric):
    return [cause.verdict for cause in fabric.causes.values()]
