"""What a BMC says of a node that is not heard, and the orders for it."""

from nvl.core.alerts import brakes
from nvl.core.nodes import health
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import PowerReading
from nvl.core.state.node import Node, Power
from nvl.core.state.transient import PowerOrder
from nvl.core.state.view import ClusterView

#: The time that a BMC has to carry out an order.
_ORDER_SECONDS = 60


def is_missed(cluster: ClusterView, name: str) -> bool:
    """Every agent is away when a controller starts. It is missed only once it counts as silent."""
    return not (cluster.is_heard(name) or name in cluster.unheard)


def take_reading(cluster: Cluster, reading: PowerReading) -> None:
    """A node that its agent speaks for is on, whatever its BMC says."""
    node = cluster.nodes.get(reading.node)
    if node is None or not is_missed(cluster, node.name):
        return
    contact = cluster.contacts[node.name]
    if contact.heard_at > reading.asked_at:
        return
    if contact.power is not reading.power:
        with cluster.changing_contact(node):
            contact.power = reading.power
    if reading.power is Power.OFF and not (node.marked_down or _may_be_saving_power(cluster, node)):
        _mark_off(cluster, node)


def _may_be_saving_power(cluster: ClusterView, node: Node) -> bool:
    """An outside scheduler may switch idle nodes off, and could not wake one that was drained."""
    contact, now = cluster.contacts[node.name], cluster.now
    off_by = now.unix - now.serving + contact.heard_at + cluster.policy.silence_seconds / 4
    had_job = any(job.facts.started_at <= off_by for job in cluster.outside.on(node.name))
    had_work = had_job or contact.live_jobs or cluster.running_rank(node.name)
    return node.is_outside and not (had_work or node.failure)


def _mark_off(cluster: Cluster, node: Node) -> None:
    order = cluster.power_orders.get(node.name)
    if order and order.is_cycle and node.task:
        return
    health.fall_silent(cluster, node)
    how = "the controller switched it off" if order and not order.is_cycle else "it is off"
    node.marked_down, node.marked_down_at = f"by its BMC: {how}", cluster.now.unix
    if not (node.is_counted_lost or node.failure or node.is_fenced):
        brakes.charge(cluster, [node])
    node.is_off = node.is_counted_lost = True
    health.note(cluster, node, EventKind.NODE_DOWN, f"{node.name} is off, says its BMC")
    cluster.work.queue_changed = True


def forget(cluster: Cluster, name: str) -> None:
    """Call when the node is heard."""
    cluster.contacts[name].power = Power.UNKNOWN
    cluster.transient.power_orders.pop(name, None)


def is_on(cluster: ClusterView, name: str) -> bool:
    return cluster.contacts[name].power is Power.ON


def order(cluster: Cluster, name: str, *, is_cycle: bool) -> None:
    cluster.transient.power_orders[name] = PowerOrder(
        is_cycle, cluster.now.serving + _ORDER_SECONDS
    )


def is_due(cluster: ClusterView, name: str, given: PowerOrder) -> bool:
    """Whether an order may still be sent."""
    is_current = cluster.power_orders.get(name) is given and cluster.now.serving < given.deadline
    if not is_current or brakes.why_stopped(cluster):
        return False
    node, policy = cluster.nodes[name], cluster.policy
    may_cycle = bool(node.task) and policy.power_cycle_seconds is not None
    return not node.holds and (may_cycle if given.is_cycle else policy.switches_off)
