"""Why a node takes no work, and what would bring it back, in a person's words."""

from collections.abc import Iterator

from nvl.core.nodes import failure_history, outside_scheduler, owed_checks, return_to_service
from nvl.core.nodes.nvlink_blame import describe
from nvl.core.state.findings import Verdict
from nvl.core.state.node import Node
from nvl.core.state.reasons import NodeReason
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words

_Reason = tuple[NodeReason, str]


def why_unschedulable(cluster: ClusterView, node: Node) -> tuple[list[NodeReason], str]:
    """Why the node is not healthy or takes no work: the codes, and the same in words."""
    reasons = [*_faults(cluster, node), *_holds(cluster, node), *_not_ready(cluster, node)]
    return [*dict.fromkeys(code for code, _ in reasons)], "; ".join(text for _, text in reasons)


def why_barred(cluster: ClusterView, node: Node) -> str:
    policy = cluster.policy
    often = f"{policy.failure_limit} failures in {policy.failure_window_seconds / 86400:.3g} days"
    return f"after {often}, its tray stays out until `nvlctl node clear {node.name}`"


def _faults(cluster: ClusterView, node: Node) -> Iterator[_Reason]:
    if node.rack_id and (fault := cluster.racks[node.rack_id].fault):
        yield NodeReason.RACK_FAULT, f"its rack is out of service: {describe(fault.links)}"
    if node.failure:
        yield NodeReason.FAILED, str(node.failure.cause.finding)
    elif finding := node.first(Verdict.FATAL) or node.draining_for or node.first(Verdict.DEGRADED):
        code = NodeReason.DRAINING if finding.drains else NodeReason.DEGRADED
        code = NodeReason.BLAME_PENDING if finding.verdict is Verdict.FATAL else code
        yield code, f"{finding}, so it takes no new work" if node.draining_for else str(finding)
    if (node.failure or node.owes_burn_in) and (stage := _way_back(cluster, node)):
        yield stage
    elif node.awaits_checks:
        names = ", ".join(check.name for check in owed_checks.due(cluster, node))
        yield NodeReason.AWAITING_CHECKS, f"it must first pass {names or 'its checks'}"
    if node.chosen_last:
        yield NodeReason.CHOSEN_LAST, f"it is chosen last: {node.chosen_last}"


def _way_back(cluster: ClusterView, node: Node) -> _Reason | None:
    """Where a failed or cleared node has got to. None while it only awaits a person's reset."""
    if failure_history.barred_for(cluster, node):
        return NodeReason.FAILED_TOO_OFTEN, why_barred(cluster, node)
    if node.task:
        return NodeReason.REPAIRING, f"running its {node.task.kind} command"
    if kind := cluster.awaiting_repair.get(node.name):
        why = return_to_service.why_not_now(cluster, node, kind)
        return NodeReason.AWAITING_REPAIR, f"its {kind} command {why}"
    if node.failure and node.failure.clean_since is not None:
        return NodeReason.PROBATION, "on probation"
    return (
        (NodeReason.AWAITING_REPAIR, "it must pass a burn-in first") if node.owes_burn_in else None
    )


def _holds(cluster: ClusterView, node: Node) -> Iterator[_Reason]:
    for owner, hold in node.owned_holds:
        left = (hold.deadline or 0) - cluster.now.unix
        is_emptying = left > 0 and cluster.running_rank(node.name)
        by = f", to be empty in {in_words(round(left))}" if is_emptying else ""
        yield NodeReason.DRAINED, f"drained by {owner}{by}: {hold.reason}"


def _not_ready(cluster: ClusterView, node: Node) -> Iterator[_Reason]:
    """At most one."""
    if node.marked_down:
        code = NodeReason.POWERED_OFF if node.is_off else NodeReason.MARKED_DOWN
        yield code, f"marked down {node.marked_down}"
    elif node.silent:
        yield NodeReason.SILENT, "its agent is silent"
    elif not cluster.contacts[node.name].connected:
        yield NodeReason.DISCONNECTED, "its agent is not connected"
    elif node.not_ready:
        if not node.task:
            yield node.not_ready_code, node.not_ready
    elif node.rack_id is None:
        yield NodeReason.NO_DOMAIN, "its NVLink domain is not known yet"
    elif why := outside_scheduler.why_not_free(cluster, node):
        yield NodeReason.OUTSIDE_SCHEDULER, why
    elif cluster.is_in_service(node) and not cluster.is_schedulable(node):
        if job := cluster.unseated_job(node.name):
            text = f"it runs {job.name}, of which the store has no current record"
            yield NodeReason.UNKNOWN_JOB, text
        else:
            yield NodeReason.STOPPING, "an earlier job's processes are stopping"
