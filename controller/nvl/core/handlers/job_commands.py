"""Commands on jobs: submit, cancel, release and update. Each checks before it changes anything."""

from dataclasses import replace

from nvl.core.jobs import interactive, progress
from nvl.core.jobs.lifecycle import finish
from nvl.core.scheduling import admission, quotas
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Cancel, Checkpointed, Invalid, Refused, Release, Submit, Update
from nvl.core.state.job import JobState
from nvl.core.state.reasons import JobReason
from nvl.core.state.words import in_words
from nvl.options.spec import JOB_ID


def submit(cluster: Cluster, command: Submit) -> None:
    spec = command.spec
    admission.check_options(spec)
    if not JOB_ID.fullmatch(command.job_id):
        raise Invalid("a job's id must be 32 lower-case hexadecimal digits")
    if same := cluster.jobs.get(command.job_id):
        if (same.name, same.spec.user) != (spec.name, spec.user):
            raise Refused(f"the id {command.job_id} belongs to another job")
        return
    namesake = cluster.latest_by_name.get(spec.name)
    if namesake and not namesake.is_finished:
        state = namesake.shown_state
        raise Refused(f"a job named {spec.name} is {state}; cancel it or pick another name")
    admission.check_room(cluster)
    job = admission.new_job(cluster, command.job_id, spec, is_by_operator=command.is_by_operator)
    admission.enqueue(cluster, job)


def cancel(cluster: Cluster, command: Cancel) -> None:
    job = cluster.job(command.job_id)
    if job.state is JobState.CANCELLED:
        return
    if job.is_finished:
        raise Refused(f"{job.name} has already {job.state}")
    finish(cluster, job, JobReason.CANCELLED, f"at the request of {command.actor}", command.actor)


def release(cluster: Cluster, command: Release) -> None:
    job = cluster.job(command.job_id)
    if job.is_finished:
        raise Refused(f"{job.name} has already {job.state}")
    if job.is_held:
        job.is_held = False
        job.set_reason(JobReason.RELEASED, f"released by {command.actor}")
        cluster.save(job)
        cluster.log(EventKind.JOB_RELEASED, f"{job.name} released", actor=command.actor, job=job)


def update(cluster: Cluster, command: Update) -> None:
    job = cluster.job(command.job_id)
    if job.is_finished:
        raise Refused(f"{job.name} has already {job.state}")
    if job.replica and command.time_limit_seconds:
        raise Refused(f"{job.name} is a service's replica, which has no time limit")
    if job.is_unrecorded:
        raise Refused(f"the store has no record of {job.name}, so it can only be cancelled")
    if command.restartable is False and job.spec.preemptible:
        raise Refused(f"{job.name} is preemptible, and so stays restartable")
    spec, changes = job.spec, []
    if command.restartable is not None:
        spec = replace(spec, restartable=command.restartable)
        interactive.check_stays(spec, is_by_operator=command.is_by_operator)
        changes.append("it may be moved" if command.restartable else "it may not be moved")
    if command.priority is not None:
        spec = replace(spec, priority=command.priority)
        changes.append(f"priority {command.priority}")
    if (seconds := command.time_limit_seconds) is not None:
        spec = replace(spec, time_limit_seconds=seconds or None)
        changes.append(f"a time limit of {in_words(seconds)}" if seconds else "no time limit")
    if not changes:
        return
    admission.check_options(spec)
    if command.actor == spec.user and spec.priority > job.spec.priority:
        quotas.check(cluster, spec, is_by_operator=command.is_by_operator)
    job.spec = spec
    cluster.save(job)
    cluster.log(
        EventKind.JOB_UPDATED, f"{job.name}: {', '.join(changes)}", actor=command.actor, job=job
    )


def take_checkpoint(cluster: Cluster, news: Checkpointed) -> None:
    job = cluster.job(news.job_id)
    if job.state is not JobState.RUNNING:
        raise Refused(f"{job.name} is {job.state}, and so has no checkpoint to report")
    progress.note_checkpoint(cluster, job, min(news.at, cluster.now.unix))
