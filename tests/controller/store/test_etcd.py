"""An etcd that is open, shared, full or put back, each a real one of the test's own."""

import asyncio
import contextlib
import itertools
import random
import shutil
import zlib

import pytest
from aetcd import rpc

from nvl.common.config import check_config
from nvl.common.errors import BadInput
from nvl.controller.config.etcd import EtcdConfig
from nvl.controller.store.etcd import EtcdStore
from nvl.controller.store.etcd_client import EtcdError
from nvl.controller.store.interface import Deposed, Turn
from nvl.formats.store_version import FORMAT
from tests.controller.store.test_store_contract import leading, raw
from tests.support.etcd import Loopback, etcd_cluster
from tests.support.waiting import PATIENCE_SECONDS, eventually


@pytest.fixture
def start_etcd(tmp_path):
    def start(*flags, **options):
        cluster = etcd_cluster(tmp_path, [Loopback], *flags, **options)
        (member,), table = stack.enter_context(cluster)
        table |= {"lease_seconds": 30}
        return member, check_config(table, EtcdConfig, source="test", folder=tmp_path)

    with contextlib.ExitStack() as stack:
        yield start


@contextlib.asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


async def lead_once(store, told):
    async with store.leading(told.append):
        return store.load()


def test_an_etcd_without_tls_is_refused_even_on_loopback(tmp_path):
    with pytest.raises(BadInput, match="any user of this machine could write jobs"):
        check_config({"endpoints": "127.0.0.1"}, EtcdConfig, source="test", folder=tmp_path)


async def test_nobody_leads_on_an_etcd_that_asks_for_no_certificate(start_etcd):
    _, config = start_etcd(checks_clients=False)
    told = []
    async with running(lead_once(EtcdStore(config, "first"), told)) as turn:
        await eventually(lambda: "--client-cert-auth" in str(told))
        assert not turn.done()
    accepting = config.model_copy(update={"allow_anonymous": True})
    assert await lead_once(EtcdStore(accepting, "first"), []) == {}


async def test_history_is_compacted_only_while_all_of_it_is_ours(start_etcd):
    _, config = start_etcd()
    theirs, store = b"/registry/pods/a", EtcdStore(config, "first")
    first = await raw(config, "Put", rpc.PutRequest(key=theirs, value=b"1"))
    past = rpc.RangeRequest(key=theirs, revision=first.header.revision)
    async with leading(store):
        await store.commit({"a": b"1"})
        async with running(store.hold(compact_seconds=0.05, history_seconds=0.1)):
            await eventually(lambda: "nothing compacts etcd" in store.problem)
            assert (await raw(config, "Range", past)).kvs[0].value == b"1"

            await raw(config, "DeleteRange", rpc.DeleteRangeRequest(key=theirs))
            with pytest.raises(EtcdError, match="compacted"):  # noqa: PT012
                async with asyncio.timeout(PATIENCE_SECONDS):
                    while True:
                        await raw(config, "Range", past)
            assert not store.problem


@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_full_etcd_is_named_and_is_shrunk_if_it_is_ours_alone(start_etcd, is_shared):
    _, config = start_etcd(f"--quota-backend-bytes={4 << 20}")
    if is_shared:
        await raw(config, "Put", rpc.PutRequest(key=b"theirs", value=b"1"))
    store, told = EtcdStore(config, "first"), []
    with pytest.raises(Deposed, match="etcd is full"):  # noqa: PT012
        async with leading(store):
            await store.commit({"kept": b"1"})
            for seed in itertools.count():
                await store.commit({"busy": random.Random(seed).randbytes(100_000)})
    async with running(lead_once(store, told)) as turn:
        if is_shared:
            await eventually(lambda: sum("etcdctl alarm disarm" in why for why in told) > 1)
            assert not turn.done()
        else:
            await eventually(turn.done)
            assert turn.result()["kept"] == b"1"


async def test_the_turn_rises_after_a_snapshot_is_put_back(start_etcd, tmp_path):
    member, config = start_etcd()
    data, copy = tmp_path / "etcd/m0", tmp_path / "copy"

    async def turn(latest=Turn):
        async with leading(store := EtcdStore(config, "first", latest=latest)):
            return store.begin_term()

    def copy_over(source, target):
        member.kill()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
        member.start()

    await turn()
    copy_over(data, copy)
    last = [await turn() for _ in range(3)][-1]
    copy_over(copy, data)
    assert await turn() > last

    async with leading(store := EtcdStore(config, "first")):
        await store.replace({})
    restored = await turn()
    copy_over(copy, data)
    assert await turn(lambda: restored) > restored


async def test_a_commit_that_the_first_release_left_in_its_journal_is_finished(start_etcd):
    _, config = start_etcd()
    pair = rpc.KeyValue(key=b"record/node/a", value=bytes([FORMAT, 0]) + b"{}")
    whole = zlib.compress(rpc.RangeResponse(kvs=[pair]).SerializeToString())
    for name, value in {"000000": whole[:9], "000001": whole[9:], "end": b"2"}.items():
        await raw(config, "Put", rpc.PutRequest(key=config.key(f"journal/{name}"), value=value))
    assert await lead_once(EtcdStore(config, "first"), []) == {"node/a": b"{}"}
