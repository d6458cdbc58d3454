from nvl.common.identity import Identity, Role
from nvl.controller.api import views
from nvl.core.state.progress import Progress
from nvl.options.spec import JobSpec, Recovery
from tests.support.fleet import Fleet, Work


def test_what_a_standby_printed_is_only_for_those_who_may_read_the_jobs_output():
    fleet = Fleet([2])
    spec = JobSpec("run", "ana", 1, ("x",), spares=1, recovery=Recovery.IN_PLACE, warm_spares=True)
    fleet.submit(spec)
    job = fleet.cluster.job("run")
    fleet.work[job.id] = Work()
    fleet.tick(1)
    fleet.put(Progress("r1-n02", job.id, 0, problem="it ended with status 1: hunter2"))
    for reader, tail in (("ana", ": hunter2"), ("bob", "")):
        view = views.job_in_full(fleet.cluster, job, Identity(Role.USER, reader))
        assert view.standbys["r1-n02"] == f"cold: it ended with status 1{tail}"
