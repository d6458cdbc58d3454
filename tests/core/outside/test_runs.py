"""`nvlctl run`, in the real core."""

import contextlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.common.hostlist import expand
from nvl.core.nodes import outside_scheduler
from nvl.core.outside.verdicts import Blame
from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.job import JobState
from nvl.core.state.outside_job import OutsideState
from nvl.core.state.policy import Mode, Quota
from nvl.core.state.reasons import JobReason
from nvl.options.spec import JobSpec, Recovery
from tests.support.outside_site import UID, Site


def test_a_run_takes_nothing_from_nvlctls_racks_and_owes_nothing_to_its_quotas():
    site = Site(ours=["r2"], users={"*": Quota(nodes=1)})
    site.tell(site.facts("r1-n[01-05]"))
    site.start_run(2)
    site.submit(JobSpec("own", "ana", 1, ("x",)))
    assert site.cluster.job("own").ranks == ["r2-n01"]
    for spare in expand("r1-n[03-05]"):
        site.log([site.run.ranks[0]])
        assert (site.run.ranks, site.job.requeue) == ([spare, "r1-n02"], None)
    site.log(["r1-n02"])
    assert site.run.reason_code is JobReason.NO_REPLACEMENT
    assert site.job.requeue


def test_a_slice_moves_to_a_spare_rack_of_the_allocation():
    site = Site()
    site.tell(site.facts("r[1-2]-n[01-02]"))
    site.start_run(2)
    site.log(["r1-n01"])
    assert site.run.ranks == ["r2-n01", "r2-n02"]


def test_a_run_that_has_finished_is_not_requeued_for_the_fault_that_it_survived():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.log(["r1-n01"])
    site.tick(1)
    site.exit(site.run.ranks, 0)
    site.tick(5)
    assert (site.run.state, site.job.requeue) == (JobState.SUCCEEDED, None)
    site.becomes(OutsideState.FAILED)
    assert (site.blame, site.job.requeue) == (Blame.APPLICATION, None)


def test_another_users_host_starts_nothing():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2, uid=UID + 1)
    site.tick(30)
    assert site.run.generation == 0


def test_members_that_the_scheduler_stops_are_not_recovered():
    site = Site()
    site.tell(site.facts("r1-n[01-04]"))
    site.start_run(2, retries=3)
    site.host(site.job.facts.nodes, ())
    site.exit(site.run.ranks, -15)
    site.tick(30)
    assert (site.run.state, site.run.generation) == (JobState.CANCELLED, 1)
    assert site.job.requeue is None


def test_a_job_that_kills_its_own_hosts_is_not_requeued():
    site = Site()
    site.tell(site.facts("r1-n[01-02]"))
    site.start_run(2)
    site.host(["r1-n01"], ())
    site.exit(["r1-n01"], -9)
    site.tick(60)
    assert (site.run.state, site.job.requeue, site.blame) == (JobState.FAILED, None, Blame.UNKNOWN)


@pytest.mark.parametrize("loss", ["fault before it", "fault", "marked down"])
def test_a_lost_spare_does_not_requeue_the_job_when_its_run_is_over(loss):
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    if loss == "fault before it":
        site.put(inputs.Pause("", "sam"))
        site.log(["r1-n03"])
    site.start_run(2)
    if loss == "marked down":
        site.cut_off(["r1-n03"])
        site.put(inputs.MarkDown(("r1-n03",), "no power", "sam"))
    else:
        site.log(["r1-n03"])
    with contextlib.suppress(inputs.Refused):
        site.put(inputs.Resume("sam"))
    site.tick(1)
    site.exit(site.run.ranks, 0)
    site.tick(5)
    site.becomes(OutsideState.RUNNING, title="looked at again")
    assert (site.run.state, site.job.requeue) == (JobState.SUCCEEDED, None)


@pytest.mark.parametrize(("node", "is_requeued"), [("r1-n01", True), ("r1-n03", False)])
def test_after_its_run_a_job_is_stopped_only_for_a_node_that_it_has_used(node, is_requeued):
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.exit(site.run.ranks, 0)
    site.tick(5)
    site.log([node])
    assert bool(site.job.requeue) == is_requeued
    site.becomes(OutsideState.FAILED)
    assert (site.blame, bool(site.job.requeue)) == (Blame.HARDWARE, True)


def test_a_silent_spare_is_no_reason_to_requeue_a_job_that_kills_its_hosts():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.cut_off(["r1-n03"])
    site.tick(20)
    site.host(["r1-n01"], ())
    site.exit(["r1-n01"], -9)
    site.tick(60)
    assert (site.run.state, site.job.requeue) == (JobState.FAILED, None)


def test_another_users_hosts_do_not_put_off_a_swap():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.host(["r1-n01"], ())
    site.exit(["r1-n01"], -9)
    for number in range(6):
        site.host(["r1-n01"], {(site.run.id, UID + 1 + number)})
        site.tick(0.5)
    assert site.run.generation == 2


