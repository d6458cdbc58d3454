"""Noting what happens on the nodes of an outside scheduler's job, as evidence for its verdict.

The scheduler is only asked now and then. So a job may be learnt of after the fault that hurt it,
and a job that seemed to be hurt may turn out to have ended before.
"""

from collections.abc import Iterator
from dataclasses import replace

from nvl.core.alerts import alerts
from nvl.core.nodes.nvlink_blame import LONGEST_WAIT, describe
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.findings import Scope, Verdict
from nvl.core.state.node import Node
from nvl.core.state.outside_job import GRACE_SECONDS, ROUNDING_SECONDS, Harm, HarmKind, OutsideJob
from nvl.core.state.view import ClusterView


def review(cluster: Cluster, job: OutsideJob) -> None:
    if not (job.has_nodes or job.is_fresh(cluster.now.unix)):
        return
    for node in cluster.known_nodes(job.facts.nodes):
        for harm in _seen_on(cluster, job, node):
            # A member with an NVLink fault may be swapped before it is blamed.
            has_left = (left := cluster.work.displaced.get(node.name)) and left.id == job.run_id
            is_concerned = has_left or concerns(cluster, job, node, harm.at)
            if is_concerned and not _is_too_late(cluster, job, harm):
                _add(cluster, job, node, harm)
    if job.has_failed and job.had_nodes_until is not None:
        note_unseen(cluster, job)
        # Nothing wakes it when a node misses a heartbeat, or sends one again.
        unheard_at = job.had_nodes_until + ROUNDING_SECONDS + cluster.policy.silence_seconds / 2
        is_unseen = any(harm.kind is HarmKind.UNSEEN for harm in job.present_harms)
        wait = 1 if is_unseen or job.requeue else unheard_at - cluster.now.unix
        cluster.work.outside_jobs.has_elapsed(job.id, wait)


def concerns(cluster: ClusterView, job: OutsideJob, node: Node, at: float) -> bool:
    """Under `nvlctl run`, only its members' troubles are the job's. After that run, the script may
    use its spares too, but it is not stopped on that chance.
    """
    if (run := cluster.run_of(job)) is None:
        return not job.run_id
    if run.finished_at is not None:
        return at > run.finished_at and (node.name in run.ranks or job.has_failed)
    return bool((running := cluster.running_rank(node.name)) and running[0] is run)


def take_end(cluster: Cluster, job: OutsideJob) -> None:
    until = job.facts.ended_at or cluster.now.unix
    if cluster.start.known_until - GRACE_SECONDS <= until < cluster.start.at:
        # A fault that came while no controller was listening is dated when it is first heard of.
        until = cluster.start.at + cluster.policy.reconnect_seconds
    job.had_nodes_until = until
    late = [harm for harm in job.present_harms if _is_too_late(cluster, job, harm)]
    job.harms = [harm for harm in job.harms if harm not in late]
    if not any(harm.at > until for harm in job.present_harms):
        alerts.unname(cluster, job, until + ROUNDING_SECONDS)


def note_unseen(cluster: Cluster, job: OutsideJob) -> None:
    """Only what was so at the job's end counts, but a node that is heard again has told all."""
    before, now, attempt = list(job.harms), cluster.now.unix, job.facts.attempt
    unheard = [n for n in job.facts.nodes if n not in cluster.nodes or not cluster.is_heard(n)]
    job.harms = [
        harm
        for harm in job.harms
        if harm.kind is not HarmKind.UNSEEN or harm.attempt < attempt or harm.subject in unheard
    ]
    for name in unheard:
        contact = cluster.contacts.get(name)
        heard_at = now - (cluster.now.serving - contact.heard_at) if contact else 0
        if heard_at <= (job.had_nodes_until or now) + ROUNDING_SECONDS:
            job.add_harm(Harm(HarmKind.UNSEEN, name, "", f"{name} was not reporting", now, attempt))
    if job.harms != before:
        cluster.save(job)


def _is_too_late(cluster: ClusterView, job: OutsideJob, harm: Harm) -> bool:
    until, contact = job.had_nodes_until, cluster.contacts.get(harm.subject)
    if until is None:
        return False
    if contact and (ended_at := job.facts.ended_at):
        # A node's first report to this controller has all that came while none was listening.
        told_at = cluster.now.unix - cluster.now.serving + contact.first_connected_at
        until = max(ended_at, min(until, told_at))
    return job.is_after(harm, until)


def _seen_on(cluster: ClusterView, job: OutsideJob, node: Node) -> Iterator[Harm]:
    policy, now, attempt = cluster.policy, cluster.now.unix, job.facts.attempt
    lag = policy.crash_settle_seconds
    blame_lag = lag + policy.fabric_persist_seconds + LONGEST_WAIT * policy.fabric_settle_seconds
    if node.rack_id and (fault := cluster.racks[node.rack_id].fault):
        rack = cluster.rack_name(node.rack_id)
        summary = f"{rack} went out of service: {describe(fault.links)}"
        yield Harm(HarmKind.FATAL, rack, "fabric", summary, fault.since, attempt, blame_lag)
    elif node.failure and not node.failure.cause.finding.drains:
        cause, at = node.failure.cause.finding, node.failure.cause.at
        lag = blame_lag if cause.scope is Scope.FABRIC else lag
        summary = f"{node.name} failed: {cause}"
        yield Harm(HarmKind.FATAL, node.name, "failed", summary, at, attempt, lag)
    elif node.marked_down:
        summary = f"{node.name} was marked down {node.marked_down}"
        yield Harm(HarmKind.FATAL, node.name, "failed", summary, node.marked_down_at, attempt)
    kinds = {Verdict.APP_FAULT: HarmKind.APPLICATION, Verdict.DEGRADED: HarmKind.LESSER}
    logged = [(n.finding, n.at) for n in node.logged if n.at >= job.facts.started_at]
    for finding, at in [*logged, *((finding, now) for finding in node.lasting_findings)]:
        if kind := kinds.get(finding.verdict):
            yield Harm(kind, node.name, finding.code, f"{node.name}: {finding}", at, attempt, lag)


def _add(cluster: Cluster, job: OutsideJob, node: Node, harm: Harm) -> None:
    run = cluster.run_of(job)
    is_in_run = run is not None and not run.is_finished
    if not job.add_harm(replace(harm, is_in_run=is_in_run)):
        return
    cluster.save(job)
    if harm.kind is HarmKind.FATAL and not is_in_run:
        message = f"{job.name} was hurt: {harm.summary}"
        cluster.log(EventKind.JOB_HURT, message, job=job, nodes=[node.name])
        tell_alerts(cluster, job, node.name)


def tell_alerts(cluster: Cluster, job: OutsideJob, name: str) -> None:
    """Have the alerts about this node and its rack say what has become of the job."""
    if node := cluster.nodes.get(name):
        cluster.work.harmed.setdefault(name, []).append(job)
        cluster.work.nodes.add(node.name)
