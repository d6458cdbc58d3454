"""Taking a node out of service because it has failed or is silent."""

from dataclasses import replace

from nvl.core.alerts import brakes
from nvl.core.nodes import failure_history
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.findings import Finding, Noted, Scope, Verdict
from nvl.core.state.node import Failure, Node
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words

_KINDS = {
    Verdict.APP_FAULT: EventKind.APPLICATION_FAULT,
    Verdict.DEGRADED: EventKind.NODE_DEGRADED,
    Verdict.FATAL: EventKind.FAULT_REPORTED,
}

_RECONNECT_SECONDS_EACH = 0.02


def overridden(cluster: ClusterView, finding: Finding, key: str = "") -> Finding:
    """A verdict in the config replaces all that the finding would do, draining included."""
    verdict = cluster.policy.verdicts.get(key or finding.code)
    return replace(finding, verdict=verdict, drains=False) if verdict else finding


def fail(cluster: Cluster, node: Node, finding: Finding, boot_id: str) -> None:
    """Blame the node itself. Until it has had a reset, further faults are the same failure."""
    earlier = node.failure
    is_same = earlier and (node.awaits_reset or earlier.boot_id == boot_id != node.boot_id)
    if earlier and is_same and not earlier.is_shared:
        return
    node.failure, node.owes_burn_in = Failure(Noted(finding, cluster.now.unix), boot_id), False
    node.awaits_checks = False
    failure_history.count_failure(cluster, node, finding)
    note(cluster, node, EventKind.NODE_FAILED, f"{node.name} failed: {finding}", finding.evidence)
    if not (earlier or node.is_fenced):
        brakes.charge(cluster, [node])


def note(cluster: Cluster, node: Node, kind: EventKind, message: str, evidence: str = "") -> None:
    """Store a change to the node, log it, and have what depends on it reviewed."""
    cluster.save(node)
    job = cluster.occupant(node.name) or cluster.work.displaced.get(node.name)
    cluster.log(kind, message, evidence=evidence, job=job, nodes=[node.name])


def log_finding(cluster: Cluster, node: Node, finding: Finding) -> None:
    # When a rack's NVLink fabric has failed, every GPU reports it, which would flood the log.
    if finding.verdict in _KINDS and not (node.is_fenced and finding.scope is Scope.FABRIC):
        cluster.log(
            _KINDS[finding.verdict],
            f"{node.name}: {finding}",
            evidence=finding.evidence,
            job=cluster.occupant(node.name),
            nodes=[node.name],
        )


def notice_silent(cluster: Cluster, node: Node) -> None:
    policy, agenda = cluster.policy, cluster.work.nodes
    quiet = cluster.now.serving - cluster.contacts[node.name].heard_at
    patience = policy.silence_seconds
    if node.name in cluster.unheard:
        # A large fleet cannot all reconnect to a new controller within that.
        queueing = len(cluster.nodes) * _RECONNECT_SECONDS_EACH
        patience = max(patience, min(queueing, policy.replace_after_seconds))
    if not node.silent and agenda.has_elapsed(node.name, patience - quiet):
        fall_silent(cluster, node)
        message = f"{node.name} has been silent for {in_words(patience)}"
        note(cluster, node, EventKind.NODE_SILENT, f"{message} and gets no new work")
    if node.silent and agenda.has_elapsed(node.name, policy.replace_after_seconds - quiet):
        brakes.charge_lost(cluster, node)


def fall_silent(cluster: Cluster, node: Node) -> None:
    contact = cluster.contacts[node.name]
    node.silent, node.silent_with = True, cluster.with_own_job(node.name, contact.live_jobs)
    contact.live_jobs = frozenset(node.silent_with)
    cluster.transient.unheard.discard(node.name)


def forget_old_findings(cluster: Cluster, node: Node) -> None:
    """Logged findings have no end event, so all expire except those that need a reset."""
    expired = cluster.now.unix - cluster.policy.degraded_seconds
    current = [
        noted
        for noted in node.logged
        if noted.finding.verdict is Verdict.FATAL
        or noted.finding.drains
        or not cluster.work.nodes.has_elapsed(node.name, noted.at - expired)
    ]
    if len(current) != len(node.logged):
        node.logged = current
        cluster.save(node)
