"""The history loses nothing, keeps to its bounds, and stops nothing."""

import contextlib
import random
import sqlite3
import time

import pytest
from aetcd import rpc

from nvl.common.identity import Identity, Role
from nvl.controller.store import codec
from nvl.controller.store.archive import entries
from nvl.controller.store.archive.unarchived import SPILLED, Unarchived, entries_in
from nvl.controller.store.etcd_client import Etcd
from nvl.controller.store.interface import StoreError
from nvl.core.state import inputs
from nvl.core.state.events import Event, EventKind
from nvl.core.state.job import Job
from nvl.core.state.policy import MAX_EVENTS, MAX_FINISHED_JOBS
from nvl.core.state.records import Counters
from nvl.core.step import step
from nvl.options.spec import JobSpec
from tests.support.archive_rig import OPERATOR, ArchiveRig
from tests.support.etcd import Loopback, etcd_cluster
from tests.support.fleet import Fleet
from tests.support.waiting import eventually

MISSING = inputs.NotFound("no such job")


def names(jobs):
    return [job.name for job in jobs]


def spilled(rig):
    return [key for key in rig.writer.stored if key.startswith(SPILLED)]


def old_events(times):
    events = [Event(n, at, "sam", EventKind.MODE_CHANGED, "") for n, at in enumerate(times, 1)]
    records = {codec.key(Event, event.sequence): codec.encode(event) for event in events}
    return records | {codec.key(Counters, "last"): codec.encode(Counters(event=len(events)))}


def noise(number):
    return random.Random(number).randbytes(8000).hex()


async def test_what_leaves_the_window_before_it_is_archived_survives_a_crash(rig):
    count = MAX_FINISHED_JOBS + 200
    async with rig.leading(old_events(range(1, MAX_EVENTS - 2 * count + 100)), archives=False):
        pass
    async with rig.leading(archives=False):
        await rig.submit_and_cancel(range(count))
        logged = rig.writer.last_event
    assert not rig.path.exists()

    for _ in range(2):
        async with rig.leading():
            assert names(await rig.jobs()) == [f"j{number}" for number in range(count)]
            assert [each.sequence for each in await rig.events()] == [*range(1, logged + 1)]
            await eventually(lambda: not spilled(rig))


def test_a_bulk_cancel_commits_the_jobs_that_it_forgets_within_its_step():
    cluster, ids = Fleet([1]).cluster, [f"{n:032x}" for n in range(MAX_FINISHED_JOBS + 50)]
    batch = [inputs.Submit(each, JobSpec(f"j{each}", "ana", 1, ("x",))) for each in ids]
    unarchived = Unarchived(cluster, [], {})
    changes, _ = step(cluster, batch + [inputs.Cancel(each, "ana") for each in ids], cluster.now)
    records = codec.encode_changes(changes)
    records |= unarchived.plan(changes, records, {}).records
    found = map(entries.decode, entries_in({key: value for key, value in records.items() if value}))
    assert len(cluster.jobs) == MAX_FINISHED_JOBS
    assert sorted(each.id for each in found if isinstance(each, Job)) == ids


async def test_a_past_job_is_as_private_as_a_recent_one(rig):
    async with rig.leading():
        await rig.submit_and_cancel([7], lambda _: "./secret-plan")
        await rig.archive.settle()
    async with rig.leading({}):
        for name, sees in (("ana", True), ("bob", False)):
            reader = Identity(Role.USER, name)
            shown = [await rig.calls.job(key, reader, MISSING) for key in ("j7", f"{7:032x}")]
            for job in shown + await rig.jobs(reader=reader):
                assert (job.name, [*job.command]) == ("j7", ["./secret-plan"] * sees)
        assert not (await rig.jobs(brief=True))[0].command
        with pytest.raises(inputs.NotFound, match="no such job"):
            await rig.calls.job("j8", OPERATOR, MISSING)
    assert rig.path.stat().st_mode & 0o777 == 0o600


