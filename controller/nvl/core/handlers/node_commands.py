"""Commands on nodes and racks: clear, mark down, remove and rename."""

import re
from collections.abc import Collection

from nvl.core.alerts import alerts
from nvl.core.nodes import failure_history, health, owed_checks, racks, return_to_service
from nvl.core.recovery import drains
from nvl.core.scheduling import moves, spares
from nvl.core.state.checks import Occasion
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import (
    ClearNodes,
    Invalid,
    MarkDown,
    Refused,
    RemoveNodes,
    RemoveRack,
    RenameRack,
)
from nvl.core.state.node import Chassis, Node, TaskKind, Verdict
from nvl.core.state.policy import MAX_REASON_LENGTH
from nvl.core.state.reasons import NodeReason

REREADING = "it was cleared, and its hardware has yet to be read again"

_RACK_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,62}")


def clear_nodes(cluster: Cluster, command: ClearNodes) -> None:
    """Whatever is still wrong shows in the agent's next reading, and counts afresh."""
    if len(command.reason) > MAX_REASON_LENGTH:
        raise Invalid(f"a reason has at most {MAX_REASON_LENGTH} characters")
    for node in {name: cluster.node(name) for name in command.nodes}.values():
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
    cluster.save(node)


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
        node.marked_down_at = cluster.now.unix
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
