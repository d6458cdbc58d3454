"""Which rack a node is in, and what that rack is called."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nvl.core.nodes import imex, rack_alerts
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.job import Job, Slice
from nvl.core.state.node import Node, Rack
from nvl.core.state.view import ClusterView

#: Of an NVL36 and an NVL72.
_TRAYS_PER_RACK = 9, 18


def locate(cluster: Cluster, node: Node) -> None:
    """Follow the node's NVLink domain. A node whose domain cannot be read keeps its last rack."""
    hardware = node.hardware
    rack_id = f"host:{node.name}" if hardware.standalone else hardware.domain
    if not rack_id:
        return
    if rack_id != node.rack_id:
        _move(cluster, node, rack_id)
    rack, chosen = cluster.racks[rack_id], _chosen_name(cluster, node)
    if not rack.chassis and _serial(node):
        rack.chassis = _serial(node)
        give_name(cluster, rack)
    # One domain may span two chassis: keep a chosen name rather than flip between them.
    if chosen not in ("", rack.label) and all(
        _chosen_name(cluster, other) != rack.label for other in cluster.nodes_of(rack_id)
    ):
        relabel(cluster, rack, chosen)
    if node.is_fenced != (rack.fault is not None):
        node.is_fenced = rack.fault is not None
        cluster.save(node)


def _move(cluster: Cluster, node: Node, rack_id: str) -> None:
    old = cluster.racks.get(node.rack_id or "")
    rack = cluster.racks.get(rack_id) or _new_rack(cluster, node, rack_id)
    if old:
        is_partition = old.name == rack.name
        what = "changed its NVLink domain within" if is_partition else "left"
        cluster.log(
            EventKind.NODE_RELOCATED,
            f"{node.name} {what} {old.name}" + ": its NVLink domain changed" * (not is_partition),
            evidence=f"{old.id} -> {node.hardware.domain or 'none'}",
            nodes=[node.name],
        )
        cluster.contacts[node.name].relocated_at = cluster.now.serving
        leave(cluster, node, is_partition=is_partition)
    node.rack_id = rack_id
    cluster.save(node)


def _new_rack(cluster: Cluster, node: Node, rack_id: str) -> Rack:
    """A new domain of a known chassis has its name, and all that is known of its switches."""
    serial = _serial(node)
    known = [cluster.racks[node.rack_id]] if node.rack_id else []
    if not any(_has_chassis(cluster, rack, serial, node) for rack in known):
        known = [rack for rack in cluster.racks.values() if rack.chassis == serial]
    if serial and known:
        rack = replace(copy.deepcopy(known[0]), id=rack_id)
    else:
        default = node.name if node.hardware.standalone else f"rack-{serial or rack_id[:8]}"
        rack = Rack(rack_id, "", _chosen_name(cluster, node) or default, chassis=serial)
    give_name(cluster, rack)
    return rack


def _has_chassis(cluster: ClusterView, rack: Rack, serial: str, newcomer: Node) -> bool:
    others = (node for node in cluster.nodes_of(rack.id) if node is not newcomer)
    return rack.chassis == serial or any(_serial(node) == serial for node in others)


def leave(cluster: Cluster, node: Node, *, is_partition: bool = False) -> None:
    """Take the node out of its NVLink domain. A domain is deleted when its last node leaves."""
    if node.rack_id is None:
        return
    old = cluster.racks[node.rack_id]
    node.rack_id = None
    cluster.save(node)
    if not is_partition:
        imex.drop_address(cluster, old.name, node.address)
    kin = cluster.domains(old.name)
    for rack in kin:
        cluster.work.racks.add(rack.id)
    if not cluster.rack_nodes[old.id]:
        if len(kin) == 1:
            rack_alerts.resolve_all(cluster, old)
        cluster.delete(old)
        for rack in cluster.racks.values():
            if rack.label == old.name != rack.name:
                give_name(cluster, rack)


def follow(cluster: Cluster, job: Job) -> None:
    """A running slice is in the domain that has most of its members. Its spares are found anew."""
    for index, part in job.slices.items():
        if all(cluster.nodes[name].rack_id == part.rack_id for name in part.members):
            continue
        counts = Counter(cluster.nodes[name].rack_id or "" for name in part.members)
        rack_id, most = counts.most_common(1)[0]
        is_same_rack = cluster.rack_name(rack_id) == cluster.rack_name(part.rack_id)
        if not counts[part.rack_id] or (is_same_rack and most > counts[part.rack_id]):
            cluster.set_slices(job, job.slices | {index: Slice(rack_id, part.members)})
            cluster.work.spares.add(rack_id)


def _serial(node: Node) -> str:
    return "" if node.hardware.standalone else node.hardware.chassis_serial


def chassis_of(node: Node) -> str:
    """The key under which a name for the node's rack is stored."""
    return _serial(node) or node.rack_id or ""


def _chosen_name(cluster: ClusterView, node: Node) -> str:
    """By a person's command, else by the config."""
    renamed = cluster.chassis.get(chassis_of(node))
    return renamed.name if renamed else cluster.policy.rack_names.get(chassis_of(node), "")


def relabel(cluster: Cluster, rack: Rack, label: str) -> None:
    for domain in cluster.domains(rack.name):
        domain.label = label
        give_name(cluster, domain)


def give_name(cluster: Cluster, rack: Rack) -> None:
    """Give the domain its label as its name, numbered if another chassis has that name."""
    taken = {
        other.name
        for other in cluster.racks.values()
        if other is not rack and not (rack.chassis and other.chassis == rack.chassis)
    }
    rack.name, number = rack.label, 1
    while rack.name in taken:
        number += 1
        rack.name = f"{rack.label}.{number}"
    cluster.save(rack)


def missing_trays(nodes: Sequence[Node]) -> list[int]:
    """Of one rack's nodes. No tray says how many its rack holds, so NVIDIA's sizes are assumed."""
    present = {node.hardware.tray for node in nodes if node.hardware.chassis_serial} - {None}
    last = max(filter(None, present), default=0)
    size = next((size for size in _TRAYS_PER_RACK if last < size), 0) if present else 0
    return [tray for tray in range(size) if tray not in present]