async def test_a_full_history_drops_its_oldest_and_says_so(tmp_path):
    async with ArchiveRig(tmp_path, {"max_mib": 1}).leading() as rig:
        for first in range(0, 500, 100):
            await rig.submit_and_cancel(range(first, first + 100), lambda n: noise(n)[:4000])
        kept = await rig.jobs()
        assert 0 < len(kept) < 500
        assert names(kept) == [f"j{number}" for number in range(500 - len(kept), 500)]
        since = (await rig.usage()).complete_since.ToMilliseconds()
        async with rig.writer.reading() as cluster:
            last_dropped = cluster.job(f"j{499 - len(kept)}").finished_at
        assert int(last_dropped * 1000) - 1 <= since <= kept[0].finished_at.ToMilliseconds()
        assert not rig.archive.problem
    assert rig.path.stat().st_size <= 1 << 20


async def test_what_is_older_than_its_days_is_dropped(tmp_path):
    now = time.time()
    records = old_events([now - days * 86400 for days in (400, 31, 29, 1)])
    async with ArchiveRig(tmp_path, {"days": 30}).leading(records) as rig:
        assert [event.sequence for event in await rig.events()] == [3, 4]
        assert (await rig.usage(now - 40 * 86400)).HasField("complete_since")
        assert not (await rig.usage(now - 20 * 86400)).HasField("complete_since")


async def test_an_unwritable_history_stops_nothing_and_catches_up(rig):
    rig.path.mkdir()
    async with rig.leading():
        await rig.submit_and_cancel(range(3))
        assert "history.sqlite" in await eventually(lambda: rig.archive.problem)
        with pytest.raises(StoreError, match=r"history\.sqlite"):
            await rig.usage()
        rig.path.rmdir()
        await eventually(lambda: not rig.archive.problem)
        assert names(await rig.jobs()) == ["j0", "j1", "j2"]


@pytest.mark.parametrize("spared_bytes", [0, 4096])
async def test_a_damaged_history_is_set_aside_and_begins_again(rig, spared_bytes):
    async with rig.leading():
        await rig.submit_and_cancel(range(3))
        await rig.archive.settle()
    whole = rig.path.read_bytes()
    rig.path.write_bytes(damaged := whole[:spared_bytes].ljust(len(whole), b"x"))
    async with rig.leading():
        await eventually(lambda: "history.sqlite.damaged" in rig.archive.problem)
        assert names(await rig.jobs()) == ["j0", "j1", "j2"]
    assert rig.path.with_suffix(".sqlite.damaged").read_bytes() == damaged


async def test_a_history_in_a_newer_format_is_left_untouched(rig):
    with contextlib.closing(sqlite3.connect(rig.path)) as db:
        db.execute("PRAGMA user_version = 2")
    before = rig.path.read_bytes()
    async with rig.leading():
        await rig.submit_and_cancel([0])
        assert "newer release" in await eventually(lambda: rig.archive.problem)
    assert rig.path.read_bytes() == before


@contextlib.asynccontextmanager
async def batches_in_etcd(config):
    etcd, span = Etcd(config), {"key": config.key("history"), "range_end": config.key("history0")}
    try:
        yield lambda call: etcd.call(call, getattr(rpc, f"{call}Request")(**span), 30)
    finally:
        await etcd.close()


async def test_with_etcd_each_controller_has_the_history_and_etcd_a_bounded_part(tmp_path):
    with etcd_cluster(tmp_path, [Loopback]) as (_, table):
        table |= {"lease_seconds": 30}
        first, standby, new = (
            ArchiveRig(tmp_path / name, {"etcd_mib": 1}, etcd=table) for name in "abc"
        )
        async with batches_in_etcd(first.config.etcd) as call:
            async with first.leading(), standby.standing_by():
                await first.submit_and_cancel(range(MAX_FINISHED_JOBS + 20))
                jobs, events = await first.jobs(), await first.events()
                assert len(jobs) == MAX_FINISHED_JOBS + 20
                await eventually(lambda: not spilled(first))
                await standby.merge()

            # So all that has left the window must come from the standby's own file.
            assert (await call("DeleteRange")).deleted
            async with standby.leading():
                assert (await standby.jobs(), await standby.events()) == (jobs, events)
                await standby.submit_and_cancel(range(2000, 2150), noise)
                await standby.merge()
                jobs = await standby.jobs()
            assert 1 << 19 < sum(len(pair.value) for pair in (await call("Range")).kvs) <= 1 << 20

        async with new.leading({}):
            kept = await new.jobs()
            assert kept == jobs[-len(kept) :] != jobs
            since = (await new.usage()).complete_since
            assert since.ToMilliseconds() >= jobs[-len(kept) - 1].finished_at.ToMilliseconds()
