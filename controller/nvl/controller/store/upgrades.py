"""Filling in the fields that records have gained, from what an earlier release stored."""

from dataclasses import replace

from nvl.core.state.alert import Alert, Detection, HurtJob, Incident
from nvl.core.state.findings import Verdict
from nvl.core.state.records import Record

_SPORADIC = "sporadic_"


def upgraded(record: Record) -> Record:
    if isinstance(record, Incident):
        record.alert = _alert(record.alert)
    return _alert(record) if isinstance(record, Alert) else record


def _alert(alert: Alert) -> Alert:
    """Release 0.1.0 had the hurt jobs and the detector's findings only in annotations."""
    notes = alert.annotations
    if not alert.jobs and (names := notes.get("jobs") or notes.get("job")):
        alert = replace(alert, jobs=tuple(map(HurtJob, names.split(", "))))
    if alert.detection is None and "symptoms" in notes:
        words = notes["symptoms"].split(", ")
        detection = Detection(
            tuple(word.removeprefix(_SPORADIC) for word in words),
            tuple(word.removeprefix(_SPORADIC) for word in words if word.startswith(_SPORADIC)),
            Verdict(notes["verdict"]) if "verdict" in notes else None,
        )
        alert = replace(alert, detection=detection)
    return alert
