"""A member that ran into a limit of its own is never its node's fault."""

import pytest

from nvl.core.checks.output import take_exits
from nvl.core.state.checks import Check, Ending, Trial
from nvl.core.state.job import JobState
from nvl.core.state.node import Exit, Limit
from nvl.core.state.reasons import JobReason
from nvl.options.spec import JobSpec, Recovery
from tests.support.fleet import PCIS, Fleet
from tests.support.fleet_parts import Work


def test_an_agent_that_has_just_started_may_report_it_before_it_has_read_its_gpus():
    fleet = Fleet([3])
    fleet.submit(JobSpec("leak", "ana", 1, ("x",), spares=1))
    node = fleet.nodes[fleet.cluster.job("leak").ranks[0]]
    node.not_ready = "its GPUs have not been read yet"
    node.finish(Exit(*node.run, -9, fleet.unix, exceeded=Limit.MEMORY))
    fleet.report([node.name])
    fleet.tick(30)
    job = fleet.cluster.job("leak")
    assert (job.state, job.reason_code) == (JobState.FAILED, JobReason.OUT_OF_MEMORY)


def exceed(fleet, name):
    node = fleet.nodes[name]
    node.finish(Exit(*node.run, -9, fleet.unix, exceeded=Limit.MEMORY))
    fleet.report([name])


@pytest.mark.parametrize(("seconds", "code"), [(60, "out_of_memory"), (400, "crashed")])
def test_a_peer_that_ends_first_is_not_blamed_while_the_memory_is_freed(seconds, code):
    fleet = Fleet([2])
    fleet.submit(JobSpec("leak", "ana", 2, ("x",), spares=0))
    peer, hog = fleet.cluster.job("leak").ranks
    fleet.nodes[hog].is_over_limit = fleet.nodes[hog].lingers = True
    fleet.exit([peer], 1)
    fleet.report([hog])
    fleet.tick(seconds)
    exceed(fleet, hog)
    fleet.tick(5)
    assert fleet.cluster.job("leak").reason_code == code


def test_an_excess_and_then_a_crash_do_not_send_a_node_away():
    fleet = Fleet([4])
    fleet.submit(JobSpec("leak", "ana", 2, ("x",), spares=1, retries=5))
    ranks = [*fleet.cluster.job("leak").ranks]
    exceed(fleet, ranks[0])
    fleet.tick(10)
    fleet.exit(ranks[:1], 1)
    fleet.tick(20)
    job = fleet.cluster.job("leak")
    assert ([*job.ranks], job.retries_used) == (ranks, 2)


def test_a_member_that_has_lost_a_gpu_is_not_replaced_for_an_excess():
    fleet = Fleet([2], gpus=4)
    fleet.submit(
        JobSpec("leak", "ana", 2, ("x",), spares=0, degradable=True, recovery=Recovery.IN_PLACE)
    )
    job = fleet.cluster.job("leak")
    fleet.work[job.id] = Work(is_per_gpu=True)
    fleet.tick(5)
    fleet.log([member := job.ranks[1]], summary="Xid 48", pci=PCIS[1])
    fleet.tick(400)
    assert member in job.kept_gpus
    exceed(fleet, member)
    fleet.tick(30)
    assert job.reason_code == JobReason.OUT_OF_MEMORY


def test_a_check_that_exceeds_a_limit_says_nothing_of_its_node():
    trial = Trial("1", ("n1",), round=1, port=1, deadline=0)
    take_exits(Check("fill", ("x",)), trial, [Exit("1", 1, -9, 0, exceeded=Limit.MEMORY)])
    assert (trial.ending, trial.cause) == (Ending.BROKEN, "exceeded its limit on memory")
