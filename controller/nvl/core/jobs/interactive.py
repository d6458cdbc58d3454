"""Shells in jobs, and the interactive jobs that last only as long as their user is there."""

from nvl.core.jobs.lifecycle import finish
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Attended, PromptEnded, Refused, ShellOpened
from nvl.core.state.job import Job
from nvl.core.state.policy import UNATTENDED_SECONDS
from nvl.core.state.reasons import JobReason
from nvl.core.state.words import in_words
from nvl.options.spec import JobSpec


def check_stays(spec: JobSpec, *, is_by_operator: bool) -> None:
    """A move would end its shells, which no warning can save."""
    if spec.interactive and (spec.restartable or spec.preemptible) and not is_by_operator:
        raise Refused("only an operator can let an interactive job be moved or preempted")


def take_attendance(cluster: Cluster, news: Attended) -> None:
    job = cluster.jobs.get(news.job_id)
    if job and job.spec.interactive and not job.is_finished:
        cluster.transient.attended_at[job.id] = cluster.now.serving


def take_end(cluster: Cluster, news: PromptEnded) -> None:
    """As at any prompt, the last command's status is not the job's success or failure."""
    job = cluster.jobs.get(news.job_id)
    if job and job.spec.interactive and not job.is_finished:
        reason = f"its prompt exited with status {news.status}"
        finish(cluster, job, JobReason.COMPLETED, reason, job.spec.user)


def take_shell(cluster: Cluster, news: ShellOpened) -> None:
    job = cluster.job(news.job_id)
    message = f"{job.name}: {job.spec.user} {news.what}"
    cluster.log(EventKind.SHELL_OPENED, message, actor=job.spec.user, job=job, nodes=[news.node])


def review(cluster: Cluster, job: Job) -> None:
    since = cluster.transient.attended_at.setdefault(job.id, cluster.now.serving)
    if cluster.work.jobs.has_elapsed(job.id, since + UNATTENDED_SECONDS - cluster.now.serving):
        reason = f"its user has had no shell in it for {in_words(UNATTENDED_SECONDS)}"
        finish(cluster, job, JobReason.UNATTENDED, reason)
