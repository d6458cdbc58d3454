"""Following an outside scheduler's jobs: their alerts, layouts and history."""

import pytest

from nvl.core.outside import explain
from nvl.core.outside.verdicts import Blame
from nvl.core.state import inputs
from nvl.core.state.alert import AlertName, Detection, Severity
from nvl.core.state.job import JobState
from nvl.core.state.outside_job import OutsideState
from nvl.core.state.policy import MAX_FINISHED_OUTSIDE_JOBS
from nvl.core.state.progress import Progress
from nvl.core.state.reasons import JobReason
from nvl.options.spec import JobSpec
from tests.support.outside_site import JOB, Site


def test_scale_out_alerts_and_stalls_name_the_jobs():
    site = Site()
    site.tell(site.facts("r1-n[01-02]"), site.facts("r1-n02", "slurm/2"))
    notes = dict.fromkeys(("summary", "evidence", "action"), "a leaf loses packets")
    part = AlertName.PACKET_LOSS, {"leaf": "l1"}, Severity.WARNING
    site.put(inputs.ScaleOutFault(*part, notes, ("r1-n01", "r1-n02"), Detection(("loss",))))
    assert site.hurt_by("r1-n01") == [JOB, "slurm/2"]
    assert (site.blame, [harm.kind for harm in site.job.harms]) == (Blame.NONE, ["lesser"])

    watched = site.orders_for("r1-n01").watched_job
    assert site.orders_for("r1-n02").watched_job == ""
    site.put(Progress("r1-n01", watched, 0, idle_seconds=site.policy.stall_seconds))
    site.tick(1)
    assert site.notices[-1].subject == {"job": JOB}
    assert site.notices[-1].name is AlertName.JOB_STALLED
    site.becomes(OutsideState.CANCELLED)
    assert AlertName.JOB_STALLED not in [alert.name for alert in site.cluster.alerts.values()]


@pytest.mark.parametrize(
    ("nodes", "segment", "codes"),
    [
        ("r1-n[01-04]", 0, []),
        ("r1-n[01-06]", 0, [JobReason.NO_FREE_NODE]),
        ("r[1-2]-n[01-04]", 0, []),
        ("r[1-2]-n[01-02]", 0, [JobReason.SPANS_RACKS]),
        ("r[1-2]-n[01-02]", 2, []),
        ("r1-n[01-05],r2-n[01-03]", 0, [JobReason.SPANS_RACKS]),
        ("r1-n[01-03],r2-n01", 2, [JobReason.SPANS_RACKS]),
    ],
)
def test_a_poor_layout_is_pointed_out(nodes, segment, codes):
    site = Site()
    site.tell(site.facts(nodes, segment=segment))
    assert [code for code, _ in explain.layout_flaws(site.cluster, site.job)] == codes


def test_jobs_that_went_well_do_not_push_a_failure_out_of_the_history():
    site = Site()
    site.tell(site.facts("r1-n01", state=OutsideState.FAILED, ended_at=site.unix))
    done = {"state": OutsideState.SUCCEEDED, "ended_at": site.unix}
    numbers = range(2, MAX_FINISHED_OUTSIDE_JOBS + 100)
    site.tell(*(site.facts("r1-n01", f"slurm/{number}", **done) for number in numbers))
    assert len(site.cluster.outside_jobs) == MAX_FINISHED_OUTSIDE_JOBS + 1
    assert site.blame is Blame.APPLICATION


@pytest.mark.parametrize("has_run", [False, True])
def test_a_jobs_nodes_are_held_when_its_scheduler_leaves_the_config(has_run):
    site = Site([3])
    site.tell(site.facts("r1-n[01-02]"))
    if has_run:
        site.start_run(2)
    site.submit(JobSpec("own", "ana", 2, ("x",)))
    site.reconfigure(outside=None)
    if has_run:
        site.exit(site.run.ranks, 0)
    site.tick(30)
    assert site.cluster.job("own").state is JobState.PENDING
    site.put(inputs.Undrain(("r1-n01",), "slurm:jobs", "sam"))
    assert site.cluster.job("own").ranks == ["r1-n01", "r1-n03"]
