"""Spares: keeping slices supplied, lending them out, and taking them back."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from nvl.core.alerts import alerts
from nvl.core.jobs.lifecycle import leave_plan, requeue
from nvl.core.scheduling import quotas
from nvl.core.scheduling.explain import could_fit, why_blocked
from nvl.core.scheduling.placement import Draft
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.job import Job, JobState, Slice, members_of
from nvl.core.state.policy import USUAL_SPARES
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView


def belongs(cluster: ClusterView, job: Job, name: str, part: Slice) -> bool:
    node = cluster.nodes[name]
    return cluster.may_have(job, node) and node.rack_id == part.rack_id


def release_unfit(cluster: Cluster, job: Job) -> None:
    """A spare that has failed, gone silent, left the rack or been drained is no spare."""
    for part in list(job.slices.values()):
        for name in part.spares:
            if not belongs(cluster, job, name, part):
                release(cluster, name)


def release(cluster: Cluster, name: str) -> None:
    if seat := cluster.spares.get(name):
        job = cluster.jobs[seat.job_id]
        part = job.slices[seat.slice_index]
        rest = replace(part, spares=tuple(spare for spare in part.spares if spare != name))
        cluster.set_slices(job, job.slices | {seat.slice_index: rest})
        cluster.work.spares.add(part.rack_id)


def keep_within_quota(cluster: Cluster, job: Job, *, is_starting: bool = False) -> None:
    """Its user's best supplied slices give up spares first."""
    user = job.spec.user
    if (excess := -quotas.room_for_spares(cluster, user)) <= 0:
        return
    names = _by_place(cluster, lambda other: other.spec.user == user, beyond=0)[:excess]
    for name in names:
        if is_starting and cluster.lender(name) is job:
            release(cluster, name)
    _give_up(cluster, names, f"{user} is at their limit of nodes")


def give_up_surplus(cluster: Cluster, waiting: Job) -> bool:
    """Returns whether there were any."""

    def is_rival(job: Job) -> bool:
        return job is not waiting and job.scheduler == waiting.scheduler

    surplus = _by_place(cluster, is_rival, beyond=USUAL_SPARES)
    surplus = [name for name in surplus if not waiting.choice or waiting.choice.allows(name)]
    _give_up(cluster, surplus, f"{waiting.name} is waiting")
    return bool(surplus)


def _by_place(cluster: ClusterView, is_meant: Callable[[Job], bool], *, beyond: int) -> list[str]:
    """The spares of each slice beyond its first `beyond`, the last first."""
    places = [
        (place, job.number, name)
        for name, seat in cluster.spares.items()
        if (job := cluster.jobs[seat.job_id]).spares_wanted > beyond
        and not job.allocation
        and is_meant(job)
        and (place := job.slices[seat.slice_index].spares.index(name)) >= beyond
    ]
    return [name for *_, name in sorted(places, reverse=True)]


def _give_up(cluster: Cluster, names: list[str], why: str) -> None:
    by_job: dict[str, list[str]] = {}
    for name in sorted(names, key=cluster.tray_order):
        if seat := cluster.spares.get(name):
            by_job.setdefault(seat.job_id, []).append(name)
            release(cluster, name)
    for job_id, given in by_job.items():
        job = cluster.jobs[job_id]
        message = f"{job.name} gave up its spare {', '.join(given)}: {why}"
        cluster.log(EventKind.SPARE_TAKEN, message, job=job, nodes=given)


def vacate(cluster: Cluster, job: Job, slices: Mapping[int, Slice]) -> dict[int, Slice]:
    """Clear these members for the job: borrowers go, and lenders give up what it cannot borrow."""
    members = members_of(slices)
    for name in members:
        if name in cluster.capacity:
            continue
        borrower = cluster.occupant(name) if name in cluster.members else None
        if borrower and borrower is not job:
            _evict(cluster, borrower, f"gave {name} back to {job.name}")
        if (lender := cluster.lender(name)) is job:
            cluster.work.spares.add(job.slices[cluster.spares[name].slice_index].rack_id)
        elif lender and not job.spec.preemptible:
            _give_up(cluster, [name], f"{job.name} needed it")
        if (reserved_for := cluster.reserved.get(name, job)) is not job and job.spec.preemptible:
            job.yields_to = [*{*job.yields_to, reserved_for.id}]
    # An earlier replacement of the same plan may have taken some of this job's spares since.
    taken = set(members)
    return {
        index: Slice(
            part.rack_id,
            part.members,
            tuple(n for n in part.spares if n not in taken and _is_left(cluster, n, job)),
        )
        for index, part in slices.items()
    }


def _is_left(cluster: ClusterView, name: str, job: Job) -> bool:
    return cluster.lender(name) is job or cluster.seat(name) is None


def _evict(cluster: Cluster, job: Job, why: str) -> None:
    """It gets no warning, because the job that needs the node is waiting for it."""
    assert job.spec.preemptible, f"{job.name} would be evicted without having allowed it"
    leave_plan(cluster, job)
    requeue(cluster, job, {}, JobReason.PREEMPTED, f"preempted: it {why}", goes_first=False)
    cluster.log(EventKind.JOB_PREEMPTED, f"{job.name} {why}", job=job)


