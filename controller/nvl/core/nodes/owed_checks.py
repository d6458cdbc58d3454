"""The checks that a node is due to have, and its results."""

from dataclasses import replace

from nvl.core.state.checks import BURN_IN, Check, CheckResult, Occasion
from nvl.core.state.cluster import Cluster
from nvl.core.state.node import Node, TaskKind
from nvl.core.state.view import ClusterView

_MAX_RESULTS = 32


def owe(cluster: Cluster, node: Node, occasion: Occasion) -> None:
    """The caller saves the node."""
    checks = [check for check in cluster.policy.checks.values() if occasion in check.when]
    if occasion is Occasion.REPAIR:
        # It has had that as part of its repair.
        checks = [check for check in checks if check.name != BURN_IN]
        # It may have other parts now.
        node.checks = {name: replace(result, past=()) for name, result in node.checks.items()}
    node.owed_checks = [*dict.fromkeys([*node.owed_checks, *(check.name for check in checks)])]
    node.awaits_checks |= any(
        occasion is Occasion.REPAIR or (occasion is Occasion.NEW and check.holds_new_nodes)
        for check in checks
    )


def owe_again(node: Node, name: str) -> None:
    """After a result that settled nothing. It takes work meanwhile. The caller saves the node."""
    node.owed_checks, node.awaits_checks = [*node.owed_checks, name], False


def due(cluster: ClusterView, node: Node) -> list[Check]:
    """Those that it owes, and that the site still has."""
    return [*filter(None, map(cluster.policy.checks.get, node.owed_checks))]


def can_run(cluster: ClusterView, node: Node, check: Check) -> bool:
    contact = cluster.contacts[node.name]
    return contact.can_check and (bool(check.command) or TaskKind.BURN_IN in contact.tasks)


def record(node: Node, name: str, result: CheckResult) -> None:
    """The caller saves the node."""
    others = [item for item in node.checks.items() if item[0] != name]
    node.checks = dict([*others, (name, result)][-_MAX_RESULTS:])
    node.owed_checks = [owed for owed in node.owed_checks if owed != name]
