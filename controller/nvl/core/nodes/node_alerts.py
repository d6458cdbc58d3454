"""Alerts about one node: `NodeFailed`, `NodeDraining` and `NodeSilent`.

They are reviewed after recovery, so that they can say what was done.
"""

from nvl.core.alerts import alerts
from nvl.core.nodes import explain, failure_history, host_findings, outside_scheduler, unreachable
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.findings import Scope, Verdict
from nvl.core.state.job import Job, JobState
from nvl.core.state.node import Failure, Node
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import MAX_HURT_JOBS
from nvl.core.state.view import ClusterView

# The driver ends a victim's work with this Xid, which names no link.
_CLEAN_UP = "xid_45"


def review(cluster: Cluster, node: Node) -> None:
    subject, failure = {"node": node.name}, node.failure
    if failure and not failure.is_shared:
        _fire(cluster, AlertName.NODE_FAILED, node, _failure_notes(cluster, node, failure))
    else:
        alerts.resolve(cluster, AlertName.NODE_FAILED, subject)
    finding = node.draining_for and host_findings.own_drain(node)
    if finding and not (failure or node.is_fenced):
        summary = f"{node.name} takes no new work: {finding}"
        notes = {"summary": summary, "evidence": finding.evidence, "action": finding.action}
        _fire(cluster, AlertName.NODE_DRAINING, node, notes)
    else:
        alerts.resolve(cluster, AlertName.NODE_DRAINING, subject)
    if not node.silent or node.is_down_by_hand:
        alerts.resolve(cluster, AlertName.NODE_SILENT, subject)
    elif is_expected(cluster, node) and not _is_in_silent_rack(cluster, node):
        annotations = {
            "summary": f"{node.name} has stopped reporting",
            "action": "Check the node's power and network, and `systemctl status nvl-agent`.",
        }
        if node.is_off:
            annotations = {
                "summary": f"{node.name} was marked down {node.marked_down}",
                "action": "Find out why in `nvlctl events` and its BMC's log, then switch it on.",
            }
        _fire(cluster, AlertName.NODE_SILENT, node, annotations)


def update_impact(cluster: Cluster, job: Job) -> None:
    """Call when a requeued job starts: the alerts of the nodes that it lost say that it waits."""
    for alert in cluster.alerts.values():
        is_nodes = "node" in alert.subject and alert.detection is None
        if is_nodes and alert.jobs and alert.jobs[0].is_job(job):
            cluster.work.displaced[alert.subject["node"]] = job


def is_expected(cluster: ClusterView, node: Node) -> bool:
    """Whether it should be reporting. A node under repair, or drained and empty, need not be."""
    if node.is_down_by_hand or (node.failure and not node.failure.is_shared):
        return False
    is_empty = not (cluster.running_rank(node.name) or cluster.contacts[node.name].live_jobs)
    is_empty = is_empty and not outside_scheduler.plain_jobs_on(cluster, node)
    return not (node.is_fenced or (node.holds and is_empty))


def _is_in_silent_rack(cluster: ClusterView, node: Node) -> bool:
    subject = {"rack": cluster.rack_name(node.rack_id or "")}
    return alerts.is_firing(cluster, AlertName.NODE_SILENT, subject)


def _failure_notes(cluster: ClusterView, node: Node, failure: Failure) -> dict[str, str]:
    cause = failure.cause.finding
    notes = {
        "summary": f"{node.name} failed: {cause}",
        "evidence": cause.evidence,
        "action": cause.action,
    }
    if failure_history.barred_for(cluster, node):
        notes["action"] = f"Have it repaired: {explain.why_barred(cluster, node)}."
    if (count := node.line_counts.get(f"{cause.code} {cause.pci}", 0)) > 1:
        notes["repeats"] = f"The kernel logged {count:,} such lines."
    if echoes := _related_errors(cluster, node, failure):
        notes["related"] = echoes
    return notes


