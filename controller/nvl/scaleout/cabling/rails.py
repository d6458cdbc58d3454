"""Working out rails from the wiring: a leaf's rail is the NIC slot that its hosts agree on.

Switch names play no part. NIC names only order the NICs of one host, because the same slot is
`HCA-5` in one rack and `mlx5_4` in the next, and is the third rail in both.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from nvl.core.state.node import natural
from nvl.scaleout.cabling.wiring import HostLink, Wiring

T = TypeVar("T")

_RAIL = re.compile(r"(?:_r|rail)([0-9]{1,3})(?![0-9])")
_PLANE = re.compile(r"(?:_p|plane)([0-9]{1,3})(?![0-9])")
_PCI_NAME = re.compile(r"([a-z]+?)(p[0-9]+s.*)")


class Slot(NamedTuple):
    rail: int
    plane: int | None = None

    def __str__(self) -> str:
        return f"rail {self.rail}" + ("" if self.plane is None else f", plane {self.plane}")


@dataclass(frozen=True)
class Rails:
    #: Where each host port belongs, if that can be told.
    ports: dict[HostLink, Slot]
    #: By switch. Empty where the network is not built in rails.
    leaves: dict[str, Slot]


def infer_rails(wiring: Wiring) -> Rails:
    stated = {link: Slot(link.rail, link.plane) for link in wiring.hosts if link.rail is not None}
    ports = stated or _slots(wiring.hosts)
    votes: dict[str, Counter[Slot]] = defaultdict(Counter)
    for link, slot in ports.items():
        votes[link.switch][slot] += 1
    leaves, clear = {}, 0
    for switch, counts in votes.items():
        ((slot, count),) = counts.most_common(1)
        clear += 3 * count >= 2 * counts.total()
        if 2 * count > counts.total():
            leaves[switch] = slot
    # Elsewhere a leaf takes several NICs of each host, and no cable is on a wrong one.
    return Rails(ports, leaves if 2 * clear >= len(votes) else {})


def commonest(values: Iterable[T]) -> T | None:
    """The first of them, on a tie."""
    return next((value for value, _ in Counter(values).most_common(1)), None)


def _slots(links: Iterable[HostLink]) -> dict[HostLink, Slot]:
    by_node = defaultdict(list)
    for link in links:
        if link.node and link.nic:
            by_node[link.node.lower()].append(link)
    hosts = []
    for cabled in by_node.values():
        # A NIC that appears twice means that several machines answer to one name.
        if len(host := {_nic(link): link for link in cabled}) == len(cabled):
            hosts.append(host)
    # A full set of NICs is the largest that is at all usual. A lost leaf leaves whole racks short.
    sizes = Counter(len(host) for host in hosts if len(host) > 1)
    size = max((size for size, count in sizes.items() if 5 * count >= sizes.total()), default=0)
    full_sets = Counter(frozenset(host) for host in hosts if len(host) == size)
    usual = [names for names, _ in full_sets.most_common(16)]
    slots = {}
    for host in hosts:
        # Storage and management hosts have a port or two, on whichever leaf has room.
        if 2 * len(host) > size:
            near = (names for names in usual if names >= host.keys() or names <= host.keys())
            names = frozenset(host) if len(host) == size else next(near, frozenset())
            for rank, nic in enumerate(sorted(names)):
                if nic in host:
                    slots[host[nic]] = _named_slot(host[nic].nic) or Slot(rank)
    return slots


def _nic(link: HostLink) -> str:
    """A key that sorts a host's NICs in PCI order, as far as their names show it."""
    name = link.nic
    if found := re.fullmatch(r"(?i)HCA-([0-9]{1,3})", name):
        name = f"mlx5_{int(found[1]) - 1}"
    elif found := _PCI_NAME.fullmatch(name):
        # The kernel leaves PCI domain 0 out of a name: ibp3s0 comes before ibP2p3s0.
        name = f"{found[1]}P0{found[2]}"
    return natural(f"{name.lower()}/{link.number}")


def _named_slot(nic: str) -> Slot | None:
    rail, plane = _RAIL.search(nic), _PLANE.search(nic)
    return Slot(int(rail[1]), int(plane[1]) if plane else None) if rail else None
