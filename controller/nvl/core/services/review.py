"""Making a service's replicas match what was asked for."""

from collections import Counter

from nvl.core.alerts import alerts
from nvl.core.services import handovers, replica_life
from nvl.core.services.replica_life import Member
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Refused
from nvl.core.state.job import JobState
from nvl.core.state.service import Service
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted, in_words

_RETRY_SECONDS = 5
_CRASH_LOOP = 3


def review(cluster: Cluster, service: Service) -> None:
    members = replica_life.members(cluster, service)
    if any(member.job.is_in_doubt for member in members):
        return
    _hold_if_outdated(cluster, service, members)
    for member in members:
        replica_life.review(cluster, service, member)
    _note_ready(cluster, service)
    problem = f"no replica can be added: {replica_life.HELD}" if service.is_held else ""
    if cluster.unheard and cluster.now.serving < cluster.policy.reconnect_seconds:
        # Until agents have found this controller, the cluster seems to have no room.
        cluster.work.services.add_in(service.id, 1)
        return
    try:
        _drop_unproven(cluster, service)
        handovers.follow(cluster, service)
        _keep_count(cluster, service)
        handovers.begin_next(cluster, service)
    except Refused as refusal:
        problem = f"no replica can be added: {refusal}"
        cluster.work.services.add_in(service.id, _RETRY_SECONDS)
    if problem != service.problem:
        service.problem = problem
        cluster.save(service)
    _notice_updated(cluster, service)
    _review_alert(cluster, service)


def _hold_if_outdated(cluster: Cluster, service: Service, members: list[Member]) -> None:
    """After a restore, new replicas might bring back an old revision, or a stopped service."""
    has_changed = replica_life.unrecorded(cluster, service) or any(
        replica_life.has_stopped_unseen(member.job) for member in members
    )
    if has_changed and not (service.is_held or service.stopped_at):
        service.is_held = True
        cluster.save(service)


def _note_ready(cluster: Cluster, service: Service) -> None:
    ready = sum(member.replica.is_ready for member in replica_life.staying(cluster, service))
    if (most := min(service.replicas, max(service.most_ready, ready))) != service.most_ready:
        service.most_ready = most
        cluster.save(service)
    short_since = (service.short_since or cluster.now.unix) if ready < service.replicas else None
    if short_since != service.short_since:
        service.short_since = short_since
        cluster.save(service)


def _drop_unproven(cluster: Cluster, service: Service) -> None:
    """A replica that has never served has no turn to wait for, and must not hold up an update."""
    latest, is_stopped = service.latest, bool(service.update_problem)
    for member in replica_life.staying(cluster, service):
        replica = member.replica
        is_blocking = replica.replaces and member.job.submitted_at <= latest.made_at
        is_trusted = replica.revision in (
            service.trusted.number,
            service.previous and service.previous.number,
        )
        is_wanted = (
            not is_stopped if replica.revision == latest.number else is_trusted and not is_blocking
        )
        if not (replica.has_served or is_wanted):
            replica_life.retire(cluster, member, "its revision is no longer wanted")


def _counted(cluster: ClusterView, service: Service) -> list[Member]:
    """A replica and its successor count as one."""
    staying = replica_life.staying(cluster, service)
    ids = {member.job.id for member in staying}
    return [member for member in staying if member.replica.replaces not in ids]


def _keep_count(cluster: Cluster, service: Service) -> None:
    why = "its service was stopped" if service.stopped_at else "its service was scaled down"
    while (excess := len(members := _counted(cluster, service)) - service.replicas) > 0:
        for member in _least_missed(cluster, service, members)[:excess]:
            replica_life.retire(cluster, member, why)
    for count in range(len(members), service.replicas):
        job = replica_life.draft(cluster, service, service.trusted)
        # One that makes up for a loss goes ahead of the others of its priority.
        job.requeued_at = cluster.now.unix if count < service.most_ready else None
        replica_life.add(cluster, service, job)


def _least_missed(cluster: ClusterView, service: Service, members: list[Member]) -> list[Member]:
    """Those that are not ready or would be replaced, and then those that crowd a rack."""
    seen, keys = Counter[str](), {}
    for job, replica in sorted(members, key=lambda member: not member.replica.is_ready):
        rack_id = job.slices[0].rack_id if job.slices else ""
        seen[rack_id] += 1
        is_settled = handovers.due(cluster, service, Member(job, replica)) is None
        keys[job.id] = (
            replica.is_ready,
            job.state is JobState.RUNNING,
            is_settled,
            -seen[rack_id],
            -job.number,
        )
    return sorted(members, key=lambda member: keys[member.job.id])


def _notice_updated(cluster: Cluster, service: Service) -> None:
    if service.previous is None or service.update_problem:
        return
    staying = [member.replica for member in replica_life.staying(cluster, service)]
    if all(each.revision == service.latest.number and not each.replaces for each in staying):
        service.previous = None
        cluster.save(service)
        message = f"{service.name} has been updated to revision {service.latest.number}"
        cluster.log(EventKind.UPDATE_FINISHED, message)


def _review_alert(cluster: Cluster, service: Service) -> None:
    subject = {"service": service.name}
    if not (trouble := _trouble(cluster, service)):
        alerts.resolve(cluster, AlertName.SERVICE_UNREADY, subject)
        return
    staying = [member.replica for member in replica_life.staying(cluster, service)]
    ready = sum(replica.is_ready for replica in staying)
    is_outage = not ready and service.trusted.has_served and service.replicas
    notes = {
        "summary": f"{service.name} needs attention: {trouble}",
        "impact": f"{ready:,} of its {counted(service.replicas, 'replica')} are ready.",
        "user": service.user,
        "action": f"`nvlctl service show {service.name}` says more, and `nvlctl job logs` why.",
    }
    severity = Severity.CRITICAL if is_outage else Severity.WARNING
    alerts.fire(cluster, AlertName.SERVICE_UNREADY, subject, severity, notes)


def _trouble(cluster: Cluster, service: Service) -> str:
    if service.update_problem:
        return f"its update has stopped, since {service.update_problem}"
    for job, replica in replica_life.staying(cluster, service):
        if (since := replica.unready_since) is None:
            continue
        if job.quick_crashes >= _CRASH_LOOP and job.history[-1].at > since:
            return f"{job.name} keeps crashing"
        remaining = since + service.ready_seconds - cluster.now.unix
        if cluster.work.services.has_elapsed(service.id, remaining):
            return f"{job.name} has not been ready for {in_words(service.ready_seconds)}"
    if (since := service.short_since) is not None and not service.problem:
        remaining = since + service.ready_seconds - cluster.now.unix
        if cluster.work.services.has_elapsed(service.id, remaining):
            return f"it has been short of replicas for {in_words(service.ready_seconds)}"
    return service.problem


def explain(cluster: ClusterView, service: Service) -> str:
    """What it is doing, or why it is stuck. Empty if there is nothing to say."""
    if service.update_problem:
        return f"The update has stopped: {service.update_problem}."
    if service.problem:
        return f"{service.problem[0].upper()}{service.problem[1:]}."
    staying = replica_life.staying(cluster, service)
    for job, replica in staying:
        if old := cluster.jobs.get(replica.replaces):
            return f"{job.name} is starting, to take the place of {old.name}."
    for member in staying:
        if cause := handovers.due(cluster, service, member):
            awaited = (
                "the other replicas to be ready" if cause.is_pressing else "room to start another"
            )
            return (
                f"{member.job.name} is to be replaced, since {cause.why}. That waits for {awaited}."
            )
    return ""
