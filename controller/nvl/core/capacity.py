"""An index of free nodes, so that choosing a rack costs the same in a fleet of any size."""

import bisect
from collections.abc import Container, Iterator
from typing import NamedTuple

from nvl.core.node import natural


class Room(NamedTuple):
    """A rack's free nodes: how many, and how many of those are not degraded."""

    free: int
    clean: int


class Capacity:
    def __init__(self) -> None:
        # By rack id and node name: whether the free node is clean.
        self._free: dict[str, dict[str, bool]] = {}
        self._rack_of: dict[str, str] = {}
        # Racks with equal room are equally good, so a choice looks at one of each kind.
        self._racks: dict[Room, list[tuple[str, str]]] = {}
        self._listed: dict[str, tuple[Room, tuple[str, str]]] = {}

    def __len__(self) -> int:
        return len(self._rack_of)

    def __contains__(self, node: str) -> bool:
        return node in self._rack_of

    def add(self, node: str, rack_id: str, rack_name: str, *, clean: bool) -> bool:
        """Returns whether this is news."""
        if self._free.get(rack_id, {}).get(node) == clean:
            return False
        self.discard(node)
        self._rack_of[node] = rack_id
        self._free.setdefault(rack_id, {})[node] = clean
        self._relist(rack_id, rack_name)
        return True

    def discard(self, node: str) -> None:
        if (rack_id := self._rack_of.pop(node, None)) is not None:
            del self._free[rack_id][node]
            self._relist(rack_id, "")

    def free_nodes(self, rack_id: str) -> list[str]:
        return list(self._free.get(rack_id, ()))

    def slices_that_fit(self, size: int) -> int:
        return sum(room.free // size * len(racks) for room, racks in self._racks.items())

    def one_rack_of_each_room(self, skip: Container[str]) -> Iterator[tuple[str, Room]]:
        for room, racks in self._racks.items():
            rack_id = next((rack_id for _, rack_id in racks if rack_id not in skip), None)
            if rack_id is not None:
                yield rack_id, room

    def _relist(self, rack_id: str, rack_name: str) -> None:
        if rack_id in self._listed:
            room, entry = self._listed.pop(rack_id)
            racks = self._racks[room]
            del racks[bisect.bisect_left(racks, entry)]
            if not racks:
                del self._racks[room]
        else:
            entry = (natural(rack_name), rack_id)
        nodes = self._free[rack_id]
        if not nodes:
            del self._free[rack_id]
            return
        room = Room(len(nodes), sum(nodes.values()))
        bisect.insort(self._racks.setdefault(room, []), entry)
        self._listed[rack_id] = (room, entry)
