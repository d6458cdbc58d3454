"""The index of incidents, and the writing of their timelines."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from nvl.core.state.alert import Incident
from nvl.core.state.events import Event, EventKind
from nvl.core.state.inputs import NotFound
from nvl.core.state.policy import MAX_CLOSED_INCIDENTS

# A long timeline loses entries from its middle.
_MAX_FIRST_ENTRIES, _MAX_LAST_ENTRIES = 40, 20
_RECENT_EVENTS = 16
# Where each of many nodes does the same thing, only the first few entries are recorded.
_MAX_ALIKE_ENTRIES = 3


class Incidents:
    def __init__(self) -> None:
        #: By number, oldest first.
        self.all: dict[int, Incident] = {}
        #: By the key of its alert.
        self.open: dict[str, Incident] = {}
        self._closed: deque[int] = deque()
        self._open_by_node: dict[str, list[Incident]] = {}
        # An alert follows the events that it is about, so a new timeline starts from these.
        self._recent: dict[str, tuple[Event, ...]] = {}

    def find(self, name: str) -> Incident:
        """By its number; or a node's or rack's latest; or with no name, the latest of all."""
        for incident in reversed(self.all.values()):
            alert = incident.alert
            if name in ("", str(incident.number), *alert.subject.values(), *incident.nodes):
                return incident
        for incident in reversed(self.all.values()):
            if name == incident.alert.rack:
                return incident
        what = f"{name[:80]!r} has no incident on record" if name else "there has been no incident"
        raise NotFound(f"{what}; `nvlctl incident list` shows them")

    def add(self, incident: Incident) -> None:
        self.all[incident.number] = incident
        if incident.alert.ends_at is not None:
            self._closed.append(incident.number)
            return
        self.open[incident.alert.key] = incident
        for node in incident.nodes:
            self._open_by_node.setdefault(node, []).append(incident)

    def begin(self, incident: Incident, since: float) -> None:
        """Add it, with what has lately happened to its nodes."""
        self.add(incident)
        earlier = {
            event.sequence: event
            for node in incident.nodes
            for event in self._recent.get(node, ())
            if event.at >= since and event.kind != EventKind.NODE_JOINED
        }
        for _, event in sorted(earlier.items()):
            append(incident, event)

    def close(self, incident: Incident) -> Iterable[Incident]:
        """Returns those that this pushed past the bound, which are forgotten."""
        del self.open[incident.alert.key]
        for node in incident.nodes:
            others = [i for i in self._open_by_node.pop(node) if i is not incident]
            if others:
                self._open_by_node[node] = others
        self._closed.append(incident.number)
        excess = len(self._closed) - MAX_CLOSED_INCIDENTS
        return [self.all.pop(self._closed.popleft()) for _ in range(excess)]

    def record(self, event: Event) -> Iterable[Incident]:
        """Returns the incidents whose timelines gained the event."""
        touched: dict[int, Incident] = {}
        for node in event.nodes:
            self._recent[node] = (*self._recent.get(node, ())[1 - _RECENT_EVENTS :], event)
            for incident in self._open_by_node.get(node, ()):
                touched[incident.number] = incident
        for incident in touched.values():
            append(incident, event)
        return touched.values()

    def forget_node(self, node: str) -> None:
        self._recent.pop(node, None)


def append(incident: Incident, event: Event) -> None:
    is_routine = len(incident.nodes) > 1 and len(event.nodes) == 1
    if (
        is_routine
        and sum(entry.kind == event.kind for entry in incident.timeline) >= _MAX_ALIKE_ENTRIES
    ):
        incident.left_out += 1
        return
    incident.timeline.append(replace(event, nodes=()))
    if len(incident.timeline) > _MAX_FIRST_ENTRIES + _MAX_LAST_ENTRIES:
        del incident.timeline[_MAX_FIRST_ENTRIES]
        incident.left_out += 1
