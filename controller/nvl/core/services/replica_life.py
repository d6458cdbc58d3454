"""One replica's life: it is added, becomes ready, leaves the endpoints, and is stopped."""

from dataclasses import replace
from typing import NamedTuple

from nvl.core.jobs import replicas
from nvl.core.jobs.lifecycle import finish
from nvl.core.scheduling import admission
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Refused
from nvl.core.state.job import Job, JobState
from nvl.core.state.reasons import JobReason
from nvl.core.state.records import SUBMITTERS
from nvl.core.state.replica import Replica
from nvl.core.state.service import Revision, Service
from nvl.core.state.view import ClusterView

#: A router has this long to notice that a replica has left, even if nothing is connected to it.
NOTICE_SECONDS = 5
HELD = (
    "it may have been updated, scaled or stopped since the backup that its record is from; "
    "`nvlctl service update` or `scale` lets it go on, and `stop` ends it"
)


class Member(NamedTuple):
    """One of a service's jobs."""

    job: Job
    replica: Replica


def members(cluster: ClusterView, service: Service) -> list[Member]:
    return [Member(job, job.replica) for job in cluster.replicas_of(service.id) if job.replica]


def staying(cluster: ClusterView, service: Service) -> list[Member]:
    return [member for member in members(cluster, service) if member.replica.left_at is None]


def unrecorded(cluster: ClusterView, service: Service) -> list[Job]:
    """Replicas that run, but were added after the store's record of their service was made."""
    found = (job for job in cluster.unrecorded.values() if not job.is_finished)
    return [
        job for job in found if job.id[:12] == service.id[:12] and job.spec.user == service.user
    ]


def has_stopped_unseen(job: Job) -> bool:
    return job.is_held and job.reason_code is not JobReason.USER_REVOKED


def release(cluster: Cluster, service: Service) -> None:
    """A person has said what it should be. What is not on record is on no list of endpoints."""
    service.is_held = False
    cluster.save(service)
    for job in unrecorded(cluster, service):
        finish(cluster, job, JobReason.RETIRED, "retired: the store has no record of it")


def draft(cluster: ClusterView, service: Service, revision: Revision, replaces: str = "") -> Job:
    """A job that is not yet on record. Raises `Refused`."""
    if service.is_held:
        raise Refused(HELD)
    admission.check_room(cluster)
    _check_access(cluster, service)
    serial = service.serial + 1
    while (
        taken := cluster.latest_by_name.get(f"{service.name}.{serial}")
    ) and not taken.is_finished:
        serial += 1
    # Agents keep ended runs, so an id must not come again even if the store goes back in time.
    job_id = f"{service.id[:12]}{int(cluster.now.unix * 1000):012x}{serial:08x}"
    spec = replace(revision.spec, name=f"{service.name}.{serial}")
    number, now = cluster.counters.job + 1, cluster.now.unix
    job = Job(job_id, number, spec, spec.nodes, service.spares, now, choice=service.choice)
    job.replica = Replica(service.id, revision.number, revision.ready_path, replaces=replaces)
    return job


def _check_access(cluster: ClusterView, service: Service) -> None:
    """As with their jobs, what a revoked user has running runs on, and nothing more starts."""
    holders = [
        *filter(None, (cluster.holders.get(f"{role}/{service.user}") for role in SUBMITTERS))
    ]
    was_revoked = any(h.is_revoked and (h.revoked_at or 0) >= service.submitted_at for h in holders)
    if was_revoked and not any(holder.has_access(cluster.now.unix) for holder in holders):
        raise Refused(
            f"{service.user} has been revoked; stop the service, or give them access again"
        )


def add(cluster: Cluster, service: Service, job: Job) -> None:
    service.serial = int(job.name.rpartition(".")[2])
    cluster.save(service)
    admission.enqueue(cluster, job)


def retire(cluster: Cluster, member: Member, why: str) -> None:
    """One that may have requests in flight runs on for a while. `why` follows "retired:"."""
    job, replica = member
    if job.state is not JobState.RUNNING or replica.ready_generation != job.generation:
        finish(cluster, job, JobReason.RETIRED, f"retired: {why}")
        return
    replica.left_at, replica.left_for, replica.replaces = cluster.now.unix, why, ""
    cluster.save(job)
    cluster.log(EventKind.REPLICA_LEAVING, f"{job.name} takes no more requests: {why}", job=job)


def review(cluster: Cluster, service: Service, member: Member) -> None:
    job, replica = member
    if replica.left_at is not None:
        _linger(cluster, service, member, replica.left_at)
    elif has_stopped_unseen(job):
        retire(cluster, member, "it had stopped when a backup was restored")
    else:
        _follow_probe(cluster, service, member)


def _linger(cluster: Cluster, service: Service, member: Member, since: float) -> None:
    job, replica = member
    seen, seconds = replicas.last_seen(cluster, job), service.linger_seconds
    if seen and seen.is_idle:
        seconds = min(seconds, NOTICE_SECONDS)
    remaining = since + seconds - cluster.now.unix
    if replicas.why_not_ready(cluster, job) or cluster.work.services.has_elapsed(
        service.id, remaining
    ):
        finish(cluster, job, JobReason.RETIRED, f"retired: {replica.left_for}")


def _follow_probe(cluster: Cluster, service: Service, member: Member) -> None:
    """What was last seen stands while its agent or the controller restarts."""
    job, replica = member
    before = replace(replica)
    if seen := replicas.last_seen(cluster, job):
        replica.ready_generation = job.generation if seen.is_ready else 0
    if why := replicas.why_not_ready(cluster, job):
        is_running = job.state is JobState.RUNNING
        replica.unready_since = (replica.unready_since or cluster.now.unix) if is_running else None
    else:
        replica.unready_since, replica.has_served = None, True
    replica.is_ready = not why
    if replica == before:
        return
    cluster.save(job)
    if before.is_ready and why:
        cluster.log(EventKind.REPLICA_UNREADY, f"{job.name} is not ready: {why}", job=job)
    elif not (before.is_ready or why):
        cluster.log(EventKind.REPLICA_READY, f"{job.name} is ready", job=job)
    for revision in filter(None, (service.latest, service.previous)):
        if replica.has_served and revision.number == replica.revision and not revision.has_served:
            revision.has_served = True
            cluster.save(service)
