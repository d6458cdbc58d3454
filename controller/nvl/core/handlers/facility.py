"""A facility's signals, such as a coolant leak: each holds or empties a rack, within the budget."""

from collections.abc import Iterator

from nvl.core.alerts import alerts, brakes
from nvl.core.state.alert import AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import EventKind
from nvl.core.state.inputs import FacilitySignal, NotFound, Refused
from nvl.core.state.node import Hold, Node
from nvl.core.state.site import Alarm, Response
from nvl.core.state.view import ClusterView

MAX_ALARMS = 256


def alarm_key(signal: str, rack: str) -> str:
    return f"{signal}/{rack}"


def take_signal(cluster: Cluster, signal: FacilitySignal) -> None:
    """Sensors repeat themselves, and only a change counts."""
    alarms, key = cluster.site.alarms, alarm_key(signal.signal, signal.rack)
    response = cluster.policy.signals.get(signal.signal)
    if response is None:
        raise NotFound(f"no signal is named {signal.signal}")
    if alarm := alarms.get(key):
        sources = {signal.source} - {""}
        sources = alarm.sources | sources if signal.is_on else alarm.sources - sources
        if not (signal.is_on or sources):
            _end(cluster, key, "has cleared", lifts=not response.latches)
        elif sources != alarm.sources:
            alarm.sources = sources
            alarm.evidence = signal.evidence if signal.is_on else alarm.evidence
            cluster.save(cluster.site)
        return
    nodes = cluster.nodes_in(signal.rack)
    if not signal.is_on:
        return
    if len(alarms) >= MAX_ALARMS:
        raise Refused(f"{MAX_ALARMS:,} alarms are on already")
    alarm = alarms[key] = Alarm(signal.signal, signal.rack, signal.evidence)
    alarm.sources = {signal.source} - {""}
    cluster.save(cluster.site)
    message = f"{alarm.signal} in {alarm.rack}"
    cluster.log(EventKind.FACILITY_ALARM, message, actor=_owner(alarm), evidence=alarm.evidence)
    brakes.charge(cluster, [node for node in nodes if not node.failure])
    for node in nodes:
        cluster.work.nodes.add(node.name)
    _respond(cluster, alarm)


def review(cluster: Cluster) -> None:
    """Make the holds that were withheld, and those of nodes that have joined a rack since."""
    for key, alarm in list(cluster.site.alarms.items()):
        if alarm.signal not in cluster.policy.signals:
            _end(cluster, key, "is no longer in the config", lifts=False)
        elif alarm.sources and not any(_is_in(cluster, name, alarm.rack) for name in alarm.sources):
            _end(cluster, key, "came from a node that is no longer there", lifts=False)
        elif cluster.changes.records or cluster.work.racks:
            # A new controller's first step may change nothing, but has every rack to review.
            _respond(cluster, alarm)


def _is_in(cluster: ClusterView, name: str, rack: str) -> bool:
    node = cluster.nodes.get(name)
    return node is not None and cluster.rack_name(node.rack_id or "") == rack


def _nodes_of(cluster: ClusterView, alarm: Alarm) -> list[Node]:
    """Its rack may have been renamed or removed."""
    try:
        return cluster.nodes_in(alarm.rack)
    except NotFound:
        return []


def withheld(cluster: ClusterView) -> Iterator[str]:
    for alarm in cluster.site.alarms.values():
        if why := _why_withheld(cluster, alarm, _nodes_of(cluster, alarm)):
            yield why


def _why_withheld(cluster: ClusterView, alarm: Alarm, nodes: list[Node]) -> str:
    response, stopped = cluster.policy.signals.get(alarm.signal), brakes.why_stopped(cluster)
    if not (response and stopped) or all(node.name in alarm.held for node in nodes):
        return ""
    what = "evacuation" if response.evacuates else "a hold"
    return f"{what} of {alarm.rack} for {alarm.signal} is withheld {stopped}"


def _respond(cluster: Cluster, alarm: Alarm) -> None:
    """Hold the nodes that it has yet to, and bring its alert up to date."""
    response, nodes = cluster.policy.signals[alarm.signal], _nodes_of(cluster, alarm)
    where = ", ".join(sorted(alarm.sources)) or "the facility's own system"
    action = f"Find the cause in {where}."
    if impact := _why_withheld(cluster, alarm, nodes):
        action += f" `nvlctl node drain --rack {alarm.rack} --deadline 0` empties the rack."
    else:
        if unheld := [node for node in nodes if node.name not in alarm.held]:
            _hold(cluster, alarm, response, unheld)
        impact = "The rack takes no new work" + ", and is being emptied" * response.evacuates
        if lifted := sum(_owner(alarm) not in node.holds for node in nodes):
            impact = f"A person has lifted its holds on {lifted} of the rack's {len(nodes)} nodes"
    notes = {
        "summary": f"the facility signals {alarm.signal} in {alarm.rack}",
        "evidence": alarm.evidence,
        "impact": impact,
        "action": action,
    }
    name, subject, part = AlertName.FACILITY, _subject(alarm), f"the facility at {alarm.rack}"
    alerts.fire(cluster, name, subject, Severity.CRITICAL, notes, nodes=nodes, shared_part=part)


def _hold(cluster: Cluster, alarm: Alarm, response: Response, nodes: list[Node]) -> None:
    """A deadline that has come takes work off a node, and requeues what has nowhere to go."""
    now, names = cluster.now.unix, [node.name for node in nodes]
    hold = Hold(f"{alarm.signal} in {alarm.rack}", now, now if response.evacuates else None)
    for node in nodes:
        node.holds[_owner(alarm)] = hold
        cluster.save(node)
    alarm.held.update(names)
    cluster.save(cluster.site)
    kind, how = (
        (EventKind.RACK_EVACUATED, "evacuated")
        if response.evacuates
        else (EventKind.RACK_HELD, "held")
    )
    message = f"{len(names)} nodes of {alarm.rack} {how}: {alarm.signal}"
    cluster.log(kind, message, actor=_owner(alarm), evidence=alarm.evidence, nodes=names)


def _end(cluster: Cluster, key: str, how: str, *, lifts: bool) -> None:
    alarm = cluster.site.alarms.pop(key)
    cluster.save(cluster.site)
    owner = _owner(alarm)
    for node in _nodes_of(cluster, alarm):
        cluster.work.nodes.add(node.name)
    held = [node for node in cluster.known_nodes(sorted(alarm.held)) if owner in node.holds]
    for node in held if lifts else ():
        del node.holds[owner]
        cluster.save(node)
    fate = "are lifted" if lifts else f"stay until `nvlctl node undrain --owner {owner}`"
    message = f"{alarm.signal} in {alarm.rack} {how}" + f"; its holds {fate}" * bool(held)
    cluster.log(
        EventKind.FACILITY_CLEARED, message, actor=owner, nodes=[node.name for node in held]
    )
    alerts.resolve(cluster, AlertName.FACILITY, _subject(alarm))


def _owner(alarm: Alarm) -> str:
    """No person's name has a colon."""
    return f"facility:{alarm.signal}"


def _subject(alarm: Alarm) -> dict[str, str]:
    return {"rack": alarm.rack, "signal": alarm.signal}