def top_up(cluster: Cluster, rack_id: str) -> None:
    """From free nodes, then from those of preemptible jobs, which run on as borrowers."""
    cluster.work.racks_short_of_spares.pop(rack_id, None)
    names = cluster.rack_nodes.get(rack_id, ())
    seats = {seat[:2] for name in names if (seat := cluster.members.get(name))}
    short = sorted(
        (job.spec.preemptible, job.queue_order, job_id, index)
        for job_id, index in seats
        if (job := cluster.jobs[job_id]).state is JobState.RUNNING
        and job.slices[index].rack_id == rack_id
        and len(job.slices[index].spares) < job.spares_wanted
        and not (job.leaves_for or job.allocation)
    )
    if not short:
        return
    if _queue_needs(cluster, rack_id):
        cluster.work.racks_short_of_spares[rack_id] = None
        return
    for *_, job_id, index in short:
        job = cluster.jobs[job_id]
        before = job.slices[index]
        if (wanted := _allowed(cluster, job, before)) < job.spares_wanted:
            cluster.work.racks_short_of_spares[rack_id] = None
        after = Draft.for_job(cluster, job).add_spares(before, wanted).spares
        lent = [] if job.spec.preemptible else _borrowable(cluster, job, rack_id)
        after += (*lent[: max(0, wanted - len(after))],)
        if added := after[len(before.spares) :]:
            cluster.set_slices(job, job.slices | {index: replace(before, spares=after)})
            message = f"{job.name} gained the spare {', '.join(added)}"
            cluster.log(EventKind.SPARE_ADDED, message, job=job, nodes=added)


def _allowed(cluster: ClusterView, job: Job, part: Slice) -> int:
    wanted = job.spares_wanted
    rivals = (other for other in cluster.pending.in_front() if other.scheduler == job.scheduler)
    if wanted > USUAL_SPARES and any(waits_for_nodes(cluster, other) for other in rivals):
        wanted = USUAL_SPARES
    return min(wanted, len(part.spares) + quotas.room_for_spares(cluster, job.spec.user))


def waits_for_nodes(cluster: ClusterView, job: Job) -> bool:
    """One that is preemptible can borrow spares, and so needs none given up."""
    return not job.spec.preemptible and could_fit(cluster, job) and not why_blocked(cluster, job)


def _borrowable(cluster: ClusterView, lender: Job, rack_id: str) -> list[str]:
    """Those of the smallest jobs first, so that little is lost if they are needed."""
    sizes = {
        node.name: job.spec.nodes
        for node in (cluster.nodes_of(rack_id) if cluster.preemptible else ())
        if (seat := cluster.members.get(node.name))
        and (job := cluster.preemptible.get(seat.job_id))
        and cluster.is_in_service(node)
        and not cluster.is_barred(lender, node)
        and node.name not in cluster.spares
        and node.name not in cluster.reserved
    }
    return sorted(sizes, key=sizes.__getitem__)


def _queue_needs(cluster: ClusterView, rack_id: str) -> bool:
    """Whether a waiting job, which could not borrow them, could use the rack's unowned nodes."""
    unowned = [cluster.nodes[n] for n in cluster.rack_nodes[rack_id] if cluster.seat(n) is None]
    return bool(unowned) and any(
        job.slice_size <= len(unowned)
        and job.slice_size <= sum(not cluster.is_barred(job, node) for node in unowned)
        and waits_for_nodes(cluster, job)
        for job in cluster.pending.in_front()
    )


def slices_without_spares(cluster: ClusterView, job: Job) -> list[int]:
    """Leaves out slices that fill their rack or their chosen nodes, or whose user is at a limit.

    Repairing a node would give those no spare.
    """
    if job.state is not JobState.RUNNING or not job.spares_wanted:
        return []
    filled = Counter(part.rack_id for part in job.slices.values())
    return [
        index
        for index, part in job.slices.items()
        if not part.spares
        and filled[part.rack_id] * job.slice_size < _room_in(cluster, job, part.rack_id)
        and (job.allocation or quotas.room_for_spares(cluster, job.spec.user) > 0)
    ]


def _room_in(cluster: ClusterView, job: Job, rack_id: str) -> int:
    names = cluster.rack_nodes.get(rack_id, ())
    if (choice := job.choice) is None:
        return len(names)
    return sum(choice.allows(n) and (n not in choice.drained or n in job.ranks) for n in names)


def review_alerts(cluster: Cluster, job: Job) -> None:
    bare: dict[str, list[int]] = {}
    for index in slices_without_spares(cluster, job):
        rack_id = job.slices[index].rack_id
        rack = cluster.rack_name(rack_id)
        is_due = not cluster.returning.keys().isdisjoint(cluster.rack_nodes.get(rack_id, ()))
        is_rack_silent = alerts.is_firing(cluster, AlertName.NODE_SILENT, {"rack": rack})
        if rack not in job.bare_racks and (is_due or is_rack_silent):
            # A node that is about to be free would resolve it at once, and a silent rack has its
            # own alert.
            cluster.work.jobs.add_in(job.id, 1)
        else:
            bare.setdefault(rack, []).append(index)
    for rack in job.bare_racks:
        if rack not in bare:
            alerts.resolve(cluster, AlertName.SPARES_EXHAUSTED, {"job": job.name, "rack": rack})
    for rack, indexes in bare.items():
        which = f"slice{'s' * (len(indexes) > 1)} {', '.join(map(str, indexes))}"
        notes = {
            "summary": f"{job.name} has no spare in {rack} for {which}",
            "impact": "The next failure may move the slice, or requeue the job.",
            "action": f"Repair or undrain the nodes of {rack} that are out of service.",
        }
        subject = {"job": job.name, "rack": rack}
        alerts.fire(cluster, AlertName.SPARES_EXHAUSTED, subject, Severity.WARNING, notes)
    if job.bare_racks != list(bare):
        job.bare_racks = list(bare)
        cluster.save(job)
