"""Carrying out a plan that makes room: warn, stop, and start again at the destination.

A plan is stored in its jobs. The waiting job and each that moves have a promised destination, and
each that moves or is preempted says for whom. Nothing is warned unless every destination holds.
"""

from collections.abc import Iterable, Mapping

from nvl.core.alerts import brakes
from nvl.core.jobs import pods
from nvl.core.jobs.lifecycle import leave_plan, requeue
from nvl.core.nodes import unreachable
from nvl.core.scheduling import spares
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.goodput import Cause
from nvl.core.state.job import Job, JobState, Slice, members_of
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView

_HOUR = 3600


def adopt(
    cluster: Cluster,
    job: Job,
    slices: Mapping[int, Slice],
    moves: Mapping[str, Mapping[int, Slice]],
    remark: str = "",
) -> None:
    """`moves` gives destinations by job id. Other jobs on any of these nodes are preempted."""
    cluster.set_destination(job, slices, is_promised=True)
    movers = [cluster.jobs[job_id] for job_id in moves]
    for mover in movers:
        mover.leaves_for = job.id
        cluster.set_destination(mover, moves[mover.id], is_promised=True)
    victims = [other for other in _in_the_way(cluster, [job, *movers]) if not other.leaves_for]
    for victim in victims:
        victim.leaves_for = job.id
        cluster.save(victim)
    steps = [
        f"{verb} {names(jobs)}"
        for verb, jobs in (("moving", movers), ("preempting", victims))
        if jobs
    ]
    message = f"making room for {job.name}: {' and '.join(steps) or 'taking spares'}{remark}"
    cluster.log(EventKind.PLAN_MADE, message, job=job)


def names(jobs: list[Job]) -> str:
    more = f" and {len(jobs) - 4} more" if len(jobs) > 4 else ""
    return ", ".join(job.name for job in jobs[:4]) + more


def recent_moves(cluster: ClusterView, job: Job) -> list[float]:
    return [at for at in job.moved_at if at > cluster.now.unix - _HOUR]


def may_move_again_in(cluster: ClusterView, job: Job) -> float:
    moves, allowed = recent_moves(cluster, job), cluster.policy.moves_per_job_hour
    return moves[-allowed] + _HOUR - cluster.now.unix if len(moves) >= allowed else 0


def review(cluster: Cluster) -> None:
    for job in list(cluster.planned.values()):
        if job.is_promised and (why := _why_broken(cluster, job)):
            abandon(cluster, job, why)
    if stopped := brakes.why_stopped(cluster):
        _apply_brakes(cluster, stopped)
    _release_needless(cluster)
    _warn_next(cluster)


def _in_the_way(cluster: ClusterView, jobs: Iterable[Job]) -> list[Job]:
    """The other jobs that hold nodes of these jobs' destinations."""
    found: dict[str, None] = {}
    for job in jobs:
        for name in members_of(job.destination):
            seats = (
                cluster.members.get(name),
                None if job.spec.preemptible else cluster.spares.get(name),
            )
            found |= {seat.job_id: None for seat in seats if seat and seat.job_id != job.id}
    return [cluster.jobs[job_id] for job_id in found]


def _why_broken(cluster: ClusterView, job: Job) -> str:
    for part in job.destination.values():
        if gone := [name for name in part.members if not spares.belongs(cluster, job, name, part)]:
            return f"{gone[0]} left service"
        if found := next(filter(None, map(cluster.unseated_job, part.members)), None):
            return f"{found.name} has been found on one of its nodes"
    if job.state is JobState.PENDING and list(job.destination) != job.missing_slices:
        return f"{job.name} needs other slices now"
    if job.leaves_for and not (job.spec.restartable or _is_committed(job)):
        return f"{job.name} may no longer be moved"
    staying = [
        o
        for o in _in_the_way(cluster, [job])
        if not o.leaves_for or o.state is not JobState.RUNNING
    ]
    return f"{staying[0].name} has taken one of its nodes" if staying else ""


def _is_committed(job: Job) -> bool:
    return job.state is JobState.PENDING or job.warned_at is not None


def abandon(cluster: Cluster, job: Job, why: str) -> None:
    """Drop the whole plan that the job is part of. Those already disturbed may go back."""
    key = job.leaves_for or job.id
    group = [other for other in cluster.planned.values() if key in (other.id, other.leaves_for)]
    disturbed = [other for other in group if other.leaves_for and _is_committed(other)]
    for other in group:
        leave_plan(cluster, other)
        cluster.transient.reserved_at.pop(other.id, None)
    for other in disturbed:
        _send_back(cluster, other, key)
    waiting = cluster.jobs.get(key, job)
    cluster.log(
        EventKind.PLAN_DROPPED, f"the plan for {waiting.name} is dropped: {why}", job=waiting
    )


def _send_back(cluster: Cluster, job: Job, key: str) -> None:
    if not job.ranks:
        return
    size, old = job.slice_size, {}
    for index in range(job.slice_count):
        members = job.ranks[index * size : (index + 1) * size]
        first = cluster.nodes.get(members[0])
        old[index] = part = Slice((first and first.rack_id) or "", (*members,))
        if not all(_is_open(cluster, name, part, job) for name in members):
            old = {}
            break
    if old or job.state is JobState.RUNNING:
        job.leaves_for = key
        cluster.set_destination(job, old, is_promised=True)


