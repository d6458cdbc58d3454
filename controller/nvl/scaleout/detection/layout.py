"""Every watched port's place: its node, rack, leaf, rail and plane, as arrays by port."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from nvl.core.state.node import natural
from nvl.scaleout.cabling.leaves import Adapter, Socket
from nvl.scaleout.detection.symptoms import Ints, Mask

K = TypeVar("K", bound=Hashable)

#: The labels that name a part, in order of name. No labels means the whole scale-out network.
Part = tuple[tuple[str, str], ...]
UNKNOWN = -1


def part(**labels: object) -> Part:
    return tuple(sorted((name, str(value)) for name, value in labels.items()))


@dataclass(slots=True)
class Host:
    name: str
    rack: str
    adapters: tuple[Adapter, ...]
    sockets: list[Socket | None]
    #: Each port's rail and plane, as the node itself tells them.
    slots: list[tuple[int, int]]


class Layout:
    """A node's ports are next to each other, and nodes are in order of name.

    Without cabling, a rack's ports on one rail stand in for a leaf. Racks of one node are pooled
    for that, or nothing that they share could be told from faults of their own.
    """

    def __init__(self, hosts: Iterable[Host]) -> None:
        self.hosts = sorted(hosts, key=lambda host: natural(host.name))
        self.names = np.array([host.name for host in self.hosts], object)
        widths = [len(host.adapters) for host in self.hosts]
        self.node = np.repeat(np.arange(len(widths)), widths)
        self.size = len(self.node)
        self.first = dict(zip(self.names, np.cumsum([0, *widths]).tolist(), strict=False))
        self.nics = [adapter.name for host in self.hosts for adapter in host.adapters]
        self.sockets = [socket for host in self.hosts for socket in host.sockets]

        self.rack_names, rack = numbered(host.rack for host in self.hosts)
        self.rack = rack[self.node]
        rack_sizes = Counter(host.rack for host in self.hosts)
        pooled = [host.rack if rack_sizes[host.rack] > 1 else "" for host in self.hosts]
        racks = [pooled[node] for node in self.node.tolist()]
        #: Its rack is known, and has other nodes.
        self.is_racked = np.array([bool(rack) for rack in racks], bool)
        self.is_cabled = np.array([socket is not None for socket in self.sockets], bool)

        told = [slot for host in self.hosts for slot in host.slots]
        wired = _leaf_slots(self.sockets, told)
        slots = [
            wired.get(socket.leaf.name, slot) if socket else slot
            for socket, slot in zip(self.sockets, told, strict=True)
        ]
        self.rail, self.plane = np.array(slots, np.int64).reshape(-1, 2).T.copy()
        #: A number for each rail, UNKNOWN included, to count by.
        self.rail_group = numbered(self.rail.tolist())[1]
        cells = [(rack, *slot) for rack, slot in zip(racks, slots, strict=True)]
        #: A rack's ports on one rail and plane.
        self.cell = numbered(cells)[1]
        leaves, self.leaf = numbered(
            socket.leaf.name if socket else cell
            for socket, cell in zip(self.sockets, cells, strict=True)
        )
        self.leaf_parts = [_leaf_part(leaf) for leaf in leaves]
        # A leaf that carries several rails is on none.
        on = [wired.get(x, (UNKNOWN, UNKNOWN)) if isinstance(x, str) else x[1:] for x in leaves]
        self.leaf_rail, self.leaf_plane = np.array(on, np.int64).reshape(-1, 2).T.copy()
        self.planes = sorted(set(self.leaf_plane.tolist()) - {UNKNOWN})
        self.leaf_sizes, self.cell_sizes = np.bincount(self.leaf), np.bincount(self.cell)
        self.cell_rack = np.zeros(len(self.cell_sizes), np.int64)
        self.cell_rack[self.cell] = self.rack
        self._leaves = {labels: number for number, labels in enumerate(self.leaf_parts)}

    def node_name(self, port: int) -> str:
        return self.hosts[int(self.node[port])].name

    def ports_of(self, node: str) -> range:
        if (first := self.first.get(node)) is None:
            return range(0)
        return range(first, first + len(self.hosts[self.node[first]].adapters))

    def scope(self, labels: Mapping[str, str]) -> Mask:
        """The ports of a part. It has none if it is not known."""
        if "node" in labels:
            ports = np.zeros(self.size, bool)
            for port in self.ports_of(labels["node"]):
                ports[port] = labels.get("nic", self.nics[port]) == self.nics[port]
            return ports
        ports = np.ones(self.size, bool)
        if "leaf" in labels:
            ports &= self.leaf == self._leaves.get(part(leaf=labels["leaf"]), UNKNOWN)
        if "rack" in labels:
            known = labels["rack"] in self.rack_names
            ports &= self.rack == (self.rack_names.index(labels["rack"]) if known else UNKNOWN)
        for name, numbers in (("rail", self.rail), ("plane", self.plane)):
            if name in labels:
                ports &= numbers == int(labels[name])
        return ports


def numbered(keys: Iterable[K]) -> tuple[list[K], Ints]:
    numbers: dict[K, int] = {}
    found = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    return list(numbers), found


def _leaf_slots(
    sockets: Sequence[Socket | None], told: Sequence[tuple[int, int]]
) -> dict[str, tuple[int, int]]:
    """By leaf, its rail and plane: from the cabling, or else from what most of its nodes say."""
    votes: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for socket, (rail, plane) in zip(sockets, told, strict=True):
        if socket:
            leaf = socket.leaf
            slot = (
                rail if leaf.rail is None else leaf.rail,
                plane if leaf.plane is None else leaf.plane,
            )
            votes[leaf.name].append(slot)
    winners = {name: Counter(slots).most_common(1)[0] for name, slots in votes.items()}
    return {name: slot for name, (slot, n) in winners.items() if 3 * n >= 2 * len(votes[name])}


def _leaf_part(leaf: str | tuple[str, int, int]) -> Part:
    if isinstance(leaf, str):
        return part(leaf=leaf)
    labels = dict(zip(("rack", "rail", "plane"), leaf, strict=True))
    return part(**{name: value for name, value in labels.items() if value not in ("", UNKNOWN)})
