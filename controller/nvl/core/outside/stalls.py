"""Stalls of an outside scheduler's jobs, seen in their nodes' traffic. They are only reported."""

from nvl.core.alerts import alerts
from nvl.core.jobs.progress import Activity
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.view import ClusterView


def watched_on(cluster: ClusterView, node: str) -> OutsideJob | None:
    """Traffic is a job's own only if it has the node to itself."""
    jobs = cluster.outside.on(node)
    return next((job for job in jobs if job.facts.is_batch), None) if len(jobs) == 1 else None


def activity_of(cluster: ClusterView, job: OutsideJob) -> Activity:
    found, oldest = Activity(has_steps=False), cluster.now.serving - cluster.policy.silence_seconds
    # After `nvlctl run`, the collapse of its traffic is no stall.
    names = job.facts.nodes if job.has_nodes and not job.run_id else ()
    for contact in filter(None, map(cluster.contacts.get, names)):
        progress = contact.progress
        if progress and progress.job_id == job.attempt_id and contact.progress_at > oldest:
            found.add(progress)
    return found


def review(cluster: Cluster, job: OutsideJob) -> None:
    activity, subject = activity_of(cluster, job), {"job": job.name}
    is_stalled = activity.is_stalled(cluster.policy.stall_seconds)
    is_unknown = activity.idle_seconds is None and job.has_nodes and not job.run_id
    if is_stalled == job.is_stalled or is_unknown:
        return
    job.is_stalled = is_stalled
    cluster.save(job)
    if is_stalled:
        summary = f"{job.name} has stalled: its {activity.symptom}"
        cluster.log(EventKind.JOB_STALLED, summary, job=job)
        notes = {
            "summary": summary,
            "user": job.facts.user,
            "impact": "It holds its nodes, and is idle.",
            "action": f"Tell its user. `nvlctl job show {job.name}` has what its nodes have shown.",
        }
        alerts.fire(cluster, AlertName.JOB_STALLED, subject, Severity.WARNING, notes, jobs=[job])
        return
    if job.has_nodes:
        cluster.log(EventKind.JOB_UNSTALLED, f"{job.name} is working again", job=job)
    alerts.resolve(cluster, AlertName.JOB_STALLED, subject)
