"""The history in etcd: a bounded log of compressed batches, from which each controller fills its
own file.

Under the prefix:

    history         the `Head`, which each append changes
    history/N-SIZE  a deflated batch. N rises, and is about the time in microseconds

A batch is harmless to take twice or late, so an append needs no lease, and never makes a commit
wait for its turn.
"""

import json
from typing import Any, NamedTuple

from aetcd import rpc

from nvl.controller.config.etcd import EtcdConfig
from nvl.controller.store.etcd_client import Etcd, EtcdError
from nvl.controller.store.interface import StoreError, after

_HEAD = "history"
#: What etcd adds to each key, about.
_OVERHEAD_BYTES = 200
_READ_AT_ONCE, _TRIMMED_AT_ONCE = 8, 500


class Head(NamedTuple):
    #: The number of the log's first batch ever, which tells one log from another.
    origin: int = 0
    last: int = 0
    #: The latest batch that was dropped for lack of room.
    dropped: int = 0
    size: int = 0


class EtcdLog:
    """Everything raises `StoreError`."""

    def __init__(self, config: EtcdConfig) -> None:
        self._key, self._etcd = config.key, Etcd(config)
        self._revision = 0

    async def close(self) -> None:
        await self._etcd.close()

    async def head(self) -> Head:
        found = (await self._call("Range", rpc.RangeRequest(key=self._key(_HEAD)))).kvs
        self._revision = found[0].mod_revision if found else 0
        try:
            return Head(*map(int, json.loads(found[0].value))) if found else Head()
        except (ValueError, TypeError):
            name = self._key(_HEAD).decode()
            raise StoreError(
                f"the history in etcd is damaged; run `etcdctl del --prefix {name}`, and the "
                "leader will write it again"
            ) from None

    async def read(self, after_number: int) -> list[tuple[int, bytes]]:
        """The next few batches, with their numbers."""
        found = await self._range(after_number + 1, limit=_READ_AT_ONCE)
        return [(self._parse(pair.key)[0], pair.value) for pair in found]

    async def append(self, head: Head, batch: bytes, most_bytes: int, expired_at: float) -> Head:
        """`head` is the one last read. The oldest batches go in the same transaction."""
        number, size = after(head.last), len(batch) + _OVERHEAD_BYTES
        new = Head(head.origin or number, number, head.dropped, head.size + size)
        expired, end = expired_at * 1e6, 0
        for pair in await self._range(0, limit=_TRIMMED_AT_ONCE, keys_only=True):
            oldest, freed = self._parse(pair.key)
            if new.size <= most_bytes and oldest > expired:
                break
            new, end = new._replace(dropped=oldest, size=new.size - freed), oldest + 1
        key = self._key(_HEAD)
        puts = {self._name(number) + b"-%d" % size: batch, key: json.dumps(new).encode()}
        trim = rpc.DeleteRangeRequest(key=self._name(0), range_end=self._name(end) + b"\0")
        request = rpc.TxnRequest(
            compare=[rpc.Compare(key=key, target=rpc.Compare.MOD, mod_revision=self._revision)],
            success=[
                rpc.RequestOp(request_delete_range=trim),
                *(
                    rpc.RequestOp(request_put=rpc.PutRequest(key=k, value=v))
                    for k, v in puts.items()
                ),
            ],
        )
        if not (answer := await self._call("Txn", request)).succeeded:
            raise StoreError("another controller has just added to the history in etcd")
        self._revision = answer.header.revision
        return new

    async def _range(self, first: int, **fields: Any) -> Any:
        request = rpc.RangeRequest(
            key=self._name(first), range_end=self._key("history/:"), **fields
        )
        return (await self._call("Range", request)).kvs

    def _name(self, number: int) -> bytes:
        return self._key(f"history/{number:020}")

    def _parse(self, key: bytes) -> tuple[int, int]:
        number, _, size = key.rpartition(b"/")[2].partition(b"-")
        if not (number.isdigit() and size.isdigit()):
            raise StoreError(f"the key {key[:200]!r} in etcd is not the history's; delete it")
        return int(number), int(size)

    async def _call(self, method: str, request: Any) -> Any:
        try:
            return await self._etcd.call(method, request, 2)
        except EtcdError as error:
            raise StoreError(f"cannot share the history through etcd: {error}") from None
