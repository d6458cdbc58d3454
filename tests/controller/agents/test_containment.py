"""One peer's input, or what an earlier term left behind, harms nothing else."""

import asyncio
from array import array

import pytest
from aetcd import rpc

from nvl.common.errors import BadInput
from nvl.common.tables import MAX_COLUMNS, MAX_ROWS, Table, pack
from nvl.common.tls import MAX_MESSAGE_BYTES
from nvl.controller.agents.intake import read_report
from nvl.controller.agents.telemetry import Feed, Telemetry
from nvl.controller.config.etcd import EtcdConfig
from nvl.controller.store.etcd import EtcdStore
from nvl.controller.store.interface import Deposed
from nvl.controller.store.restore import check
from nvl.controller.telemetry_worker import Digester
from nvl.core.state.hardware import Hardware
from nvl.formats import backup_file
from nvl.proto.v1 import control_pb2, telemetry_pb2


def test_a_nodes_largest_tables_make_no_digest_that_the_leader_would_refuse():
    rows, columns = (tuple(f"{n:064}" for n in range(most)) for most in (MAX_ROWS, MAX_COLUMNS))
    table = Table(rows, columns, array("Q", bytes(8 * MAX_ROWS * MAX_COLUMNS)), 1)
    telemetry, feed, relayed = Telemetry(lambda *_: None), Feed(), Feed()
    for kind in ("gpus", "links", "ports"):
        feed.take(sample := telemetry_pb2.Sample(**{kind: pack(table, None)}))
        telemetry.adopt("n1", feed, sample)
    for digest in Digester(telemetry).digests():
        assert digest.ByteSize() <= MAX_MESSAGE_BYTES
        for each in digest.samples:
            relayed.take(each.sample)
    assert [latest.table for latest in relayed.latest.values()] == [table] * 3


@pytest.mark.parametrize("key", ["job/1", "cabling/current", "event/1", "\ud800"])
def test_a_backup_that_the_next_term_could_not_load_is_refused(key):
    pieces = backup_file.pack(backup_file.Backup(1, {key: b"{}"}))
    with pytest.raises(BadInput, match="nothing was changed"):
        check(backup_file.unpack(pieces))


def test_a_census_gives_its_node_one_rank_of_a_job_and_leaves_room_for_more_generations():
    report = control_pb2.Report(boot_id="b")
    for rank in range(2):
        report.census.runs.add(run=control_pb2.Run(job_id="a"), rank=rank, generation=2**32 - 1)
    hello = control_pb2.Hello(node="n1", address="n1")
    (seen,) = read_report(report, hello, Hardware(), 0).run_history.runs.values()
    assert seen.generation <= 2**31


class AgreeableEtcd:
    """It is empty, grants all, and holds transactions that name `slow` until it is let go."""

    def __init__(self):
        self.written, self.is_holding, self.let_go = [], asyncio.Event(), asyncio.Event()
        self._leases = 0

    async def call(self, method, request, seconds):
        self._leases += method == "LeaseGrant"
        if method == "Txn":
            self.written += [operation.request_put.key for operation in request.success]
            if b"slow" in request.SerializeToString():
                self.is_holding.set()
                await self.let_go.wait()
            return rpc.TxnResponse(succeeded=True)
        if method == "Range":
            return rpc.RangeResponse()
        return rpc.LeaseGrantResponse(ID=self._leases, TTL=5)

    async def close(self):
        pass


async def test_a_commit_that_still_waits_when_its_term_ends_is_not_made_in_the_next():
    config = EtcdConfig(endpoints=["localhost"], allow_anonymous=True)
    store = EtcdStore(config, "first", etcd := AgreeableEtcd())
    async with store.leading(lambda _: None):
        commits = asyncio.gather(
            store.commit({"slow": b"1"}), store.commit({"stale": b"1"}), return_exceptions=True
        )
        await etcd.is_holding.wait()
    async with store.leading(lambda _: etcd.let_go.set()):
        assert [type(outcome) for outcome in await commits] == [Deposed, Deposed]
    assert b"/nvlctl/record/stale" not in etcd.written
