"""Suspects, and nodes with a poor record. With no hardware finding, they are only chosen last."""

from collections.abc import Iterable

from nvl.core.nodes import failure_history, health, owed_checks
from nvl.core.state.checks import Occasion
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.job import Job
from nvl.core.state.node import Node
from nvl.core.state.suspects import Suspicion
from nvl.core.state.transient import Outage

_JOBS_IN_A_ROW = 3
_REBOOTS = 3
#: If this many nodes go quiet within this time, the cause is taken to lie outside them.
_TOGETHER_NODES, _TOGETHER_SECONDS = 3, 5


def suspect(
    cluster: Cluster, node: Node, why: str, job_id: str = "", *, tests: bool = True
) -> None:
    node.suspicion = Suspicion(why, cluster.now.unix, job_id)
    if tests:
        owed_checks.owe(cluster, node, Occasion.SUSPECT)
    cluster.save(node)
    review(cluster, node)


def end_suspicion(cluster: Cluster, node: Node) -> None:
    node.suspicion = None
    cluster.save(node)
    review(cluster, node)


def note_failed_first(cluster: Cluster, node: Node, job: Job) -> None:
    if job.replica:
        # A service's jobs all have one command, so they are no independent witnesses.
        return
    latest = [*(node.failed_jobs | {job.id: cluster.now.unix}).items()][-_JOBS_IN_A_ROW:]
    _set_failed_jobs(cluster, node, dict(latest))


def uncount_failed_job(cluster: Cluster, names: Iterable[str], job: Job) -> None:
    """The job fails wherever it runs, so its failure no longer counts against these nodes."""
    for node in filter(None, map(cluster.nodes.get, names)):
        _set_failed_jobs(
            cluster, node, {k: at for k, at in node.failed_jobs.items() if k != job.id}
        )


def note_success(cluster: Cluster, names: Iterable[str]) -> None:
    for name in names:
        _set_failed_jobs(cluster, cluster.nodes[name], {})


def _set_failed_jobs(cluster: Cluster, node: Node, jobs: dict[str, float]) -> None:
    if jobs != node.failed_jobs:
        node.failed_jobs = jobs
        cluster.save(node)
        review(cluster, node)


def note_reboot(cluster: Cluster, node: Node, last_heard: float) -> None:
    """Call before the node's record shows the reboot. `last_heard` is on the serving clock."""
    is_out = node.failure or node.holds or node.is_fenced or node.is_unproven
    if is_out or node.draining_for or node.fatal_findings:
        return
    together = [
        o for o in cluster.transient.outages if abs(o.began - last_heard) <= _TOGETHER_SECONDS
    ]
    cluster.transient.outages.append(Outage(node.name, last_heard, cluster.now.unix))
    if len({node.name, *(outage.node for outage in together)}) < _TOGETHER_NODES:
        failure_history.count_reboot(cluster, node)
        return
    for outage in together:
        if other := cluster.nodes.get(outage.node):
            failure_history.uncount_reboot(cluster, other, outage.counted_at)


def review(cluster: Cluster, node: Node) -> None:
    causes = _for_suspicion, _for_jobs, _for_reboots, _for_alarm
    why = "; ".join(filter(None, (cause(cluster, node) for cause in causes)))
    if why != node.chosen_last:
        was_last, node.chosen_last = node.chosen_last, why
        if why and was_last:
            cluster.save(node)
        elif why:
            health.note(
                cluster, node, EventKind.NODE_CHOSEN_LAST, f"{node.name} is chosen last: {why}"
            )
        else:
            health.note(
                cluster, node, EventKind.NODE_TRUSTED, f"{node.name} is no longer chosen last"
            )


def _for_suspicion(cluster: Cluster, node: Node) -> str:
    """Where no check is to come, it ends by itself."""
    if (suspicion := node.suspicion) is None:
        return ""
    remaining = suspicion.at + cluster.policy.degraded_seconds - cluster.now.unix
    is_due = owed_checks.due(cluster, node) and not node.is_outside
    if is_due or not cluster.work.nodes.has_elapsed(node.name, remaining):
        return suspicion.why
    node.suspicion = None
    return ""


def _for_alarm(cluster: Cluster, node: Node) -> str:
    """A brake withholds the alarm's hold, but other racks are still the better choice."""
    for alarm in cluster.site.alarms.values():
        if node.name not in alarm.held and alarm.rack == cluster.rack_name(node.rack_id or ""):
            return f"the facility signals {alarm.signal} in its rack"
    return ""


def _for_jobs(cluster: Cluster, node: Node) -> str:
    if len(node.failed_jobs) < _JOBS_IN_A_ROW:
        return ""
    remaining = max(node.failed_jobs.values()) + cluster.policy.degraded_seconds - cluster.now.unix
    if cluster.work.nodes.has_elapsed(node.name, remaining):
        return ""
    return f"{_JOBS_IN_A_ROW} jobs in a row failed first on it"


def _for_reboots(cluster: Cluster, node: Node) -> str:
    times, window = (
        failure_history.recent_reboots(cluster, node),
        cluster.policy.failure_window_seconds,
    )
    if len(times) < _REBOOTS:
        return ""
    cluster.work.nodes.has_elapsed(node.name, times[0] + window - cluster.now.unix)
    return f"it has had {len(times)} unplanned reboots in {window / 86400:.3g} days"
