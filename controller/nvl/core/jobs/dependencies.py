"""Jobs that come after others.

A job can await only jobs that were submitted before it, so there is never a circle.
"""

from collections.abc import Iterable

from nvl.core.jobs.lifecycle import finish
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import NotFound, Refused
from nvl.core.state.job import Job, JobPhase, JobState
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView
from nvl.core.state.words import first_and_more


def awaited(cluster: ClusterView, names: Iterable[str]) -> list[str]:
    """The ids of those that have not succeeded. A name means the latest job that has it now."""
    try:
        jobs = [*map(cluster.job, names)]
    except NotFound as error:
        raise NotFound(f"--after: {error}") from None
    if endless := next((job for job in jobs if job.replica), None):
        raise Refused(f"--after: {endless.name} is a service's replica, and so never succeeds")
    return [*{job.id: None for job in jobs if job.state is not JobState.SUCCEEDED}]


def review(cluster: Cluster, job: Job) -> None:
    left = []
    for job_id in job.awaits:
        other = cluster.jobs.get(job_id)
        if other is None or (other.is_finished and other.state is not JobState.SUCCEEDED):
            finish(cluster, job, JobReason.DEPENDENCY_FAILED, _why_cancelled(other))
            return
        left += [] if other.is_finished else [other]
    if len(left) < len(job.awaits):
        job.awaits = [other.id for other in left]
        cluster.save(job)
        if job.phase is JobPhase.QUEUED:
            message = f"{job.name} joins the queue: the jobs that it comes after have succeeded"
            cluster.log(EventKind.JOB_RELEASED, message, job=job)


def _why_cancelled(other: Job | None) -> str:
    if other is None:
        return "a job that it comes after is no longer on record"
    if other.reason_code is JobReason.DEPENDENCY_FAILED:
        # The first cause, however long the chain is.
        return other.reason
    how = "was cancelled" if other.state is JobState.CANCELLED else "failed"
    return f"it comes after {other.name}, which {how}: {other.reason}"


def explain(cluster: ClusterView, job: Job) -> str:
    names = [cluster.jobs[job_id].name for job_id in job.awaits if job_id in cluster.jobs]
    return f"It is waiting for {first_and_more(names or ['another job'])} to succeed."
