"""The scheduler: start what fits, make room where allowed, and reserve nodes for the first job."""

import math

from nvl.core.jobs import pods
from nvl.core.jobs.lifecycle import begin_generation, leave_plan
from nvl.core.nodes import node_alerts, unreachable
from nvl.core.scheduling import defrag, moves, preemption, spares
from nvl.core.scheduling.explain import could_fit, why_blocked
from nvl.core.scheduling.placement import fits_soon, idle_reserved_nodes, nodes_due, place
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.job import Job, JobPhase, Slice, members_of
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words
from nvl.core.state.work_lists import QueuePass

#: How long a reservation stands before a better one is looked for.
_RESERVATION_SECONDS = 10
#: The most waiting jobs that one step serves, so that a fault never waits long for its turn.
_JOBS_A_STEP = 64


def begin_step(cluster: Cluster) -> None:
    cluster.work.queue_allowance, cluster.work.queue_is_unfinished = _JOBS_A_STEP, False


def yield_to_recovery(cluster: Cluster) -> None:
    """Leave a long queue for the next step, so that a replacement node is told first."""
    if len(cluster.pending) > _JOBS_A_STEP:
        cluster.work.queue_allowance = 0


def schedule(cluster: Cluster) -> bool:
    """Returns whether it went through the queue, which may call for going through it again."""
    if cluster.unheard and cluster.now.serving < cluster.policy.reconnect_seconds:
        return False
    work = cluster.work
    work.queue_timers.advance()
    work.queue_changed |= bool(work.queue_timers.take())
    if work.queue_pass.late and not work.queue_changed and _starts_out_of_turn(cluster):
        return True
    if work.queue_changed or work.queue_pass.late:
        work.queue_changed, work.queue_pass = False, QueuePass()
        _carry_out_plans(cluster)
    elif work.queue_is_unfinished or not cluster.pending.next_in_front(work.queue_pass.reached):
        _top_up_spares(cluster)
        return False
    _work_through_queue(cluster)
    return True


def _starts_out_of_turn(cluster: Cluster) -> bool:
    """A new job that fits on free nodes changes nothing for the others, wherever it joins."""
    so_far = cluster.work.queue_pass
    job, *others = so_far.late
    if others or so_far.paused or job.generation or job.id not in cluster.pending:
        return False
    if why_blocked(cluster, job) or not (slices := place(cluster, job)):
        return False
    so_far.late.clear()
    _start(cluster, job, slices)
    return True


def _carry_out_plans(cluster: Cluster) -> None:
    moves.review(cluster)
    for job in [job for job in cluster.planned.values() if job.id in cluster.pending]:
        if (
            job.is_promised
            and not unreachable.cut_off(cluster, job)
            and not pods.why_not_start(cluster, job)
            and (slices := place(cluster, job))
        ):
            _start(cluster, job, slices)


def _top_up_spares(cluster: Cluster) -> None:
    for rack_id in cluster.work.spares.take():
        spares.top_up(cluster, rack_id)


def _work_through_queue(cluster: Cluster) -> None:
    work, so_far = cluster.work, cluster.work.queue_pass
    due = nodes_due(cluster)
    while job := cluster.pending.next_in_front(so_far.reached):
        if not work.queue_allowance:
            work.queue_is_unfinished = True
            return
        so_far.reached = job.queue_order
        if job.scheduler not in so_far.paused and not _is_blocked(cluster, job):
            _serve(cluster, job, so_far, due)


def _serve(cluster: Cluster, job: Job, so_far: QueuePass, due: list[str]) -> None:
    """A stopped job's nodes come free one by one. No job may take the first of them from under one
    that is ahead of it and needs them all.
    """
    demands = pods.demands(cluster, job) or job.choice
    asks = (
        job.slice_size,
        job.spec.preemptible,
        job.scheduler,
        demands,
        *cluster.barring_drains(job),
    )
    is_hopeless = job.slice_count >= so_far.too_many.get(asks, math.inf)
    if job.is_promised or (is_hopeless and not (job.slices or job.destination)):
        return
    if job.spec.preemptible:
        # It can borrow a spare, and so need not keep a node from becoming one.
        _top_up_spares(cluster)
    ahead = so_far.heads.setdefault(job.scheduler, [])
    if slices := _find_room(cluster, job, ahead):
        _start(cluster, job, slices)
    elif fits_soon(cluster, job, due):
        cluster.work.queue_timers.add_in("due", 1)
        so_far.paused.add(job.scheduler)
    elif _is_whole(cluster, job) and (slices := preemption.by_preemption(cluster, job)):
        moves.adopt(cluster, job, slices, {})
    else:
        if _may_reserve(job, ahead) and _reserve_nodes(cluster, job):
            ahead.append(job)
        if not (job.slices or job.destination):
            so_far.too_many[asks] = job.slice_count
    if job.is_promised or job.id not in cluster.pending:
        cluster.work.queue_allowance -= 1


def _is_blocked(cluster: Cluster, job: Job) -> bool:
    if not why_blocked(cluster, job):
        return False
    leave_plan(cluster, job)
    if job.generation:
        cluster.work.queue_timers.add_in("due", unreachable.LOOK_SECONDS)
    return True


def _may_reserve(job: Job, ahead: list[Job]) -> bool:
    """A job that waits for nodes of its own choice must not leave the rest with no reservation."""
    return not ahead or (all(other.pinned_to for other in ahead) and not job.pinned_to)


