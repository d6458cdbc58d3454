"""Explaining a job's state. Why a job waits is worked out afresh each time, with the numbers."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from nvl.core.jobs import dependencies, pods, replicas
from nvl.core.nodes import unreachable
from nvl.core.scheduling import quotas
from nvl.core.scheduling.placement import (
    by_rack,
    fits_soon,
    free_nodes,
    free_slices,
    idle_drained_nodes,
    idle_reserved_nodes,
    nodes_due,
    slices_among,
    slices_that_fit,
)
from nvl.core.state.job import Job, JobPhase, members_of
from nvl.core.state.node import Health, Node, natural
from nvl.core.state.outside import NVLCTL
from nvl.core.state.queue import needs_of
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView
from nvl.core.state.words import counted, in_words


class Reason(NamedTuple):
    code: JobReason
    text: str


#: By their needs, why jobs find no nodes. A list of thousands has only a few answers.
Waits = dict[Hashable, Reason]


def slices_the_fleet_could_hold(cluster: ClusterView, size: int) -> int:
    return sum(len(names) // size for names in cluster.rack_nodes.values())


def could_fit(cluster: ClusterView, job: Job) -> bool:
    """If every other job left, and no node were repaired."""
    if job.pinned_to:
        chosen = cluster.known_nodes(job.pinned_to)
        names = (node.name for node in chosen if cluster.may_have(job, node))
        return job.slice_count <= slices_among(cluster, names, job.slice_size)
    barred = cluster.barred(job)
    return job.slice_count <= cluster.in_service.slices_that_fit(job.slice_size, barred)


def why_blocked(cluster: ClusterView, job: Job) -> Reason | None:
    """Why it may not start, even where it would fit."""
    if job.generation and (unheard := unreachable.cut_off(cluster, job)):
        return Reason(JobReason.UNREACHABLE, unreachable.explain(unheard))
    if unready := pods.why_not_start(cluster, job):
        return Reason(JobReason.AWAITING_PODS, unready)
    over = quotas.why_over_quota(cluster, job)
    return Reason(JobReason.QUOTA, over) if over else None


def reason_of(
    cluster: ClusterView, job: Job, waits: Waits | None = None
) -> tuple[list[JobReason], str]:
    """Why it waits, why it ended, or what last happened to it: the codes, and the same in words."""
    reasons, trouble = [Reason(job.reason_code, job.reason)], cluster.troubles.get(job.id)
    separator = "; "
    if job.is_in_queue:
        if (wait := why_blocked(cluster, job)) is None:
            waits, needs = {} if waits is None else waits, (needs_of(job), bool(job.replica))
            waits[needs] = waits.get(needs) or _why_no_nodes(cluster, job)
            wait, separator = waits[needs], ". "
        reasons = [*reasons, wait] if job.generation else [wait]
    elif job.phase is JobPhase.DEPENDENT:
        reasons = [Reason(JobReason.DEPENDENCY, dependencies.explain(cluster, job))]
    elif trouble and trouble.withheld:
        reasons = [Reason(JobReason.RECOVERY_WITHHELD, trouble.withheld)]
    elif trouble and trouble.backing_off:
        reasons = [Reason(JobReason.RETRY_DELAYED, trouble.backing_off)]
    if refused := pods.eviction_refusal(cluster, job):
        reasons, separator = [Reason(JobReason.EVICTION_REFUSED, refused), *reasons], "; "
    texts = [text for _, text in reasons]
    if absent := pods.count_absent(cluster, job):
        texts.append(f"no pod is running for {absent:,} of its {counted(job.spec.nodes, 'rank')}")
    return [code for code, _ in reasons], separator.join(texts)


def _why_no_nodes(cluster: ClusterView, job: Job) -> Reason:
    """In whole sentences."""
    if planned := not _never_fits(cluster, job) and _outlasts_drain(cluster, job):
        return Reason(JobReason.MAINTENANCE, planned)
    too_large = _never_fits(cluster, job) or _none_is_open(cluster, job)
    if job.is_promised:
        code, why = JobReason.MAKING_ROOM, _in_a_plan(cluster, job)
    elif too_large:
        code, why = JobReason.TOO_LARGE, too_large
    else:
        code, why = _no_room(cluster, job)
    if not (too_large or could_fit(cluster, job)):
        code = JobReason.NODES_OUT_OF_SERVICE
        why += " It cannot fit until nodes return to service"
        why += ", other pods leave, or more nodes suit its pods." if job.group else "."
    elif not (too_large or job.is_promised or job.replica):
        why += _behind_services(cluster, job)
    rivals = (other for other in cluster.planned.values() if other.scheduler == job.scheduler)
    if job.destination and not job.is_promised:
        reserved, idle = len(members_of(job.destination)), len(idle_reserved_nodes(cluster, job))
        why += f" It has {counted(reserved, 'node')} reserved, {idle} of them idle."
    elif holder := next((j for j in rivals if j is not job), None):
        idle = len(idle_reserved_nodes(cluster, holder))
        why += f" The job {holder.name} has reserved {counted(idle, 'idle node')}." if idle else ""
    if defrag_search := cluster.defrag_search_for(job):
        verdict = defrag_search.verdict or "the controller is looking for jobs to move"
        why += f" {verdict[0].upper()}{verdict[1:]}."
    return Reason(code, why)


def _behind_services(cluster: ClusterView, job: Job) -> str:
    all_replicas = (each for known in cluster.services for each in cluster.replicas_of(known))
    fixed = filter(replicas.stays_for_good, all_replicas)
    taken = {name for each in fixed for name in each.seats()}
    if not taken or job.slice_count <= cluster.in_service.slices_that_fit(
        job.slice_size, taken.union(cluster.barred(job))
    ):
        return ""
    return (
        " Services' replicas are in the way, and do not end, so no nodes are reserved for it. "
        "`nvlctl node drain` moves a replica."
    )


def _outlasts_drain(cluster: ClusterView, job: Job) -> str:
    """If that is what keeps it waiting."""
    times = cluster.barring_drains(job)
    closing = cluster.closing_within(job) if times else ()
    idle = [
        n for n in closing if n in cluster.capacity and (not job.choice or job.choice.allows(n))
    ]
    would_fit = idle and slices_that_fit(cluster, job) < job.slice_count <= slices_that_fit(
        cluster, job, idle
    )
    if not (would_fit or (times and not could_fit(cluster, job))):
        return ""
    soon = in_words(max(1, round((min(times) - cluster.now.unix) / 60)) * 60)
    limit = job.spec.time_limit_seconds
    why = f"its time limit is {in_words(limit)}" if limit else "it has no time limit"
    advice = "" if job.replica else " With a --time that ends before then, it could use them."
    return f"It needs nodes that are to be drained in about {soon}, and {why}.{advice}"


def _in_a_plan(cluster: ClusterView, job: Job) -> str:
    others = [j.name for j in cluster.planned.values() if j.leaves_for == job.id]
    by = f" by {', '.join(others[:4])}" if others else ""
    return f"Room is being made for it{by}."


def _never_fits(cluster: ClusterView, job: Job) -> str:
    total, size = len(cluster.nodes), job.slice_size
    if job.spec.nodes > total:
        needs = f"it needs {counted(job.spec.nodes, 'node')}, and the cluster has {total}"
        return f"It is larger than the whole cluster: {needs}."
    largest = max(map(len, cluster.rack_nodes.values()), default=0)
    if size > largest:
        return f"It needs {counted(size, 'node')} in one rack, and the largest rack has {largest}."
    possible = slices_the_fleet_could_hold(cluster, size)
    if job.slice_count > possible:
        return (
            f"It is larger than the whole cluster: it needs {job.slice_count} slices of "
            f"{counted(size, 'node')}, and the racks can hold {possible}."
        )
    return ""


def _none_is_open(cluster: ClusterView, job: Job) -> str:
    scheduler, group = cluster.policy.outside, cluster.groups.get(job.id)
    if not scheduler or len(cluster.barred(job)) < len(cluster.nodes):
        return ""
    if group is None:
        return f"Every rack belongs to {scheduler.title}; `nvlctl_racks` would keep some for it."
    if group.refused_until:
        return f"{scheduler.title} has refused its pods on each node that might suit them."
    return "No node suits its pods: see their node selector, affinity, tolerations and GPUs."


def _no_room(cluster: ClusterView, job: Job) -> Reason:
    size, missing = job.slice_size, job.slice_count - len(job.slices)
    fitting = slices_that_fit(cluster, job)
    if fitting >= missing or fits_soon(cluster, job, nodes_due(cluster)):
        text = "It is waiting a moment for nodes to reconnect, or to stop an earlier job."
        return Reason(JobReason.NODES_DUE, text)
    reserved = by_rack(cluster, idle_reserved_nodes(cluster, job))
    free, needed = free_slices(cluster, job, 1) + sum(map(len, reserved.values())), missing * size
    code = JobReason.CLUSTER_FULL if free < needed else JobReason.FRAGMENTED
    full = (
        "Too few of the nodes that it chose are free" if job.choice else "The cluster is too full"
    )
    cause = full if free < needed else "The free nodes are too scattered"
    if missing == 1:
        need = f"It needs {counted(size, 'node')} in one rack"
    else:
        need = (
            f"It needs {missing} slices of {counted(size, 'node')}, and there is room for {fitting}"
        )
    left = {
        rack_id: count % size
        for rack_id, names in cluster.rack_nodes.items()
        if len(names) >= size
        and not (job.pinned_to and job.pinned_to.isdisjoint(names))
        and (count := len(free_nodes(cluster, job, rack_id)) + len(reserved.get(rack_id, ())))
        < len(names)
    }
    if left:
        best = min(left, key=lambda rack_id: (-left[rack_id], natural(cluster.rack_name(rack_id))))
        rack, taken = cluster.rack_name(best), _taken(cluster, job, best)
        if missing == 1:
            need += f", and {rack} has {left[best]} free ({taken})"
        elif fitting:
            need += f". The next best rack is {rack}, with {left[best]} left over ({taken})"
        else:
            need += f". The best rack is {rack}, with {left[best]} free ({taken})"
    return Reason(code, f"{need}. {cause}: {free} free in all, {needed} needed.")


def _taken(cluster: ClusterView, job: Job, rack_id: str) -> str:
    """What keeps each of a rack's other nodes from being free."""
    causes: Counter[str] = Counter()
    for name in cluster.rack_nodes[rack_id]:
        node, seat = cluster.nodes[name], cluster.seat(name)
        is_open = cluster.may_have(job, node)
        if is_open and (name in cluster.capacity or idle_drained_nodes(cluster, job, [name])):
            continue
        if job.choice and not job.choice.allows(name):
            causes["not chosen"] += 1
        elif seat:
            causes["spare" if seat.rank is None else "in use"] += 1
        elif cluster.unseated_job(name) or (job.group and cluster.outside.on(name)):
            causes["in use"] += 1
        elif is_open and (reserved_for := cluster.reserved.get(name)):
            if reserved_for is not job:
                causes[f"reserved for {reserved_for.name}"] += 1
        else:
            causes[_why_out(cluster, job, node)] += 1
    return ", ".join(f"{count} {cause}" for cause, count in sorted(causes.items()))


def _why_out(cluster: ClusterView, job: Job, node: Node) -> str:
    if node.is_outside != bool(job.group):
        scheduler = cluster.scheduler_of(node)
        return f"{scheduler.title if scheduler else NVLCTL}'s"
    if node.is_fenced:
        return "cut off by an NVLink fabric fault"
    if node.health in (Health.FAILED, Health.UNKNOWN):
        return node.health
    if node.holds or node.draining_for:
        return "drained"
    if node.planned_holds and not job.group and cluster.is_barred(job, node):
        return "to be drained before it would end"
    return "unsuited to its pods" if cluster.is_barred(job, node) else "not ready"
