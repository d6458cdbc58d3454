"""A cabling as a stream of messages, and back again. Both ends hold it to the same limits."""

import re
from collections.abc import Iterator

from nvl.common.text import printable, shorten
from nvl.proto.v1 import fabric_pb2 as pb
from nvl.scaleout.cabling.leaves import Cable, Cabling, Leaf
from nvl.scaleout.cabling.wiring import BadCabling

MAX_CABLES = 1 << 19
MAX_LEAVES = 1 << 15
MAX_LEAF_CABLES = 1024
MAX_BYTES = 32 << 20
# With JSON's quoting, a leaf of this size still fits one record of the store.
_MAX_LEAF_BYTES = 128 << 10
_MAX_NAME_LENGTH = 256
_MAX_NUMBER = 999
# The controller takes a piece in without a pause, so this bounds how long a swap waits for it.
_PIECE_BYTES = 32 << 10
_GUID = re.compile(r"(?:[0-9a-f]{16})?")


def pieces(cabling: Cabling, source: str) -> list[pb.CablingPiece]:
    """Raises `BadCabling` for a cabling that the controller would refuse."""
    source = shorten(printable(source), _MAX_NAME_LENGTH)
    parts, size = [pb.CablingPiece(source=source, total_leaves=len(cabling.leaves))], 0
    for message in _leaves(cabling):
        if size and size + message.ByteSize() > _PIECE_BYTES:
            parts.append(pb.CablingPiece())
            size = 0
        parts[-1].leaves.append(message)
        size += message.ByteSize()
    assembly = Assembly()
    for part in parts:
        assembly.add(part)
    assembly.finish()
    return parts


def _leaves(cabling: Cabling) -> Iterator[pb.Leaf]:
    for leaf in cabling.leaves:
        _check_numbers(leaf.name, [cable.number for cable in leaf.cables])
        cables = [pb.Cable(**cable._asdict()) for cable in leaf.cables]
        yield pb.Leaf(name=leaf.name, rail=leaf.rail, plane=leaf.plane, cables=cables)


class Assembly:
    """Its methods raise `BadCabling`."""

    def __init__(self) -> None:
        self.source = ""
        self._expected: int | None = None
        self._leaves: dict[str, Leaf] = {}
        self._cables = self._bytes = 0

    def add(self, piece: pb.CablingPiece) -> None:
        if self._expected is None:
            self.source = shorten(piece.source, _MAX_NAME_LENGTH)
            self._expected = piece.total_leaves
        self._bytes += piece.ByteSize()
        self._cables += sum(len(leaf.cables) for leaf in piece.leaves)
        for count, limit, what in (
            (len(self._leaves) + len(piece.leaves), MAX_LEAVES, "leaves"),
            (self._cables, MAX_CABLES, "cables"),
            (self._bytes, MAX_BYTES, "bytes"),
        ):
            if count > limit:
                raise BadCabling(f"the cabling is over the limit of {limit:,} {what}")
        for message in piece.leaves:
            if message.name in self._leaves:
                raise BadCabling(f"two leaves are named {message.name[:80]!r}")
            self._leaves[message.name] = _leaf(message)

    def finish(self) -> Cabling:
        if len(self._leaves) != (self._expected or 0):
            raise BadCabling(
                f"the cabling has {len(self._leaves):,} of its {self._expected:,} leaves"
            )
        if not self._leaves:
            raise BadCabling("the cabling has no cable between a switch and a host")
        return Cabling(tuple(self._leaves.values()))


def _leaf(message: pb.Leaf) -> Leaf:
    name = message.name
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise BadCabling(
            f"{name[:80]!r} cannot be a leaf's name; use 1 to {_MAX_NAME_LENGTH} printable "
            "characters"
        )
    if not 0 < len(message.cables) <= MAX_LEAF_CABLES:
        raise BadCabling(
            f"the leaf {name!r} has {len(message.cables):,} cables, where a leaf has 1 to "
            f"{MAX_LEAF_CABLES:,}; does the leaf column name each switch?"
        )
    if message.ByteSize() > _MAX_LEAF_BYTES:
        raise BadCabling(f"the names on the leaf {name!r} take over {_MAX_LEAF_BYTES:,} bytes")
    cables = tuple(Cable(c.leaf_port, c.guid, c.number, c.node, c.nic) for c in message.cables)
    _check_numbers(name, [message.rail, message.plane, *(cable.number for cable in cables)])
    for cable in cables:
        if not _GUID.fullmatch(cable.guid):
            raise BadCabling(f"on the leaf {name!r}, {cable.guid[:80]!r} is not a GUID")
        if max(len(cable.leaf_port), len(cable.node), len(cable.nic)) > _MAX_NAME_LENGTH:
            raise BadCabling(
                f"on the leaf {name!r}, a name is over {_MAX_NAME_LENGTH} characters long"
            )
    rail = message.rail if message.HasField("rail") else None
    return Leaf(name, rail, message.plane if message.HasField("plane") else None, cables)


def _check_numbers(leaf: str, numbers: list[int]) -> None:
    if max(numbers, default=0) > _MAX_NUMBER:
        raise BadCabling(
            f"on the leaf {leaf!r}, a rail, plane or port number is over {_MAX_NUMBER}"
        )
