"""The scale-out detector: port counters in, causes out. The caller brings the time."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nvl.core.state.alert import Alert, AlertName, alert_key
from nvl.scaleout.cabling.leaves import Adapter, CableIndex, Cabling
from nvl.scaleout.detection import causes
from nvl.scaleout.detection.causes import Cause
from nvl.scaleout.detection.inherited import Inherited
from nvl.scaleout.detection.layout import UNKNOWN, Host, Layout, Part, part
from nvl.scaleout.detection.localise import ALERTS, Localiser, Standing, is_shared
from nvl.scaleout.detection.persistence import Rules
from nvl.scaleout.detection.ports import Batch, Ports
from nvl.scaleout.detection.symptoms import COLUMNS, MISSING, PLANE, RAIL, Ints, Mask
from nvl.scaleout.detection.thresholds import Thresholds
from nvl.scaleout.detection.views import View

# A batch that stays in the processor's cache costs the same for each port, whatever the fleet.
_BATCH_NODES = 512
_MOST_RAILS = 1000


class Counters(Protocol):
    """The ports table of telemetry.proto, unpacked."""

    @property
    def rows(self) -> tuple[str, ...]: ...
    @property
    def columns(self) -> tuple[str, ...]: ...
    @property
    def values(self) -> "array[int]": ...
    @property
    def read_at_seconds(self) -> float: ...


class _Shape(NamedTuple):
    """A node's table as last seen. Its names change rarely, so they are not looked up each time."""

    rows: tuple[str, ...]
    columns: tuple[str, ...]
    #: The same for tables that can be read together: the number of rows and of columns, then
    #: where each of COLUMNS is. Empty if the rows are not the node's ports.
    key: bytes


