"""Starting queued jobs, and keeping slices supplied with spares."""

from dataclasses import replace

from nvl.core.cluster import Cluster
from nvl.core.job import Job, JobState, Slice
from nvl.core.lifecycle import begin_generation
from nvl.core.placement import Draft, fits_soon, nodes_due, place
from nvl.core.waiting import slices_the_fleet_could_hold


def schedule(cluster: Cluster) -> None:
    if cluster.unheard and cluster.now.serving < cluster.policy.reconnect_seconds:
        return
    if cluster.queue_changed:
        cluster.queue_changed = not _work_through_queue(cluster)
    for rack_id in cluster.racks_to_review.take():
        _top_up_spares(cluster, rack_id)


def _work_through_queue(cluster: Cluster) -> bool:
    """Returns whether it reached the end.

    A stopped job's nodes come free one by one. No job may take the first of them from under one
    that is ahead of it and needs them all.
    """
    due = nodes_due(cluster)
    for job in sorted(cluster.pending.values(), key=_queue_order):
        if slices := place(cluster, job):
            _start(cluster, job, slices)
        elif fits_soon(cluster, job, due):
            return False
    return True


def _queue_order(job: Job) -> tuple[int, bool, int]:
    return -job.spec.priority, job.requeued_at is None, job.number


def _start(cluster: Cluster, job: Job, slices: dict[int, Slice]) -> None:
    names = list(dict.fromkeys(cluster.rack_name(slices[i].rack_id) for i in sorted(slices)))
    racks = ", ".join(names) if len(names) <= 4 else f"{len(names)} racks"
    reason = f"{'placed again' if job.generation else 'placed'} in {racks}"
    if job.generation:
        # The alerts of the nodes that it lost still say that it is waiting.
        for alert in cluster.alerts.values():
            if "node" in alert.subject and alert.annotations.get("job") == job.name:
                cluster.displaced[alert.subject["node"]] = job
    begin_generation(cluster, job, slices, reason)
    cluster.log("job_started", f"{job.name} {reason}", job=job, nodes=job.ranks)


def release_unfit_spares(cluster: Cluster, job: Job) -> None:
    """A spare that has failed, gone silent, left the rack or been drained is no spare."""
    slices = dict(job.slices)
    for index, part in job.slices.items():
        fit = tuple(name for name in part.spares if _belongs(cluster, name, part))
        if fit != part.spares:
            slices[index] = replace(part, spares=fit)
            cluster.racks_to_review.add(part.rack_id)
    if slices != job.slices:
        cluster.set_slices(job, slices)


def review_kept_slices(cluster: Cluster, job: Job) -> None:
    """A requeued job keeps a slice while all of it is in service, and for a bounded time."""
    if job.requeued_at is None or not job.slices:
        return
    seconds = cluster.policy.keep_slices_seconds
    remaining = job.requeued_at + seconds - cluster.now.unix
    if cluster.has_elapsed(remaining, cluster.jobs_to_review, job.id):
        kept, why = {}, f"it has waited {seconds:g} s"
    else:
        why = "a node of theirs left service"
        kept = {
            index: part
            for index, part in job.slices.items()
            if all(_belongs(cluster, name, part) for name in part.members)
        }
    if released := len(job.slices) - len(kept):
        cluster.set_slices(job, kept)
        message = f"{job.name} gave up {released} of its slices: {why}"
        cluster.log("slices_released", message, job=job)


def _belongs(cluster: Cluster, name: str, part: Slice) -> bool:
    node = cluster.nodes[name]
    return node.in_service and node.rack_id == part.rack_id


def _top_up_spares(cluster: Cluster, rack_id: str) -> None:
    cluster.racks_short_of_spares.pop(rack_id, None)
    if not cluster.capacity.free_nodes(rack_id):
        return
    seats = [cluster.seats[name] for name in cluster.rack_nodes[rack_id] if name in cluster.seats]
    owners = {(cluster.jobs[seat.job_id].number, seat.job_id, seat.slice_index) for seat in seats}
    short = [
        (job, index)
        for _, job_id, index in sorted(owners)
        if (job := cluster.jobs[job_id]).state is JobState.RUNNING
        and job.slices[index].rack_id == rack_id
        and len(job.slices[index].spares) < job.spares_wanted
    ]
    if short and _queue_needs(cluster, len(cluster.rack_nodes[rack_id]) - len(seats)):
        cluster.racks_short_of_spares[rack_id] = None
        return
    for job, index in short:
        before = job.slices[index]
        after = Draft(cluster).add_spares(before, job.spares_wanted)
        if added := after.spares[len(before.spares) :]:
            cluster.set_slices(job, job.slices | {index: after})
            message = f"{job.name} gained the spare {', '.join(added)}"
            cluster.log("spare_added", message, job=job, nodes=added)


def _queue_needs(cluster: Cluster, unowned: int) -> bool:
    """Whether a waiting job could put a slice on a rack's unowned nodes."""
    return any(
        job.slice_size <= unowned
        and job.slice_count <= slices_the_fleet_could_hold(cluster, job.slice_size)
        for job in cluster.pending.values()
    )
