"""`usage` and the report for a vendor, against sums that are made another way."""

import contextlib
import random
import sqlite3
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest

from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.holdings import Holdings
from nvl.core.state.outside_job import OutsideState
from nvl.options.spec import JobSpec
from tests.formats import samples
from tests.support.archive_rig import OPERATOR
from tests.support.fleet import PCIS, START, Fleet
from tests.support.fleet_parts import Work
from tests.support.outside_site import Site


def approx(expected):
    """Answers are rounded to a millionth of an hour."""
    return pytest.approx(expected, abs=0.01)


def in_the_past(fleet):
    """What still runs counts up to the real time, so a story must be over by then."""
    fleet.unix = 1e9
    fleet.tick(1)
    return fleet


@pytest.mark.parametrize("seed", range(3))
async def test_usage_is_what_a_look_at_the_nodes_each_second_adds_up_to(rig, seed):
    rng, seconds = random.Random(seed), []
    fleet = in_the_past(Fleet([6, 6], len(PCIS), probation_seconds=0, failure_limit=99))
    began = fleet.unix
    for number in range(200):
        cluster, node = fleet.cluster, rng.choice([*fleet.nodes])
        unfinished = [job for job in cluster.jobs.values() if not job.is_finished]
        match rng.choice(["submit", "submit", "cancel", "exit", "fail", "mend", "restart", ""]):
            case "submit":
                size, user = rng.randint(1, 4), rng.choice(["ana", "bob", "cy"])
                more = {"preemptible": True} if number % 4 == 0 else {"spares": rng.randint(0, 2)}
                fleet.submit(JobSpec(f"j{number}", user, size, ("x",), **more))
            case "cancel" if unfinished:
                fleet.put(inputs.Cancel(rng.choice(unfinished).id, "sam"))
            case "exit" if running := cluster.running_rank(node):
                fleet.exit(running[0].ranks, rng.randint(0, 1))
            case "fail":
                fleet.log([node])
            case "mend":
                failed = [name for name, each in cluster.nodes.items() if each.failure]
                fleet.reboot(failed, not_ready="")
            case "restart":
                fleet.restart()
                fleet.report(fleet.nodes)
        seats = [*fleet.cluster.members.values(), *fleet.cluster.spares.values()]
        seconds.append(Counter(fleet.cluster.jobs[seat.job_id].spec.user for seat in seats))
        fleet.tick(1)

    assert {"member_swapped", "job_requeued"} <= {event.kind for event in fleet.events}
    async with rig.leading(fleet.stored):
        for first, end in [(0, 200), *(sorted(rng.sample(range(200), 2)) for _ in range(5))]:
            nodes = sum(seconds[first:end], Counter())
            expected = {user: count * len(PCIS) for user, count in nodes.items()}
            assert await rig.gpu_seconds(began + first, began + end) == approx(expected)


def test_a_long_life_keeps_its_total_in_a_few_spans():
    rng, holdings, at, total = random.Random(1), Holdings(), 0, 0
    for _ in range(500):
        holdings.note(at, gpus := rng.randint(0, 8), 0)
        at, total = at + (length := rng.randint(0, 99)), total + gpus * length
    holdings.note(at, 0, 0)
    spans = holdings.spans
    assert len(spans) <= 32
    assert sum((b.since - a.since) * a.gpus for a, b in pairwise(spans)) == pytest.approx(total)


async def test_spares_show_apart_and_goodput_only_where_it_is_known(rig):
    fleet = in_the_past(Fleet([6], len(PCIS)))
    fleet.submit(JobSpec("train", "ana", 2, ("x",), spares=1))
    fleet.submit(JobSpec("plain", "bob", 1, ("x",), spares=0))
    fleet.work[fleet.cluster.job("train").id] = Work()
    fleet.tick(90)
    fleet.put(inputs.Cancel("train", "ana"), inputs.Cancel("plain", "bob"))
    async with rig.leading(fleet.stored):
        ana, bob = (await rig.usage()).users
        shown = await rig.calls.job("train", OPERATOR, None)
    assert (ana.gpu_hours, ana.spare_gpu_hours, ana.goodput_gpu_hours) == (0.3, 0.1, 0.2)
    assert ana.goodput == shown.goodput.share > 0.5
    assert (bob.gpu_hours, bob.jobs, bob.HasField("goodput")) == (0.1, 1, False)


@pytest.mark.parametrize("keeps_history", [False, True])
async def test_a_restore_charges_a_job_until_it_really_ended_and_once(rig, keeps_history):
    fleet = in_the_past(Fleet([4], len(PCIS)))
    fleet.submit(JobSpec("ends", "ana", 1, ("x",), spares=0))
    fleet.submit(JobSpec("goes-on", "bob", 1, ("x",), spares=0))
    began = fleet.unix
    fleet.tick(10)
    backup = fleet.back_up()
    fleet.tick(20)
    fleet.exit(fleet.cluster.job("ends").ranks, 0)
    if keeps_history:
        async with rig.leading(fleet.stored):
            await rig.archive.settle()
    fleet.tick(50)
    fleet.stored = {}
    fleet.restore(backup)
    fleet.report(fleet.nodes)
    fleet.tick(20)
    assert fleet.cluster.job("ends").state == "succeeded"
    async with rig.leading(fleet.stored):
        assert await rig.gpu_seconds(0, began + 100) == approx({"ana": 30 * 4, "bob": 100 * 4})
        assert [job.name for job in await rig.jobs()] == ["ends"]


