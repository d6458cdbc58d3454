"""Reading a trace of faults, as the times at which each node was down."""

import json
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from nvl.common.errors import BadInput
from nvl.common.text import read_text
from nvl.planning import json_input
from nvl.planning.traces.sheets import (
    MAX_BYTES,
    Sheet,
    Skipped,
    Unreadable,
    canonical,
    cell,
    describe,
    read_sheet,
)
from nvl.planning.traces.times import Clock, Times

DAY_SECONDS = 86400

_EVENTS = {"node_id": ("node",), "event_time": (), "event_type": ()}
_SPANS = {"node_id": ("node",), "start_seconds": ("start",), "end_seconds": ("end",)}


class Outage(NamedTuple):
    start_seconds: float
    #: It may equal the start. Infinite if the node never comes back.
    end_seconds: float


@dataclass(frozen=True)
class FaultTrace:
    #: By the trace's node id, in order of id and then of time. No two of a node touch.
    outages: dict[str, list[Outage]]
    #: As the trace counts them, before those that overlap are merged.
    faults: int
    last_event_seconds: float
    #: The caller must show these: see `sheets.describe`.
    skipped: list[Skipped]
    clock: Clock = Clock.RELATIVE
    #: With dates, the Unix time from which the other times count: at first, the first fault's.
    origin_seconds: float = 0

    def since(self, origin_seconds: float) -> "FaultTrace":
        """Counted from that Unix time, without the outages that had ended by then."""
        by = self.origin_seconds - origin_seconds
        outages = {
            node: [Outage(max(0, start + by), end + by) for start, end in found if end + by >= 0]
            for node, found in self.outages.items()
        }
        last = max(0, self.last_event_seconds + by)
        return replace(
            self, outages=outages, last_event_seconds=last, origin_seconds=origin_seconds
        )


class _Event(NamedTuple):
    """They sort with starts first, so that an outage of no length is one."""

    seconds: float
    is_end: bool
    place: str


def read_faults(path: Path) -> FaultTrace:
    text = read_text(path, MAX_BYTES)
    try:
        is_json = text.lstrip().startswith(("[", "{"))
        trace = _trace(_from_json(text) if is_json else read_sheet(text, _EVENTS, _SPANS))
        if trace.skipped and not trace.outages:
            raise BadInput(f"no fault could be read; {describe(trace.skipped)}")
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    return trace


def _from_json(text: str) -> Sheet:
    if text.lstrip().startswith("{"):
        raise BadInput("a trace in JSON must be a list of events, not an object")
    entries = enumerate(json_input.parse(text), 1)
    return Sheet(_EVENTS, [(f"event {number}", _cells(entry)) for number, entry in entries])


def _cells(entry: Any) -> dict[str, str]:
    if not isinstance(entry, dict):
        return {"": "it is not an object"}
    return {
        column: value.strip() if isinstance(value, str) else json.dumps(value)
        for key, value in entry.items()
        if (column := key if key in _EVENTS else canonical(key, _EVENTS))
        and type(value) in (str, int, float)
    }


def _trace(sheet: Sheet) -> FaultTrace:
    sheet.find_decimal_mark(("event_time", "start_seconds", "end_seconds"))
    unit_seconds = 1 if sheet.columns is _SPANS else DAY_SECONDS
    reader = Times(sheet, sheet.columns.keys() - {"node_id", "event_type"}, unit_seconds)
    spans: dict[str, list[Outage]] = {}
    events: dict[str, list[_Event]] = {}
    skipped = []
    for place, cells in sheet.rows:
        try:
            node = cell(cells, "node_id")
            if sheet.columns is _SPANS:
                span = _span(reader, place, cells)
                spans.setdefault(node, []).append(span)
            else:
                event = _event(reader, place, cells)
                events.setdefault(node, []).append(event)
        except Unreadable as error:
            skipped.append(Skipped(place, str(error)))
    for node, history in events.items():
        spans[node] = _pair(sorted(history), skipped)
    times = [time for found in spans.values() for span in found for time in span if time < inf]
    outages = {node: _merge(found) for node, found in sorted(spans.items()) if found}
    faults = sum(map(len, spans.values()))
    trace = FaultTrace(outages, faults, max(times, default=0), skipped, reader.clock)
    return trace if reader.clock is Clock.RELATIVE else trace.since(min(times, default=0))


def _span(times: Times, place: str, cells: dict[str, str]) -> Outage:
    start = times.read(place, cells, "start_seconds")
    end = times.read(place, cells, "end_seconds") if cells.get("end_seconds") else inf
    if end < start:
        raise Unreadable("it ends before it starts")
    return Outage(start, end)


def _event(times: Times, place: str, cells: dict[str, str]) -> _Event:
    written = cell(cells, "event_type")
    if (kind := json_input.plain_key(written)) not in ("fault_start", "fault_end"):
        raise Unreadable(f"event_type {written[:40]!r} is neither fault_start nor fault_end")
    seconds = times.read(place, cells, "event_time")
    return _Event(seconds, kind == "fault_end", place)


def _pair(history: list[_Event], skipped: list[Skipped]) -> list[Outage]:
    """A node is down until each of its faults has ended."""
    outages, starts = [], []
    for seconds, is_end, place in history:
        if not is_end:
            starts.append(seconds)
        elif starts:
            outages.append(Outage(starts.pop(), seconds))
        else:
            skipped.append(Skipped(place, "it ends a fault that never started"))
    # A fault reported twice is repaired once: one without an end of its own takes the next.
    ends = [*(outage.end_seconds for outage in outages), inf]
    return outages + [Outage(start, ends[bisect_left(ends, start)]) for start in starts]


def _merge(outages: Iterable[Outage]) -> list[Outage]:
    merged: list[Outage] = []
    for start, end in sorted(outages):
        if merged and start <= merged[-1].end_seconds:
            merged[-1] = Outage(merged[-1].start_seconds, max(end, merged[-1].end_seconds))
        else:
            merged.append(Outage(start, end))
    return merged
