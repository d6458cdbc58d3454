"""Handling agents' reports, heartbeats and disconnections."""

from dataclasses import replace

from nvl.core.handlers import node_commands
from nvl.core.nodes import (
    chosen_last,
    deferred_faults,
    failure_history,
    health,
    host_findings,
    imex,
    nvlink_blame,
    owed_checks,
    power,
    racks,
    return_to_service,
)
from nvl.core.recovery import stale_store
from nvl.core.scheduling import allocations
from nvl.core.state.checks import Occasion
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.findings import Finding, Noted, Scope, Verdict
from nvl.core.state.inputs import Logged, Refused, Report
from nvl.core.state.node import Exit, Failure, Node
from nvl.core.state.policy import MAX_FINDINGS, MAX_LOG_CURSORS
from nvl.core.state.reasons import NodeReason
from nvl.core.state.view import ClusterView
from nvl.options.spec import MAX_NODES

#: The code of the finding by which an agent says that a GPU has been reset.
_GPU_RESET = "gpu_reset"


def take_report(cluster: Cluster, report: Report) -> None:
    node = cluster.nodes.get(report.node) or _join(cluster, report)
    last_heard = cluster.contacts[node.name].heard_at
    heard(cluster, node.name)
    with cluster.changing_contact(node) as contact:
        if not contact.connected:
            contact.connected_at = cluster.now.serving
            contact.first_connected_at = min(contact.first_connected_at, contact.connected_at)
        allocations.take_hosts(cluster, contact, report.hosts)
        contact.connected, contact.has_failed_hook = True, report.has_failed_hook
        contact.live_jobs = report.live_jobs
        contact.answered_inquiry = report.answered_inquiry
        contact.is_over_limit = report.is_over_limit
        contact.tasks, contact.gpus_in_use = report.tasks, report.gpus_in_use
        contact.run_history, contact.port_taken = report.run_history, report.port_taken
        contact.imex_running, contact.can_check = report.imex_running, report.can_check
        contact.is_checking, contact.check_exit = report.is_checking, report.check_exit
        contact.uncontained, contact.serving = report.uncontained, report.serving
        contact.actions = report.actions
        _take_news(cluster, node, report, last_heard)


def _take_news(cluster: Cluster, node: Node, report: Report, last_heard: float) -> None:
    contact = cluster.contacts[node.name]
    stale_store.take_runs(cluster, report)
    not_ready = NodeReason.NOT_READY
    if report.cleared is not None and report.cleared < node.cleared:
        not_ready = NodeReason.REREADING
        report = replace(report, conditions=(), not_ready=node_commands.REREADING)
    elif (report.cleared or 0) > node.cleared:
        # The store has gone back to a time before a person cleared the node.
        node_commands.forget_faults(cluster, node)

    rebooted = report.boot_id != node.boot_id
    if rebooted:
        chosen_last.note_reboot(cluster, node, last_heard)
        _take_reboot(cluster, node, report.boot_id)
    _take_facts(cluster, node, report)
    host_findings.take_faults(cluster, node, report.host_faults)
    imex.set_readiness(cluster, node, not_ready, report.not_ready)
    racks.locate(cluster, node)
    _take_serial(cluster, node)
    # A run that has yet to begin loses nothing by a reboot, provided that it can begin now.
    unharmed = contact.missed_launch and not report.not_ready
    contact.missed_launch = False
    _take_exit(cluster, node, report, rebooted=rebooted and not unharmed)
    for logged in report.logged:
        _take_logged(cluster, node, logged)
    if report.logged:
        # Even repeats are acknowledged.
        cluster.reassign([node.name])
    if report.task_end:
        nvlink_blame.judge_node(cluster, node)
        return_to_service.end_task(cluster, node, report.task_end)
    nvlink_blame.judge_node(cluster, node)


def heard(cluster: Cluster, name: str) -> None:
    node = cluster.nodes.get(name)
    if node is None:
        return
    cluster.contacts[name].heard_at = cluster.now.serving
    cluster.transient.unheard.discard(name)
    power.forget(cluster, name)
    if node.silent:
        node.silent = node.is_counted_lost = False
        node.silent_with, node.marked_down, node.is_off = [], "", False
        cluster.contacts[name].returned_at = cluster.now.serving
        cluster.save(node)
        cluster.log(EventKind.NODE_HEARD, f"{name} is in contact again", nodes=[name])


def disconnected(cluster: Cluster, name: str) -> None:
    if node := cluster.nodes.get(name):
        with cluster.changing_contact(node) as contact:
            contact.connected = False
        # Its neighbours can no longer be told that their rack is idle.
        cluster.reassign([name])


def _join(cluster: Cluster, report: Report) -> Node:
    if len(cluster.nodes) >= MAX_NODES:
        raise Refused(f"the cluster already has its limit of {MAX_NODES:,} nodes")
    node = Node(report.node, boot_id=report.boot_id)
    owed_checks.owe(cluster, node, Occasion.NEW)
    # One that is at work is new only to this controller.
    node.awaits_checks &= not (report.live_jobs or report.gpus_in_use)
    cluster.save(node)
    cluster.log(EventKind.NODE_JOINED, f"{node.name} joined", nodes=[node.name])
    return node


def _take_reboot(cluster: Cluster, node: Node, boot_id: str) -> None:
    node.logged, node.suspect_since, node.failed_jobs = [], None, {}
    cluster.log(EventKind.NODE_REBOOTED, f"{node.name} rebooted", nodes=[node.name])
    return_to_service.take_reboot(cluster, node)
    host_findings.take_reboot(cluster, node, boot_id)


