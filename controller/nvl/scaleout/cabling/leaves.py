"""Which leaf each port is cabled to, and each leaf's rail and plane.

The fields of `Cabling`, `Leaf` and `Cable` are the stored format: add only fields with defaults.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from nvl.core.state.node import natural
from nvl.scaleout.cabling.rails import infer_rails
from nvl.scaleout.cabling.wiring import Wiring

# An interface and its RDMA device are named from one stem: enp3s0f0np0 and rocep3s0f0.
_STEM = re.compile(r"(?:roce|eth|en)(?=[_pso])(.*?)(?:np[0-9]+)?")


class Cable(NamedTuple):
    """A tuple, so that it is stored without its field names."""

    leaf_port: str
    guid: str = ""
    #: The port's number on its NIC.
    number: int = 1
    #: Only where there is no GUID.
    node: str = ""
    nic: str = ""


@dataclass(frozen=True, slots=True)
class Leaf:
    name: str
    rail: int | None
    plane: int | None
    cables: tuple[Cable, ...]


@dataclass(frozen=True, slots=True)
class Cabling:
    leaves: tuple[Leaf, ...] = ()

    @classmethod
    def of(cls, wiring: Wiring) -> Self:
        names, slots = wiring.switch_names(), infer_rails(wiring).leaves
        cables = defaultdict(list)
        for link in wiring.hosts:
            named = ("", "") if link.guid else (link.node, link.nic)
            cables[link.switch].append(Cable(link.switch_port, link.guid, link.number, *named))
        leaves = []
        for key in sorted(cables, key=lambda key: natural(names[key])):
            rail, plane = slots.get(key, (None, None))
            leaves.append(Leaf(names[key], rail, plane, tuple(cables[key])))
        return cls(tuple(leaves))


class Adapter(NamedTuple):
    """A port as its own node knows it."""

    #: The device, followed by "/PORT" for any port but the first.
    name: str
    guid: str = ""
    #: A RoCE port's network interface.
    interface: str = ""


class Socket(NamedTuple):
    leaf: Leaf
    port: str


class CableIndex:
    def __init__(self, cabling: Cabling) -> None:
        self._by_guid: dict[tuple[str, int], Socket] = {}
        self._by_name: dict[tuple[str, str], Socket] = {}
        for leaf in cabling.leaves:
            for cable in leaf.cables:
                if cable.guid:
                    self._by_guid[cable.guid, cable.number] = Socket(leaf, cable.leaf_port)
                elif cable.node:
                    self._by_name[_key(cable.node, cable.nic)] = Socket(leaf, cable.leaf_port)

    def find(self, node: str, adapters: Sequence[Adapter]) -> list[Socket | None]:
        own = {adapter.guid for adapter in adapters}
        return [
            self._with_guid(adapter, own)
            or self._by_name.get(_key(node, adapter.name))
            or (self._by_name.get(_key(node, adapter.interface)) if adapter.interface else None)
            for adapter in adapters
        ]

    def _with_guid(self, adapter: Adapter, own: set[str]) -> Socket | None:
        if not re.fullmatch(r"[0-9a-f]{16}", adapter.guid):
            return None
        suffix = re.search(r"/([0-9]{1,3})$", adapter.name)
        number = int(suffix[1]) if suffix else 1
        # Some captures give the port's GUID, which older NICs count up from the node's.
        port_guid = f"{int(adapter.guid, 16) + number:016x}"
        return self._by_guid.get((adapter.guid, number)) or (
            None if port_guid in own else self._by_guid.get((port_guid, number))
        )


def _key(node: str, nic: str) -> tuple[str, str]:
    stem = _STEM.fullmatch(nic.lower())
    return node.lower().partition(".")[0], stem[1] if stem else nic.lower()
