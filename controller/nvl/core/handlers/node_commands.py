"""Commands on nodes and racks: clear, report on, mark down, remove and rename."""

import re
from collections.abc import Collection

from nvl.core.alerts import alerts
from nvl.core.nodes import (
    failure_history,
    health,
    host_findings,
    nvlink_blame,
    owed_checks,
    racks,
    return_to_service,
)
from nvl.core.recovery import drains
from nvl.core.scheduling import moves, spares
from nvl.core.state.checks import Occasion
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.findings import Finding, HostFinding, Verdict
from nvl.core.state.inputs import (
    ClearNodes,
    Invalid,
    MarkDown,
    Refused,
    RemoveNodes,
    RemoveRack,
    RenameRack,
    ReportFinding,
)
from nvl.core.state.node import Chassis, Node, TaskKind
from nvl.core.state.policy import MAX_REASON_LENGTH, MAX_REPORTS
from nvl.core.state.reasons import NodeReason

REREADING = "it was cleared, and its hardware has yet to be read again"

_RACK_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,62}")
_CODE = re.compile(r"[a-z0-9][a-z0-9_.]{0,62}")
_MAX_EVIDENCE, _MAX_SUMMARY = 1024, 200


def clear_nodes(cluster: Cluster, command: ClearNodes) -> None:
    """Whatever is still wrong shows in the agent's next reading, and counts afresh."""
    if len(command.reason) > MAX_REASON_LENGTH:
        raise Invalid(f"a reason has at most {MAX_REASON_LENGTH} characters")
    nodes = {name: cluster.node(name) for name in command.nodes}.values()
    for node in nodes:
        if node.task and node.task.kind is TaskKind.MAINTENANCE:
            raise Refused(f"{node.name} is in its action {node.task.action}. Nothing was cleared")
    for node in nodes:
        cause = node.failure.cause.finding if node.failure else None
        if (running := cluster.running_rank(node.name)) and (cause or node.first(Verdict.FATAL)):
            job, rank = running
            node.cleared_under = job.id, job.launches[rank]
        forget_faults(cluster, node)
        contact = cluster.contacts[node.name]
        may_have_one = TaskKind.BURN_IN in contact.tasks or not cluster.is_heard(node.name)
        node.owes_burn_in = may_have_one and not command.skips_burn_in
        if not command.skips_burn_in:
            owed_checks.owe(cluster, node, Occasion.REPAIR)
        node.conditions, node.not_ready = (), REREADING
        node.not_ready_code = NodeReason.REREADING
        node.cleared += 1
        cluster.save(node)
        message = f"{node.name} cleared" + (f" of its failure ({cause})" if cause else "")
        message += ", with no burn-in" * command.skips_burn_in
        message += f": {command.reason}" if command.reason.strip() else ""
        cluster.log(EventKind.NODE_CLEARED, message, actor=command.actor, nodes=[node.name])


def forget_faults(cluster: Cluster, node: Node) -> None:
    failure_history.forget(cluster, node)
    return_to_service.drop_task(cluster, node)
    node.failure = node.suspect_since = node.suspicion = None
    node.owed_checks, node.awaits_checks = [], False
    node.logged, node.port_findings, node.failed_jobs = [], {}, {}
    for key in _reports_on(node):
        del node.host_findings[key]
    cluster.save(node)


def _reports_on(node: Node) -> list[str]:
    return [key for key in node.host_findings if key.startswith(host_findings.REPORT_PREFIX)]


def report_finding(cluster: Cluster, command: ReportFinding) -> None:
    """A tool may say the same thing every minute, and only a change counts."""
    code = command.plain_code
    if not _CODE.fullmatch(code):
        raise Invalid(
            f"{command.code[:80]!r} cannot be a code; use up to 63 letters, digits, '_', '.' and "
            "'-', such as psu_fault"
        )
    key = host_findings.REPORT_PREFIX + code
    finding = _reported(cluster, command, command.verdict) if command.verdict else None
    nodes = drains.named_nodes(cluster, command.nodes, ()).values()
    for node in nodes:
        known = node.host_findings.get(key)
        if known and command.actor == node.name != known.reporter:
            raise Refused(f"{known.reporter} reported {code}, so only an operator can change that")
        if finding and len({*_reports_on(node), key}) > MAX_REPORTS:
            raise Refused(f"{node.name} has {MAX_REPORTS} reports already. Nothing was changed")
    for node in nodes:
        known = node.host_findings.get(key)
        if finding == (known.finding if known else None):
            continue
        now = cluster.now.unix
        new = HostFinding(finding, finding, now, reporter=command.actor) if finding else None
        host_findings.put(cluster, node, key, new)
        kind = EventKind.REPORT_MADE if finding else EventKind.REPORT_CLEARED
        what = f"is reported as {finding.verdict} for" if finding else "is no longer reported for"
        if not (known and finding and known.finding.verdict is finding.verdict):
            message, evidence = f"{node.name} {what} {code}", command.evidence
            cluster.log(kind, message, actor=command.actor, evidence=evidence, nodes=[node.name])
        nvlink_blame.judge_node(cluster, node)


