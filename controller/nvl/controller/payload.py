"""An alert as the body of Alertmanager's webhook, version 4."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime

from nvl.core.records import Alert

# Go's zero time, which Alertmanager sends for an alert that has not ended.
_NOT_ENDED = "0001-01-01T00:00:00Z"


def fingerprint(labels: Mapping[str, str]) -> str:
    """Prometheus's identity for a set of labels: their 64-bit FNV-1a hash."""
    digest = 0xCBF29CE484222325
    for name, value in sorted(labels.items()):
        for byte in b"%b\xff%b\xff" % (name.encode(), value.encode()):
            digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return f"{digest:016x}"


def webhook_body(alert: Alert) -> bytes:
    status = "firing" if alert.ends_at is None else "resolved"
    group = {"alertname": alert.name.value, **alert.subject}
    matchers = ", ".join(f"{name}={json.dumps(value)}" for name, value in sorted(group.items()))
    body = {
        "version": "4",
        "groupKey": f"{{}}:{{{matchers}}}",
        "truncatedAlerts": 0,
        "status": status,
        "receiver": "nvlctl",
        "groupLabels": group,
        "commonLabels": alert.labels,
        "commonAnnotations": alert.annotations,
        "externalURL": "",
        "alerts": [
            {
                "status": status,
                "labels": alert.labels,
                "annotations": alert.annotations,
                "startsAt": _rfc3339(alert.starts_at),
                "endsAt": _NOT_ENDED if alert.ends_at is None else _rfc3339(alert.ends_at),
                "generatorURL": "",
                "fingerprint": fingerprint(alert.labels),
            }
        ],
    }
    return json.dumps(body).encode()


def _rfc3339(unix: float) -> str:
    moment = datetime.fromtimestamp(unix, UTC).replace(tzinfo=None)
    return moment.isoformat(timespec="milliseconds") + "Z"
