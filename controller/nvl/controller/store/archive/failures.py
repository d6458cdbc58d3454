"""Adding up failures and downtime by part and cause, for a vendor."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from nvl.core.state.alert import FABRIC_DOWN, AlertName, Incident, Part, Severity
from nvl.core.state.events import EventKind

#: The alerts that keep new work off their part. Where two overlap, the earlier here has the time.
_OUTAGES = (
    AlertName.NODE_FAILED,
    AlertName.NODE_DRAINING,
    AlertName.NODE_SILENT,
    AlertName.FACILITY,
    AlertName.SHARED_HOST_FAULT,
)


class Fault(NamedTuple):
    """All that the report needs of an incident, for one of its parts."""

    part: Part
    cause: str
    since: float
    #: None while it is open.
    until: float | None
    #: Its place in `_OUTAGES`. None if the part stayed in service.
    outage: int | None
    number: int
    ticket: str

    @property
    def unit(self) -> tuple[str, ...]:
        """What is out of service. A tray is the same tray under another node's name."""
        part = self.part
        return (part.serial or part.node,) if part.node else (part.chassis_serial, part.name)


@dataclass(slots=True)
class Line:
    """One part's faults of one cause, oldest first."""

    faults: list[Fault] = field(default_factory=list)
    #: Those that began in the period.
    failures: int = 0
    down_seconds: float = 0


def faults_of(incident: Incident) -> Iterator[Fault]:
    """Congestion is no fault, and a node that was absolved had only shown a shared part's fault."""
    alert, since = incident.alert, incident.opened_at
    is_absolved = alert.name is AlertName.NODE_FAILED and any(
        event.kind is EventKind.NODE_ABSOLVED and event.at >= since for event in incident.timeline
    )
    if is_absolved or alert.name is AlertName.CONGESTION:
        return
    symptoms = alert.detection.symptoms if alert.detection else ()
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", alert.name).lower()
    cause = incident.cause or (f"scale_out_{symptoms[0]}" if symptoms else name)
    outage = _OUTAGES.index(alert.name) if alert.name in _OUTAGES else None
    if incident.cause == FABRIC_DOWN:
        outage = 0
    elif alert.name is AlertName.SHARED_HOST_FAULT and alert.severity is Severity.CRITICAL:
        # Too many nodes had it to keep work off them.
        outage = None
    for part in incident.parts:
        yield Fault(part, cause, since, alert.ends_at, outage, incident.number, incident.ticket)


def add_up(faults: Iterable[Fault], since: float, until: float, now: float) -> list[Line]:
    """The longest downtime first."""
    lines = defaultdict[object, Line](Line)
    outages = defaultdict[object, list[_Outage]](list)
    for fault in sorted(faults, key=lambda fault: fault.since):
        start, end = max(fault.since, since), min(fault.until or now, until)
        has_begun = since <= fault.since < until
        if has_begun or start < end:
            gpu = fault.part.gpu
            line = lines[fault.unit, gpu and (gpu.uuid or gpu.pci), fault.cause]
            line.faults.append(fault)
            line.failures += has_begun
            if fault.outage is not None and start < end:
                outages[fault.unit].append(_Outage(start, end, fault.outage, line))
    for of_one_unit in outages.values():
        _share_out(of_one_unit)
    return sorted(lines.values(), key=lambda line: (-line.down_seconds, -line.failures))


class _Outage(NamedTuple):
    start: float
    end: float
    precedence: int
    line: Line


def _share_out(outages: list[_Outage]) -> None:
    """Gives each moment to one of them. They are in order of their starts."""
    moments = sorted({at for outage in outages for at in (outage.start, outage.end)})
    coming, current = outages[::-1], list[_Outage]()
    for start, end in pairwise(moments):
        while coming and coming[-1].start <= start:
            current.append(coming.pop())
        if current := [outage for outage in current if outage.end > start]:
            min(current, key=lambda outage: outage.precedence).line.down_seconds += end - start
