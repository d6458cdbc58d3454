"""Replacing a service's replicas, one at a time: for an update, a drain or defragmentation.

The new replica starts first where there is room. Otherwise the old one goes first, and only while
no other is down.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nvl.core.alerts import brakes
from nvl.core.jobs import replicas
from nvl.core.jobs.lifecycle import leave_plan
from nvl.core.scheduling import moves, quotas
from nvl.core.scheduling.placement import nodes_due, place
from nvl.core.services import replica_life
from nvl.core.services.replica_life import Member
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.job import Job, JobState
from nvl.core.state.node import is_person
from nvl.core.state.service import Service
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words

#: Room that comes free elsewhere wakes no service.
_LOOK_SECONDS = 2
#: A new revision is given up at its third crash, if it has not been ready.
_MOST_RETRIES = 2


class Due(NamedTuple):
    """Why a replica is to be replaced."""

    #: It goes even if there is no room to start another first.
    is_pressing: bool
    why: str
    is_update: bool = False


def due(cluster: ClusterView, service: Service, member: Member) -> Due | None:
    return max(_causes(cluster, service, member), key=lambda each: each.is_pressing, default=None)


def _causes(cluster: ClusterView, service: Service, member: Member) -> Iterator[Due]:
    job, replica = member
    if job.state is not JobState.RUNNING:
        return
    if waiting := cluster.jobs.get(job.leaves_for):
        yield Due(True, f"it is moved for {waiting.name}")
    is_stopped = brakes.why_stopped(cluster)
    for node in cluster.known_nodes(job.ranks):
        for hold in (hold for owner, hold in node.owned_holds if is_person(owner)):
            is_overdue = hold.deadline is not None and hold.deadline <= cluster.now.unix
            if hold.deadline or hold.at_checkpoint or not is_stopped:
                yield Due(is_overdue or hold.at_checkpoint, f"{node.name} is drained")
        if node.draining_for and not is_stopped:
            yield Due(False, f"{node.name} takes no new work")
    if replica.revision != service.latest.number and not service.update_problem:
        yield Due(True, f"it is updated to revision {service.latest.number}", is_update=True)


def follow(cluster: Cluster, service: Service) -> None:
    """Carry on with the handover that is under way, if there is one."""
    for member in _updated(cluster, service):
        if why := _why_update_stops(cluster, service, member):
            service.update_problem = f"{member.job.name} {why}"
            cluster.save(service)
            message = f"the update of {service.name} has stopped: {service.update_problem}"
            cluster.log(EventKind.UPDATE_STOPPED, message, job=member.job)
            replica_life.retire(cluster, member, f"it {why}")
            break
    staying = {member.job.id: member for member in replica_life.staying(cluster, service)}
    for new in [member for member in staying.values() if member.replica.replaces]:
        old = staying.get(new.replica.replaces)
        is_forward = old and old.replica.revision != new.replica.revision == service.latest.number
        if is_forward and service.update_problem:
            replica_life.retire(cluster, new, "the update has stopped")
        elif new.replica.is_ready and not (is_forward and _is_in_doubt(cluster, service)):
            new.replica.replaces = ""
            cluster.save(new.job)
            if old:
                replica_life.retire(cluster, old, f"{new.job.name} has taken its place")
        elif old:
            _await_successor(cluster, service, old, new)


def _updated(cluster: ClusterView, service: Service) -> list[Member]:
    """During an update, the replicas of the new revision."""
    is_updating = service.previous and not service.update_problem
    staying = replica_life.staying(cluster, service) if is_updating else []
    return [member for member in staying if member.replica.revision == service.latest.number]


def _is_in_doubt(cluster: ClusterView, service: Service) -> bool:
    """A new revision that was ready and no longer is must not take the place of more that work."""
    return any(
        replica.has_served and not replica.is_ready for _, replica in _updated(cluster, service)
    )


def _is_overdue(cluster: Cluster, service: Service, member: Member) -> bool:
    since = member.replica.unready_since
    return since is not None and cluster.work.services.has_elapsed(
        service.id, since + service.ready_seconds - cluster.now.unix
    )


def _why_update_stops(cluster: Cluster, service: Service, new: Member) -> str:
    is_crashing = new.job.retries_used >= _MOST_RETRIES and new.job.id in cluster.troubles
    if is_crashing and not new.replica.has_served:
        return f"kept crashing before it was ready; `nvlctl job logs {new.job.name}` has its output"
    if _is_overdue(cluster, service, new):
        late = f"was not ready after {in_words(service.ready_seconds)}"
        return replicas.with_probes_cause(cluster, new.job, late)
    return ""


def _await_successor(cluster: Cluster, service: Service, old: Member, new: Member) -> None:
    if old.job.leaves_for and _is_overdue(cluster, service, new):
        # The job that waits for its nodes must look elsewhere.
        old.job.moved_at = [cluster.now.unix] * cluster.policy.moves_per_job_hour
        leave_plan(cluster, old.job)
    if new.job.state is JobState.RUNNING:
        return
    # The room that it was to have has gone, or is with a job that in turn waits for this one's.
    policy = cluster.policy
    patience = policy.warning_seconds + policy.stop_grace_seconds + policy.reconnect_seconds
    remaining = new.job.submitted_at + patience - cluster.now.unix
    if cluster.work.services.has_elapsed(service.id, remaining):
        cause = due(cluster, service, old)
        if not (cause and cause.is_pressing):
            replica_life.retire(cluster, new, "there was no room for it after all")
        elif _can_be_spared(cluster, service, old):
            replica_life.retire(cluster, old, cause.why)


def _can_be_spared(cluster: ClusterView, service: Service, old: Member) -> bool:
    """A replica that has never been ready is not missed."""
    ready = sum(each.replica.is_ready for each in replica_life.staying(cluster, service))
    return not old.replica.is_ready or ready >= service.most_ready


def begin_next(cluster: Cluster, service: Service) -> None:
    """Raises `Refused` if no job can be added."""
    staying = replica_life.staying(cluster, service)
    dues = [(each, cause) for each in staying if (cause := due(cluster, service, each))]
    for old, cause in dues:
        # Nothing is lost, so it does not wait its turn.
        if cause.is_pressing and not (
            cause.is_update or old.replica.is_ready or old.job.leaves_for
        ):
            replica_life.retire(cluster, old, cause.why)
            return
    if dues:
        cluster.work.services.add_in(service.id, _LOOK_SECONDS)
    is_in_doubt = _is_in_doubt(cluster, service)
    dues = [(old, cause) for old, cause in dues if not (cause.is_update and is_in_doubt)]
    if not dues or any(member.replica.replaces for member in staying):
        return
    old, cause = min(dues, key=lambda each: _turn(cluster, *each))
    is_outdated = old.replica.revision != service.latest.number and not service.update_problem
    revision = service.latest if is_outdated else service.trusted
    revision = (is_in_doubt and service.previous) or revision
    new = replica_life.draft(cluster, service, revision, replaces=old.job.id)
    is_moved, is_allowed = (
        bool(old.job.leaves_for and old.job.destination),
        not quotas.why_over_quota(cluster, new),
    )
    # As a job that a move has stopped, it goes ahead of the others of its priority.
    new.requeued_at, new.moved_at = cluster.now.unix, old.job.moved_at
    has_room = is_allowed and (is_moved or place(cluster, new))
    if not (has_room or (cause.is_pressing and _must_go_first(cluster, service, old))):
        return
    replica_life.add(cluster, service, new)
    if is_moved:
        _pass_destination(cluster, old.job, new)
    if not has_room:
        replica_life.retire(
            cluster, old, f"{cause.why}, and there is no room to start another first"
        )


def _turn(cluster: ClusterView, member: Member, cause: Due) -> tuple[bool, ...]:
    is_blocked = any(
        name in cluster.members for part in member.job.destination.values() for name in part.members
    )
    return not cause.is_pressing, cause.is_update, member.replica.is_ready, is_blocked


def _must_go_first(cluster: ClusterView, service: Service, old: Member) -> bool:
    """The nodes of a replica that is leaving may be room enough in a moment."""
    leaving = [each.job for each in replica_life.members(cluster, service) if each.replica.left_at]
    stopping = (
        cluster.jobs.get(i) for n in nodes_due(cluster) for i in cluster.contacts[n].live_jobs
    )
    leaving += [
        job for job in stopping if job and job.replica and job.replica.service_id == service.id
    ]
    return not leaving and _can_be_spared(cluster, service, old)


def _pass_destination(cluster: Cluster, old: Job, new: Job) -> None:
    destination, new.leaves_for = old.destination, old.leaves_for
    new.moved_at = [*moves.recent_moves(cluster, old), cluster.now.unix]
    new.reason = f"started in place of {old.name}"
    cluster.set_destination(old, {})
    cluster.set_destination(new, destination, is_promised=True)
