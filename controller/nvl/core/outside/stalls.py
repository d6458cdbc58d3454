"""Stalls and stragglers of an outside scheduler's jobs. They are only reported."""

from collections.abc import Iterator

from nvl.core.alerts import alerts
from nvl.core.jobs import stragglers, suspects
from nvl.core.jobs.progress import Activity, Stall
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.progress import Progress
from nvl.core.state.suspects import SuspectKind
from nvl.core.state.view import ClusterView


def watched_on(cluster: ClusterView, node: str) -> OutsideJob | None:
    """Traffic is a job's own only if it has the node to itself."""
    jobs = cluster.outside.on(node)
    return next((job for job in jobs if job.facts.is_batch), None) if len(jobs) == 1 else None


def _reports(cluster: ClusterView, job: OutsideJob) -> Iterator[Progress]:
    oldest = cluster.now.serving - cluster.policy.silence_seconds
    # After `nvlctl run`, the collapse of its traffic is no stall.
    names = job.facts.nodes if job.has_nodes and not job.run_id else ()
    for contact in filter(None, map(cluster.contacts.get, names)):
        progress = contact.progress
        if progress and progress.job_id == job.attempt_id and contact.progress_at > oldest:
            yield progress


def activity_of(cluster: ClusterView, job: OutsideJob) -> Activity:
    found = Activity(has_steps=False)
    for progress in _reports(cluster, job):
        found.add(progress)
        found.add_quiet(progress)
    return found


def review(cluster: Cluster, job: OutsideJob) -> None:
    activity, nodes = activity_of(cluster, job), job.facts.nodes
    is_watched = job.has_nodes and not job.run_id
    if stall := activity.stall(cluster.policy.stall_seconds, len(nodes)):
        if not job.is_stalled:
            _take_stall(cluster, job, stall)
        return
    cluster.transient.gatherings.pop(job.id, None)
    is_known = activity.idle_seconds is not None or activity.quiet_members == len(nodes)
    if job.is_stalled and (is_known or not is_watched):
        job.is_stalled = False
        if is_watched and activity.idle_seconds is None:
            suspects.acquit(cluster, job)
        cluster.save(job)
        if job.has_nodes:
            cluster.log(EventKind.JOB_UNSTALLED, f"{job.name} is working again", job=job)
        alerts.resolve(cluster, AlertName.JOB_STALLED, {"job": job.name})
    if is_watched and len(nodes) > 1:
        stragglers.review(cluster, job, job.facts.attempt + 1, nodes, _reports(cluster, job))
    else:
        stragglers.stop_watching(cluster, job)


def _take_stall(cluster: Cluster, job: OutsideJob, stall: Stall) -> None:
    diagnosis = suspects.diagnose(cluster, job, job.facts.attempt + 1, is_stalled=stall.is_certain)
    if diagnosis is None:
        return
    job.is_stalled, summary = True, f"{job.name} has stalled: {stall.symptom}"
    cluster.log(EventKind.JOB_STALLED, summary, job=job, nodes=diagnosis.suspects)
    suspects.name(cluster, job, job.facts.nodes, SuspectKind.HANG, diagnosis.suspects)
    notes = suspects.notes_on_stall(cluster, job, summary) | {
        "user": job.facts.user,
        "impact": "It holds its nodes, and is idle. Tell its user.",
    }
    subject = {"job": job.name}
    alerts.fire(cluster, AlertName.JOB_STALLED, subject, Severity.WARNING, notes, jobs=[job])