async def test_outside_jobs_share_their_nodes_and_keep_their_earlier_attempts(rig):
    site = in_the_past(Site())
    first = site.facts("r1-n[01-02]")
    site.tell(first)
    site.tick(10)
    second = site.facts("r1-n01", "slurm/2", user="bob")
    site.tell(second)
    site.tick(20)
    site.tell(replace(first, state=OutsideState.PENDING, attempt=1, nodes=(), started_at=0))
    site.tick(5)
    again = site.facts("r2-n01", attempt=1)
    site.tell(again)
    site.tick(10)
    # The scheduler's own times count, and not those at which it was asked.
    site.tell(replace(again, state=OutsideState.SUCCEEDED, ended_at=site.unix - 3))
    async with rig.leading(site.stored):
        expected = {"ana": 10 * 4 + 20 * 3 + 7 * 2, "bob": 20 * 1 + 15 * 2}
        assert await rig.gpu_seconds(0, site.unix) == approx(expected)
        assert [(job.name, job.requeues) for job in await rig.jobs()] == [("slurm/1", 1)]


async def test_a_run_and_the_outside_job_that_it_is_in_are_one_job(rig):
    site = in_the_past(Site())
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.tick(36)
    site.becomes(OutsideState.CANCELLED)
    async with rig.leading(site.stored):
        await rig.archive.settle()
    async with rig.leading({}):
        ((user,), (job,)) = (await rig.usage()).users, await rig.jobs()
        assert (await rig.calls.job("slurm/1", OPERATOR, None)).history
    assert (user.jobs, user.gpu_hours, user.spare_gpu_hours, job.nodes) == (1, 0.06, 0.02, 2)


async def test_the_first_releases_store_opens_with_its_history(rig):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript((samples.FORMAT_1 / "store.sql").read_text())
        records = dict(db.execute("SELECT key, value FROM records"))
    async with rig.leading(records):
        assert [job.name for job in await rig.jobs()] == ["crashed"]
        assert len(await rig.events()) == sum(key.startswith("event/") for key in records) > 0
        assert [each.cause for each in await rig.failures()] == ["xid_79"]
        async with rig.writer.reading() as cluster:
            spans = {job.name: job.holdings.spans for job in cluster.jobs.values()}
        assert (await rig.gpu_seconds(START - 1))["ana"] > 1.99
    assert {
        name: [(s.since - START, s.gpus, s.spare_gpus) for s in each]
        for name, each in spans.items()
    } == {
        "run": [(0, 2, 1)],
        "crashed": [(0, 1, 0), (2, 0, 0)],
        "waiting": [],
    }


def lines(parts):
    return {
        (p.serial or p.shared_part, p.cause): (p.failures, round(p.downtime_hours * 3600), p.open)
        for p in parts
    }


async def test_downtime_is_clipped_and_a_moment_with_two_causes_counts_once(rig):
    fleet = in_the_past(Fleet([4], len(PCIS), probation_seconds=0, silence_seconds=10))
    began = fleet.unix
    for _ in range(2):
        fleet.log(["r1-n01"], summary="xid_79", pci=PCIS[1])
        fleet.tick(20)
        fleet.reboot(["r1-n01"], not_ready="")
        fleet.tick(5)
    fleet.show(["r1-n02"], Finding("row_remap", Verdict.DEGRADED, "rows", drains=True))
    fleet.tick(10)
    fleet.cut_off(["r1-n02"])
    fleet.tick(40)
    async with rig.leading(fleet.stored):
        assert lines(await rig.failures(began, fleet.unix)) == {
            ("board-1-0", "xid_79"): (2, 40, False),
            ("board-1-1", "row_remap"): (1, 50, True),
            ("board-1-1", "node_silent"): (1, 0, True),
        }
        (part,) = await rig.failures(began + 10, began + 30)
        assert (part.failures, round(part.downtime_hours * 3600)) == (1, 15)
        assert (part.gpu_serial, [*part.incidents]) == ("board-1-0", [1, 2])
        assert [each.number for each in await rig.incidents(began + 22)] == [2, 3, 4]


async def test_a_racks_fault_is_not_pinned_on_the_tray_that_showed_it_first(rig):
    fleet = in_the_past(Fleet([6], len(PCIS)))
    fleet.lose_links(["r1-n01"], 4)
    fleet.tick(4)
    assert fleet.cluster.incidents.find("r1-n01").alert.name == "NodeFailed"
    fleet.lose_links([f"r1-n0{n}" for n in range(2, 7)], 4)
    fleet.tick(30)
    async with rig.leading(fleet.stored):
        (part,) = await rig.failures(0, fleet.unix)
    assert (part.serial, part.chassis_serial, part.cause) == ("", "serial-1", "nvlink_fabric")
    assert "switch chip 4" in part.shared_part
    assert 27 <= part.downtime_hours * 3600 <= 30.01
