"""Ways in which other schedulers have hurt jobs, beside those that the stories tell."""

import random
from dataclasses import replace

import pytest

from nvl.core.scheduling.explain import reason_of
from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.hardware import Hardware
from nvl.core.state.job import JobState
from nvl.core.state.node import Exit
from nvl.core.state.reasons import JobReason
from nvl.core.step import step, step_to_rest
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet
from tests.support.fleet_parts import Node

FAULT = Finding("xid_79", Verdict.FATAL, "Xid 79")


def submit(fleet, name, nodes, size=None, spares=None, **more):
    fleet.submit(JobSpec(name, "ana", nodes, ("x",), size, spares, **more))
    return fleet.cluster.job(name)


@pytest.mark.parametrize("second", ["r1-n02", "r1-n05"], ids=["a survivor", "the replacement"])
def test_a_second_failure_during_a_swap_is_another_swap(second):
    fleet = Fleet([6])
    job = submit(fleet, "run", 4, spares=2)
    for node in fleet.nodes.values():
        node.lingers = True
    fleet.log(["r1-n01"])
    fleet.log([second])
    assert (job.state, job.generation, job.retries_used) == (JobState.RUNNING, 3, 0)
    assert {"r1-n01", second}.isdisjoint(job.ranks)


def test_a_slice_that_cannot_be_repaired_holds_up_no_other():
    fleet = Fleet([4, 5, 5], keep_slices_seconds=1000)
    stuck, other = submit(fleet, "stuck", 8, 4, 0), submit(fleet, "other", 4, spares=1)
    homes = [part.members[0] for job in (stuck, other) for part in job.slices.values()]
    fleet.log(homes)
    assert (stuck.state, other.state) == (JobState.PENDING, JobState.RUNNING)
    assert len(stuck.slices) == 1
    fleet.check()


def test_a_swap_does_not_wait_for_a_search():
    rng, fleet = random.Random(1), Fleet([18] * 30)
    run = submit(fleet, "run", 16)
    for number in range(110):
        submit(fleet, f"job{number}", rng.choice([3, 5, 7]), restartable=True)
    fleet.put(*(inputs.Cancel(f"job{number}", "ana") for number in range(0, 110, 3)))
    fleet.put(*(inputs.Cancel(job.id, "ana") for job in fleet.cluster.pending))
    cluster = fleet.cluster
    size = len(cluster.capacity) // 16 * 16
    big = inputs.Submit("f" * 32, JobSpec("big", "ana", size, ("x",)))
    step(cluster, [big], cluster.now)
    step(cluster, [], cluster.now)
    assert cluster.has_more_to_do

    report = replace(fleet.nodes[run.ranks[0]].report(), conditions=(FAULT,))
    events = step(cluster, [report], cluster.now).changes.events
    assert "member_swapped" in [event.kind for event in events]
    assert cluster.has_more_to_do


def test_a_node_keeps_its_one_rack_through_reconnects_reboots_and_unreadable_domains():
    fleet = Fleet([4, 4])
    job = submit(fleet, "run", 4)
    before = {rack: set(names) for rack, names in fleet.cluster.rack_nodes.items()}
    fleet.cut_off(fleet.nodes)
    fleet.reconnect(list(fleet.nodes)[::-1])
    fleet.nodes["r2-n01"].hardware = Hardware()
    fleet.reboot(["r2-n01"])
    fleet.restart()
    fleet.report(fleet.nodes)
    assert (fleet.cluster.rack_nodes, fleet.cluster.jobs[job.id].generation) == (before, 1)


def test_a_node_in_a_domain_of_its_own_is_set_apart_and_the_rest_are_served():
    fleet = Fleet([4, 4])
    odd = fleet.nodes["r1-n02"]
    odd.hardware = replace(odd.hardware, domain="another")
    fleet.report([odd.name])
    names = [rack.name for rack in fleet.cluster.racks.values()]
    assert sorted(names) == ["r1", "r1", "r2"]
    assert submit(fleet, "three", 3).ranks == ["r1-n01", "r1-n03", "r1-n04"]
    assert submit(fleet, "four", 4).state is JobState.RUNNING


