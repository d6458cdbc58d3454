"""Nodes whose racks belong to an outside scheduler: what it says of them, and what it should do.

The core decides. A bridge in the controller turns that into the scheduler's own commands.
"""

from typing import NamedTuple

from nvl.core.nodes.nvlink_blame import describe, swapped_for
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import OutsideChange, OutsideReport
from nvl.core.state.node import Health, Hold, Node
from nvl.core.state.outside import OutsideDrain, OutsideScheduler
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import MAX_REASON_LENGTH
from nvl.core.state.view import ClusterView


class Demand(NamedTuple):
    """How the scheduler should treat a node."""

    #: Why it must take no work. Empty if it should be in service.
    cause: str = ""
    #: No work there can be trusted.
    is_unfit: bool = False
    #: It has a hold or has yet to be proved, or it is only to finish what it has.
    is_held: bool = False


def take_report(cluster: Cluster, report: OutsideReport) -> None:
    for name, seen in report.nodes.items():
        if node := cluster.nodes.get(name):
            if cluster.contacts[name].outside != seen:
                with cluster.changing_contact(node) as contact:
                    contact.outside = seen
            if scheduler := cluster.scheduler_of(node):
                _mirror(cluster, scheduler, node, seen.others_drain if seen else None)


def _mirror(
    cluster: Cluster, scheduler: OutsideScheduler, node: Node, drain: OutsideDrain | None
) -> None:
    """A rack that is handed over keeps these holds: its nodes may have been drained as broken."""
    prefix = scheduler.owner_prefix
    wanted = {prefix + drain.user: drain.reason[:MAX_REASON_LENGTH]} if drain else {}
    held = {owner: hold.reason for owner, hold in node.holds.items() if owner.startswith(prefix)}
    if held == wanted:
        return
    for owner in held:
        del node.holds[owner]
    node.holds |= {owner: Hold(reason, cluster.now.unix) for owner, reason in wanted.items()}
    cluster.save(node)
    owner, reason = next(iter((wanted or held).items()))
    kind = EventKind.NODE_DRAINED if wanted else EventKind.NODE_UNDRAINED
    state = "out of service" if wanted else "no longer out of service"
    message = f"{node.name} is {state} in {scheduler.title}: {reason}"
    cluster.log(kind, message, actor=owner, nodes=[node.name])


def hold_for(cluster: Cluster, job: OutsideJob) -> None:
    """Its scheduler has left the config, so only a person can say when its nodes are free."""
    owner = f"{job.id.partition('/')[0]}:jobs"
    reason = f"{job.name} may still be running there"[:MAX_REASON_LENGTH]
    for node in cluster.known_nodes(job.facts.nodes if job.has_nodes else ()):
        if owner not in node.holds:
            node.holds[owner] = Hold(reason, cluster.now.unix)
            cluster.save(node)
            message = f"{node.name} drained: {reason}"
            cluster.log(EventKind.NODE_DRAINED, message, actor=owner, nodes=[node.name])


def take_change(cluster: Cluster, change: OutsideChange) -> None:
    job = cluster.outside_jobs.get(change.outside_id) or cluster.jobs.get(change.outside_id)
    cluster.log(change.kind, change.message, job=job, nodes=change.nodes)


def plain_jobs_on(cluster: ClusterView, node: Node) -> list[OutsideJob]:
    """Its jobs that have the node, but for those that `nvlctl run` is looking after."""
    return [
        job
        for job in cluster.outside.on(node.name)
        if (run := cluster.run_of(job)) is None or run.is_finished
    ]


def why_unfit(cluster: ClusterView, node: Node) -> str:
    """Why no work on the node can be trusted. Empty if it can be."""
    if node.rack_id and (fault := cluster.racks[node.rack_id].fault):
        return f"NVLink fabric fault: {describe(fault.links)}"
    if node.failure:
        return str(node.failure.cause.finding)
    return f"marked down {node.marked_down}" if node.marked_down else swapped_for(cluster, node)


def why_not_free(cluster: ClusterView, node: Node) -> str:
    """What its scheduler has to do with nvlctl placing nothing there. Empty if nothing."""
    if (scheduler := cluster.scheduler_of(node)) is None:
        return ""
    seen = cluster.contacts[node.name].outside
    if not scheduler.has_groups:
        return f"its rack belongs to {scheduler.title}"
    if seen is None:
        return f"{scheduler.title} has yet to tell of it"
    if seen.is_taken:
        return "it runs a pod that nvlctl did not place"
    return f"it {seen.closed}" if seen.closed and node.is_fit else ""


def is_kept_out(cluster: ClusterView, node: Node) -> bool:
    """Whether its scheduler will be stopped from giving it to a job. A silent node is not."""
    return bool(why_unfit(cluster, node) or node.holds or node.draining_for)


def has_emptied(cluster: ClusterView, node: Node) -> bool:
    seen = cluster.contacts[node.name].outside
    return seen is not None and seen.is_drained and not seen.is_busy


def may_be_busy(cluster: ClusterView, node: Node) -> bool:
    """Whether one of an outside scheduler's jobs may be running there."""
    seen = cluster.contacts[node.name].outside
    return node.is_outside and (seen is None or seen.is_busy)


def demand(cluster: ClusterView, node: Node) -> Demand | None:
    """None if the node is nvlctl's, or too little is known of it to change anything.

    Nothing may be done about it while the brakes are on.
    """
    if (scheduler := cluster.scheduler_of(node)) is None:
        return None
    holds = [each for each in node.owned_holds if not each[0].startswith(scheduler.owner_prefix)]
    causes = [f"{hold.reason}, by {owner}" for owner, hold in holds]
    causes += [str(node.draining_for)] * bool(node.draining_for)
    causes += ["burn-in"] * node.owes_burn_in + ["checks"] * node.awaits_checks
    if unfit := why_unfit(cluster, node):
        return Demand(unfit, is_unfit=True, is_held=bool(holds))
    if causes:
        return Demand("; ".join(causes), is_held=True)
    is_well = node.health in (Health.HEALTHY, Health.DEGRADED)
    return Demand() if is_well and cluster.contacts[node.name].connected else None
