"""Silences: an alert that begins under one still fires, but receivers are told only when it ends.

Whoever was told that an alert began is always told that it ended.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nvl.core.state.alert import Alert, AlertName, Severity
from nvl.core.state.cluster import Cluster
from nvl.core.state.events import CONTROLLER, EventKind
from nvl.core.state.inputs import AddSilence, EndSilence, Invalid, NotFound, Refused
from nvl.core.state.policy import MAX_REASON_LENGTH
from nvl.core.state.site import Silence
from nvl.core.state.view import ClusterView
from nvl.core.state.words import in_words
from nvl.options.spec import MAX_SECONDS

MAX_SILENCES = 100
#: In all silences together, which are stored as one record.
MAX_VALUES = 2304
MAX_DAYS = 30
#: The same request again within this time is a retry, even from a caller that does not say so.
_REPEAT_SECONDS = 60
_LABELS = (
    "alertname",
    "severity",
    "node",
    "rack",
    "job",
    "service",
    "nic",
    "leaf",
    "rail",
    "plane",
    "signal",
    "part",
)


def add(cluster: Cluster, command: AddSilence) -> None:
    if not command.reason.strip() or len(command.reason) > MAX_REASON_LENGTH:
        raise Invalid(f"a silence needs a reason, of at most {MAX_REASON_LENGTH} characters")
    if not 1 <= command.seconds <= MAX_DAYS * 86400:
        raise Invalid(f"a silence lasts from 1 s to {MAX_DAYS} days")
    site, now = cluster.site, cluster.now.unix
    starts_at = now if command.starts_at is None else max(command.starts_at, now)
    if not starts_at - now <= MAX_SECONDS:
        raise Invalid(f"a silence can be planned at most {in_words(MAX_SECONDS)} ahead")
    if (same := made_by(cluster, command)) and abs(starts_at - same.starts_at) < _REPEAT_SECONDS:
        return
    _check(cluster, command.matchers)
    if len(site.silences) >= MAX_SILENCES:
        raise Refused(f"there are {MAX_SILENCES} silences already; end one first")
    site.last_silence = number = site.last_silence + 1
    site.silences[number] = Silence(
        number,
        dict(command.matchers),
        command.reason,
        command.actor,
        starts_at,
        starts_at + command.seconds,
    )
    cluster.save(site)
    what = ", ".join(f"{label}={_few(values)}" for label, values in command.matchers.items())
    later = f", starting in {in_words(round(starts_at - now))}" * (starts_at > now)
    length = in_words(command.seconds)
    message = f"silence {number} covers {what} for {length}{later}: {command.reason}"
    nodes = command.matchers.get("node", ())
    cluster.log(EventKind.SILENCE_ADDED, message, actor=command.actor, nodes=nodes)


def made_by(cluster: ClusterView, command: AddSilence) -> Silence | None:
    """The latest silence that matches the command exactly."""
    for each in reversed(cluster.site.silences.values()):
        is_as_long = each.ends_at == each.starts_at + command.seconds > cluster.now.unix
        said = each.matchers, each.reason, each.actor
        if is_as_long and said == (command.matchers, command.reason, command.actor):
            return each
    return None


def _few(values: Sequence[str]) -> str:
    return "|".join(values[:3]) + (f" and {len(values) - 3} more" if len(values) > 3 else "")


def _check(cluster: ClusterView, matchers: Mapping[str, Sequence[str]]) -> None:
    """A misspelt name would silence nothing, and page someone in the middle of planned work."""
    if not (matchers and all(matchers.values())):
        raise Invalid("say what to silence: nodes, a rack, a job, an alert's name or a label")
    everyones = [matchers, *(silence.matchers for silence in cluster.site.silences.values())]
    if sum(len(values) for each in everyones for values in each.values()) > MAX_VALUES:
        raise Refused(f"silences name at most {MAX_VALUES:,} things; name racks, not their nodes")
    choices: Mapping[str, Sequence[str]] = {"alertname": [*AlertName], "severity": [*Severity]}
    for label, values in matchers.items():
        if label not in _LABELS:
            raise Invalid(f"no alert has the label {label[:80]!r}; use {', '.join(_LABELS)}")
        for value in values:
            if not 0 < len(value) <= 128 or value not in choices.get(label, [value]):
                known = ", ".join(choices.get(label, ["1 to 128 characters"]))
                raise Invalid(f"no alert has the {label} {value[:80]!r}; use {known}")
    for name in matchers.get("node", ()):
        cluster.node(name)
    for name in matchers.get("rack", ()):
        cluster.domains(name)


def find(cluster: ClusterView, number: int) -> Silence:
    if number not in cluster.site.silences:
        raise NotFound(f"there is no silence {number}; `nvlctl alert silences` shows them")
    return cluster.site.silences[number]


def end(cluster: Cluster, command: EndSilence) -> None:
    _lift(cluster, find(cluster, command.number).number, "was ended", command.actor)


def covering(cluster: ClusterView, alert: Alert) -> Silence | None:
    """A node's alerts count as its rack's too."""
    if not cluster.site.silences:
        return None
    labels = alert.labels
    if (node := cluster.nodes.get(labels.get("node", ""))) and node.rack_id:
        labels.setdefault("rack", cluster.rack_name(node.rack_id))
    for silence in cluster.site.silences.values():
        matches = (labels.get(label) in values for label, values in silence.matchers.items())
        if silence.starts_at <= cluster.now.unix < silence.ends_at and all(matches):
            return silence
    return None


def apply(cluster: ClusterView, alert: Alert, earlier: Alert | None) -> Alert:
    """For an alert that is new, or newly critical. `earlier` is the warning that it was, if any."""
    unsent = earlier.unsent if earlier else ()
    return replace(alert, unsent=(*unsent, alert.severity) if covering(cluster, alert) else unsent)


def review(cluster: Cluster) -> None:
    """Call at the end of a step, when it has raised all of its alerts."""
    for silence in [s for s in cluster.site.silences.values() if s.ends_at <= cluster.now.unix]:
        _lift(cluster, silence.number, "expired", CONTROLLER)
    cluster.changes.notices = [alert for alert in cluster.changes.notices if not alert.is_silenced]


def _lift(cluster: Cluster, number: int, how: str, actor: str) -> None:
    silence = cluster.site.silences.pop(number)
    cluster.save(cluster.site)
    cluster.log(EventKind.SILENCE_ENDED, f"silence {number} {how} ({silence.reason})", actor=actor)
    for alert in cluster.alerts.values():
        if alert.is_silenced and not covering(cluster, alert):
            unsent = tuple(severity for severity in alert.unsent if severity is not alert.severity)
            told = replace(alert, unsent=unsent)
            cluster.save(told)
            cluster.changes.notices.append(told)
