"""The store on etcd, where several controllers take turns by a lease.

Under the prefix:

    leader      the leader's name, for as long as its lease lives
    sequence    changed by each transaction, which requires the value that the last one left
    record/KEY  a format byte, a byte that is 1 if the rest is deflated, and the record
    record/store  the epoch and the term
    journal/N   a piece of a commit that is too large for one transaction, until it is carried out
    journal/end once this is there, that commit is made, and whoever leads next finishes it
"""

import asyncio
import contextlib
import json
import secrets
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NoReturn

from aetcd import rpc
from google.protobuf.message import DecodeError

from nvl.controller.config.etcd import EtcdConfig
from nvl.controller.store import etcd_records as stored
from nvl.controller.store.etcd_client import Etcd, EtcdError, EtcdFull
from nvl.controller.store.etcd_space import HISTORY_SECONDS, EtcdSpace
from nvl.controller.store.interface import Deposed, StoreError, Turn, after, difference, update

#: Spans of keys, and how many records are read at once. Jobs' can be a thousand times the others'.
_SPANS = (
    ("record/", "record/job/", 500),
    ("record/job/", "record/job0", 32),
    ("record/job0", "record0", 500),
)
_POLL_SECONDS = 0.1
_COMPACT_BYTES = 32 << 20
_META, _END = "store", "journal/end"
#: Begins the end of a journal whose pieces each stand alone.
_PIECES = b"pieces "


