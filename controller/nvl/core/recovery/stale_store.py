"""Noticing, from what agents run, that the store has gone back in time or has been lost.

That stops nothing. Jobs on record are looked for, and a run of any other becomes a job of its own.
"""

from dataclasses import replace

from nvl.core.jobs.lifecycle import finish
from nvl.core.recovery import after_restore
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Report, Run
from nvl.core.state.job import Job, JobState
from nvl.core.state.node import Exit
from nvl.core.state.policy import MAX_UNFINISHED_JOBS
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView
from nvl.options.spec import JOB_ID, JOB_NAME, JobSpec

_LOOK_SECONDS = 5
_UNRECORDED = "agents are running it, but the store has no record of it; it cannot be recovered"


def take_runs(cluster: Cluster, report: Report) -> None:
    """Call before anything else is made of the report."""
    generations = {run.job_id: max(run.generation, run.launch) for run in report.runs}
    generations.update(filter(None, [report.pod_generation]))
    cluster.contacts[report.node].generations = generations
    newer = [run for run in report.runs if _is_newer(cluster, report, run)]
    if newer:
        own = cluster.running_rank(report.node)
        named = [*(cluster.jobs.get(run.job_id) for run in newer), own and own[0]]
        _take_stale_store(
            cluster, report.node, [job for job in named if job and not job.is_finished]
        )
    for run in newer:
        if run.job_number > cluster.counters.job:
            cluster.counters.job = run.job_number
            cluster.save(cluster.counters)
    for run in report.runs:
        job, is_live = cluster.jobs.get(run.job_id), run.job_id in report.live_jobs
        if job is None and is_live and run.job_id not in cluster.forgotten:
            job = _record(cluster, run)
        if job and (job.is_unrecorded or not job.spec.command):
            _take_run(cluster, job, report)
    for job in cluster.unrecorded.values():
        if report.node in job.unrecorded_runs:
            _take_run(cluster, job, report)


def _is_newer(cluster: ClusterView, report: Report, run: Run) -> bool:
    """Whether it was started, warned or stopped by a controller that knew more than the store."""
    job = cluster.jobs.get(run.job_id)
    if job is None:
        is_unknown = run.job_id in report.live_jobs and run.job_id not in cluster.forgotten
        return is_unknown or run.job_number > cluster.counters.job
    if job.is_in_doubt or job.is_finished:
        return False
    if run.user not in ("", job.spec.user):
        return False
    own = cluster.running_rank(report.node)
    is_wanted = own is not None and own[0] is job and job.launches[own[1]] == run.launch
    is_disturbed = run.was_stopped or (run.was_warned and not (job.is_warned or job.withdrawn))
    return max(run.generation, run.launch) > job.generation or (is_wanted and is_disturbed)


def _take_stale_store(cluster: Cluster, witness: str, named: list[Job]) -> None:
    """At a controller's start, all that it has not itself decided is in doubt."""
    start, jobs = cluster.start, named
    is_early = cluster.now.serving < cluster.policy.replace_after_seconds
    if is_early and not cluster.transient.has_gone_back:
        cluster.transient.has_gone_back = True
        jobs = named + [
            job
            for job in cluster.jobs.values()
            if not job.is_finished
            and (job.history[-1].at if job.history else job.submitted_at) < start.at
        ]
    jobs = [job for job in jobs if not job.is_in_doubt]
    if jobs and not cluster.unconfirmed:
        why = f"it has no record of a run that {witness} reports"
        message = f"the store has gone back in time: {why}"
        cluster.log(EventKind.STORE_OUTDATED, message, nodes=[witness])
    for job in jobs:
        after_restore.mark_unconfirmed(cluster, job, start.known_until)


def _record(cluster: Cluster, run: Run) -> Job | None:
    is_full = len(cluster.jobs) - len(cluster.finished) >= MAX_UNFINISHED_JOBS
    if is_full or not JOB_ID.fullmatch(run.job_id):
        return None
    name = run.job_name if JOB_NAME.fullmatch(run.job_name) else f"unknown-{run.job_id[:8]}"
    if (namesake := cluster.latest_by_name.get(name)) and not namesake.is_finished:
        name = f"{name[:54]}-{run.job_id[:8]}"
    cluster.counters.job += 1
    cluster.save(cluster.counters)
    spec = JobSpec(name, run.user, max(1, run.nodes), command=())
    job = Job(run.job_id, cluster.counters.job, spec, spec.nodes, 0, cluster.now.unix)
    job.generation = max(run.generation, run.launch)
    job.set_reason(JobReason.UNRECORDED, _UNRECORDED)
    cluster.log(EventKind.JOB_FOUND, f"{name} was found: {_UNRECORDED}", job=job)
    return job


def _take_run(cluster: Cluster, job: Job, report: Report) -> None:
    end = None
    if job.id not in report.live_jobs:
        earlier = job.unrecorded_runs.get(report.node)
        ends = (end for end in report.exits if end.job_id == job.id)
        end = earlier or next(ends, Exit(job.id, 0, None, cluster.now.unix))
    if (report.node, end) in job.unrecorded_runs.items():
        return
    job.unrecorded_runs[report.node] = end
    job.slice_size = max(job.spec.nodes, len(job.unrecorded_runs))
    job.spec = replace(job.spec, nodes=job.slice_size)
    if end is None and job.is_finished and job.state is not JobState.CANCELLED:
        job.state, job.finished_at = JobState.PENDING, None
        job.set_reason(JobReason.UNRECORDED, _UNRECORDED)
    cluster.save(job)


def review_unrecorded(cluster: Cluster, job: Job) -> None:
    ends = job.unrecorded_runs
    # Nothing else wakes the job when one of its nodes is removed or marked down.
    if cluster.now.serving < cluster.policy.reconnect_seconds or any(
        end is None and name in cluster.nodes and not cluster.nodes[name].marked_down
        for name, end in ends.items()
    ):
        cluster.work.jobs.add_in(job.id, _LOOK_SECONDS)
    elif len(ends) >= job.spec.nodes and all(end and end.status == 0 for end in ends.values()):
        finish(cluster, job, JobReason.COMPLETED, "every member exited with status 0")
    else:
        reason = "it has stopped, and the store has no record from which to start it again"
        finish(cluster, job, JobReason.UNRECORDED, reason)
