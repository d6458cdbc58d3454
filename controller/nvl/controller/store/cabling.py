"""The cabling's records: pieces of a generation, and one record that says which is current.

A large cabling fits no single commit, so its pieces are written first. Until the last commit they
are nobody's, and a crash leaves the earlier cabling whole.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from nvl.controller.store.interface import DamagedRecord, Store, StoreError
from nvl.scaleout.cabling.leaves import Cabling, Leaf

T = TypeVar("T")

_CURRENT = "cabling/current"
_PIECES = "cabling-piece/"
# A swap's commit may wait behind one piece's.
_PIECE_BYTES = 128 << 10
_RECORDS_AT_ONCE = 100


@dataclass(frozen=True)
class Manifest:
    """Its fields are the stored format: add only fields that have defaults."""

    generation: int
    pieces: int
    leaves: int
    cables: int
    source: str
    actor: str
    at: float

    @property
    def keys(self) -> list[str]:
        return [_key(self.generation, number) for number in range(self.pieces)]


_MANIFEST = TypeAdapter(Manifest)
_LEAF = TypeAdapter(Leaf)
_PIECE = TypeAdapter(list[Leaf])


class CablingStore:
    def __init__(self, store: Store) -> None:
        self._store = store
        stored = store.load()
        #: Also those that an import left behind when it was cut short.
        self._piece_keys = {key for key in stored if key.startswith(_PIECES)}
        self.manifest, self.cabling = decode_cabling(stored)

    async def replace(self, cabling: Cabling, source: str, actor: str, at: float) -> Manifest:
        """One call at a time. After a `StoreError`, the earlier cabling still holds."""
        generation, count = self.manifest.generation + 1 if self.manifest else 1, 0
        try:
            for piece in _pieces(cabling):
                self._piece_keys.add(key := _key(generation, count))
                await self._store.commit({key: piece})
                count += 1
            cables = sum(len(leaf.cables) for leaf in cabling.leaves)
            manifest = Manifest(generation, count, len(cabling.leaves), cables, source, actor, at)
            await self._store.commit({_CURRENT: _MANIFEST.dump_json(manifest)})
            self.manifest, self.cabling = manifest, cabling
        finally:
            # What cannot be deleted now goes with the next import.
            with contextlib.suppress(StoreError):
                await self._sweep()
        return manifest

    async def _sweep(self) -> None:
        unused = sorted(self._piece_keys.difference(self.manifest.keys if self.manifest else ()))
        for start in range(0, len(unused), _RECORDS_AT_ONCE):
            keys = unused[start : start + _RECORDS_AT_ONCE]
            await self._store.commit(dict.fromkeys(keys))
            self._piece_keys.difference_update(keys)


def decode_cabling(stored: Mapping[str, bytes]) -> tuple[Manifest | None, Cabling]:
    manifest = _decode(_MANIFEST, stored, _CURRENT) if _CURRENT in stored else None
    keys = manifest.keys if manifest else []
    return manifest, Cabling(tuple(x for key in keys for x in _decode(_PIECE, stored, key)))


def cabling_records(stored: Mapping[str, bytes]) -> dict[str, bytes]:
    manifest, _ = decode_cabling(stored)
    return {key: stored[key] for key in (_CURRENT, *manifest.keys)} if manifest else {}


def _key(generation: int, number: int) -> str:
    return f"{_PIECES}{generation:020}/{number:06}"


def _pieces(cabling: Cabling) -> Iterator[bytes]:
    leaves: list[bytes] = []
    size = 0
    for leaf in map(_LEAF.dump_json, cabling.leaves):
        if leaves and size + len(leaf) > _PIECE_BYTES:
            yield b"[%s]" % b",".join(leaves)
            leaves, size = [], 0
        leaves.append(leaf)
        size += len(leaf)
    yield b"[%s]" % b",".join(leaves)


def _decode(adapter: TypeAdapter[T], stored: Mapping[str, bytes], key: str) -> T:
    try:
        return adapter.validate_json(stored[key])
    except (KeyError, ValidationError):
        raise DamagedRecord(key, "missing or damaged") from None
