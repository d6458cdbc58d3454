"""Firing and resolving alerts. An alert that is already firing is not sent again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from nvl.core.alerts import silences
from nvl.core.state import incidents
from nvl.core.state.alert import (
    Alert,
    AlertName,
    Detection,
    HurtJob,
    Incident,
    Part,
    Severity,
    alert_key,
)
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.job import Job
from nvl.core.state.node import Node
from nvl.core.state.outside_job import OutsideJob
from nvl.core.state.policy import MAX_HURT_JOBS
from nvl.core.state.view import ClusterView

_MAX_PARTS = 36
_NOTES_ON_JOBS = ("job", "jobs", "impact")


def fire(
    cluster: Cluster,
    name: AlertName,
    subject: Mapping[str, str],
    severity: Severity,
    annotations: Mapping[str, str],
    *,
    nodes: Sequence[Node] = (),
    pci: str = "",
    shared_part: str = "",
    cause: str = "",
    jobs: Iterable[Job | OutsideJob] = (),
    detection: Detection | None = None,
) -> None:
    """An alert that concerns `nodes` is an incident.

    It blames `shared_part`, if there is one, and otherwise the nodes, and their GPU at `pci`.
    `jobs` are those that it hurts now.
    """
    key = alert_key(name, subject)
    firing, incident = cluster.alerts.get(key), cluster.incidents.open.get(key)
    notes = {**annotations, "runbook_url": f"{cluster.policy.runbook_url}#{name.lower()}"}
    if incident or nodes:
        notes["incident"] = str(incident.number if incident else cluster.counters.incident + 1)
    is_news = not firing or (firing.severity, severity) == (Severity.WARNING, Severity.CRITICAL)
    if firing and not is_news:
        alert = replace(firing, annotations=notes)
    else:
        now, warned_at = cluster.now.unix, firing.starts_at if firing else None
        rack = firing.rack if firing else _rack_of(cluster, subject, nodes)
        alert = Alert(name, dict(subject), severity, notes, now, warned_at=warned_at, rack=rack)
        alert = silences.apply(cluster, alert, firing)
    alert = replace(alert, jobs=hurt_jobs(firing, jobs), detection=detection)
    if alert == firing:
        return
    cluster.save(alert)
    if incident:
        incident.alert = alert
        if shared_part and incident.sharers:
            incident.parts = [_shared_part(shared_part, nodes)]
        cluster.save(incident)
    elif shared_part:
        sharers = [node.name for node in nodes[:_MAX_PARTS]]
        _open_incident(cluster, alert, [_shared_part(shared_part, nodes)], sharers)
    elif nodes:
        _open_incident(cluster, alert, [_part(node, pci) for node in nodes[:_MAX_PARTS]], [])
    if cause and key in cluster.incidents.open:
        cluster.incidents.open[key].cause = cause
    if is_news:
        cluster.changes.notices.append(alert)
        _log(cluster, EventKind.ALERT_FIRED, alert, f"{name} fired")


def resolve(cluster: Cluster, name: AlertName, subject: Mapping[str, str]) -> None:
    alert = cluster.alerts.get(alert_key(name, subject))
    if alert is None:
        return
    cluster.delete(alert)
    ended = replace(alert, ends_at=cluster.now.unix)
    cluster.changes.notices.append(ended)
    if alert.warned_at is not None:
        # Receivers know an alert by its labels, so to them the warning is still firing.
        warning = replace(ended, severity=Severity.WARNING, starts_at=alert.warned_at)
        cluster.changes.notices.append(warning)
    _log(cluster, EventKind.ALERT_RESOLVED, alert, f"{name} resolved")
    if incident := cluster.incidents.open.get(alert.key):
        incident.alert = ended
        cluster.save(incident)
        for old in cluster.incidents.close(incident):
            cluster.delete(old)


def hurt_jobs(earlier: Alert | None, jobs: Iterable[Job | OutsideJob]) -> tuple[HurtJob, ...]:
    """Jobs that have since left the part stay on the list: having to leave is how it hurt them."""
    hurt = {job.id: job for job in jobs}.values()
    left = [old for old in (earlier.jobs if earlier else ()) if not any(map(old.is_job, hurt))]
    return (*(HurtJob(job.name, job.id) for job in hurt), *left)[:MAX_HURT_JOBS]


def unname(cluster: Cluster, job: OutsideJob, since: float) -> None:
    """Take the job off the alerts that began after that time, by which it had in fact ended."""
    for alert in [*cluster.alerts.values()]:
        others = tuple(hurt for hurt in alert.jobs if not hurt.is_job(job))
        if others != alert.jobs and (alert.warned_at or alert.starts_at) > since:
            notes = {k: v for k, v in alert.annotations.items() if k not in _NOTES_ON_JOBS}
            cluster.save(corrected := replace(alert, jobs=others, annotations=notes))
            if incident := cluster.incidents.open.get(alert.key):
                incident.alert = corrected
                cluster.save(incident)


def earlier_notes(
    cluster: ClusterView, name: AlertName, subject: Mapping[str, str]
) -> dict[str, str]:
    firing = cluster.alerts.get(alert_key(name, subject))
    return dict(firing.annotations) if firing else {}


def is_firing(cluster: ClusterView, name: AlertName, subject: Mapping[str, str]) -> bool:
    return alert_key(name, subject) in cluster.alerts


def _rack_of(cluster: ClusterView, subject: Mapping[str, str], nodes: Sequence[Node]) -> str:
    """The one rack within which the alert lies, unless its subject names it."""
    if "rack" in subject:
        return ""
    rack_ids = {node.rack_id for node in nodes}
    if node := cluster.nodes.get(subject.get("node", "")):
        rack_ids = {node.rack_id}
    elif job := cluster.latest_by_name.get(subject.get("job", "")):
        rack_ids = {part.rack_id for part in job.slices.values()}
    elif outside := cluster.outside.by_name.get(subject.get("job", "")):
        rack_ids = {node.rack_id for node in map(cluster.nodes.get, outside.facts.nodes) if node}
    names = {cluster.rack_name(rack_id) if rack_id else "" for rack_id in rack_ids}
    return names.pop() if len(names) == 1 else ""


def _open_incident(cluster: Cluster, alert: Alert, parts: list[Part], sharers: list[str]) -> None:
    cluster.counters.incident += 1
    cluster.save(cluster.counters)
    incident = Incident(cluster.counters.incident, alert, parts, sharers=sharers)
    cluster.incidents.begin(incident, cluster.now.unix - cluster.policy.coincidence_seconds)
    cluster.save(incident)


def _part(node: Node, pci: str) -> Part:
    hardware = node.hardware
    gpu = next((gpu for gpu in hardware.gpus if pci and gpu.pci == pci), None)
    place = hardware.chassis_serial, hardware.tray, hardware.slot
    return Part(node.name, node.serial, *place, hardware.driver_version, gpu)


def _shared_part(name: str, nodes: Sequence[Node]) -> Part:
    serials = {node.hardware.chassis_serial for node in nodes}
    return Part("", "", serials.pop() if len(serials) == 1 else "", None, None, "", None, name)


def _log(cluster: Cluster, kind: EventKind, alert: Alert, what: str) -> None:
    name = alert.subject.get("job", "")
    cluster.log(
        kind,
        f"{what}: {alert.annotations.get('summary', '')}",
        job=cluster.latest_by_name.get(name) or cluster.outside.by_name.get(name),
        nodes=[alert.subject["node"]] if "node" in alert.subject else [],
    )
    if "node" not in alert.subject and (incident := cluster.incidents.open.get(alert.key)):
        incidents.append(incident, cluster.changes.events[-1])
