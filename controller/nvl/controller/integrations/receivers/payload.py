"""Alerts as receivers take them: Alertmanager's webhook and its API, and Slack's messages."""

import html
import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from nvl.common.text import printable, shorten
from nvl.core.state.alert import Alert

# Go's zero time, which Alertmanager sends for an alert that has not ended.
_NOT_ENDED = "0001-01-01T00:00:00Z"
_SLACK_NOTES = ("impact", "evidence", "action", "runbook_url")
_SLACK_LINE_LENGTH = 300


def fingerprint(labels: Mapping[str, str]) -> str:
    """Prometheus's identity for a set of labels: their 64-bit FNV-1a hash."""
    digest = 0xCBF29CE484222325
    for name, value in sorted(labels.items()):
        for byte in b"%b\xff%b\xff" % (name.encode(), value.encode()):
            digest = (digest ^ byte) * 0x100000001B3 % 2**64
    return f"{digest:016x}"


def webhook_entry(alert: Alert) -> dict[str, object]:
    return {
        "status": "firing" if alert.ends_at is None else "resolved",
        "labels": alert.labels,
        "annotations": alert.annotations,
        "startsAt": rfc3339(alert.starts_at),
        "endsAt": _NOT_ENDED if alert.ends_at is None else rfc3339(alert.ends_at),
        "generatorURL": "",
        "fingerprint": fingerprint(alert.labels),
    }


def webhook_body(alert: Alert) -> bytes:
    entry = webhook_entry(alert)
    group = {"alertname": alert.name.value, **alert.subject}
    matchers = ", ".join(f"{name}={json.dumps(value)}" for name, value in sorted(group.items()))
    body = {
        "version": "4",
        "groupKey": f"{{}}:{{{matchers}}}",
        "truncatedAlerts": 0,
        "status": entry["status"],
        "receiver": "nvlctl",
        "groupLabels": group,
        "commonLabels": alert.labels,
        "commonAnnotations": alert.annotations,
        "externalURL": "",
        "alerts": [entry],
    }
    return json.dumps(body).encode()


def alertmanager_body(alerts: Iterable[Alert], valid_until: float) -> bytes:
    """For its v2 API. A firing alert resolves at `valid_until` unless it is sent again."""
    return json.dumps(
        [
            {
                "labels": alert.labels,
                "annotations": alert.annotations,
                "startsAt": rfc3339(alert.starts_at),
                # It refuses an end before the start, which a clock that was set back would give.
                "endsAt": rfc3339(max(alert.starts_at, alert.ends_at or valid_until)),
            }
            for alert in alerts
        ]
    ).encode()


def slack_body(alerts: Iterable[Alert]) -> bytes:
    """With no markup, so that nothing in a reason or log line can format, link or mention."""
    text = html.escape("\n\n".join(map(_slack_text, alerts)), quote=False)
    return json.dumps({"text": text, "mrkdwn": False, "unfurl_links": False}).encode()


def _slack_text(alert: Alert) -> str:
    notes, is_firing = alert.annotations, alert.ends_at is None
    state = alert.severity.upper() if is_firing else "RESOLVED"
    lines = [f"[{state}] {alert.name}: {notes.get('summary', '')}"]
    if is_firing:
        lines += [f"{name}: {notes[name]}" for name in _SLACK_NOTES if notes.get(name)]
    return "\n".join(shorten(printable(line), _SLACK_LINE_LENGTH) for line in lines)


def rfc3339(unix: float) -> str:
    moment = datetime.fromtimestamp(unix, UTC).replace(tzinfo=None)
    return moment.isoformat(timespec="milliseconds") + "Z"
