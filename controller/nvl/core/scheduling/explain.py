"""Why a job is as it is. For one in the queue, that is worked out afresh, with the numbers."""

from collections import Counter
from typing import NamedTuple

from nvl.core.nodes import unreachable
from nvl.core.scheduling import quotas
from nvl.core.scheduling.placement import (
    by_rack,
    fits_soon,
    idle_claims,
    nodes_due,
    slices_that_fit,
)
from nvl.core.state.job import Job, members_of
from nvl.core.state.node import Health, natural
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView


class Reason(NamedTuple):
    code: JobReason
    text: str


def slices_the_fleet_could_hold(cluster: ClusterView, size: int) -> int:
    return sum(len(names) // size for names in cluster.rack_nodes.values())


def could_fit(cluster: ClusterView, job: Job) -> bool:
    """If every other job left, and no node were repaired."""
    return job.slice_count <= cluster.in_service.slices_that_fit(job.slice_size)


def why_barred(cluster: ClusterView, job: Job) -> Reason | None:
    """Why it may not start, even where it would fit."""
    if job.generation and (unheard := unreachable.cut_off(cluster, job)):
        return Reason(JobReason.UNREACHABLE, unreachable.explain(unheard))
    over = quotas.why_held(cluster, job)
    return Reason(JobReason.QUOTA, over) if over else None


def reason_of(cluster: ClusterView, job: Job) -> tuple[list[JobReason], str]:
    """Why it waits, why it ended, or what last happened to it: the codes, and the same in words."""
    reasons, trouble = [Reason(job.reason_code, job.reason)], cluster.troubles.get(job.id)
    if job.is_in_queue:
        wait = why_barred(cluster, job) or _why_no_nodes(cluster, job)
        reasons = [*reasons, wait] if job.generation else [wait]
    elif trouble and trouble.withheld:
        reasons = [Reason(JobReason.RECOVERY_WITHHELD, trouble.withheld)]
    elif trouble and trouble.backing_off:
        reasons = [Reason(JobReason.RETRY_DELAYED, trouble.backing_off)]
    return [code for code, _ in reasons], "; ".join(text for _, text in reasons)


def _why_no_nodes(cluster: ClusterView, job: Job) -> Reason:
    too_large = _never_fits(cluster, job)
    if job.is_promised:
        code, why = JobReason.MAKING_ROOM, _in_a_plan(cluster, job)
    elif too_large:
        code, why = JobReason.TOO_LARGE, too_large
    else:
        code, why = _no_room(cluster, job)
    if not (too_large or could_fit(cluster, job)):
        code = JobReason.NODES_OUT_OF_SERVICE
        why += "; it cannot fit until nodes return to service"
    if job.destination and not job.is_promised:
        kept, idle = len(members_of(job.destination)), len(idle_claims(cluster, job))
        why += f"; {kept} nodes are kept for it, {idle} of them idle"
    elif keeper := next((j for j in cluster.planned.values() if j is not job), None):
        idle = len(idle_claims(cluster, keeper))
        why += f"; idle nodes kept for {keeper.name}: {idle}" if idle else ""
    if (defrag_search := cluster.defrag_search) and defrag_search.job_id == job.id:
        why += f"; {defrag_search.verdict or 'looking for jobs to move'}"
    return Reason(code, why)


def _in_a_plan(cluster: ClusterView, job: Job) -> str:
    others = [j.name for j in cluster.planned.values() if j.leaves_for == job.id]
    return "room is being made for it" + (f" by {', '.join(others[:4])}" if others else "")


def _never_fits(cluster: ClusterView, job: Job) -> str:
    total, size = len(cluster.nodes), job.slice_size
    if job.spec.nodes > total:
        return f"larger than the whole cluster: needs {job.spec.nodes} nodes, and there are {total}"
    largest = max(map(len, cluster.rack_nodes.values()), default=0)
    if size > largest:
        return f"needs {size} nodes in one rack, and the largest rack has {largest}"
    possible = slices_the_fleet_could_hold(cluster, size)
    if job.slice_count > possible:
        return (
            f"larger than the whole cluster: needs {job.slice_count} slices of {size} nodes, "
            f"and the racks can hold {possible}"
        )
    return ""


def _no_room(cluster: ClusterView, job: Job) -> Reason:
    size, missing = job.slice_size, job.slice_count - len(job.slices)
    fitting = slices_that_fit(cluster, job)
    if fitting >= missing or fits_soon(cluster, job, nodes_due(cluster)):
        text = "waiting a moment for nodes to reconnect, or to stop an earlier job"
        return Reason(JobReason.NODES_DUE, text)
    kept = by_rack(cluster, idle_claims(cluster, job))
    free, needed = len(cluster.capacity) + sum(map(len, kept.values())), missing * size
    code = JobReason.CLUSTER_FULL if free < needed else JobReason.FRAGMENTED
    cause = "too full" if free < needed else "too scattered"
    want = (
        f"{size} node{'s' * (size > 1)} in one rack"
        if missing == 1
        else f"{missing} slices of {size} nodes, and {fitting} fit"
    )
    text = f"the cluster is {cause} ({free} free, {needed} needed): needs {want}"
    left = {
        rack_id: count % size
        for rack_id, names in cluster.rack_nodes.items()
        if len(names) >= size
        and (count := len(cluster.capacity.free_nodes(rack_id)) + len(kept.get(rack_id, ())))
        < len(names)
    }
    if not left:
        return Reason(code, text)
    best = min(left, key=lambda rack_id: (-left[rack_id], natural(cluster.rack_name(rack_id))))
    which = "next best" if fitting else "best"
    taken = _taken(cluster, job, best)
    best_rack = f"{which} is {cluster.rack_name(best)} with {left[best]} ({taken})"
    return Reason(code, f"{text}; {best_rack}")


def _taken(cluster: ClusterView, job: Job, rack_id: str) -> str:
    """What keeps each of a rack's other nodes from being free."""
    causes: Counter[str] = Counter()
    for name in cluster.rack_nodes[rack_id]:
        node, seat = cluster.nodes[name], cluster.seat(name)
        if name in cluster.capacity:
            continue
        if seat:
            causes["spare" if seat.rank is None else "in use"] += 1
        elif cluster.unseated_job(name):
            causes["in use"] += 1
        elif node.in_service and (claimant := cluster.claims.get(name)):
            if claimant is not job:
                causes[f"kept for {claimant.name}"] += 1
        elif scheduler := cluster.scheduler_of(node):
            causes[f"{scheduler.title}'s"] += 1
        elif node.is_fenced:
            causes["cut off by a fabric fault"] += 1
        elif node.health in (Health.FAILED, Health.UNKNOWN):
            causes[node.health] += 1
        else:
            causes["drained" if node.holds or node.draining_for else "not ready"] += 1
    return ", ".join(f"{count} {cause}" for cause, count in sorted(causes.items()))