def _find_room(cluster: Cluster, job: Job, ahead: list[Job]) -> dict[int, Slice] | None:
    slices = place(cluster, job)
    if not slices and spares.waits_for_nodes(cluster, job) and spares.give_up_surplus(cluster, job):
        slices = place(cluster, job)
    if not slices and _may_reserve(job, ahead) and _takes_over(cluster, job, ahead):
        slices = place(cluster, job)
    return slices


def _is_whole(cluster: ClusterView, job: Job) -> bool:
    """Whether the slices that it holds are ready, so that the rest would let it start."""
    return all(cluster.is_usable_by(job, cluster.nodes[name]) for name in members_of(job.slices))


def _is_stale(cluster: Cluster, job: Job) -> bool:
    """If it is not yet, the queue is gone through again when it is."""
    remaining = (
        cluster.transient.reserved_at.get(job.id, -math.inf)
        + _RESERVATION_SECONDS
        - cluster.now.serving
    )
    return cluster.work.queue_timers.has_elapsed("reserved", remaining)


def _takes_over(cluster: Cluster, job: Job, ahead: list[Job]) -> bool:
    """Release the nodes that are reserved for jobs behind this one. Returns whether it did."""
    waiting = (other for other in cluster.planned.values() if other.id in cluster.pending)
    rivals = (other for other in waiting if other.scheduler == job.scheduler)
    holders = [other for other in rivals if other.destination and not other.is_promised]
    holders = [other for other in holders if other is not job and other not in ahead]
    if job.destination:
        holders = [other for other in holders if not _may_reserve(other, [*ahead, job])]
    if not (holders and _is_stale(cluster, job) and could_fit(cluster, job)):
        return False
    if job.spec.nodes == 1 and not any(
        _has_idle_node_for(cluster, other, job) for other in holders
    ):
        return False
    for other in holders:
        leave_plan(cluster, other)
        cluster.transient.reserved_at.pop(other.id, None)
    return True


def _has_idle_node_for(cluster: ClusterView, holder: Job, job: Job) -> bool:
    return any(
        name not in cluster.spares and cluster.is_usable_by(job, cluster.nodes[name])
        for name in idle_reserved_nodes(cluster, holder)
    )


def _reserve_nodes(cluster: Cluster, job: Job) -> bool:
    """Returns whether nodes are reserved for it.

    A job of one node needs no reservation, since it gets the next free node.
    """
    if job.spec.nodes == 1 or not could_fit(cluster, job):
        if job.destination:
            cluster.set_destination(job, {})
        return False
    is_broken = job.destination and (
        list(job.destination) != job.missing_slices
        or not all(
            spares.belongs(cluster, job, name, part)
            for part in job.destination.values()
            for name in part.members
        )
    )
    if is_broken or _is_stale(cluster, job):
        slices = preemption.by_waiting(cluster, job) or {}
        cluster.transient.reserved_at[job.id] = cluster.now.serving
        if slices != job.destination:
            cluster.set_destination(job, slices)
    if not job.destination:
        return False
    if _is_whole(cluster, job):
        defrag.consider(cluster, job)
    return True


def _start(cluster: Cluster, job: Job, slices: dict[int, Slice]) -> None:
    was_moving = bool(job.leaves_for)
    if job.destination:
        # Once its reserved nodes are free like any others, those that it does not need can be
        # spares.
        leave_plan(cluster, job)
        slices = place(cluster, job) or slices
    names = list(dict.fromkeys(cluster.rack_name(slices[i].rack_id) for i in sorted(slices)))
    racks = ", ".join(names) if len(names) <= 4 else f"{len(names)} racks"
    reason = f"{'placed again' if job.generation else 'placed'} in {racks}"
    if was_moving:
        reason = f"{job.reason}, and {reason}"
    if job.phase is JobPhase.REQUEUED:
        node_alerts.update_impact(cluster, job)
    begin_generation(cluster, job, spares.vacate(cluster, job, slices), JobReason.PLACED, reason)
    if borrowed := sum(name in cluster.spares or name in cluster.reserved for name in job.ranks):
        reason += f", borrowing {borrowed} of its nodes"
    if job.spec.time_limit_seconds is None:
        # Placement has just looked at each of its nodes, and there is no timer to set.
        cluster.work.jobs.discard(job.id)
    cluster.log(EventKind.JOB_STARTED, f"{job.name} {reason}", job=job, nodes=job.ranks)
    spares.keep_within_quota(cluster, job, is_starting=True)
    for part in job.slices.values():
        if len(part.spares) < job.spares_wanted:
            cluster.work.spares.add(part.rack_id)


def review_held_slices(cluster: Cluster, job: Job) -> None:
    """A requeued job holds a slice while all of it is in service, and for a bounded time."""
    if job.requeued_at is None or not job.slices:
        return
    seconds = cluster.policy.keep_slices_seconds
    remaining = job.requeued_at + seconds - cluster.now.unix
    if not job.is_promised and cluster.work.jobs.has_elapsed(job.id, remaining):
        held, why = {}, f"it has waited {in_words(seconds)}"
    else:
        why = "one of their nodes left service"
        held = {
            index: part
            for index, part in job.slices.items()
            if all(spares.belongs(cluster, job, name, part) for name in part.members)
        }
    if released := len(job.slices) - len(held):
        cluster.set_slices(job, held)
        message = f"{job.name} gave up {released} of its slices: {why}"
        cluster.log(EventKind.SLICES_RELEASED, message, job=job)