def test_ranks_follow_trays_and_then_numbers_and_never_the_alphabet():
    fleet = Fleet([])
    trays = {"node66": None, "node8": None, "node7": None, "a": 9, "b": 2}
    for name, tray in trays.items():
        fleet.nodes[name] = Node(name, Hardware("domain", False, "serial-1", tray))
    fleet.report(fleet.nodes)
    assert submit(fleet, "run", 5).ranks == ["node7", "node8", "node66", "b", "a"]


def test_the_end_of_an_old_run_is_not_taken_for_a_new_ones():
    fleet = Fleet([3])
    old = submit(fleet, "run", 2, spares=1)
    fleet.put(inputs.Cancel("run", "ana"))
    new = submit(fleet, "run", 2, spares=1)
    fleet.log([new.ranks[1]])
    for stale in (Exit(old.id, 2, 1, fleet.unix), Exit(new.id, 1, 1, fleet.unix)):
        fleet.put(replace(fleet.nodes[new.ranks[0]].report(), exits=(stale,)))
    fleet.tick(30)
    assert (new.state, new.generation) == (JobState.RUNNING, 2)


def test_a_job_that_needs_a_repair_first_does_not_starve_one_behind_it():
    fleet = Fleet([6])
    fleet.log(["r1-n06"])
    for number in range(5):
        submit(fleet, f"small{number}", 1)
    whole, large = submit(fleet, "whole", 6), submit(fleet, "large", 4)
    for number in range(5):
        fleet.tick(11)
        fleet.put(inputs.Cancel(f"small{number}", "ana"))
        submit(fleet, f"late{number}", 1)
    assert large.state is JobState.RUNNING
    assert reason_of(fleet.cluster, whole)[0] == [JobReason.NODES_OUT_OF_SERVICE]


def test_a_slice_that_must_move_evicts_the_lowest_priority():
    fleet = Fleet([4, 4, 4])
    run = submit(fleet, "run", 4, priority=9)
    jobs = [submit(fleet, f"p{n}", 4, preemptible=True, priority=n) for n in (5, 1)]
    fleet.log([run.ranks[0]])
    assert [job.state for job in (run, *jobs)] == [*[JobState.RUNNING] * 2, JobState.PENDING]


def test_a_job_that_stays_put_keeps_its_spares():
    fleet = Fleet([8, 2])
    run = submit(fleet, "run", 4, spares=2, restartable=True)
    waiting = submit(fleet, "waiting", 4)
    fleet.tick(60)
    assert (len(run.slices[0].spares), waiting.state) == (2, JobState.PENDING)


def test_a_used_spare_is_made_good_from_a_borrower_of_several_nodes():
    fleet = Fleet([7])
    run = submit(fleet, "run", 4, spares=1)
    borrower = submit(fleet, "borrower", 2, preemptible=True)
    fleet.log([run.ranks[0]])
    assert set(run.slices[0].spares) < set(borrower.ranks)
    assert run.slices[0].spares


def test_a_swap_does_not_wait_for_a_long_queue():
    fleet = Fleet([18] * 12)
    run, hog = submit(fleet, "run", 16), submit(fleet, "hog", 198, 18, 0)
    small = [submit(fleet, f"small{number}", 1) for number in range(198)]
    cluster = fleet.cluster
    step(cluster, [inputs.Cancel(hog.id, "ana")], cluster.now)
    stopped = [
        replace(fleet.nodes[name].report(), live_jobs=frozenset())
        for name in list(fleet.nodes)[18:]
    ]
    fault = replace(fleet.nodes[run.ranks[0]].report(), conditions=(FAULT,))
    kinds = [event.kind for event in step(cluster, [*stopped, fault], cluster.now).changes.events]
    assert "member_swapped" in kinds
    assert "job_started" not in kinds
    step_to_rest(cluster, [], cluster.now)
    assert {job.state for job in small} == {JobState.RUNNING}


def test_a_large_fleet_has_longer_to_find_a_new_controller_and_no_longer_afterwards():
    fleet = Fleet([18] * 56)
    fleet.cut_off(list(fleet.nodes))
    fleet.restart(1)
    fleet.tick(18)
    assert not fleet.cluster.silent
    fleet.reconnect(list(fleet.nodes)[1:])
    fleet.tick(3)
    assert fleet.cluster.silent == {"r1-n01"}
    fleet.cut_off(["r1-n02"])
    fleet.tick(16)
    assert fleet.cluster.silent == {"r1-n01", "r1-n02"}
