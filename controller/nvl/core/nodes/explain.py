"""Why a node takes no work, and what would bring it back, in a person's words."""

from nvl.core.nodes import failure_history, return_to_service
from nvl.core.nodes.nvlink_blame import describe
from nvl.core.state.cluster import Cluster
from nvl.core.state.node import Node, Verdict

FENCED = "its rack is out of service"
BARRED = "its tray stays out"
SLURMS = "its rack is Slurm's"


def why_unschedulable(cluster: Cluster, node: Node) -> str:
    """Why the node is not healthy or takes no work, or nothing."""
    reasons = []
    if node.rack_id and (fault := cluster.racks[node.rack_id].fault):
        reasons.append(f"{FENCED}: {describe(fault.links)}")
    if node.failure:
        reasons += [str(node.failure.cause.finding), way_back(cluster, node)]
    elif finding := node.first(Verdict.FATAL) or node.draining_for or node.first(Verdict.DEGRADED):
        reasons.append(f"{finding}, so it takes no new work" if node.draining_for else str(finding))
    if node.owes_burn_in:
        reasons.append(way_back(cluster, node) or "it owes a burn-in")
    if node.chosen_last:
        reasons.append(f"it is chosen last: {node.chosen_last}")
    for owner, hold in node.owned_holds:
        left = (hold.deadline or 0) - cluster.now.unix
        by = (
            f", to be empty in {left:,.0f} s"
            if left > 0 and cluster.running_rank(node.name)
            else ""
        )
        reasons.append(f"drained by {owner}{by}: {hold.reason}")
    return "; ".join(filter(None, [*reasons, _why_not_ready(cluster, node)]))


def way_back(cluster: Cluster, node: Node) -> str:
    """Where a failed node has got to. Empty while it only awaits a person's reset."""
    if failure_history.barred_for(cluster, node):
        policy = cluster.policy
        often = (
            f"{policy.failure_limit} failures in {policy.failure_window_seconds / 86400:.3g} days"
        )
        return f"after {often}, {BARRED} until `nvlctl node clear {node.name}`"
    if node.task:
        return f"running its {node.task.kind} command"
    if node.name in cluster.awaiting_repair:
        kind = "remediation" if node.awaits_reset else "burn-in"
        return f"its {kind} command {return_to_service.why_not_now(cluster, node)}"
    return "on probation" if node.failure and node.failure.clean_since is not None else ""


def _why_not_ready(cluster: Cluster, node: Node) -> str:
    contact = cluster.contacts[node.name]
    if node.marked_down:
        return f"marked down {node.marked_down}"
    if node.silent:
        return "its agent is silent"
    if not contact.connected:
        return "its agent is not connected"
    if node.not_ready:
        return "" if node.task else node.not_ready
    if node.rack_id is None:
        return "its NVLink domain is not known yet"
    if node.is_slurms:
        return SLURMS
    if not node.in_service or cluster.is_schedulable(node):
        return ""
    if job := cluster.unseated_job(node.name):
        return f"it runs {job.name}, of which the store has no current record"
    return "an earlier job's processes are stopping"
