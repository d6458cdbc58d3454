"""A new policy, taken up by a live cluster."""

from nvl.core.state import inputs
from nvl.core.state.job import JobState
from nvl.core.state.outside import OutsideScheduler
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet


def submit(fleet, name, nodes, **options):
    fleet.submit(JobSpec(name, "ana", nodes, ("x",), **options))
    return fleet.cluster.job(name)


def test_a_rack_that_is_renamed_in_two_settings_at_once_stays_its_schedulers():
    fleet = Fleet([6, 6], outside=OutsideScheduler("slurm", "Slurm", frozenset({"r1"})))
    job = submit(fleet, "run", 3, spares=2)
    outside = OutsideScheduler("slurm", "Slurm", frozenset({"a1"}))
    fleet.reconfigure(rack_names={"serial-1": "a1", "serial-2": "r2"}, outside=outside)
    fleet.check()
    assert [node.is_outside for node in fleet.cluster.nodes_in("a1")] == [False] * 6
    assert (len(job.slices[0].spares), fleet.notices) == (2, [])


def test_a_search_that_gave_up_is_tried_again_with_a_larger_budget():
    fleet = Fleet([4, 4], search_steps=1)
    for name in "ab":
        submit(fleet, name, 2, restartable=True)
        submit(fleet, f"{name}-filler", 2)
    fleet.put(inputs.Cancel("a-filler", "ana"), inputs.Cancel("b-filler", "ana"))
    job = submit(fleet, "whole", 4)
    fleet.tick(60)
    assert job.state is JobState.PENDING
    fleet.reconfigure(search_steps=10**6)
    fleet.tick(60)
    assert job.state is JobState.RUNNING


def test_a_shorter_wait_holds_for_one_that_has_begun_on_every_node():
    fleet = Fleet([18] * 3, probation_seconds=600, budget_nodes=99)
    fleet.log(fleet.nodes)
    fleet.reboot(fleet.nodes, not_ready="")
    fleet.tick(20)
    assert len(fleet.cluster.capacity) == 0
    fleet.reconfigure(probation_seconds=10)
    assert len(fleet.cluster.capacity) == 54
