"""What stops automation: `observe` mode, a person's pause, and the budget of failures."""

from collections.abc import Iterable

from nvl.core.alerts import alerts
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import Invalid, Pause, Resume
from nvl.core.state.node import Node
from nvl.core.state.policy import MAX_REASON_LENGTH, Mode
from nvl.core.state.view import ClusterView


def why_stopped(cluster: ClusterView) -> str:
    """Why automation may not act, in words that follow "is withheld". Empty while it may."""
    if cluster.policy.mode is not Mode.ENFORCE:
        return "in observe mode"
    if cluster.brakes.is_halted:
        return "while automation is halted"
    return "while automation is paused" if cluster.brakes.paused else ""


def limit(cluster: ClusterView) -> int:
    policy = cluster.policy
    return max(policy.budget_nodes, int(policy.budget_share * len(cluster.nodes)))


def spent(cluster: ClusterView) -> dict[str, float]:
    since = cluster.now.unix - cluster.policy.budget_seconds
    return {name: at for name, at in cluster.brakes.spent.items() if at > since}


def is_planned(cluster: ClusterView, node: Node) -> bool:
    """Anything that happens to a drained, empty node is taken to be planned work."""
    return bool(node.holds) and not cluster.running_rank(node.name)


def charge(cluster: Cluster, nodes: Iterable[Node]) -> None:
    """Count nodes that have just left service against the automation budget."""
    names = [node.name for node in nodes if not is_planned(cluster, node)]
    if why_stopped(cluster) or not names:
        return
    brakes = cluster.brakes
    brakes.spent = spent(cluster) | dict.fromkeys(names, cluster.now.unix)
    cluster.save(brakes)
    if len(brakes.spent) > limit(cluster):
        minutes = cluster.policy.budget_seconds / 60
        _halt(
            cluster,
            f"{len(brakes.spent):,} nodes failed or were lost within {minutes:g} minutes, and its "
            f"budget is {limit(cluster):,}",
        )


def _halt(cluster: Cluster, why: str) -> None:
    brakes, summary = cluster.brakes, f"automation has halted: {why}"
    brakes.is_halted, brakes.spent = True, {}
    cluster.save(brakes)
    cluster.log(EventKind.AUTOMATION_HALTED, summary)
    annotations = {
        "summary": summary,
        "impact": "No job is recovered until a person resumes it.",
        "action": "Find the common cause; `nvlctl status` shows what waits. Then `nvlctl resume`.",
    }
    alerts.fire(cluster, AlertName.AUTOMATION_HALTED, {}, Severity.CRITICAL, annotations)


def charge_lost(cluster: Cluster, node: Node) -> None:
    """Count every silent node as soon as the first is given up.

    A network partition then halts automation before any node is replaced.
    """
    if node.is_counted_lost:
        return
    silent = [cluster.nodes[name] for name in sorted(cluster.silent)]
    lost = [other for other in silent if not other.is_counted_lost]
    for other in lost:
        other.is_counted_lost = True
        cluster.save(other)
    charge(cluster, [other for other in lost if not (other.failure or other.is_fenced)])
    # When most of a fleet goes quiet, the likelier fault is in the controller's own network.
    missed = [n for n in silent if not (n.failure or n.marked_down or is_planned(cluster, n))]
    expected = len(cluster.nodes) - len(silent) + len(missed)
    if 2 * len(missed) > expected and not why_stopped(cluster):
        _halt(cluster, f"{len(missed):,} of {expected:,} nodes that should report are silent")


def note_mode(cluster: Cluster) -> None:
    before, mode = cluster.brakes.mode, cluster.policy.mode
    if before != mode:
        cluster.brakes.mode = mode.value
        cluster.save(cluster.brakes)
        if before:
            cluster.log(
                EventKind.MODE_CHANGED, f"the config changed the mode from {before} to {mode}"
            )


def pause(cluster: Cluster, command: Pause) -> None:
    if len(command.reason) > MAX_REASON_LENGTH:
        raise Invalid(f"a reason has at most {MAX_REASON_LENGTH} characters")
    reason = f": {command.reason}" if command.reason.strip() else ""
    if reason or not cluster.brakes.paused:
        cluster.brakes.paused = f"by {command.actor}{reason}"
        cluster.save(cluster.brakes)
    cluster.log(EventKind.AUTOMATION_PAUSED, f"automation paused{reason}", actor=command.actor)


def resume(cluster: Cluster, command: Resume) -> None:
    brakes = cluster.brakes
    brakes.paused, brakes.is_halted, brakes.spent = "", False, {}
    cluster.save(brakes)
    cluster.log(
        EventKind.AUTOMATION_RESUMED,
        "automation resumed, and its budget is reset",
        actor=command.actor,
    )
    alerts.resolve(cluster, AlertName.AUTOMATION_HALTED, {})