def _reported(cluster: Cluster, command: ReportFinding, verdict: Verdict) -> Finding:
    code, evidence = command.plain_code, command.evidence.strip()
    if not 0 < len(evidence) <= _MAX_EVIDENCE:
        raise Invalid(f"say what was seen, in evidence of at most {_MAX_EVIDENCE:,} characters")
    if verdict is not Verdict.DEGRADED and (verdict is not Verdict.FATAL or command.drains):
        raise Invalid("a report is degraded or fatal, and only a degraded one can drain")
    summary = f"{code}: {evidence.splitlines()[0]}"[:_MAX_SUMMARY]
    action = (
        f"{command.actor} reported it. Once it is mended, withdraw the report: run "
        f"`nvlctl node report` on the node with `--code {code} --clear`."
    )
    finding = Finding(code, verdict, summary, "", evidence, action, drains=command.drains)
    return health.overridden(cluster, health.overridden(cluster, finding), f"site_{code}")


def mark_down(cluster: Cluster, command: MarkDown) -> None:
    if not command.reason.strip() or len(command.reason) > MAX_REASON_LENGTH:
        raise Invalid(f"say how you know, in a reason of at most {MAX_REASON_LENGTH} characters")
    nodes = drains.named_nodes(cluster, command.nodes, command.racks)
    if heard := next(filter(cluster.is_heard, nodes), None):
        raise Refused(
            f"{heard} is not down: its agent is reporting. `nvlctl node drain --evict` moves work "
            "off a node that is up. Nothing was changed"
        )
    for node in nodes.values():
        health.fall_silent(cluster, node)
        node.marked_down, node.is_counted_lost = f"by {command.actor}: {command.reason}", True
        node.marked_down_at, node.is_off = cluster.now.unix, False
        cluster.save(node)
        message = f"{node.name} is down: {command.reason}"
        cluster.log(EventKind.NODE_DOWN, message, actor=command.actor, nodes=[node.name])
    cluster.work.queue_changed = True


def remove_nodes(cluster: Cluster, command: RemoveNodes) -> None:
    _remove(cluster, {name: cluster.node(name) for name in command.nodes}.values(), command.actor)


def remove_rack(cluster: Cluster, command: RemoveRack) -> None:
    nodes = cluster.nodes_in(command.rack)
    serials = {racks.chassis_of(node) for node in nodes}
    _remove(cluster, nodes, command.actor)
    in_use = {racks.chassis_of(node) for node in cluster.nodes.values()}
    for serial in serials - in_use:
        if chassis := cluster.chassis.get(serial):
            cluster.delete(chassis)
    cluster.log(EventKind.RACK_REMOVED, f"{command.rack} removed", actor=command.actor)


def _remove(cluster: Cluster, nodes: Collection[Node], actor: str) -> None:
    """A tray's failures stay on record, in case it comes back."""
    for node in nodes:
        if seat := cluster.members.get(node.name):
            raise Refused(
                f"{node.name} is a member of {cluster.jobs[seat.job_id].name}; "
                "`nvlctl node drain --evict` moves it off. Nothing was removed"
            )
        if cluster.contacts[node.name].connected:
            raise Refused(
                f"the agent of {node.name} is connected, and would only join again; stop it first. "
                "Nothing was removed"
            )
    names = {node.name for node in nodes}
    for node in nodes:
        cluster.log(EventKind.NODE_REMOVED, f"{node.name} removed", actor=actor, nodes=[node.name])
    for alert in [a for a in cluster.alerts.values() if a.subject.get("node") in names]:
        alerts.resolve(cluster, alert.name, alert.subject)
    for node in nodes:
        spares.release(cluster, node.name)
        if (reserved_for := cluster.reserved.get(node.name)) and reserved_for.is_promised:
            moves.abandon(cluster, reserved_for, f"{node.name} was removed")
        if reserved_for := cluster.reserved.get(node.name):
            cluster.set_destination(reserved_for, {})
        return_to_service.drop_task(cluster, node)
        racks.leave(cluster, node)
        cluster.delete(node)


def rename_rack(cluster: Cluster, command: RenameRack) -> None:
    rack, name = cluster.domains(command.rack)[0], command.name
    if not _RACK_NAME.fullmatch(name):
        raise Invalid(
            f"{name[:80]!r} cannot be a rack's name; use up to 63 letters, digits, '.', '_', '@' "
            "and '-', starting with a letter, digit or '_'"
        )
    if name != rack.name and any(other.name == name for other in cluster.racks.values()):
        raise Refused(f"another rack is named {name}")
    cluster.log(EventKind.RACK_RENAMED, f"{rack.name} renamed to {name}", actor=command.actor)
    for serial in sorted({racks.chassis_of(node) for node in cluster.nodes_in(rack.name)}):
        cluster.save(Chassis(serial, name))
    racks.relabel(cluster, rack, name)
