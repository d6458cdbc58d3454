"""Damage, floods, restores and wrong clocks each cost the history as little as they can."""

import contextlib
import random
import sqlite3
import time

import pytest

from nvl.controller.config.history import HistoryConfig
from nvl.controller.store import codec
from nvl.controller.store.archive import marks
from nvl.controller.store.archive.database import Database
from nvl.controller.store.archive.in_backups import Export
from nvl.controller.store.interface import StoreError
from nvl.core.state.events import Event, EventKind
from nvl.formats import backup_file
from nvl.proto.v1 import history_pb2 as pb
from tests.support.archive_rig import ArchiveRig
from tests.support.etcd import Loopback, etcd_cluster
from tests.support.waiting import eventually

DAY = 86400


def events_at(times, message=""):
    events = [Event(n, at, "sam", EventKind.MODE_CHANGED, message) for n, at in enumerate(times, 1)]
    return {codec.key(Event, event.sequence): codec.encode(event) for event in events}


def edit(rig, statement, *values):
    with contextlib.closing(sqlite3.connect(rig.path)) as db, db:
        assert db.execute(statement, values).rowcount == 1


async def fill(rig, count=3):
    async with rig.leading():
        await rig.submit_and_cancel(range(count))
        return await rig.backup()


async def names(rig):
    return [job.name for job in await rig.jobs()]


async def complete_since(rig):
    """Of jobs, and of events."""
    events = await rig.calls.ListPastEvents(pb.ListPastEventsRequest(limit=1), None)
    return [each.complete_since.ToMicroseconds() / 1e6 for each in (await rig.usage(), events)]


@pytest.mark.parametrize("flipped", [b"CREATE T\xc1BLE entries", b"entries (kez TEXT"])
async def test_a_flipped_bit_in_the_schema_sets_the_file_aside(rig, flipped):
    await fill(rig)
    sound = flipped.replace(b"\xc1", b"A").replace(b"kez", b"key")
    rig.path.write_bytes(rig.path.read_bytes().replace(sound, flipped))
    async with rig.leading():
        await eventually(lambda: "has begun again" in rig.archive.problem)
        assert await names(rig) == ["j0", "j1", "j2"]


async def test_no_flipped_bit_costs_the_backup(rig):
    await fill(rig, 20)
    sound, chance = rig.path.read_bytes(), random.Random(1)
    for number in range(150):
        damaged, file = bytearray(sound), Database(rig.path.with_name(f"{number}.sqlite"))
        damaged[chance.randrange(len(sound))] ^= 1 << chance.randrange(8)
        file.path.write_bytes(damaged)
        with contextlib.closing(file):
            with contextlib.suppress(StoreError):
                file.open()
                file.drop_some(0, 1 << 30)
            backup = backup_file.Backup(1, {"a": b"1"})
            assert backup_file.check(backup_file.pack(backup, Export(file))) == 1


@pytest.mark.parametrize(
    "value",
    ["substr(value, 2)", "CAST(x'ff' AS TEXT)", "7", "replace(value, 'job_', 'later_')"],
)
async def test_an_unreadable_row_is_skipped_and_counted_until_a_backup_mends_it(rig, value):
    sound = await fill(rig)
    which = "SELECT max(rowid) FROM entries WHERE kind = 'event'"
    edit(rig, f"UPDATE entries SET value = {value} WHERE rowid = ({which})")
    async with rig.leading({}):
        assert backup_file.check(await rig.backup()) == 0
        events = await rig.events()
        assert len(await rig.events(kinds=["job_cancelled"])) == 2
        assert "skips 1 of its entries" in rig.archive.problem
        assert await names(rig) == ["j0", "j1", "j2"]
        await rig.merge(sound)
        assert len(await rig.events()) == len(events) + 1
        assert not rig.archive.problem


async def test_an_unreadable_job_costs_no_other(rig):
    await fill(rig)
    edit(rig, "UPDATE entries SET value = x'00' WHERE name = 'j0'")
    edit(rig, "UPDATE entries SET use = replace(use, 'ana', 'anc') WHERE name = 'j1'")
    async with rig.leading({}):
        await rig.usage()
        assert await names(rig) == ["j1", "j2"]
        assert "skips 2 of its entries" in rig.archive.problem
        export = Export(rig.archive.file)
        assert b"".join(export).count(b'"job/') == 2
        assert export.problem == "1 of its entries cannot be read"


