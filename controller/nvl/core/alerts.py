"""Firing and resolving alerts. Firing one that already fires tells nobody twice."""

from collections.abc import Mapping
from dataclasses import replace

from nvl.core.cluster import Cluster
from nvl.core.records import Alert, AlertName, Severity, alert_key


def fire(
    cluster: Cluster,
    name: AlertName,
    subject: Mapping[str, str],
    severity: Severity,
    annotations: Mapping[str, str],
) -> None:
    firing = cluster.alerts.get(alert_key(name, subject))
    if firing and (firing.severity, severity) != (Severity.WARNING, Severity.CRITICAL):
        alert = replace(firing, annotations=dict(annotations))
    else:
        now, warned_at = cluster.now.unix, firing.starts_at if firing else None
        alert = Alert(name, dict(subject), severity, dict(annotations), now, warned_at=warned_at)
        cluster.changes.notices.append(alert)
        _log(cluster, "alert_fired", alert, f"{name} fired")
    if alert != firing:
        cluster.alerts[alert.key] = alert
        cluster.save(alert)


def resolve(cluster: Cluster, name: AlertName, subject: Mapping[str, str]) -> None:
    alert = cluster.alerts.pop(alert_key(name, subject), None)
    if alert:
        cluster.delete(alert)
        ended = replace(alert, ends_at=cluster.now.unix)
        cluster.changes.notices.append(ended)
        if alert.warned_at is not None:
            # Receivers know an alert by its labels, so to them the warning is still firing.
            warning = replace(ended, severity=Severity.WARNING, starts_at=alert.warned_at)
            cluster.changes.notices.append(warning)
        _log(cluster, "alert_resolved", alert, f"{name} resolved")


def _log(cluster: Cluster, kind: str, alert: Alert, what: str) -> None:
    cluster.log(
        kind,
        f"{what}: {alert.annotations.get('summary', '')}",
        job=cluster.latest_by_name.get(alert.subject.get("job", "")),
        nodes=[alert.subject["node"]] if "node" in alert.subject else [],
    )
