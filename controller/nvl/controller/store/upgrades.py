"""Filling in the fields that records have gained, from what an earlier release stored."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from nvl.core.state.alert import (
    FABRIC_DOWN,
    Alert,
    AlertName,
    Detection,
    HurtJob,
    Incident,
    Severity,
)
from nvl.core.state.findings import Verdict
from nvl.core.state.holdings import Span
from nvl.core.state.job import Job, JobState, members_of
from nvl.core.state.node import Node
from nvl.core.state.records import Record

_SPORADIC = "sporadic_"


def upgraded(records: Iterable[Record]) -> Iterator[Record]:
    """Nodes must come before jobs."""
    gpus: dict[str, int] = {}
    for record in records:
        if isinstance(record, Node):
            gpus[record.name] = len(record.hardware.gpus)
        elif isinstance(record, Job) and not record.holdings.spans:
            _add_holdings(record, gpus)
        elif isinstance(record, Incident):
            record.alert = _alert(record.alert)
            record.cause = record.cause or _cause(record.alert)
        yield _alert(record) if isinstance(record, Alert) else record


def _add_holdings(job: Job, gpus: Mapping[str, int]) -> None:
    """Release 0.1.0 knew for how long a job had run, but not when, and only its present spares."""

    def count(names: Iterable[str]) -> int:
        # A node that has been removed was most likely built as the others are.
        return sum(gpus[n] if n in gpus else max(gpus.values(), default=0) for n in names)

    if job.started_at is None or not (members := count(job.ranks)):
        return
    stopped_at = job.running_since or job.requeued_at or job.finished_at or job.goodput.since or 0
    if job.ran_seconds and stopped_at > job.started_at:
        share = min(1, job.ran_seconds / (stopped_at - job.started_at))
        job.holdings.spans.append(Span(job.started_at, members * share, 0))
    slices = {} if job.is_finished else job.slices
    held = count(members_of(slices)) + count(n for part in slices.values() for n in part.spares)
    working = members if job.state is JobState.RUNNING else 0
    job.holdings.note(stopped_at, working, held - working)


def _cause(alert: Alert) -> str:
    """Release 0.1.0 had it only in the summary."""
    if alert.name is AlertName.RACK_FABRIC_FAULT and alert.severity is Severity.CRITICAL:
        return FABRIC_DOWN
    found = re.search(r"\b(S?Xid) ([0-9]+)", alert.annotations.get("summary", ""))
    return f"{found[1].lower()}_{found[2]}" if found and alert.name is AlertName.NODE_FAILED else ""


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
