"""Records as etcd keeps them, and how a commit is cut to fit its transactions."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Mapping

from aetcd import rpc

from nvl.controller.store.interface import StoreError, newer_format
from nvl.formats.store_version import FORMAT

#: For one transaction. etcd's defaults allow 128 operations and 1.5 MiB.
MOST_RECORDS, MOST_BYTES = 100, 1_000_000
_DEFLATE_FROM_BYTES = 32_000

#: By key under the prefix, as stored. None deletes.
Writes = Mapping[str, bytes | None]


def packed(records: Mapping[str, bytes | None]) -> Iterator[tuple[str, bytes | None]]:
    return ((f"record/{k}", None if v is None else _pack(k, v)) for k, v in records.items())


def _pack(key: str, value: bytes) -> bytes:
    is_large = len(value) >= _DEFLATE_FROM_BYTES
    stored = bytes([FORMAT, is_large]) + (zlib.compress(value, 1) if is_large else value)
    if len(stored) > MOST_BYTES:
        raise StoreError(f"the record {key} is over {MOST_BYTES:,} bytes, too large for etcd")
    return stored


def unpacked(writes: Writes) -> dict[str, bytes]:
    return {k.removeprefix("record/"): _unpack(k, v) for k, v in writes.items() if v is not None}


def _unpack(key: str, stored: bytes) -> bytes:
    if len(stored) >= 2 and stored[1] <= 1:
        if stored[0] > FORMAT:
            raise newer_format("the store in etcd", stored[0])
        with contextlib.suppress(zlib.error):
            return zlib.decompress(stored[2:]) if stored[1] else stored[2:]
    raise damaged(key)


def damaged(key: str) -> StoreError:
    return StoreError(
        f"{key} in etcd is damaged; set another etcd.prefix, and `nvlctl restore` a backup"
    )


def batches(
    writes: Iterable[tuple[str, bytes | None]], most_records: int = MOST_RECORDS
) -> Iterator[Writes]:
    batch: dict[str, bytes | None] = {}
    size = 0
    for key, value in writes:
        length = len(key) + len(value or b"")
        if batch and (len(batch) == most_records or size + length > MOST_BYTES):
            yield batch
            batch, size = {}, 0
        batch[key], size = value, size + length
    if batch:
        yield batch


def to_pieces(records: Mapping[str, bytes | None]) -> Iterator[bytes]:
    """A stored record is never empty, so an empty value can stand for a deletion."""
    for batch in batches(packed(records), 10_000):
        pairs = [rpc.KeyValue(key=key.encode(), value=value or b"") for key, value in batch.items()]
        yield rpc.RangeResponse(kvs=pairs).SerializeToString()


def from_piece(piece: bytes) -> Writes:
    return {p.key.decode(): p.value or None for p in rpc.RangeResponse.FromString(piece).kvs}
