"""The codes that the API shows beside its sentences."""

import pytest

from nvl.cli.render.output import plain
from nvl.common.identity import Identity, Role
from nvl.controller.api import views
from nvl.core.state import inputs
from nvl.core.state.alert import HurtJob
from nvl.core.state.job import JobPhase
from nvl.core.state.reasons import JobReason, NodeReason
from nvl.options.spec import JobSpec
from nvl.proto.v1 import operator_pb2, reasons_pb2
from tests.support.fleet import Fleet

ANA = Identity(Role.USER, "ana")


@pytest.mark.parametrize(
    ("codes", "proto", "prefix"),
    [
        (JobPhase, operator_pb2.JobPhase, "JOB_PHASE_"),
        (JobReason, reasons_pb2.JobReason, "JOB_REASON_"),
        (NodeReason, reasons_pb2.NodeReason, "NODE_REASON_"),
    ],
)
def test_each_code_is_in_the_protos(codes, proto, prefix):
    named = {value.name.removeprefix(prefix) for value in proto.DESCRIPTOR.values}
    assert named == {"UNSPECIFIED", *(code.name for code in codes)}


def shown(fleet, name):
    view = plain(views.job_in_full(fleet.cluster, fleet.cluster.job(name), ANA))
    return view["phase"], view["reason_codes"]


def node_codes(fleet, name):
    return plain(views.node_summary(fleet.cluster, fleet.cluster.nodes[name]))["reason_codes"]


def test_a_jobs_phase_and_codes_follow_its_life():
    fleet = Fleet([3])
    fleet.submit(JobSpec("train", "ana", 2, ("x",)))
    assert shown(fleet, "train") == ("running", ["placed"])
    fleet.log(["r1-n01"])
    assert shown(fleet, "train") == ("running", ["swapped"])
    fleet.log(["r1-n02"])
    assert shown(fleet, "train") == ("requeued", ["no_replacement", "nodes_out_of_service"])
    fleet.put(inputs.Cancel("train", "ana"))
    assert shown(fleet, "train") == ("finished", ["cancelled"])
    job = fleet.cluster.job("train")
    assert {event.job_id for event in fleet.events if event.job} == {job.id}
    assert [alert.jobs for alert in fleet.cluster.alerts.values()] == [
        (HurtJob("train", job.id),)
    ] * 2


@pytest.mark.parametrize(
    ("nodes", "code"), [(2, "fragmented"), (3, "cluster_full"), (7, "too_large")]
)
def test_a_waiting_job_has_the_code_of_what_it_lacks(nodes, code):
    fleet = Fleet([3, 3])
    fleet.submit(JobSpec("first", "ana", 4, ("x",), slice_size=2))
    fleet.submit(JobSpec("waits", "ana", nodes, ("x",)))
    assert shown(fleet, "waits") == ("queued", [code])


def test_a_node_has_a_code_for_each_cause():
    fleet = Fleet([2])
    assert node_codes(fleet, "r1-n01") == []
    fleet.log(["r1-n01"])
    fleet.put(inputs.Drain(("r1-n01",), "fan", "sam"))
    assert node_codes(fleet, "r1-n01") == ["failed", "drained"]
    fleet.nodes["r1-n01"].is_reachable = False
    fleet.put(inputs.ClearNodes(("r1-n01",), "sam"))
    assert node_codes(fleet, "r1-n01") == ["drained", "rereading"]
