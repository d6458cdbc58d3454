"""The MQTT messages that are published. Topics use only checked names; other text is in JSON."""

import json
from typing import NamedTuple

from nvl.controller.integrations.receivers.payload import rfc3339, webhook_entry
from nvl.controller.store.outbox import Notification
from nvl.controller.store.paced_reads import read_in_turns, read_racks
from nvl.controller.store.writer import Writer
from nvl.core.nodes import explain, nvlink_blame
from nvl.core.state.events import Event
from nvl.core.state.node import Node, Rack
from nvl.core.state.view import ClusterView

# A rack's default name holds a serial number, which is whatever its agents said.
_ESCAPES = str.maketrans({mark: f"%{ord(mark):02X}" for mark in "%/#+"})


class Message(NamedTuple):
    #: Below the prefix.
    topic: str
    payload: str


def event(entry: Event) -> Message:
    fields = ("sequence", "actor", "kind", "message", "evidence", "job", "job_id", "nodes")
    body = {"at": rfc3339(entry.at), **{name: getattr(entry, name) for name in fields}}
    return Message(f"events/{entry.kind}", json.dumps(body))


def alert(notification: Notification) -> Message:
    body = {"id": notification.id, **webhook_entry(notification.alert)}
    return Message(f"alerts/{notification.alert.name}", json.dumps(body))


async def state(writer: Writer) -> dict[str, str]:
    """By topic, all that should be retained."""
    retained: dict[str, str] = {}
    await read_in_turns(
        writer, lambda c: c.nodes, lambda c, node: retained.update([_node(c, node)])
    )
    await read_racks(writer, lambda c, rack: retained.update([_rack(c, rack)]))
    return retained


def _level(name: str) -> str:
    return "".join(c if c.isprintable() else "_" for c in name.translate(_ESCAPES))


def _node(cluster: ClusterView, node: Node) -> Message:
    job = cluster.lender(node.name) or cluster.occupant(node.name)
    codes, reason = explain.why_unschedulable(cluster, node)
    body = {
        "name": node.name,
        "rack": cluster.rack_name(node.rack_id) if node.rack_id else None,
        "health": node.health,
        "schedulable": cluster.is_schedulable(node),
        "job": job.name if job else None,
        "holds": [{"owner": owner, "reason": hold.reason} for owner, hold in node.owned_holds],
        "reason": reason,
        "reason_codes": codes,
    }
    return Message(f"nodes/{_level(node.name)}", json.dumps(body))


def _rack(cluster: ClusterView, rack: Rack) -> Message:
    nodes = cluster.nodes_in(rack.name)
    body = {
        "name": rack.name,
        "nodes": len(nodes),
        "schedulable": sum(map(cluster.is_schedulable, nodes)),
        "failed": sum(node.failure is not None for node in nodes),
        "busy": sum(cluster.running_rank(node.name) is not None for node in nodes),
        "fault": nvlink_blame.describe(rack.fault.links) if rack.fault else None,
        "alarms": [a.signal for a in cluster.site.alarms.values() if a.rack == rack.name],
    }
    return Message(f"racks/{_level(rack.name)}", json.dumps(body))
