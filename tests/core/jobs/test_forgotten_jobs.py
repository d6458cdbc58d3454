"""A job can leave the window of finished jobs before its run has stopped."""

from nvl.core.state import inputs
from nvl.core.state.policy import MAX_FINISHED_JOBS
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet


def test_a_run_that_outlasts_its_record_is_stopped_and_casts_no_doubt_on_the_store():
    fleet = Fleet([2])
    for name in ("slow", "steady"):
        fleet.submit(JobSpec(name, "ana", 1, ("x",), spares=0))
    cluster, slow = fleet.cluster, fleet.cluster.job("slow")
    node = fleet.nodes[slow.ranks[0]]
    node.lingers = True
    ids = [f"f{number:031x}" for number in range(MAX_FINISHED_JOBS)]
    fleet.put(
        *(inputs.Submit(each, JobSpec(f"j{each}", "ana", 2, ("x",))) for each in ids),
        *(inputs.Cancel(each, "ana") for each in (slow.id, *ids)),
    )
    fleet.report([node.name])
    assert slow.id not in cluster.jobs
    assert [entry.reason_code for entry in cluster.job("steady").history] == ["placed"]
    assert not cluster.unconfirmed

    node.lingers = False
    fleet.report([node.name])
    assert not node.is_live