def _is_open(cluster: ClusterView, name: str, part: Slice, job: Job) -> bool:
    if (
        name not in cluster.nodes
        or name in cluster.reserved
        or not spares.belongs(cluster, job, name, part)
    ):
        return False
    return cluster.occupant(name) in (None, job) and (
        job.spec.preemptible or name not in cluster.spares
    )


def _apply_brakes(cluster: Cluster, stopped: str) -> None:
    """No new move begins, but for those that a job already stopped is waiting on."""
    unwarned = [
        job for job in cluster.planned.values() if job.destination and not _is_committed(job)
    ]
    for key in dict.fromkeys(job.leaves_for for job in unwarned):
        if (waiting := cluster.planned.get(key)) and not waiting.leaves_for and waiting.is_promised:
            leave_plan(cluster, waiting)
            cluster.transient.reserved_at.pop(waiting.id, None)
            message = f"the plan for {waiting.name} is dropped: moves are withheld {stopped}"
            cluster.log(EventKind.PLAN_DROPPED, message, job=waiting)


def _release_needless(cluster: Cluster) -> None:
    """A job that has not been warned stays, unless another is counting on its nodes."""
    front = [job for job in cluster.planned.values() if job.is_promised and _is_committed(job)]
    needed = {job.id for job in front}
    while front:
        front = [job for job in _in_the_way(cluster, front) if job.id not in needed]
        needed.update(job.id for job in front)
    for job in list(cluster.planned.values()):
        if job.leaves_for and job.id not in needed and not _is_committed(job):
            leave_plan(cluster, job)


def _warn_next(cluster: Cluster) -> None:
    """A job that waits for one not yet warned takes up no turn, since otherwise two jobs could
    never trade places.
    """
    leaving = [job for job in cluster.planned.values() if job.leaves_for]

    def is_blocked(job: Job) -> bool:
        return any(not _is_committed(other) for other in _in_the_way(cluster, [job]))

    under_way = sum(
        job.warned_at is not None or not is_blocked(job)
        for job in leaving
        if job.destination and _is_committed(job)
    )
    # A replica's service moves it.
    unwarned = (job for job in leaving if not (_is_committed(job) or job.replica))
    for job in sorted(unwarned, key=is_blocked):
        if job.destination and under_way >= cluster.policy.moves_at_once:
            continue
        under_way += bool(job.destination)
        job.warned_at = cluster.now.unix
        job.set_reason(
            JobReason.WARNED, f"warned: it is about to be {_describe_leaving(cluster, job)}"
        )
        if job.destination:
            job.moved_at = [*recent_moves(cluster, job), cluster.now.unix]
        cluster.save(job)
        cluster.log(EventKind.JOB_WARNED, f"{job.name} {job.reason}", job=job)


def _is_moving(job: Job) -> bool:
    """Of a job that leaves for another. Otherwise it is preempted."""
    return bool(job.destination) or not job.spec.preemptible


def _describe_leaving(cluster: ClusterView, job: Job) -> str:
    waiting = cluster.jobs.get(job.leaves_for)
    verb = "moved" if _is_moving(job) else "preempted"
    return f"{verb} for {waiting.name if waiting else 'another job'}"


def _stay(cluster: Cluster, job: Job, why: str) -> None:
    """A group is sent no signal, so its warning can be taken back. It is let be for an hour."""
    job.warned_at, job.moved_at = None, [cluster.now.unix] * cluster.policy.moves_per_job_hour
    job.set_reason(job.history[-1].reason_code, job.history[-1].reason)
    cluster.save(job)
    del cluster.transient.eviction_inquiries[job.id]
    abandon(cluster, job, why)


def review_warned(cluster: Cluster, job: Job, warned_at: float) -> None:
    """However its members end now, it is neither a failure nor a success."""
    remaining = warned_at + cluster.policy.warning_seconds - cluster.now.unix
    is_over = all(
        cluster.exit_of(job, rank) or cluster.nodes[name].failure or cluster.nodes[name].silent
        for rank, name in enumerate(job.ranks)
    )
    if unreachable.cut_off(cluster, job):
        unreachable.look_again(cluster, job)
    elif job.group and not pods.may_evict(cluster, job, 0):
        if refused := pods.eviction_refusal(cluster, job):
            _stay(cluster, job, refused)
    elif job.group or is_over or cluster.work.jobs.has_elapsed(job.id, remaining):
        pods.note_leaving(job, Cause.MOVES, ())
        fate = _describe_leaving(cluster, job)
        if _is_moving(job):
            requeue(cluster, job, {}, JobReason.MOVED, fate)
            cluster.log(EventKind.JOB_MOVED, f"{job.name} {fate}", job=job)
        else:
            requeue(cluster, job, {}, JobReason.PREEMPTED, fate, goes_first=False)
            cluster.log(EventKind.JOB_PREEMPTED, f"{job.name} {fate}", job=job)
