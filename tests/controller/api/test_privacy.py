import pytest

from nvl.common.identity import Identity, Role
from nvl.controller.api import views
from nvl.core.state.progress import Progress
from nvl.options.spec import JobSpec, Recovery
from tests.support.fleet import Fleet
from tests.support.fleet_parts import Work


@pytest.mark.parametrize(
    "said",
    [{"problem": "status 17", "standby_output": "hunter2"}, {"problem": "status 17 hunter2"}],
)
def test_what_a_standby_printed_is_only_for_those_who_may_read_the_jobs_output(said):
    fleet = Fleet([2])
    spec = JobSpec("run", "ana", 1, ("x",), spares=1, recovery=Recovery.IN_PLACE, warm_spares=True)
    fleet.submit(spec)
    job = fleet.cluster.job("run")
    fleet.work[job.id] = Work()
    fleet.tick(1)
    fleet.put(Progress("r1-n02", job.id, 0, **said))
    for reader, sees_output in (("ana", True), ("bob", False)):
        shown = views.job_in_full(fleet.cluster, job, Identity(Role.USER, reader)).standbys[
            "r1-n02"
        ]
        assert shown.startswith("cold")
        assert ("hunter2" in shown) is sees_output
        assert ("17" in shown) is (sees_output or "standby_output" in said)
