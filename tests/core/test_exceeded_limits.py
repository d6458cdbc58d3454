"""A member that ran into a limit of its own is never its node's fault."""

from nvl.core.state.job import JobState
from nvl.core.state.node import Exit, Limit
from nvl.core.state.reasons import JobReason
from nvl.options.spec import JobSpec
from tests.support.fleet import Fleet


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
