"""Fatal findings that let running work go on: they fail their node only once it is empty."""

from dataclasses import replace

from nvl.core.nodes import nvlink_blame, outside_scheduler
from nvl.core.state.cluster import Cluster
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.node import Node
from nvl.core.state.view import ClusterView

_LOOK_SECONDS = 1


def defer_if_busy(cluster: ClusterView, node: Node, finding: Finding) -> Finding:
    """A fatal finding that lets work run on counts as degraded while the node is busy."""
    if finding.drains and finding.verdict is Verdict.FATAL and _is_busy(cluster, node):
        return replace(finding, verdict=Verdict.DEGRADED, is_deferred=True)
    return finding


def review(cluster: Cluster, node: Node) -> None:
    if not any(finding.is_deferred for finding in node.findings):
        return
    if _is_busy(cluster, node):
        cluster.work.nodes.add_in(node.name, _LOOK_SECONDS)
        return
    node.conditions = tuple(map(_due, node.conditions))
    node.logged = [replace(noted, finding=_due(noted.finding)) for noted in node.logged]
    cluster.save(node)
    nvlink_blame.judge_node(cluster, node)


def _due(finding: Finding) -> Finding:
    if finding.is_deferred:
        return replace(finding, verdict=Verdict.FATAL, is_deferred=False)
    return finding


def _is_busy(cluster: ClusterView, node: Node) -> bool:
    contact = cluster.contacts[node.name]
    if cluster.running_rank(node.name):
        return True
    if node.awaits_reset:
        return False
    return bool(contact.live_jobs) or outside_scheduler.may_be_busy(cluster, node)