def test_no_damaged_file_is_overwritten_and_three_are_kept(tmp_path):
    file = Database(tmp_path / "history.sqlite")
    for number in range(4):
        file.close()
        file.path.write_bytes(b"%d" % number * 4096)
        with pytest.raises(StoreError, match="being replaced"):
            file.open()
        if number < 3:
            assert file.open()
    with pytest.raises(StoreError, match="yet again"):
        file.open()
    assert [path.read_bytes()[:1] for path in file.damaged_paths] == [b"0", b"1", b"2"]
    file.damaged_paths[1].unlink()
    assert file.open()
    file.close()


async def test_a_merge_waits_on_disk_through_a_restart_and_says_so(tmp_path):
    backup, rig = await fill(ArchiveRig(tmp_path / "old")), ArchiveRig(tmp_path / "new")
    async with rig.standing_by():
        assert [bool(rig.begin_merge(backup)) for _ in range(4)] == [False, False, False, True]
        assert "being merged" in rig.archive.problem
    assert len([*rig.path.parent.glob("history.merge-*")]) == 3
    async with rig.leading({}):
        await eventually(lambda: not rig.archive.problem)
        assert await names(rig) == ["j0", "j1", "j2"]
    assert [*rig.path.parent.glob("history.*")] == [rig.path]


async def test_a_merge_reaches_the_leader_from_a_controller_that_no_longer_leads(tmp_path):
    backup = await fill(ArchiveRig(tmp_path / "old"))
    with etcd_cluster(tmp_path, [Loopback]) as (_, table):
        leader, standby = (ArchiveRig(tmp_path / name, etcd=table) for name in "ab")
        async with standby.standing_by():
            await standby.merge(backup)
        async with leader.leading({}):
            assert await names(leader) == ["j0", "j1", "j2"]


async def test_a_flood_of_events_costs_no_jobs_and_no_size_of_backup(tmp_path):
    await fill(rig := ArchiveRig(tmp_path, {"max_mib": 1}))
    now = time.time()
    async with rig.leading(events_at([now + n / 1e4 for n in range(4000)], "x" * 400)):
        assert await names(rig) == ["j0", "j1", "j2"]
        events = await rig.events()
        assert 500 < len(events) < 4000 == events[-1].sequence
        for_jobs, for_events = await complete_since(rig)
        assert for_jobs < now < for_events
        assert len(Export(rig.archive.file)) <= (len(events) + 3) // 32 + 2


async def test_a_gap_is_closed_only_by_a_backup_that_lacks_it(tmp_path):
    rig, new = ArchiveRig(tmp_path / "old"), ArchiveRig(tmp_path / "new")
    now = time.time()
    async with rig.leading(events_at([now - 900, now - 100])):
        whole, beginning = await rig.backup(), await complete_since(rig)
    for kind in ("job", "event"):
        edit(rig, "REPLACE INTO marks VALUES (?, ?)", f"gap_until/{kind}", now - 500)
    async with rig.leading({}):
        with_gap, gap = await rig.backup(), await complete_since(rig)
        assert gap > beginning
        for backup, since in ((with_gap, gap), (None, gap), (whole, beginning)):
            await rig.merge(backup)
            assert await complete_since(rig) == since
    async with new.leading(events_at([now - 100])):
        await new.merge(with_gap)
        assert await complete_since(new) == gap


async def test_a_clock_that_is_a_year_ahead_drops_nothing_that_was_recent(tmp_path):
    then = time.time() - 400 * DAY
    rig = ArchiveRig(tmp_path)
    async with rig.leading(events_at([then - 31 * DAY, then - DAY])):
        await rig.archive.settle()
    with contextlib.closing(sqlite3.connect(rig.path)) as db, db:
        assert marks.get(db, "clock") > then + 399 * DAY
        marks.put(db, "clock", then)
    rig.config = rig.config.model_copy(update={"history": HistoryConfig(days=30)})
    async with rig.leading({}):
        assert [event.sequence for event in await rig.events()] == [2]
