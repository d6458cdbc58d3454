"""IMEX, which lets a rack's GPUs share memory: who lacks it, and what its list of nodes needs."""

from nvl.core.state.cluster import Cluster
from nvl.core.state.node import Node, Rack
from nvl.core.state.reasons import NodeReason
from nvl.core.state.view import ClusterView

_DOWN = "its IMEX daemon is not running, though its rack's are"
_KEPT_ADDRESSES = 72


def set_readiness(cluster: Cluster, node: Node, code: NodeReason, why: str) -> None:
    """With nothing else against it, a node is not ready while it lacks its rack's IMEX."""
    if not why:
        code, why = (
            (NodeReason.IMEX_DOWN, _DOWN) if _is_down(cluster, node) else (NodeReason.NOT_READY, "")
        )
    if (node.not_ready_code, node.not_ready) != (code, why):
        node.not_ready_code, node.not_ready = code, why
        cluster.save(node)


def _is_down(cluster: ClusterView, node: Node) -> bool:
    """A site that runs none, or one for each job, has no fault."""
    if cluster.contacts[node.name].imex_running is not False or node.rack_id is None:
        return False
    told = [cluster.contacts[name].imex_running for name in cluster.rack_nodes[node.rack_id]]
    return told.count(True) >= told.count(False)


def review(cluster: Cluster, rack: Rack) -> None:
    for node in map(cluster.nodes.__getitem__, sorted(cluster.rack_nodes[rack.id])):
        is_told = cluster.contacts[node.name].imex_running is not None
        if is_told and (not node.not_ready or node.not_ready_code is NodeReason.IMEX_DOWN):
            set_readiness(cluster, node, NodeReason.NOT_READY, "")


def drop_address(cluster: Cluster, rack_name: str, address: str) -> None:
    for rack in cluster.domains(rack_name) if address else ():
        others = [past for past in rack.past_addresses if past != address]
        rack.past_addresses = [*others, address][-_KEPT_ADDRESSES:]
        cluster.save(rack)


def may_be_in_use(cluster: ClusterView, node: Node) -> bool:
    """A node that cannot say counts as in use, unless it is expected to be off."""
    contact = cluster.contacts[node.name]
    if cluster.running_rank(node.name):
        return True
    if contact.connected and not node.silent:
        return bool(contact.live_jobs) or contact.gpus_in_use
    return not (node.marked_down or node.failure or node.holds)
