"""Seeded stories of services, pipelines and rollouts, with what must hold whatever happens."""

import contextlib
import random

import pytest

from nvl.core.jobs import replicas
from nvl.core.state import inputs
from nvl.core.state.events import EventKind
from nvl.core.state.job import JobState
from nvl.core.state.replica import Serving
from nvl.core.state.rollout import StartRollout
from nvl.core.state.service import ScaleService, SubmitService, UpdateService
from nvl.options.spec import JobSpec, Recovery
from tests.support.fleet import Fleet

SEEDS = range(25)
SERVICE = "5" * 32


def pass_probes(fleet, chance, share=1):
    for job in fleet.cluster.replicas_of(SERVICE):
        if (
            job.state is JobState.RUNNING
            and job.spec.command != ("bad",)
            and chance.random() < share
        ):
            is_idle = job.replica.left_at is not None
            fleet.nodes[job.ranks[0]].serving = Serving(job.id, job.launches[0], True, is_idle)
            fleet.report(job.ranks[:1])


def listed(fleet):
    return replicas.listed(fleet.cluster, fleet.cluster.service(SERVICE))


def serving_fleet(chance):
    fleet, wanted = Fleet([chance.choice((4, 5, 6)) for _ in range(3)]), chance.randint(2, 5)
    spec = JobSpec("chat", "ana", 2, ("good",), restartable=True)
    fleet.put(SubmitService(SERVICE, spec, wanted, ready_seconds=20))
    pass_probes(fleet, chance)
    return fleet, wanted


def disturb(fleet, chance):
    """Anything that is planned."""
    node, number = chance.choice([*fleet.nodes]), len(fleet.events)
    with contextlib.suppress(inputs.Refused):
        match chance.randrange(12):
            case 0:
                fleet.put(inputs.Drain((node,), "fan", "sam", evict=chance.random() < 0.7))
            case 1:
                fleet.put(inputs.Undrain((node,), "sam", "sam"))
            case 2:
                fleet.put(UpdateService("chat", (chance.choice(("good", "good", "bad")),)))
            case 3:
                size, seconds = chance.choice((1, 2, 4)), chance.randint(5, 40)
                fleet.submit(JobSpec(f"j{number}", "ben", size, ("x",), time_limit_seconds=seconds))
            case 4:
                fleet.restart()
                fleet.report(fleet.nodes)
            case _:
                fleet.tick(chance.choice((1, 3, 8)))


def settle(fleet, chance):
    for node in fleet.cluster.nodes.values():
        if node.holds:
            fleet.put(inputs.Undrain((node.name,), "sam", "sam", is_all=True))
    for job in [job for job in fleet.cluster.jobs.values() if not (job.is_finished or job.replica)]:
        fleet.put(inputs.Cancel(job.id, "sam"))
    fleet.put(UpdateService("chat", ("last",)))
    for _ in range(40):
        pass_probes(fleet, chance)
        fleet.tick(3)
    fleet.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_planned_changes_take_one_replica_at_a_time_and_finish(seed):
    fleet, wanted = serving_fleet(chance := random.Random(seed))
    for _ in range(60):
        disturb(fleet, chance)
        assert len(listed(fleet)) >= wanted - 1
        pass_probes(fleet, chance, 0.4)
        assert wanted - 1 <= len(listed(fleet)) <= wanted
    settle(fleet, chance)
    assert [job.spec.command for job in fleet.cluster.replicas_of(SERVICE)] == [("last",)] * wanted
    assert len(listed(fleet)) == wanted


@pytest.mark.parametrize("seed", SEEDS)
def test_no_replica_is_listed_on_a_failed_node_and_a_service_recovers(seed):
    fleet, wanted = serving_fleet(chance := random.Random(seed))
    backup = fleet.back_up()
    for _ in range(40):
        disturb(fleet, chance)
        node = chance.choice([*fleet.nodes])
        match chance.randrange(12):
            case 0:
                fleet.log([node])
            case 1:
                fleet.exit([node], chance.randrange(2))
            case 2:
                fleet.put(ScaleService("chat", wanted := chance.randint(0, 5), "ana"))
            case 3:
                backup = fleet.back_up()
            case 4:
                fleet.restore(backup)
                fleet.report(fleet.nodes)
        pass_probes(fleet, chance, 0.5)
        nodes = [fleet.cluster.nodes[name] for job in listed(fleet) for name in job.ranks]
        assert not any(node.failure for node in nodes)
        assert all(fleet.nodes[job.ranks[0]].is_live for job in listed(fleet))
    fleet.check()
    fleet.put(inputs.ClearNodes((*fleet.nodes,), "sam"))
    settle(fleet, chance)
    assert len(listed(fleet)) == len(fleet.cluster.replicas_of(SERVICE)) == wanted


@pytest.mark.parametrize("seed", SEEDS)
def test_a_job_starts_only_after_all_that_it_comes_after_have_succeeded(seed):
    fleet, chance = Fleet([3]), random.Random(seed)
    for number in range(25):
        after = {
            f"j{chance.randrange(number)}" for _ in range(chance.randrange(3) if number else 0)
        }
        fleet.submit(JobSpec(f"j{number}", "ana", 1, ("x",), after=(*sorted(after),)))
        if chance.random() < 0.4:
            fleet.exit([chance.choice([*fleet.nodes])], chance.choice((0, 0, 0, 1)))
            fleet.tick(3)
    fleet.check()
    for _ in range(25):
        fleet.exit(fleet.nodes, 0)
    for job in fleet.cluster.jobs.values():
        before = [*map(fleet.cluster.job, job.spec.after)]
        if all(other.state is JobState.SUCCEEDED for other in before):
            assert all(other.finished_at <= job.started_at for other in before)
            assert job.state in (JobState.SUCCEEDED, JobState.FAILED)
        else:
            assert (job.state, job.generation) == (JobState.CANCELLED, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rollout_reaches_every_node_once_and_restarts_no_survivor(seed):
    fleet, chance = Fleet([6, 6]), random.Random(seed)
    fleet.submit(JobSpec("train", "ana", 8, ("x",), 4, 2, recovery=Recovery.IN_PLACE))
    fleet.submit(JobSpec("waiting", "ben", 1, ("x",)))
    fleet.put(
        StartRollout("reboot", "driver", "sam", (*fleet.nodes,), at_once=chance.randint(1, 4))
    )
    rebooted = []
    for _ in range(400):
        if fleet.cluster.rollout.finished_at:
            break
        job = fleet.cluster.job("train")
        acting = [node.name for node in fleet.cluster.nodes.values() if node.task]
        assert not any(fleet.nodes[name].is_live for name in acting)
        assert all(part.spares for part in job.slices.values())
        match chance.randrange(8):
            case 0:
                fleet.restart()
                fleet.report(fleet.nodes)
            case 1 | 2 if acting:
                rebooted.append(chance.choice(acting))
                fleet.reboot(rebooted[-1:], not_ready="")
            case 3 | 4 if job.notice:
                fleet.exit([job.ranks[job.notice.ranks[0]]], chance.choice((0, -10)))
            case _:
                fleet.tick(chance.choice((1, 10)))
    fleet.check()
    job = fleet.cluster.job("train")
    assert sorted(rebooted) == sorted(fleet.cluster.rollout.done) == sorted(fleet.nodes)
    assert sum(len(generation.replaced) for generation in job.history) == 8
    assert not {EventKind.JOB_REQUEUED, EventKind.JOB_RESTARTED} & {e.kind for e in fleet.events}
    arrivals = {rank: each.number for each in job.history for rank in each.replaced}
    assert job.launches == [arrivals[rank] for rank in range(8)]
