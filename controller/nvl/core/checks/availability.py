"""Which nodes a check may have. It has no claim on them, so any job takes them from it at once."""

from nvl.core.jobs import progress
from nvl.core.nodes import outside_scheduler, owed_checks
from nvl.core.state.checks import Check
from nvl.core.state.node import Health, Node, is_person
from nvl.core.state.view import ClusterView


def why_not(cluster: ClusterView, node: Node, check: Check, *, may_be_drained: bool) -> str:
    """As the end of a sentence that starts with the node's name. Empty if the check may run."""
    name, contact = node.name, cluster.contacts[node.name]
    if job := (name in cluster.members and cluster.occupant(name)) or cluster.unseated_job(name):
        return f"is in use by {job.name}"
    if job := progress.standby_for(cluster, name):
        return f"is a warm spare of {job.name}"
    if node.health is Health.FAILED or node.is_fenced:
        failed = "has failed, and must be rebooted or cleared first"
        return failed if node.failure else "is in a rack that is out of service"
    # An agent that is being restarted keeps its check running.
    if not contact.connected and (node.silent or not contact.is_checking):
        return "is not connected"
    if node.health is Health.UNKNOWN or node.owes_burn_in or node.task:
        return "is not ready"
    if why := _why_held(cluster, node, may_be_drained=may_be_drained):
        return why
    if not owed_checks.can_run(cluster, node, check):
        return "has no burn-in command" if contact.can_check else "has an agent too old for checks"
    return ""


def is_being_drained(cluster: ClusterView, node: Node) -> bool:
    """It is idle and held, and its scheduler has yet to show that it knows."""
    is_idle = node.is_outside and not outside_scheduler.may_be_busy(cluster, node)
    return is_idle and bool(node.holds) and not outside_scheduler.has_emptied(cluster, node)


def _why_held(cluster: ClusterView, node: Node, *, may_be_drained: bool) -> str:
    scheduler = cluster.scheduler_of(node)
    if (node.holds or node.draining_for) and not may_be_drained:
        return "is drained"
    # A facility's hold may be for a leak.
    if owner := next((owner for owner in node.holds if not is_person(owner)), None):
        return f"is held by {owner}"
    if scheduler is None:
        return ""
    if not outside_scheduler.may_be_busy(cluster, node) and node.name in cluster.spares:
        # The spares of `nvlctl run` are their user's.
        lender = cluster.lender(node.name)
        return "" if lender and lender.group else f"belongs to a job of {scheduler.title}'s"
    if not (node.holds or node.is_unproven):
        return f"belongs to {scheduler.title}, and must be drained first"
    is_empty = outside_scheduler.has_emptied(cluster, node)
    return "" if is_empty else f"has yet to be drained and emptied by {scheduler.title}"
