"""Having a job's silent members switched off before it goes on without them."""

from collections.abc import Callable, Set

from nvl.core.alerts import brakes
from nvl.core.nodes import power, unreachable
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.job import Job
from nvl.core.state.view import ClusterView
from nvl.core.state.words import first_and_more


def is_awaited(
    cluster: Cluster, job: Job, leaving: Set[str], can_go_on: Callable[[], bool], *, is_broken: bool
) -> bool:
    """Gives the orders that are due. Returns whether the job's recovery must wait.

    A silent member may be working well, so it is switched off only if that lets its job go on.
    """
    orders = cluster.transient.power_orders
    if not cluster.policy.switches_off or not (names := _to_switch_off(cluster, job, leaving)):
        return False
    if brakes.why_stopped(cluster):
        # An order that the brake has stopped is given again once the brake is off.
        for name in names:
            orders.pop(name, None)
        return False
    new = [name for name in names if name not in orders]
    if new and not is_broken:
        if _is_another_ahead(cluster, job):
            unreachable.look_again(cluster, job)
            return True
        if not can_go_on():
            return False
    for name in new:
        power.order(cluster, name, is_cycle=False)
        message = f"{name} is silent, and is switched off before {job.name} goes on elsewhere"
        cluster.log(EventKind.POWER_OFF_ORDERED, message, job=job, nodes=[name])
    latest = max((orders[n].deadline for n in names if not orders[n].has_failed), default=0)
    return not cluster.work.jobs.has_elapsed(job.id, latest - cluster.now.serving)


def warning(cluster: ClusterView, job: Job, leaving: Set[str]) -> str:
    """For whoever is about to lift a brake: words to add to why the job's recovery is withheld."""
    is_braked = cluster.policy.switches_off and brakes.why_stopped(cluster)
    if not (is_braked and (names := _to_switch_off(cluster, job, leaving))):
        return ""
    return f". Once the brake is off, {first_and_more(names)} may be switched off"


def _to_switch_off(cluster: ClusterView, job: Job, leaving: Set[str]) -> list[str]:
    """If no member is heard, all or none: with one left running, the job could not start again."""
    if names := unreachable.cut_off(cluster, job):
        are_due = all(name in leaving and _may_be_switched_off(cluster, name) for name in names)
        return names if are_due else []
    nodes = (
        node for node in cluster.known_nodes(leaving) if not (node.marked_down or node.failure)
    )
    return [node.name for node in nodes if _may_be_switched_off(cluster, node.name)]


def _may_be_switched_off(cluster: ClusterView, name: str) -> bool:
    """If an outside scheduler still hears the node, only its agent is away."""
    node, seen = cluster.nodes[name], cluster.contacts[name].outside
    is_lost = node.silent and (not node.is_outside or bool(seen and seen.is_lost))
    is_due = name in cluster.power_orders or (is_lost and power.is_on(cluster, name))
    return is_due and not node.holds


def _is_another_ahead(cluster: ClusterView, job: Job) -> bool:
    """A job whose members are being switched off has yet to take the nodes that it counts on."""
    return any(
        (running := cluster.running_rank(name)) is not None and running[0] is not job
        for name, order in cluster.power_orders.items()
        if not order.has_failed and cluster.now.serving < order.deadline
    )
