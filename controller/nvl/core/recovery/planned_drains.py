"""Drains that begin later. Until then, `ClusterView.barred` keeps long jobs off their nodes."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Drain, Invalid
from nvl.core.state.node import Hold, Node, PlannedHold
from nvl.core.state.words import in_words
from nvl.options.spec import MAX_SECONDS


def plan(cluster: Cluster, command: Drain, nodes: Iterable[Node], starts_at: float) -> None:
    """It replaces the owner's planned drain of the same reason."""
    now, actor, seconds = cluster.now.unix, command.actor, command.deadline_seconds
    if not starts_at - now <= MAX_SECONDS:
        raise Invalid(f"a drain can be planned at most {in_words(MAX_SECONDS)} ahead")
    seconds = cluster.policy.warning_seconds if command.evict else seconds
    deadline = None if seconds is None else starts_at + seconds
    planned = PlannedHold(
        actor, starts_at, Hold(command.reason, now, deadline, command.at_checkpoint)
    )
    for node in nodes:
        others = (
            p for p in node.planned_holds if (p.owner, p.hold.reason) != (actor, command.reason)
        )
        node.planned_holds = sorted([*others, planned], key=lambda each: each.starts_at)
        cluster.save(node)
        message = (
            f"{node.name} is to be drained in {in_words(round(starts_at - now))}: {command.reason}"
        )
        cluster.log(EventKind.DRAIN_PLANNED, message, actor=actor, nodes=[node.name])


def review(cluster: Cluster, node: Node) -> None:
    while node.planned_holds:
        first = node.planned_holds[0]
        # The serving clock stops while the controller does, and this time is the wall clock's.
        remaining = first.starts_at - cluster.now.unix
        if not cluster.work.nodes.has_elapsed(node.name, min(remaining, 60)):
            return
        del node.planned_holds[0]
        # If the controller was down at that time, jobs still get all of their warning.
        deadline = first.hold.deadline and first.hold.deadline - remaining
        node.put_hold(first.owner, replace(first.hold, deadline=deadline))
        cluster.save(node)
        message = f"{node.name} drained, as planned: {first.hold.reason}"
        cluster.log(EventKind.NODE_DRAINED, message, actor=first.owner, nodes=[node.name])


def call_off(
    cluster: Cluster, node: Node, owner: str, reasons: Collection[str], actor: str
) -> None:
    """The caller saves the node."""
    for planned in [p for p in node.planned_holds if p.owner == owner and p.hold.reason in reasons]:
        node.planned_holds.remove(planned)
        message = f"{node.name} is no longer to be drained by {owner} ({planned.hold.reason})"
        cluster.log(EventKind.NODE_UNDRAINED, message, actor=actor, nodes=[node.name])
