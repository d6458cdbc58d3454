"""Preemption: choosing the jobs to preempt, or to wait for, so that a waiting job fits."""

from collections.abc import Callable, Iterable
from itertools import filterfalse, islice

from nvl.core.jobs import replicas
from nvl.core.nodes import unreachable
from nvl.core.scheduling.placement import (
    by_rack,
    idle_drained_nodes,
    idle_reserved_nodes,
    nodes_due,
)
from nvl.core.state.job import Job, JobState, Slice
from nvl.core.state.node import natural
from nvl.core.state.view import ClusterView
from nvl.options.spec import MAX_NODES

#: What a job's leaving costs. For several jobs, take the highest first part and the sum of the
#: second parts.
_Cost = tuple[float, float]
_Obstacle = tuple[_Cost, list[str]]


def gives_way(job: Job, to: Job) -> bool:
    is_lower = job.spec.priority < to.spec.priority or to.id in job.yields_to
    return job.spec.preemptible and job.state is JobState.RUNNING and is_lower and job is not to


def victims_for(cluster: ClusterView, job: Job) -> list[Job]:
    """One that is cut off could not be stopped, and one under notice is leaving anyway."""
    return [
        other
        for other in cluster.preemptible.values()
        if gives_way(other, job)
        and not (other.leaves_for or other.notice or unreachable.cut_off(cluster, other))
    ]


def vacant_nodes(cluster: ClusterView, job: Job) -> dict[str, list[str]]:
    """By rack, those that the job could have now or in a moment."""
    pool = cluster.lendable if job.spec.preemptible else cluster.capacity
    names = [name for rack in pool.by_rack().values() for name in rack]
    names += [*idle_reserved_nodes(cluster, job), *nodes_due(cluster)]
    names += idle_drained_nodes(cluster, job)
    barred = cluster.barred(job)
    allowed = (name for name in dict.fromkeys(names) if name not in barred)
    return by_rack(cluster, (name for name in allowed if cluster.reserved.get(name, job) is job))


def freed_by(cluster: ClusterView, other: Job, job: Job) -> list[str]:
    """The nodes that the job could have if the other left."""
    names = []
    for part in other.slices.values():
        names += [n for n in part.members if job.spec.preemptible or n not in cluster.spares]
        names += [n for n in part.spares if not (job.spec.preemptible or n in cluster.members)]
    return [
        name
        for name in names
        if cluster.may_have(job, cluster.nodes[name]) and cluster.reserved.get(name, job) is job
    ]


def by_preemption(cluster: ClusterView, job: Job) -> dict[int, Slice] | None:
    """The lowest priorities, and then the least work lost."""
    victims, now = victims_for(cluster, job), cluster.now.unix
    if not victims:
        return None
    return _cheapest(cluster, job, victims, lambda j: (j.spec.priority, j.work_at_stake(now)))


def by_waiting(cluster: ClusterView, job: Job) -> dict[int, Slice] | None:
    """The soonest by time limits, and then the fewest jobs. None if no wait would do."""
    running = {seat.job_id for seat in cluster.members.values()} - {job.id}
    others = sorted((cluster.jobs[job_id] for job_id in running), key=lambda other: other.number)

    def cost(other: Job) -> _Cost:
        # A job with no time limit will still end before a service does.
        return (
            (0, 0) if gives_way(other, job) else (other.ends_by, MAX_NODES if other.replica else 1)
        )

    return _cheapest(cluster, job, filterfalse(replicas.stays_for_good, others), cost)


def _cheapest(
    cluster: ClusterView, job: Job, others: Iterable[Job], cost: Callable[[Job], _Cost]
) -> dict[int, Slice] | None:
    vacant, missing, size = vacant_nodes(cluster, job), job.missing_slices, job.slice_size
    obstacles: dict[str, list[_Obstacle]] = {}
    for other in others:
        for rack_id, names in by_rack(cluster, freed_by(cluster, other, job)).items():
            obstacles.setdefault(rack_id, []).append((cost(other), names))
    options = []
    for rack_id in vacant.keys() | obstacles.keys():
        here, idle = obstacles.setdefault(rack_id, []), len(vacant.get(rack_id, ()))
        here.sort(key=lambda obstacle: (obstacle[0][0], obstacle[0][1] / len(obstacle[1])))
        most, paid = (idle + sum(len(names) for _, names in here)) // size, 0.0
        for count in range(1, min(most, len(missing)) + 1):
            chosen = _enough(here, count * size - idle)
            worst = max((worst for (worst, _), _ in chosen), default=float("-inf"))
            total = sum(price for (_, price), _ in chosen)
            options.append(
                (worst, total - paid, -idle, natural(cluster.rack_name(rack_id)), rack_id)
            )
            paid = total
    if len(options) < len(missing):
        return None
    racks = sorted(option[-2:] for option in sorted(options)[: len(missing)])
    parts = []
    for (_, rack_id), count in ((rack, racks.count(rack)) for rack in dict.fromkeys(racks)):
        idle_names = sorted(vacant.get(rack_id, ()), key=cluster.tray_order)
        chosen = _enough(obstacles[rack_id], count * size - len(idle_names))
        # What must be emptied anyway comes first, which leaves the most idle nodes to others.
        queue = iter([*(name for _, freed in chosen for name in freed), *idle_names])
        for _ in range(count):
            parts.append(Slice(rack_id, (*sorted(islice(queue, size), key=cluster.tray_order),)))
    return dict(zip(missing, parts, strict=True))


def _enough(obstacles: list[_Obstacle], short: int) -> list[_Obstacle]:
    """The first that together free so many nodes, less any that the later ones make needless."""
    chosen = []
    for obstacle in obstacles:
        if short <= 0:
            break
        chosen.append(obstacle)
        short -= len(obstacle[1])
    for obstacle in chosen[::-1]:
        if len(obstacle[1]) <= -short:
            chosen.remove(obstacle)
            short += len(obstacle[1])
    return chosen
