"""Starting the site's checks by themselves: on a schedule, and where a node is owed one."""

from nvl.core.alerts import alerts
from nvl.core.checks import availability, runs
from nvl.core.nodes import health, owed_checks
from nvl.core.state.alert import AlertName
from nvl.core.state.checks import Check, CheckScope, Occasion, Outcome
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.node import Health, Node
from nvl.core.state.work_lists import EVERY_RACK

#: Nodes are tested beside twice as many others, and this many at least, if they are idle.
_PEERS = 3
_WAIT_SECONDS = 5
#: A node that did not pass, and still owes the check, has it again after this long at most.
_RETRY_SECONDS = 3600


def review(cluster: Cluster) -> bool:
    """Call once jobs have had their pick of the nodes. Returns whether there was work."""
    work = cluster.work
    run_ids, rack_ids = work.check_runs.take(), work.checks.take()
    for run_id in run_ids:
        if (run := cluster.check_runs.get(run_id)) and run.finished_at is None:
            runs.review(cluster, run)
    if EVERY_RACK in rack_ids:
        for alert in [a for a in cluster.alerts.values() if a.name is AlertName.CHECK_BROKEN]:
            if alert.subject["check"] not in cluster.policy.checks:
                alerts.resolve(cluster, alert.name, alert.subject)
    for rack_id in filter(cluster.racks.__contains__, rack_ids):
        _review_rack(cluster, rack_id)
    return bool(run_ids or rack_ids)


def _review_rack(cluster: Cluster, rack_id: str) -> None:
    nodes = cluster.nodes_of(rack_id)
    for node in nodes:
        if node.awaits_checks and node.name not in cluster.testing:
            _let_in(cluster, node, nodes)
    if any((run := cluster.testing.get(node.name)) and not run.actor for node in nodes):
        return
    is_full = (
        sum(not run.actor for run in cluster.check_runs.values()) >= cluster.policy.checks_at_once
    )
    # A node that is out of service until it has been checked goes first, whatever the limit.
    checks = sorted(
        cluster.policy.checks.values(),
        key=lambda check: not any(n.awaits_checks and check.name in n.owed_checks for n in nodes),
    )
    for check in checks:
        idle = _idle(cluster, nodes, check)
        due = [node for node in idle if _is_due(cluster, rack_id, node, check)]
        if not (chosen := due and _with_peers(check, due, idle, nodes)):
            continue
        is_stopped = bool(cluster.brakes.paused or cluster.brakes.is_halted)
        if (is_full or is_stopped) and not any(node.awaits_checks for node in due):
            cluster.work.checks.add_in(rack_id, _WAIT_SECONDS)
        else:
            cluster.counters.task += 1
            cluster.save(cluster.counters)
            # Agents keep ended runs, so an id must not come again even if the store is lost.
            run_id = f"{int(cluster.now.unix * 1000):014x}{cluster.counters.task:012x}".ljust(
                32, "0"
            )
            runs.begin(cluster, run_id, check, chosen)
        return


def _idle(cluster: Cluster, nodes: list[Node], check: Check) -> list[Node]:
    return [
        node
        for node in nodes
        if node.name not in cluster.testing
        and not ((contact := cluster.contacts[node.name]).live_jobs or contact.gpus_in_use)
        and not availability.why_not(cluster, node, check, may_be_drained=False)
    ]


def _is_due(cluster: Cluster, rack_id: str, node: Node, check: Check) -> bool:
    last, seconds = node.checks.get(check.name), check.every_seconds
    if check.name in node.owed_checks:
        if node.awaits_checks or not last or last.outcome is Outcome.PASSED:
            return True
        seconds = min(seconds, _RETRY_SECONDS)
    elif Occasion.SCHEDULE not in check.when:
        return False
    remaining = last.at + seconds - cluster.now.unix if last else 0
    return cluster.work.checks.has_elapsed(rack_id, remaining)


def _with_peers(check: Check, due: list[Node], idle: list[Node], rack: list[Node]) -> list[Node]:
    """Empty if too few of the rack's nodes are idle."""
    if check.scope is CheckScope.RACK:
        is_whole = all(node in idle for node in rack if not (node.failure or node.holds))
        return idle if is_whole else []
    peers = sorted((n for n in idle if n not in due), key=lambda node: not node.is_first_choice)
    chosen = [*due, *peers[: max(_PEERS, 2 * len(due))]]
    return chosen if check.scope is CheckScope.NODE or len(chosen) > 1 else []


def _is_idle_soon(cluster: Cluster, node: Node) -> bool:
    is_kept = node.holds or node.draining_for or node.is_fenced or node.name in cluster.members
    is_waiting = node.awaits_checks and node.health is not Health.UNKNOWN and not is_kept
    run = cluster.testing.get(node.name)
    return is_waiting or bool(run and not run.actor)


def _let_in(cluster: Cluster, node: Node, rack: list[Node]) -> None:
    """A node does not stay out of service for a check that must wait for other nodes."""
    contact, left = cluster.contacts[node.name], owed_checks.due(cluster, node)
    if node.owes_burn_in or (left and (not contact.connected or node.not_ready or node.holds)):
        return
    for check in left:
        if not owed_checks.can_run(cluster, node, check):
            continue
        idle = {other.name for other in _idle(cluster, rack, check)}
        soon = [other for other in rack if other.name in idle or _is_idle_soon(cluster, other)]
        if _with_peers(check, [node], soon, rack):
            return
    node.awaits_checks = False
    now = "awaits no more checks" if node.holds else "takes work now"
    later = f", and will have {', '.join(check.name for check in left)} when it can" * bool(left)
    health.note(cluster, node, EventKind.NODE_RETURNED, f"{node.name} {now}{later}")
