"""A node's way out of service and back: failure, silence, probation, and their alerts."""

from nvl.core import alerts
from nvl.core.cluster import Cluster
from nvl.core.job import JobState
from nvl.core.node import Failure, Finding, Node, Noted, Verdict
from nvl.core.records import AlertName, Severity, alert_key


def fail(cluster: Cluster, node: Node, finding: Finding, boot_id: str) -> None:
    if node.failure and node.failure.boot_id in (boot_id, node.boot_id):
        return
    node.failure = Failure(Noted(finding, cluster.now.unix), boot_id)
    cluster.save(node)
    cluster.log(
        "node_failed",
        f"{node.name} failed: {finding}",
        evidence=finding.evidence,
        job=cluster.owner(node.name),
        nodes=[node.name],
    )


def log_finding(cluster: Cluster, node: Node, finding: Finding) -> None:
    cluster.log(
        "node_degraded" if finding.verdict is Verdict.DEGRADED else "application_fault",
        f"{node.name}: {finding}",
        evidence=finding.evidence,
        job=cluster.owner(node.name),
        nodes=[node.name],
    )


def review_node(cluster: Cluster, node: Node) -> None:
    """Do what the passing of time calls for."""
    before = node.health
    _notice_silence(cluster, node)
    _forget_old_findings(cluster, node)
    _serve_probation(cluster, node)
    if node.health is not before:
        cluster.node_changed(node)


def _notice_silence(cluster: Cluster, node: Node) -> None:
    limit = cluster.policy.silence_seconds
    remaining = cluster.contacts[node.name].heard_at + limit - cluster.now.serving
    if not node.silent and cluster.has_elapsed(remaining, cluster.nodes_to_review, node.name):
        node.silent = True
        cluster.unheard.discard(node.name)
        cluster.save(node)
        cluster.log(
            "node_silent",
            f"{node.name} has been silent for {limit:g} s and gets no new work",
            job=cluster.owner(node.name),
            nodes=[node.name],
        )


def _forget_old_findings(cluster: Cluster, node: Node) -> None:
    """Log lines have no end of their own. All but fatal ones lapse."""
    expired = cluster.now.unix - cluster.policy.degraded_seconds
    kept = [
        noted
        for noted in node.logged
        if noted.finding.verdict is Verdict.FATAL
        or not cluster.has_elapsed(noted.at - expired, cluster.nodes_to_review, node.name)
    ]
    if len(kept) != len(node.logged):
        node.logged = kept
        cluster.save(node)


def _serve_probation(cluster: Cluster, node: Node) -> None:
    failure = node.failure
    if failure is None:
        return
    clean = node.boot_id != failure.boot_id and not (node.not_ready or node.silent)
    if clean != (failure.clean_since is not None):
        failure.clean_since = cluster.now.unix if clean else None
        cluster.save(node)
    # The agent's next report brings the node back here.
    if failure.clean_since is None or not cluster.contacts[node.name].connected:
        return
    seconds = cluster.policy.probation_seconds
    remaining = failure.clean_since + seconds - cluster.now.unix
    if cluster.has_elapsed(remaining, cluster.nodes_to_review, node.name):
        node.failure = None
        cluster.save(node)
        cluster.log(
            "node_returned",
            f"{node.name} is back in service: it rebooted and read clean for {seconds:g} s",
            nodes=[node.name],
        )


def review_alerts(cluster: Cluster, node: Node) -> None:
    """Call after recovery has had its turn, so that an alert can say what was done."""
    subject = {"node": node.name}
    if node.failure:
        cause = node.failure.cause.finding
        annotations = {
            "summary": f"{node.name} failed: {cause}",
            "evidence": cause.evidence,
            "action": cause.action,
        }
        _fire(cluster, AlertName.NODE_FAILED, node, annotations)
    else:
        alerts.resolve(cluster, AlertName.NODE_FAILED, subject)
    if not node.silent:
        alerts.resolve(cluster, AlertName.NODE_SILENT, subject)
    elif not node.failure and (not node.holds or cluster.running_rank(node.name)):
        # A failed node, or an empty drained one, is expected to go quiet while it is repaired.
        annotations = {
            "summary": f"{node.name} has stopped reporting",
            "action": "Check the node's power and network, and `systemctl status nvl-agent`.",
        }
        _fire(cluster, AlertName.NODE_SILENT, node, annotations)


def _fire(cluster: Cluster, name: AlertName, node: Node, annotations: dict[str, str]) -> None:
    subject = {"node": node.name}
    firing = cluster.alerts.get(alert_key(name, subject))
    if firing:
        annotations = firing.annotations | annotations
    if node.rack_id:
        annotations["rack"] = cluster.rack_name(node.rack_id)
    severity = Severity.WARNING
    job = cluster.displaced.get(node.name)
    if running := cluster.running_rank(node.name):
        job = running[0]
        trouble = cluster.troubles.get(job.id)
        withheld = trouble.withheld if trouble else ""
        annotations |= {"job": job.name, "impact": withheld or f"{job.name} still has a rank here"}
        severity = Severity.CRITICAL if withheld else severity
    elif job:
        annotations |= {"job": job.name, "impact": f"{job.name}: {job.reason}"}
        severity = Severity.CRITICAL if job.state is JobState.PENDING else severity
    alerts.fire(cluster, name, subject, severity, annotations)


def why_unschedulable(cluster: Cluster, node: Node) -> str:
    """Why the node is not healthy or takes no work, or nothing."""
    contact = cluster.contacts[node.name]
    reasons = [f"drained by {owner}: {hold.reason}" for owner, hold in node.holds.items()]
    if node.failure:
        on_probation = node.failure.clean_since is not None
        reasons.insert(0, f"{node.failure.cause.finding}{'; on probation' if on_probation else ''}")
    elif degraded := node.first(Verdict.DEGRADED):
        reasons.append(str(degraded))
    if node.silent:
        reasons.append("its agent is silent")
    elif not contact.connected:
        reasons.append("its agent is not connected")
    elif node.not_ready:
        reasons.append(node.not_ready)
    elif node.rack_id is None:
        reasons.append("its NVLink domain is not known yet")
    elif node.in_service and not cluster.is_schedulable(node):
        strangers = contact.live_jobs - cluster.jobs.keys()
        reasons.append(
            "it runs a job that this controller has no record of"
            if strangers
            else "an earlier job's processes are stopping"
        )
    return "; ".join(reasons)
