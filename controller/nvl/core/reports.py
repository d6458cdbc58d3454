"""Taking in what agents say."""

from dataclasses import replace

from nvl.core import health, racks
from nvl.core.cluster import Cluster
from nvl.core.inputs import Logged, Refused, Report
from nvl.core.node import Contact, Exit, Node, Noted, Verdict
from nvl.core.policy import KEPT_BOOTS, KEPT_FINDINGS, MAX_NODES


def take_report(cluster: Cluster, report: Report) -> None:
    node = cluster.nodes.get(report.node) or _join(cluster, report)
    heard(cluster, node.name)
    contact = cluster.contacts[node.name]
    before = _standing(cluster, node), contact.answered_inquiry
    contact.connected = True
    contact.live_jobs = report.live_jobs
    contact.answered_inquiry = report.answered_inquiry

    rebooted = report.boot_id != node.boot_id
    if rebooted:
        node.logged = []
        cluster.log("node_rebooted", f"{node.name} rebooted", nodes=[node.name])
    _take_facts(cluster, node, report)
    racks.locate(cluster, node)
    # A run that has yet to begin loses nothing by a reboot, provided that it can begin now.
    unharmed = contact.missed_launch and not report.not_ready
    contact.missed_launch = False
    _take_exit(cluster, node, report, rebooted=rebooted and not unharmed)
    for logged in report.logged:
        _take_logged(cluster, node, logged)
    if report.logged:
        cluster.reassign([node.name])
    if fatal := next((f for f in node.conditions if f.verdict is Verdict.FATAL), None):
        health.fail(cluster, node, fatal, node.boot_id)

    # Most reports only say that a run has started. They must not cost a look at the whole job.
    if before != (_standing(cluster, node), contact.answered_inquiry):
        cluster.node_changed(node)
    else:
        cluster.reindex(node)
        cluster.nodes_to_review.add(node.name)


def heard(cluster: Cluster, name: str) -> None:
    node = cluster.nodes.get(name)
    if node is None:
        return
    cluster.contacts[name].heard_at = cluster.now.serving
    cluster.unheard.discard(name)
    if node.silent:
        node.silent = False
        cluster.save(node)
        cluster.log("node_heard", f"{name} is in contact again", nodes=[name])
        cluster.node_changed(node)


def disconnected(cluster: Cluster, name: str) -> None:
    if name in cluster.nodes:
        cluster.contacts[name].connected = False
        cluster.reindex(cluster.nodes[name])


def _standing(cluster: Cluster, node: Node) -> object:
    """All that the node's job goes by."""
    return node.health, node.rack_id, node.exit, cluster.is_schedulable(node)


def _join(cluster: Cluster, report: Report) -> Node:
    if len(cluster.nodes) >= MAX_NODES:
        raise Refused(f"the cluster already has its limit of {MAX_NODES:,} nodes")
    node = cluster.nodes[report.node] = Node(report.node, boot_id=report.boot_id)
    cluster.contacts[node.name] = Contact(cluster.now.serving)
    cluster.save(node)
    cluster.log("node_joined", f"{node.name} joined", nodes=[node.name])
    return node


def _take_facts(cluster: Cluster, node: Node, report: Report) -> None:
    hardware = report.hardware
    if not hardware.gpus and report.not_ready:
        # The driver cannot be read just now: what it last said is still the best description.
        hardware = replace(node.hardware, nics=hardware.nics)
    known = {(finding.code, finding.pci) for finding in node.conditions}
    for finding in report.conditions:
        if finding.verdict is Verdict.DEGRADED and (finding.code, finding.pci) not in known:
            health.log_finding(cluster, node, finding)
    facts = {
        "boot_id": report.boot_id,
        "hardware": hardware,
        "address": report.address,
        "agent_version": report.agent_version,
        "not_ready": report.not_ready,
        "conditions": report.conditions,
    }
    for name, value in facts.items():
        if getattr(node, name) != value:
            setattr(node, name, value)
            cluster.save(node)


def _take_exit(cluster: Cluster, node: Node, report: Report, *, rebooted: bool) -> None:
    running = cluster.running_rank(node.name)
    if running is None:
        return
    job, rank = running
    run = (job.id, job.launches[rank])
    end = cluster.exit_of(job, rank)
    end = end or next((e for e in report.exits if (e.job_id, e.launch) == run), None)
    if rebooted and (end is None or end.status != 0):
        # Whatever status a shutdown left behind is not the application's.
        end = Exit(*run, status=None, at=cluster.now.unix, last_lines="rebooted")
    if end and end != node.exit:
        node.exit = end
        cluster.save(node)


def _take_logged(cluster: Cluster, node: Node, logged: Logged) -> None:
    if logged.sequence <= node.log_cursors.get(logged.boot_id, -1):
        return
    node.log_cursors[logged.boot_id] = logged.sequence
    while len(node.log_cursors) > KEPT_BOOTS:
        del node.log_cursors[next(iter(node.log_cursors))]
    cluster.save(node)

    finding = logged.finding
    if finding.verdict is Verdict.IGNORE:
        return
    if logged.boot_id == node.boot_id:
        same = (finding.code, finding.pci, finding.verdict)
        kept = [
            n for n in node.logged if (n.finding.code, n.finding.pci, n.finding.verdict) != same
        ]
        if len(kept) >= KEPT_FINDINGS:
            kept.remove(min(kept, key=lambda n: list(Verdict).index(n.finding.verdict)))
        node.logged = [*kept, Noted(finding, cluster.now.unix)]
    if finding.verdict is Verdict.FATAL:
        health.fail(cluster, node, finding, logged.boot_id)
    else:
        health.log_finding(cluster, node, finding)
