"""Acting on what the scale-out detector blames: the alert, the node's health, and placement.

Only a cause that names a node can cost that node anything, so one that a leaf or a rail shares
never fails nodes one by one. Such a cause makes placement choose its racks last.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from nvl.core.alerts import alerts
from nvl.core.nodes import failure_history, health, outside_scheduler
from nvl.core.state.alert import AlertName, alert_key
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.inputs import CablingImported, ScaleOutFault, ScaleOutFaultEnded
from nvl.core.state.job import Job
from nvl.core.state.node import Node, natural
from nvl.core.state.outside_job import Harm, HarmKind, OutsideJob
from nvl.core.state.policy import MAX_HURT_JOBS
from nvl.core.state.view import ClusterView

_CODE = "scale_out_port"
# A failing switch may take one port down first, so a recent failure of that port's node is
# withdrawn. An older failure is the node's own.
_WITHDRAW_WITHIN_SECONDS = 600
_WAY_BACK = "Once it is repaired, reboot the node or run `nvlctl node clear {}`."


def take_fault(cluster: Cluster, fault: ScaleOutFault) -> None:
    """The same fault may be told again, with other figures, nodes or a new verdict."""
    nodes = [cluster.nodes[name] for name in fault.nodes if name in cluster.nodes]
    if not nodes:
        return
    key = alert_key(fault.name, fault.subject)
    jobs = _running_on(cluster, nodes)
    notes = fault.annotations | _impact(cluster, key, jobs)
    _note_harms(cluster, fault, key, nodes)
    shared_part = ""
    if "node" in fault.subject:
        node = nodes[0]
        _set_finding(cluster, node, key, _finding(fault, node))
        if node.rack_id:
            notes["rack"] = cluster.rack_name(node.rack_id)
    else:
        _set_racks(cluster, key, {node.rack_id for node in nodes})
        shared_part = ", ".join(f"{label} {value}" for label, value in fault.subject.items())
        shared_part = shared_part or "the scale-out network"
    alerts.fire(
        cluster,
        fault.name,
        fault.subject,
        fault.severity,
        notes,
        nodes=nodes,
        shared_part=shared_part,
        jobs=(job for job, _ in jobs),
        detection=fault.detection,
    )


def take_end(cluster: Cluster, end: ScaleOutFaultEnded) -> None:
    key = alert_key(end.name, end.subject)
    if node := cluster.nodes.get(end.subject.get("node", "")):
        _set_finding(cluster, node, key, None)
        if end.has_widened:
            _withdraw_failure(cluster, node)
    else:
        _set_racks(cluster, key, ())
    alerts.resolve(cluster, end.name, end.subject)


def take_import(cluster: Cluster, news: CablingImported) -> None:
    message = f"cabling imported: {news.cables:,} cables on {news.leaves:,} leaves"
    cluster.log(EventKind.CABLING_IMPORTED, message, actor=news.actor, evidence=news.source)


def review(cluster: Cluster, node: Node) -> None:
    """Fail the node if a port has a fatal finding.

    A node that is still booting is not failed yet, since its links may still come up.
    """
    if not node.port_findings or node.not_ready:
        return
    fatal = next((f for f in node.port_findings.values() if f.verdict is Verdict.FATAL), None)
    if fatal and (node.failure is None or node.failure.clean_since is not None):
        health.fail(cluster, node, fatal, node.boot_id)


def _finding(fault: ScaleOutFault, node: Node) -> Finding | None:
    if (verdict := fault.detection.verdict) is None or fault.name is AlertName.CONGESTION:
        return None
    summary, evidence, action = (fault.annotations[n] for n in ("summary", "evidence", "action"))
    if verdict is Verdict.FATAL:
        action = f"{action} {_WAY_BACK.format(node.name)}"
    summary = summary.replace(f" on {node.name}", "", 1)
    return Finding(_CODE, verdict, summary, evidence=evidence, action=action)


def _set_finding(cluster: Cluster, node: Node, key: str, finding: Finding | None) -> None:
    earlier = node.port_findings.get(key)
    if finding == earlier:
        return
    if finding is None:
        del node.port_findings[key]
    else:
        node.port_findings[key] = finding
    cluster.save(node)
    is_news = earlier is None or (finding and finding.verdict is not earlier.verdict)
    # A fatal one is logged as its node's failure.
    if finding and is_news and finding.verdict is not Verdict.FATAL:
        health.log_finding(cluster, node, finding)


def _withdraw_failure(cluster: Cluster, node: Node) -> None:
    cause = node.failure.cause if node.failure and node.awaits_reset else None
    if cause is None or cause.finding.code != _CODE or node.first(Verdict.FATAL):
        return
    if cluster.now.unix - cause.at < _WITHDRAW_WITHIN_SECONDS:
        failure_history.uncount_last_failure(cluster, node)
        node.failure = None
        message = f"{node.name} is not to blame: a fault in a shared part explains its failure"
        health.note(cluster, node, EventKind.NODE_ABSOLVED, message)


def _set_racks(cluster: Cluster, key: str, rack_ids: Collection[str | None]) -> None:
    for rack in cluster.racks.values():
        if (key in rack.scale_out_alerts) != (rack.id in rack_ids):
            rack.scale_out_alerts = sorted({*rack.scale_out_alerts} ^ {key})
            cluster.save(rack)


def _note_harms(cluster: Cluster, fault: ScaleOutFault, key: str, nodes: Sequence[Node]) -> None:
    summary, now = fault.annotations["summary"], cluster.now.unix
    for job in {job.id: job for node in nodes for job in cluster.outside.on(node.name)}.values():
        if job.add_harm(Harm(HarmKind.LESSER, key, _CODE, summary, now, job.facts.attempt)):
            cluster.save(job)


def _running_on(cluster: ClusterView, nodes: Sequence[Node]) -> list[tuple[Job | OutsideJob, int]]:
    """Each job with how many of these nodes it has, the most first."""
    found: list[Job | OutsideJob] = []
    for node in nodes:
        running = cluster.running_rank(node.name)
        found += [
            *(running[:1] if running else ()),
            *outside_scheduler.plain_jobs_on(cluster, node),
        ]
    jobs, counts = {job.id: job for job in found}, Counter(job.id for job in found)
    pairs = [(jobs[job_id], count) for job_id, count in counts.items()]
    return sorted(pairs, key=lambda each: (-each[1], natural(each[0].name)))


def _size(job: Job | OutsideJob) -> int:
    return job.spec.nodes if isinstance(job, Job) else len(job.facts.nodes)


def _impact(
    cluster: ClusterView, key: str, jobs: Sequence[tuple[Job | OutsideJob, int]]
) -> dict[str, str]:
    hurt = [
        f"{job.name} ({count:,} of {_size(job):,} nodes)" for job, count in jobs[:MAX_HURT_JOBS]
    ]
    if len(jobs) > len(hurt):
        hurt.append(f"{len(jobs) - len(hurt):,} more")
    notes = {"impact": f"It hurts {', '.join(hurt)}." if hurt else "No job is running on it."}
    if ever := alerts.hurt_jobs(cluster.alerts.get(key), (job for job, _ in jobs)):
        notes["jobs"] = ", ".join(dict.fromkeys(job.name for job in ever))
    return notes