def _take_facts(cluster: Cluster, node: Node, report: Report) -> None:
    hardware = report.hardware
    if not hardware.gpus and report.not_ready:
        # The driver cannot be read just now: what it last said is still the best description.
        hardware = replace(node.hardware, nics=hardware.nics, kernel=hardware.kernel)
    conditions = tuple(_as_it_counts(cluster, node, finding) for finding in report.conditions)
    known = {finding.key for finding in node.conditions}
    for finding in conditions:
        if finding.verdict is not Verdict.FATAL and finding.key not in known:
            health.log_finding(cluster, node, finding)
    if node.rack_id and report.address != node.address:
        imex.drop_address(cluster, cluster.rack_name(node.rack_id), node.address)
    facts = {
        "boot_id": report.boot_id,
        "hardware": hardware,
        "address": report.address,
        "conditions": conditions,
        "cleared": max(node.cleared, report.cleared or 0),
    }
    if any(getattr(node, name) != value for name, value in facts.items()):
        for name, value in facts.items():
            setattr(node, name, value)
        cluster.save(node)
    if (node.agent_version, node.line_counts) != (report.agent_version, report.line_counts):
        node.agent_version, node.line_counts = report.agent_version, dict(report.line_counts)
        cluster.save_bookkeeping(node)


def _as_it_counts(cluster: ClusterView, node: Node, finding: Finding) -> Finding:
    return deferred_faults.defer_if_busy(cluster, node, health.overridden(cluster, finding))


def _take_serial(cluster: Cluster, node: Node) -> None:
    """Notice a replaced tray.

    A board that can no longer be read must not look like a new tray, and a faulty new tray must not
    look like the old one.
    """
    is_whole = not (node.not_ready or any(f.verdict is Verdict.FATAL for f in node.conditions))
    is_told = (
        is_whole or not node.serial or failure_history.shares_no_part(node.hardware, node.serial)
    )
    serial = failure_history.serial_of(node.hardware) if is_told else ""
    if serial in ("", node.serial):
        return
    earlier, node.serial = node.serial, serial
    cluster.save(node)
    if earlier:
        node.checks, node.suspicion = {}, None
        owed_checks.owe(cluster, node, Occasion.NEW)
        message = f"{node.name} has a different tray now"
        health.note(cluster, node, EventKind.TRAY_REPLACED, message, f"{earlier} -> {serial}")
    if (cause := failure_history.barred_for(cluster, node)) and not node.failure:
        node.failure = Failure(Noted(cause, cluster.now.unix), boot_id="")
        message = f"{node.name} has a tray that failed too often under another name"
        health.note(cluster, node, EventKind.NODE_FAILED, message, cause.evidence)


def _take_exit(cluster: Cluster, node: Node, report: Report, *, rebooted: bool) -> None:
    running = cluster.running_rank(node.name)
    if running is None:
        return
    job, rank = running
    run = (job.id, job.launches[rank])
    end = cluster.exit_of(job, rank)
    end = end or next((e for e in report.exits if e.is_of(*run, job.spec.user)), None)
    if rebooted and (end is None or end.status != 0):
        # Whatever status a shutdown left behind is not the application's.
        end = Exit(*run, None, cluster.now.unix, "rebooted", user=job.spec.user)
    warning = job.withdrawn
    if end and end.status == 0 and warning and rank in warning.ranks and end.at < warning.until:
        end = replace(end, status=None, last_lines="left after a warning that was withdrawn")
    if end and end != node.exit:
        node.exit = end
        cluster.save(node)


def _take_logged(cluster: Cluster, node: Node, logged: Logged) -> None:
    if logged.sequence <= node.log_cursors.get(logged.stream, -1):
        return
    node.log_cursors[logged.stream] = logged.sequence
    while len(node.log_cursors) > MAX_LOG_CURSORS:
        del node.log_cursors[next(iter(node.log_cursors))]

    given, finding = logged.finding, health.overridden(cluster, logged.finding)
    if logged.boot_id != node.boot_id:
        # The reboot has mended it. A link may have fallen only because the rack was going down.
        if finding.verdict is Verdict.FATAL and finding.scope is Scope.LOCAL:
            health.fail(cluster, node, finding, logged.boot_id)
        else:
            health.log_finding(cluster, node, finding)
    elif given.code == _GPU_RESET:
        return_to_service.take_reset(cluster, node, given.pci)
    elif (given.scope, given.verdict) == (Scope.RECOVERY, Verdict.IGNORE):
        # The GPU has withdrawn a request. One that failed the node still takes a reset to undo.
        withdrawn = (given.code, given.pci, Verdict.DEGRADED, ())
        node.logged = [noted for noted in node.logged if noted.finding.key != withdrawn]
    else:
        _retain_finding(cluster, node, deferred_faults.defer_if_busy(cluster, node, finding))
    if finding.verdict is Verdict.APP_FAULT:
        cluster.save_bookkeeping(node)
    else:
        cluster.save(node)


def _retain_finding(cluster: Cluster, node: Node, finding: Finding) -> None:
    others = [noted for noted in node.logged if noted.finding.key != finding.key]
    is_repeat = len(others) < len(node.logged)
    # A fatal one is logged as its node's failure or its rack's, unless the node has one already.
    if not is_repeat and (finding.verdict is not Verdict.FATAL or _has_own_failure(node)):
        health.log_finding(cluster, node, finding)
    if is_repeat and finding.verdict is Verdict.FATAL:
        return
    node.logged = [*others, Noted(finding, cluster.now.unix)]
    if len(node.logged) > MAX_FINDINGS:
        node.logged.remove(min(reversed(node.logged), key=_severity))


def _severity(noted: Noted) -> tuple[int, bool]:
    return list(Verdict).index(noted.finding.verdict), noted.finding.drains


def _has_own_failure(node: Node) -> bool:
    return node.failure is not None and node.awaits_reset and not node.failure.is_shared