class Detector:
    """`place` each node, `observe` its tables as they come, and `judge` about once a second."""

    def __init__(self, thresholds: Thresholds) -> None:
        self._limits = thresholds
        self._rules = Rules(thresholds)
        self._cables = CableIndex(Cabling())
        self._hosts: dict[str, Host] = {}
        self._jobs: dict[str, str] = {}
        self._shapes: dict[str, _Shape] = {}
        self._pending: dict[str, Counters] = {}
        self._ports = Ports(Layout([]))
        #: The ports have to be laid out afresh.
        self.is_stale = False
        self._firing: dict[tuple[AlertName, Part], Ints] = {}
        self._inherited: dict[tuple[AlertName, Part], Inherited] = {}
        self._began_at: float | None = None
        #: The nodes that are known to be out of contact. Views show nothing of them as current.
        self.absent: list[str] = []
        #: As of the last `judge`.
        self.causes: list[Cause] = []

    def restore(self, alerts: Iterable[Alert]) -> None:
        """Take over an earlier controller's alerts. Give the nodes and cabling before `judge`."""
        for alert in alerts:
            if alert.name in ALERTS:
                key = alert.name, part(**alert.subject)
                self._inherited[key] = Inherited.of(alert, self._rules)

    @property
    def undecided(self) -> set[str]:
        """The keys of restored alerts that must be left as they are, for want of evidence."""
        return {alert_key(name, dict(labels)) for name, labels in self._inherited}

    def set_cabling(self, cabling: Cabling) -> None:
        self._cables, self.is_stale = CableIndex(cabling), True
        for host in self._hosts.values():
            host.sockets = self._cables.find(host.name, host.adapters)

    def place(self, node: str, rack: str, adapters: Sequence[Adapter]) -> None:
        """`rack` is empty if unknown. A node that names no ports keeps those that it had."""
        old = self._hosts.get(node)
        ports = tuple(adapters) or (old.adapters if old else ())
        if not ports or (old and (old.rack, old.adapters) == (rack, ports)):
            return
        known = {a.name: s for a, s in zip(old.adapters, old.slots, strict=True)} if old else {}
        slots = [known.get(port.name, (position, UNKNOWN)) for position, port in enumerate(ports)]
        self._hosts[node] = Host(node, rack, ports, self._cables.find(node, ports), slots)
        self._shapes.pop(node, None)
        self.is_stale = True

    def set_jobs(self, jobs: Mapping[str, str]) -> None:
        """By node, the job that it is running. A fault echoes only within its own job."""
        if jobs != self._jobs:
            self._jobs = dict(jobs)
            self._ports.set_jobs(jobs)

    def forget(self, node: str) -> None:
        self.is_stale |= self._hosts.pop(node, None) is not None
        self._shapes.pop(node, None)

    def start_afresh(self, node: str) -> None:
        """A person vouches for it. Whatever is still wrong with its ports must last anew."""
        self._ports.start_afresh(node)
        self._inherited = {
            key: alert for key, alert in self._inherited.items() if ("node", node) not in key[1]
        }

    def observe(self, node: str, table: Counters) -> None:
        """Counters only rise, so a later table before the next `judge` replaces this one."""
        self._pending[node] = table

    def judge(self, now: float) -> list[Cause]:
        """Every cause that holds. Any other alert of theirs has ended, unless it is `undecided`."""
        self._began_at = now if self._began_at is None else self._began_at
        self.rearrange()
        for alert in self._inherited.values():
            alert.follow(self._ports)
        for batch in self._batches():
            self._note_slots(batch)
            self._ports.take(batch, self._limits, self._rules, now)
        self.rearrange()

        localiser = Localiser(self._ports, self._limits, now)
        localiser.run({name: self._standing(name) for name in ALERTS})
        self._firing = {key: culprit.ports for key, culprit in localiser.culprits.items()}
        awaits_nodes = now < self._began_at + self._limits.idle_resolve_seconds
        self._inherited = {
            key: alert
            for key, alert in self._inherited.items()
            if key not in self._firing
            and alert.may_hold(self._ports, localiser.explained[key[0]], awaits_nodes=awaits_nodes)
        }
        self.causes = [
            causes.describe(name, blamed, culprit, self._ports, self._rules)
            for (name, blamed), culprit in localiser.culprits.items()
        ]
        return self.causes

    def view(self, now: float) -> View:
        """For reading at once: it is not a copy."""
        return View(self._ports, now, self.absent)

    def is_shared(self, name: AlertName, labels: Mapping[str, str]) -> bool:
        """Whether this is a node's part, and lies within a wider one that is blamed."""
        if "node" not in labels:
            return False
        return bool((self._ports.layout.scope(labels) & self._standing(name).shared).any())

    def alerts_on(self, nodes: Iterable[str], nic: str | None = None) -> set[str]:
        """The keys of the alerts that cover any of these nodes' ports."""
        layout = self._ports.layout
        asked = np.zeros(layout.size, bool)
        asked[[p for n in nodes for p in layout.ports_of(n) if nic in (None, layout.nics[p])]] = 1
        covered = self._firing | {
            key: np.flatnonzero(layout.scope(alert.labels))
            for key, alert in self._inherited.items()
        }
        return {alert_key(name, dict(on)) for (name, on), at in covered.items() if asked[at].any()}

    def _standing(self, name: AlertName) -> Standing:
        covered, shared, undecided = np.zeros((3, self._ports.layout.size), bool)
        parts = set()
        for (alert, blamed), ports in self._firing.items():
            if alert is name:
                parts.add(blamed)
                covered[ports] = True
                shared[ports] |= is_shared(blamed)
        for (alert, blamed), inherited in self._inherited.items():
            if alert is name:
                parts.add(blamed)
                scope = self._ports.layout.scope(inherited.labels)
                undecided |= scope
                covered |= scope & ("node" in inherited.labels)
        return Standing(parts, covered, shared, undecided)

    def rearrange(self) -> None:
        """`judge` does this itself. It is slow in a large fleet, so a caller may do it first."""
        if not self.is_stale:
            return
        old, self.is_stale = self._ports, False
        self._ports = Ports(Layout(self._hosts.values()))
        moved = self._ports.adopt(old)
        self._ports.set_jobs(self._jobs)
        self._firing = {key: moved[at][moved[at] >= 0] for key, at in self._firing.items()}

    def _batches(self) -> Iterator[Batch]:
        pending, self._pending = self._pending, {}
        alike: dict[bytes, list[str]] = defaultdict(list)
        for node, table in pending.items():
            shape = self._shapes.get(node)
            if not shape or shape.rows is not table.rows or shape.columns is not table.columns:
                if node not in self._hosts:
                    continue
                shape = self._shapes[node] = _shape(table, self._hosts[node])
            alike[shape.key].append(node)
        alike.pop(b"", None)
        first = self._ports.layout.first
        for key, nodes in alike.items():
            shape_numbers = np.frombuffer(key, np.int64)
            (width, columns), places = shape_numbers[:2].tolist(), shape_numbers[2:]
            for start in range(0, len(nodes), _BATCH_NODES):
                some = nodes[start : start + _BATCH_NODES]
                tables = [pending[node] for node in some]
                raw = np.frombuffer(b"".join([table.values for table in tables]), np.int64)
                values = raw.reshape(-1, columns).take(places, axis=1)
                values[:, places < 0] = MISSING
                ports = np.array([first[node] for node in some])[:, None] + np.arange(width)
                read_at = np.array([table.read_at_seconds for table in tables]).repeat(width)
                yield Batch(ports.ravel(), values, read_at, width)

    def _note_slots(self, batch: Batch) -> None:
        layout, told = self._ports.layout, batch.values[:, RAIL : PLANE + 1]
        differs: Mask = told != self._ports.values[:, RAIL : PLANE + 1][batch.ports]
        for row in np.flatnonzero(differs) // 2:
            port = batch.ports[row]
            host = layout.hosts[layout.node[port]]
            rail, plane = (n if 0 <= n < _MOST_RAILS else UNKNOWN for n in told[row].tolist())
            position = port - layout.first[host.name]
            self.is_stale |= host.slots[position] != (rail, plane)
            host.slots[position] = rail, plane


def _shape(table: Counters, host: Host) -> _Shape:
    key = b""
    if table.columns and table.rows == tuple(adapter.name for adapter in host.adapters):
        places = {name: place for place, name in enumerate(table.columns)}
        numbers = [len(table.rows), len(table.columns), *(places.get(n, -1) for n in COLUMNS)]
        key = array("q", numbers).tobytes()
    return _Shape(table.rows, table.columns, key)