def test_a_run_outlives_its_schedulers_place_in_the_config():
    site = Site()
    site.tell(site.facts("r1-n[01-03]"))
    site.start_run(2)
    site.policy = replace(site.policy, outside=None)
    site.restart()
    site.report(site.nodes)
    site.tick(30)
    assert (site.run.state, site.run.generation) == (JobState.RUNNING, 1)
    site.exit(site.run.ranks, 0)
    assert (site.run.state, site.job.is_finished) == (JobState.SUCCEEDED, True)


def test_a_run_whose_store_was_lost_is_not_requeued_for_a_node_that_it_has_left():
    site = Site()
    site.tell(facts := site.facts("r1-n[01-04]"))
    site.start_run(2)
    site.show(["r1-n01"], Finding("gpu_lost", Verdict.FATAL, "a GPU is lost"))
    site.stored = {}
    site.restart()
    site.report(["r1-n01"])
    site.tell(facts)
    assert site.cluster.nodes["r1-n01"].failure
    assert site.job.requeue is None
    site.report(site.nodes)
    site.tick(60)
    assert (site.run.is_finished, site.job.requeue) == (False, None)


@pytest.mark.parametrize("has_polled", [True, False])
def test_a_restore_finds_a_run_and_restarts_nothing(has_polled):
    site = Site()
    site.tell(facts := site.facts("r1-n[01-04]"))
    site.start_run(2, recovery=Recovery.IN_PLACE)
    backup = site.back_up()
    site.log(["r1-n01"])
    before = {name: node.run for name, node in site.nodes.items() if node.is_live}
    site.stored = {}
    if has_polled:
        site.restart()
        site.report(["r1-n04"])
        site.tell(facts)
    site.restore(backup)
    site.report(site.nodes)
    site.tick(10)
    assert (site.run.state, site.run.ranks) == (JobState.RUNNING, ["r1-n03", "r1-n02"])
    assert {name: node.run for name, node in site.nodes.items() if node.is_live} == before


_NODES = st.sampled_from(expand("r[1-2]-n[01-05]"))
_FAULTS = ("fail", "degrade", "crash", "silence", "return", "unhost")
_OTHERS = ("drain", "evict", "pause", "resume", "restart", "tick")
_HAPPENINGS = st.tuples(st.sampled_from(_FAULTS + _OTHERS), _NODES)


def happen(site, what, node):
    acts = {
        "fail": lambda: site.log([node], pci="0008:01:00"),
        "degrade": lambda: site.log([node], Verdict.DEGRADED),
        "crash": lambda: site.exit([node], 1),
        "silence": lambda: site.cut_off([node]),
        "return": lambda: site.reconnect([node]),
        "unhost": lambda: (site.host([node], ()), site.exit([node], -9)),
        "drain": lambda: site.put(inputs.Drain((node,), "fan", "sam", deadline_seconds=2)),
        "evict": lambda: site.put(inputs.Drain((node,), "fan", "sam", evict=True)),
        "pause": lambda: site.put(inputs.Pause("", "sam")),
        "resume": lambda: site.put(inputs.Resume("sam")),
        "restart": lambda: (site.restart(), site.report(site.nodes)),
        "tick": lambda: site.tick(20),
    }
    with contextlib.suppress(inputs.Refused):
        acts[what]()
    site.tick(1)


@given(
    st.lists(_HAPPENINGS, max_size=12),
    st.sampled_from(Recovery),
    st.sampled_from(Mode),
    st.booleans(),
)
def test_a_run_stays_in_its_allocation_and_never_hangs(happenings, recovery, mode, degradable):
    site = Site((5, 5), mode=mode)
    site.tell(site.facts("r1-n[01-04],r2-n[01-03]"))
    site.start_run(4, slice_size=2, recovery=recovery, degradable=degradable, retries=1)
    for what, node in happenings:
        happen(site, what, node)
        site.check()
        assert {*site.run.seats()} <= {*site.job.facts.nodes}
        assert not site.job.requeue or site.run.is_finished

    site.put(inputs.Resume("sam"))
    site.reconnect(site.nodes)
    site.tick(100)
    run = site.run
    if mode is Mode.ENFORCE and not run.is_finished:
        assert run.state is JobState.RUNNING
        assert all(site.nodes[name].is_live for name in run.ranks)
    site.becomes(OutsideState.CANCELLED)
    assert run.is_finished
    assert (site.cluster.members, site.cluster.spares, site.job.requeue) == ({}, {}, None)


def test_a_member_that_was_swapped_before_its_blame_still_counts_as_hardware():
    site = Site()
    site.tell(site.facts("r1-n[01-04]"))
    site.start_run(3)
    site.tick(3)
    site.lose_links(["r1-n01"], 5)
    assert site.run.generation == 2
    # Otherwise Slurm could give it to its next job meanwhile.
    assert outside_scheduler.demand(site.cluster, site.cluster.nodes["r1-n01"])
    site.tick(15)
    assert site.blame is Blame.HARDWARE
