"""Which rack a node is in, and what that rack is called."""

from nvl.core.cluster import Cluster
from nvl.core.node import Node, Rack


def locate(cluster: Cluster, node: Node) -> None:
    """Follow the node's NVLink domain. A node whose domain cannot be read keeps its last rack."""
    hardware = node.hardware
    rack_id = f"host:{node.name}" if hardware.standalone else hardware.domain
    if not rack_id:
        return
    if rack_id != node.rack_id:
        _leave(cluster, node)
        node.rack_id = rack_id
        cluster.rack_nodes.setdefault(rack_id, set()).add(node.name)
        cluster.save(node)
    label = _label(cluster, node)
    rack = cluster.racks.get(rack_id)
    if rack is None:
        rack = cluster.racks[rack_id] = Rack(rack_id, "", label)
        _christen(cluster, rack)
    elif label != rack.label and hardware.chassis_serial in cluster.policy.rack_names:
        # One domain may span two chassis: keep a configured name rather than flip between them.
        serials = {cluster.nodes[n].hardware.chassis_serial for n in cluster.rack_nodes[rack_id]}
        if rack.label not in {cluster.policy.rack_names.get(serial) for serial in serials}:
            rack.label = label
            _christen(cluster, rack)


def _leave(cluster: Cluster, node: Node) -> None:
    if node.rack_id is None:
        return
    old = cluster.racks[node.rack_id]
    cluster.log(
        "node_relocated",
        f"{node.name} left {old.name}: its NVLink domain changed",
        evidence=f"{old.id} -> {node.hardware.domain or 'none'}",
        nodes=[node.name],
    )
    cluster.rack_nodes[old.id].remove(node.name)
    if not cluster.rack_nodes[old.id]:
        del cluster.rack_nodes[old.id], cluster.racks[old.id]
        cluster.delete(old)
        for rack in cluster.racks.values():
            if rack.label == old.name:
                _christen(cluster, rack)


def _label(cluster: Cluster, node: Node) -> str:
    serial = node.hardware.chassis_serial
    if node.hardware.standalone:
        return node.name
    return cluster.policy.rack_names.get(serial) or f"rack-{serial or node.hardware.domain[:8]}"


def _christen(cluster: Cluster, rack: Rack) -> None:
    """Give the rack its label as its name, numbered if a chassis holds several domains."""
    taken = {other.name for other in cluster.racks.values() if other is not rack}
    rack.name, number = rack.label, 1
    while rack.name in taken:
        number += 1
        rack.name = f"{rack.label}.{number}"
    cluster.save(rack)