class EtcdStore:
    def __init__(
        self,
        config: EtcdConfig,
        name: str,
        etcd: Etcd | None = None,
        latest: Callable[[], Turn] = Turn,
    ) -> None:
        self._config, self._name, self._key, self._latest = config, name, config.key, latest
        self._etcd = etcd or Etcd(config)
        self._space = EtcdSpace(config, self._etcd)
        self._lock = asyncio.Lock()
        self._lease = self._sequence = self._revision = 0
        self._keeper: asyncio.Task[NoReturn] | None = None
        self._records: dict[str, bytes] = {}
        self._turn = Turn()
        self._is_current, self._is_trusted = False, config.allow_anonymous
        self._uncompacted_bytes = 0

    @property
    def problem(self) -> str:
        return self._space.problem

    @contextlib.asynccontextmanager
    async def leading(self, on_wait: Callable[[str], None]) -> AsyncIterator[None]:
        try:
            await self._campaign(on_wait)
            on_wait("it is taking over")
            self._keeper = asyncio.create_task(self._keep_lease())
            await self._take_over()
            yield
        finally:
            self._is_current, self._records = False, {}
            if keeper := self._keeper:
                self._keeper = None
                keeper.cancel()
                await asyncio.gather(keeper, return_exceptions=True)
            await self._give_up_lease()
            await self._etcd.close()

    async def hold(
        self, compact_seconds: float = 60, history_seconds: float = HISTORY_SECONDS
    ) -> NoReturn:
        assert self._keeper
        while True:
            old = self._revision
            done, _ = await asyncio.wait([self._keeper], timeout=compact_seconds)
            if done:
                self._keeper.result()
            await self._space.compact(old, history_seconds)

    def load(self) -> dict[str, bytes]:
        return dict(self._records)

    def begin_term(self) -> Turn:
        return self._turn

    async def commit(self, records: Mapping[str, bytes | None]) -> None:
        # A caller that gives up must not end the term, by leaving the sequence unknown.
        await asyncio.shield(self._commit(records))

    async def dump(self) -> dict[str, bytes]:
        async with self._lock:
            return self.load()

    async def replace(self, records: Mapping[str, bytes]) -> None:
        async with self._lock:
            changes = await asyncio.to_thread(difference, self._records, records)
            turn = self._turn._replace(epoch=after(self._turn.epoch))
            await self._write({**changes, _META: _meta(turn)})
            self._is_current = False

    async def peek(self, kind: str) -> tuple[Turn, dict[str, bytes]]:
        if self._is_trusted and not self._keeper:
            with contextlib.suppress(Deposed, StoreError):
                meta = await self._read(f"record/{_META}", f"record/{_META}\0", 1)
                records = await self._read(f"record/{kind}/", f"record/{kind}0", 500)
                return _turn_in(meta[_META]) if meta else Turn(), records
        return Turn(), {}

    # Leadership

    async def _campaign(self, on_wait: Callable[[str], None]) -> None:
        while True:
            try:
                found = await self._call("Range", rpc.RangeRequest(key=self._key("leader")), 1)
                if not self._is_trusted and (members := await self._etcd.open_members()):
                    on_wait(
                        f"etcd at {members[0]} serves callers that have no certificate, so anyone "
                        "could write jobs; start it with --client-cert-auth"
                    )
                    await asyncio.sleep(1)
                    continue
                self._is_trusted = True
                if not found.kvs and await self._stand():
                    return
                for leader in found.kvs:
                    on_wait(f"{leader.value.decode(errors='replace')[:200]} leads")
            except EtcdFull as error:
                on_wait(str(error))
                await self._make_room()
            except EtcdError as error:
                on_wait(str(error))
            await self._give_up_lease()
            await asyncio.sleep(_POLL_SECONDS)

    async def _stand(self) -> bool:
        key = self._key(f"record/{_META}")
        for meta in (await self._call("Range", rpc.RangeRequest(key=key), 1)).kvs:
            stored.unpacked({_META: meta.value})
        grant = rpc.LeaseGrantRequest(TTL=self._config.lease_seconds)
        self._lease = (await self._call("LeaseGrant", grant, 1)).ID
        self._sequence = secrets.randbits(62)
        key = self._key("leader")
        claim = rpc.PutRequest(key=key, value=self._name.encode(), lease=self._lease)
        request = rpc.TxnRequest(
            compare=[rpc.Compare(key=key, target=rpc.Compare.CREATE, create_revision=0)],
            success=[
                rpc.RequestOp(request_put=claim),
                self._operation("sequence", b"%d" % self._sequence),
            ],
        )
        return bool((await self._call("Txn", request, 1)).succeeded)

    async def _make_room(self) -> None:
        """It may be full of a commit that was never made. A full etcd still takes deletions."""
        absent = [self._key(name) for name in ("leader", _END)]
        request = rpc.TxnRequest(
            compare=[
                rpc.Compare(key=k, target=rpc.Compare.CREATE, create_revision=0) for k in absent
            ],
            success=[self._operation("journal/", None)],
        )
        with contextlib.suppress(EtcdError):
            await self._call("Txn", request, 1)
        await self._space.make_room()
        await asyncio.sleep(1)

    async def _keep_lease(self) -> NoReturn:
        seconds = self._config.lease_seconds
        while True:
            request = rpc.LeaseKeepAliveRequest(ID=self._lease)
            try:
                answer = await self._call("LeaseKeepAlive", request, seconds * 0.8)
            except EtcdError as error:
                raise Deposed(str(error)) from None
            if answer.TTL <= 0:
                raise Deposed("its lease has run out")
            await asyncio.sleep(seconds / 5)

    async def _give_up_lease(self) -> None:
        """So that the next leader need not wait for it to run out."""
        lease, self._lease = self._lease, 0
        if lease:
            with contextlib.suppress(EtcdError):
                await self._call("LeaseRevoke", rpc.LeaseRevokeRequest(ID=lease), 0)

    async def _take_over(self) -> None:
        async with self._lock:
            # Only now, so that a commit of the last term which waited for the lock has failed.
            self._is_current = True
            await self._finish_journal()
            self._records = {}
            for span in _SPANS:
                self._records |= await self._read(*span)
            last = _turn_in(self._records.pop(_META, _meta(Turn(after(0)))))
            self._turn = last.following(self._latest())
            await self._transact({"journal/": None})
            await self._write({_META: _meta(self._turn)})

    # Reading and writing

    async def _read(self, first: str, end: str, at_once: int) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        start, skip = self._key(first), len(self._key(""))
        while True:
            page = await self._range(key=start, range_end=self._key(end), limit=at_once)
            found |= stored.unpacked({pair.key[skip:].decode(): pair.value for pair in page.kvs})
            if not page.more:
                return found
            start = page.kvs[-1].key + b"\0"

    async def _get(self, name: str) -> bytes:
        return b"".join(pair.value for pair in (await self._range(key=self._key(name))).kvs)

    async def _range(self, **fields: Any) -> Any:
        try:
            return await self._call("Range", rpc.RangeRequest(**fields), self._config.lease_seconds)
        except EtcdError as error:
            raise Deposed(str(error)) from None

    async def _commit(self, records: Mapping[str, bytes | None]) -> None:
        async with self._lock:
            await self._write(records)
            update(self._records, records)

    async def _write(self, records: Mapping[str, bytes | None]) -> None:
        size = sum(len(value) for value in records.values() if value)
        if len(records) <= stored.MOST_RECORDS and size <= stored.MOST_BYTES:
            await self._transact(dict(stored.packed(records)))
            return
        pieces, count = stored.to_pieces(records), 0
        while piece := await asyncio.to_thread(next, pieces, b""):
            await self._transact({f"journal/{count:06}": piece})
            count += 1
        await self._transact({_END: _PIECES + b"%d" % count})
        try:
            await self._finish_journal()
        except StoreError as error:
            # The commit is made, so the caller must not carry on as if it had been refused.
            self._is_current = False
            raise Deposed(str(error)) from None

    async def _finish_journal(self) -> None:
        """Each piece goes as it is carried out, so that etcd never needs room for two copies."""
        if not (end := await self._get(_END)):
            return
        try:
            names = [f"journal/{n:06}" for n in range(int(end.removeprefix(_PIECES)))]
            if end.startswith(_PIECES):
                for name in names:
                    await self._carry_out({**stored.from_piece(await self._get(name)), name: None})
            else:
                # The first release deflated the whole commit, and then cut it up.
                whole = zlib.decompress(b"".join([await self._get(name) for name in names]))
                await self._carry_out(stored.from_piece(whole))
        except (ValueError, DecodeError, zlib.error):
            raise stored.damaged("the journal") from None
        await self._transact({"journal/": None})

    async def _carry_out(self, writes: stored.Writes) -> None:
        for batch in stored.batches(writes.items()):
            await self._transact(batch)
            self._uncompacted_bytes += sum(len(value) for value in batch.values() if value)
        if self._uncompacted_bytes >= _COMPACT_BYTES:
            self._uncompacted_bytes = 0
            await self._space.compact(self._revision)

    async def _transact(self, writes: stored.Writes) -> None:
        """The sequence makes a repeat harmless, and voids a request that turns up late."""
        if not self._is_current:
            raise Deposed("its term is over")
        self._is_current = False
        key, lease = self._key("sequence"), self._lease
        last, new = (b"%d" % (self._sequence + step) for step in (0, 1))
        request = rpc.TxnRequest(
            compare=[
                rpc.Compare(key=self._key("leader"), target=rpc.Compare.LEASE, lease=lease),
                rpc.Compare(key=key, target=rpc.Compare.VALUE, value=last),
            ],
            success=[self._operation(*write) for write in {**writes, "sequence": new}.items()],
            failure=[rpc.RequestOp(request_range=rpc.RangeRequest(key=key))],
        )
        try:
            answer = await self._call("Txn", request, self._config.lease_seconds)
        except EtcdError as error:
            raise Deposed(str(error)) from None
        found = [] if answer.succeeded else answer.responses[0].response_range.kvs
        if lease != self._lease or not (answer.succeeded or [p.value for p in found] == [new]):
            raise Deposed("another controller leads, or its lease has run out")
        self._sequence, self._is_current = self._sequence + 1, True

    async def _call(self, method: str, request: Any, seconds: float) -> Any:
        answer = await self._etcd.call(method, request, seconds)
        self._revision = answer.header.revision or self._revision
        return answer

    def _operation(self, name: str, value: bytes | None) -> Any:
        if value is None:
            end = self._key("journal0") if name == "journal/" else b""
            request = rpc.DeleteRangeRequest(key=self._key(name), range_end=end)
            return rpc.RequestOp(request_delete_range=request)
        return rpc.RequestOp(request_put=rpc.PutRequest(key=self._key(name), value=value))


def _meta(turn: Turn) -> bytes:
    return json.dumps(turn._asdict()).encode()


def _turn_in(meta: bytes) -> Turn:
    try:
        fields = json.loads(meta)
        return Turn(int(fields["epoch"]), int(fields["term"]))
    except (ValueError, KeyError, TypeError):
        raise stored.damaged(f"record/{_META}") from None