def _related_errors(cluster: ClusterView, node: Node, failure: Failure) -> str:
    """One bad link makes GPUs all over its rack log errors, for which nobody is blamed."""
    cause, window = failure.cause, cluster.policy.coincidence_seconds
    is_fresh = cluster.now.unix - cause.at <= window
    if node.rack_id is None or cause.finding.scope is not Scope.FABRIC or not is_fresh:
        return ""
    gpus = {
        (name, noted.finding.pci)
        for name in cluster.rack_nodes[node.rack_id] - {node.name}
        for noted in cluster.nodes[name].logged
        if noted.finding.verdict is not Verdict.FATAL
        and (noted.finding.scope is Scope.FABRIC or noted.finding.code == _CLEAN_UP)
        and cause.at - noted.at <= window
    }
    if not gpus:
        return ""
    where = f"{len(gpus)} GPUs of {len({name for name, _ in gpus})} other nodes"
    return f"{where} logged non-fatal errors at the time. They are not to blame."


def impacts(cluster: Cluster, node: Node) -> list[tuple[Job | OutsideJob, str, bool]]:
    """Each job that the node's trouble touches, what became of it, and if it needs a person."""
    own = _impact(cluster, node)
    lately = cluster.work.harmed.get(node.name, ())
    outside = {job.id: job for job in (*outside_scheduler.plain_jobs_on(cluster, node), *lately)}
    others = (job for job in outside.values() if not (own and own[0].name == job.name))
    return [*filter(None, [own]), *((job, _fate(job), False) for job in others)]


def _fate(job: OutsideJob) -> str:
    if job.requeue:
        return f"{job.name} is being requeued"
    if job.harms and job.harms[-1].attempt < job.facts.attempt:
        return f"{job.name} was requeued"
    return f"{job.name} has ended" if job.is_finished else f"{job.name} is running on it"


def _impact(cluster: Cluster, node: Node) -> tuple[Job, str, bool] | None:
    if running := cluster.running_rank(node.name):
        job = running[0]
        trouble = cluster.troubles.get(job.id)
        withheld = trouble.withheld if trouble else ""
        # A halt has paged already, once for all of its nodes.
        needs_person = bool(withheld) and not cluster.brakes.is_halted
        remaining = job.kept_gpus.get(node.name)
        stays = (
            f"goes on with {len(remaining)} of its GPUs" if remaining else "still has a rank here"
        )
        return job, withheld or f"{job.name} {stays}", needs_person
    if left := cluster.work.displaced.get(node.name):
        return (
            left,
            f"{left.name}: {left.reason}",
            left.state is JobState.PENDING and not left.spec.preemptible,
        )
    for job in filter(None, map(cluster.jobs.get, node.silent_with)):
        if job.state is JobState.PENDING and (unheard := unreachable.cut_off(cluster, job)):
            return job, f"{job.name} waits: {unreachable.explain(unheard)}", True
    return None


def _fire(cluster: Cluster, name: AlertName, node: Node, annotations: dict[str, str]) -> None:
    subject, severity = {"node": node.name}, Severity.WARNING
    annotations = alerts.earlier_notes(cluster, name, subject) | annotations
    if node.rack_id:
        annotations["rack"] = cluster.rack_name(node.rack_id)
    touched = impacts(cluster, node)[:MAX_HURT_JOBS]
    jobs = [job for job, _, _ in touched]
    if touched:
        annotations |= {"job": jobs[0].name, "impact": "; ".join(text for _, text, _ in touched)}
        severity = Severity.CRITICAL if touched[0][2] else severity
    cause = node.failure.cause.finding if node.failure else node.draining_for
    pci = cause.pci if cause else ""
    code = cause.code if cause and name is not AlertName.NODE_SILENT else ""
    alerts.fire(
        cluster, name, subject, severity, annotations, nodes=[node], pci=pci, cause=code, jobs=jobs
    )
