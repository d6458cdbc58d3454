"""What both stores promise, and what etcd's must do besides."""

import asyncio
import contextlib
import random

import pytest
from aetcd import rpc

from nvl.common.config import check_config
from nvl.controller.config.etcd import EtcdConfig
from nvl.controller.store.etcd import EtcdStore
from nvl.controller.store.etcd_client import Etcd, EtcdError
from nvl.controller.store.interface import Deposed, StoreError
from nvl.controller.store.sqlite import SqliteStore
from nvl.formats import backup_file
from nvl.formats.store_version import FORMAT
from tests.support.etcd import Loopback, etcd_cluster
from tests.support.waiting import eventually

#: Far more records and bytes than one etcd transaction takes.
LARGE = {f"node/{n}": b'"%s"' % random.Random(n).randbytes(6000).hex().encode() for n in range(350)}


@pytest.fixture(scope="module")
def etcd_table(tmp_path_factory):
    with etcd_cluster(tmp_path_factory.mktemp("etcd"), [Loopback]) as (_, table):
        yield table


@pytest.fixture
def config(etcd_table, tmp_path):
    table = etcd_table | {"prefix": f"/{tmp_path.name}", "lease_seconds": 30}
    return check_config(table, EtcdConfig, source="test", folder=tmp_path)


@pytest.fixture
def sqlite(tmp_path):
    with contextlib.closing(SqliteStore(tmp_path / "store")) as store:
        yield store


@pytest.fixture
def etcd(config):
    return EtcdStore(config, "first")


@pytest.fixture(params=["sqlite", "etcd"])
def store(request):
    return request.getfixturevalue(request.param)


def leading(store):
    return store.leading(lambda _: None)


async def raw(config, method, request):
    client = Etcd(config)
    try:
        return await client.call(method, request, 30)
    finally:
        await client.close()


async def test_commits_of_any_size_are_kept_and_each_term_is_new(store):
    async with leading(store):
        assert store.load() == {}
        epoch, term = store.begin_term()
        await store.commit({"a": b"1", "b": b"2", "é/ü": bytes(2_000_000)})
        await asyncio.gather(store.commit(LARGE), store.commit({"a": None, "b": b"3"}))
        dumped = await store.dump()
    async with leading(store):
        assert store.load() == dumped == {"b": b"3", "é/ü": bytes(2_000_000), **LARGE}
        later = store.begin_term()
        assert later.epoch == epoch
        assert later.term > term


async def test_a_restore_replaces_everything_in_a_later_epoch_and_ends_the_term(store):
    async with leading(store):
        epoch, _ = store.begin_term()
        await store.commit({"old": b"1", "node/1": b"2"})
        await store.replace(LARGE)
        with pytest.raises(Deposed):
            await store.commit({"late": b"3"})
    async with leading(store):
        assert store.load() == LARGE
        assert store.begin_term()[0] > epoch


async def test_a_backup_goes_from_sqlite_into_etcd_and_back_equal(sqlite, etcd):
    async def backup(store):
        async with leading(store):
            return [*backup_file.pack(backup_file.Backup(1, await store.dump()))]

    async def restore(store, data):
        async with leading(store):
            await store.replace(backup_file.unpack(data).records)

    await sqlite.commit(LARGE)
    await restore(etcd, first := await backup(sqlite))
    await sqlite.commit({"since": b"1", "node/7": None})
    await restore(sqlite, second := await backup(etcd))
    assert first == second == await backup(sqlite)


async def test_only_one_leads_and_a_leader_whose_lease_has_gone_can_commit_nothing(etcd, config):
    second, told = EtcdStore(config, "second"), []
    async with leading(etcd), contextlib.AsyncExitStack() as stack:
        turn = asyncio.create_task(stack.enter_async_context(second.leading(told.append)))
        await eventually(lambda: "first leads" in told)
        key = f"{config.prefix}/leader".encode()
        (leader,) = (await raw(config, "Range", rpc.RangeRequest(key=key))).kvs
        await raw(config, "LeaseRevoke", rpc.LeaseRevokeRequest(ID=leader.lease))
        await turn
        with pytest.raises(Deposed):
            await etcd.commit({"a": b"stale"})
    async with leading(etcd):
        assert etcd.load() == {}


class Wire(Etcd):
    """A connection on which a test has its way with each transaction."""

    meddle = None

    async def call(self, method, request, seconds):
        def send():
            return Etcd.call(self, method, request, seconds)

        return await (self.meddle(send) if method == "Txn" and self.meddle else send())


@pytest.mark.parametrize("survives", range(16))
async def test_a_large_commit_that_is_cut_short_is_made_whole_or_not_at_all(config, survives):
    store = EtcdStore(config, "first", wire := Wire(config))
    sent = []

    async def die(send):
        if len(sent) == survives:
            raise EtcdError("cut off")
        sent.append(await send())
        return sent[-1]

    async with leading(store):
        await store.commit({"old": b"1"})
        wire.meddle = die
        with contextlib.suppress(Deposed):
            await store.commit({"old": None, **LARGE})
        wire.meddle = None
    for _ in range(2):
        async with leading(store):
            assert store.load() == (LARGE if survives > 5 else {"old": b"1"})


async def test_a_request_that_arrives_twice_or_late_changes_nothing(config):
    store = EtcdStore(config, "first", wire := Wire(config))
    sent = []

    async def stutter(send):
        sent.append(send)
        await send()
        return await send()

    async with leading(store):
        wire.meddle = stutter
        await store.commit({"a": b"1"})
        await store.commit({"a": b"2"})
        assert not (await sent[0]()).succeeded
        wire.meddle = None
    async with leading(store):
        assert store.load() == {"a": b"2"}


@pytest.mark.parametrize(
    ("value", "cause"), [(bytes([FORMAT + 1, 0]), "newer release"), (b"\1\1junk", "damaged")]
)
async def test_records_that_it_cannot_read_are_refused_untouched(etcd, config, value, cause):
    key = f"{config.prefix}/record/node/a".encode()
    await raw(config, "Put", rpc.PutRequest(key=key, value=value))
    with pytest.raises(StoreError, match=cause):
        async with leading(etcd):
            pass
    assert (await raw(config, "Range", rpc.RangeRequest(key=key))).kvs[0].value == value
