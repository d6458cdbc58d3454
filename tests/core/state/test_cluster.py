"""One call to `save` is all that a change needs."""

from dataclasses import replace

import pytest

from nvl.core.handlers import agent_reports
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.inputs import Logged
from nvl.core.state.job import JobPhase
from nvl.core.state.node import Hold, Node
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet


@pytest.fixture
def fleet():
    """`train` runs on the first two nodes, the third is free, and `waits` does not fit."""
    fleet = Fleet([3])
    fleet.submit(JobSpec("train", "ana", 2, ("x",)))
    fleet.submit(JobSpec("waits", "ana", 2, ("x",)))
    fleet.tick(1)
    return fleet


def test_a_saved_node_leaves_the_free_nodes_and_its_agent_is_told(fleet):
    cluster, node = fleet.cluster, fleet.cluster.nodes["r1-n03"]
    node.holds["sam"] = Hold("fan", fleet.unix)
    cluster.save(node)
    assert (len(cluster.capacity), [*cluster.changes.reassigned]) == (0, ["r1-n03"])
    fleet.put()
    fleet.check()


def test_a_saved_node_has_its_job_looked_at(fleet):
    cluster, node = fleet.cluster, fleet.cluster.nodes["r1-n01"]
    node.holds["sam"] = Hold("fan", fleet.unix, deadline=fleet.unix)
    cluster.save(node)
    fleet.put()
    assert cluster.job("train").ranks == ["r1-n03", "r1-n02"]


def test_an_applications_xid_is_stored_and_wakes_no_job(fleet):
    cluster = fleet.cluster
    finding = Finding("xid_13", Verdict.APP_FAULT, "Xid 13")
    node = cluster.nodes["r1-n01"]
    logged = Logged(node.boot_id, 1, finding)
    report = replace(fleet.nodes["r1-n01"].report(), logged=(logged,), agent_version="9")
    agent_reports.take_report(cluster, report)
    assert (node.agent_version, node.findings) == ("9", [finding])
    assert (Node, "r1-n01") in cluster.changes.records
    assert not cluster.work.jobs


def test_a_saved_job_leaves_and_joins_the_queue_by_its_phase(fleet):
    cluster, job = fleet.cluster, fleet.cluster.job("waits")
    for is_held, phase, queue in ((True, JobPhase.HELD, []), (False, JobPhase.QUEUED, [job])):
        job.is_held = is_held
        cluster.save(job)
        assert (job.phase, [*cluster.pending]) == (phase, queue)


def test_a_saved_jobs_members_are_told_only_of_what_concerns_them(fleet):
    cluster, job = fleet.cluster, fleet.cluster.job("train")
    job.saved_at = fleet.unix
    cluster.save(job)
    assert not cluster.changes.reassigned
    job.checkpoint_request = 1
    cluster.save(job)
    assert [*cluster.changes.reassigned] == job.ranks


def test_a_running_jobs_new_options_reach_the_queue(fleet):
    cluster, job = fleet.cluster, fleet.cluster.job("train")
    job.spec = replace(job.spec, preemptible=True, restartable=True, priority=-1)
    cluster.save(job)
    fleet.put()
    assert job.leaves_for == cluster.job("waits").id


def test_a_saved_rack_is_found_by_its_new_name(fleet):
    cluster, rack = fleet.cluster, fleet.cluster.rack("r1")
    rack.name = rack.label = "hall-a"
    cluster.save(rack)
    assert [node.name for node in cluster.nodes_in("hall-a")] == [*fleet.nodes]
    assert cluster.capacity.free_nodes(rack.id) == ["r1-n03"]
