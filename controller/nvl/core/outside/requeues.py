"""Which of an outside scheduler's jobs must be requeued, and which nodes to keep for them.

A job's `requeue` is stored before its bridge does anything, and lasts until the job runs again. So
a new controller carries on from any stage.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import replace

from nvl.core.alerts import brakes
from nvl.core.nodes import outside_scheduler
from nvl.core.outside import harms
from nvl.core.state.cluster import Cluster
from nvl.core.state.job import Job
from nvl.core.state.outside_job import HarmKind, OutsideJob, OutsideState, Requeue
from nvl.core.state.reasons import JobReason
from nvl.core.state.view import ClusterView


def review(cluster: Cluster, job: OutsideJob) -> None:
    requeue, now = job.requeue, cluster.now.unix
    if requeue and requeue.queued_at is not None:
        remaining = requeue.queued_at + cluster.policy.keep_slices_seconds - now
        is_waiting = job.facts.state is OutsideState.PENDING and not job.facts.is_held
        if not is_waiting or cluster.work.outside_jobs.has_elapsed(job.id, remaining):
            _set(cluster, job, None)
        return
    for node in cluster.known_nodes(job.facts.nodes) if job.has_nodes else ():
        for hold in node.holds.values():
            cluster.work.outside_jobs.has_elapsed(job.id, (hold.deadline or 0) - now)
    cluster.work.outside_jobs.has_elapsed(job.id, _joining_seconds(cluster, job))
    cause = "" if brakes.why_stopped(cluster) else why_due(cluster, job)
    if bool(cause) != bool(requeue):
        _set(cluster, job, Requeue(job.facts.attempt, job.facts.nodes, cause) if cause else None)


def take_requeue(cluster: Cluster, job: OutsideJob) -> None:
    """Call before its facts show that it has been requeued. If the scheduler did that by itself,
    for a node that was lost, the racks are kept just the same.
    """
    requeue = job.requeue
    lost = [h for h in job.present_harms if h.kind in (HarmKind.FATAL, HarmKind.UNSEEN)]
    lost = [harm for harm in lost if not harm.is_in_run]
    if lost and not requeue and is_allowed(cluster, job) and not brakes.why_stopped(cluster):
        requeue = Requeue(job.facts.attempt, job.facts.nodes, lost[0].summary)
    job.requeue = requeue and replace(requeue, queued_at=cluster.now.unix)


def is_allowed(cluster: ClusterView, job: OutsideJob) -> bool:
    scheduler = cluster.policy.outside
    return bool(scheduler and scheduler.evicts and job.facts.may_requeue)


def why_due(cluster: ClusterView, job: OutsideJob) -> str:
    """Why it should be requeued now, brakes aside. Empty if it should not be."""
    is_cut_short = job.has_failed and job.is_fresh(cluster.now.unix)
    if not (is_allowed(cluster, job) and (job.has_nodes or is_cut_short)):
        return ""
    run = cluster.run_of(job)
    if run and not run.is_finished:
        return ""
    if run and run.reason_code is JobReason.NO_REPLACEMENT:
        return run.reason if _has_lost_hardware(cluster, job, run) else ""
    if _joining_seconds(cluster, job) > 0:
        return ""
    fatal = [h for h in job.present_harms if h.kind is HarmKind.FATAL and not h.is_in_run]
    nodes = [node for node in cluster.known_nodes(job.facts.nodes) if node.is_outside]
    # A person who clears a node vouches for what runs there.
    if fatal and any(outside_scheduler.why_unfit(cluster, node) for node in nodes):
        return fatal[0].summary
    return next(
        (
            f"{node.name} must be emptied: {hold.reason}, by {owner}"
            for node in (nodes if job.has_nodes else ())
            for owner, hold in node.owned_holds
            if hold.deadline is not None and hold.deadline <= cluster.now.unix
            if harms.concerns(cluster, job, node, hold.deadline)
        ),
        "",
    )


def _has_lost_hardware(cluster: ClusterView, job: OutsideJob, run: Job) -> bool:
    """A job that kills its own hosts would otherwise be requeued for ever."""
    members = cluster.known_nodes(run.ranks)
    return any(node.silent or node.name not in job.facts.nodes for node in members) or any(
        outside_scheduler.is_kept_out(cluster, node)
        for node in cluster.known_nodes(job.facts.nodes)
    )


def _joining_seconds(cluster: ClusterView, job: OutsideJob) -> float:
    """If the store has been lost, a node that has yet to call may tell of an `nvlctl run`."""
    remaining = cluster.policy.reconnect_seconds - cluster.now.serving
    return remaining if remaining > 0 and not cluster.nodes.keys() >= {*job.facts.nodes} else 0


def nodes_to_keep(cluster: ClusterView, requeue: Requeue, usable: Container[str]) -> list[str]:
    """In each of its racks that has enough: its own fit nodes, and as many idle ones again.

    `usable` has the nodes that its scheduler could give it as soon as it has been requeued.
    """
    had = cluster.known_nodes(requeue.nodes)
    kept = []
    for rack_id, needed in Counter(node.rack_id for node in had if node.rack_id).items():
        fit = [
            node.name
            for node in cluster.nodes_of(rack_id)
            if node.is_outside and node.is_fit and node.name in usable
        ]
        own = [name for name in fit if name in requeue.nodes]
        idle = [name for name in fit if name not in own]
        if len(fit) >= needed:
            kept += own + idle[:needed]
    return kept


def _set(cluster: Cluster, job: OutsideJob, requeue: Requeue | None) -> None:
    either, job.requeue = requeue or job.requeue, requeue
    cluster.save(job)
    for harm in job.harms:
        is_cause = either and harm.attempt == either.attempt and not harm.is_in_run
        if is_cause and harm.kind is HarmKind.FATAL:
            harms.tell_alerts(cluster, job, harm.subject)
