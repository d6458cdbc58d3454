"""Describing a blamed part for its alert: what is wrong, the evidence, and what to do next."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nvl.core.state.alert import AlertName, Detection, Severity, alert_key
from nvl.core.state.findings import Verdict
from nvl.scaleout.detection.layout import Part
from nvl.scaleout.detection.localise import Culprit, is_shared
from nvl.scaleout.detection.persistence import Rules
from nvl.scaleout.detection.ports import Ports
from nvl.scaleout.detection.symptoms import (
    LOSSES,
    MEMBERS_DOWN,
    RATE,
    STATE,
    STATE_NAMES,
    Ints,
    Symptom,
    worst_counter,
)


@dataclass(frozen=True)
class Cause:
    name: AlertName
    #: `node` and `nic`; `node`; `leaf`; `rack`; `rail`; `plane`; none for the whole network.
    #: Without cabling, `rack` and `rail` stand for the leaf.
    labels: dict[str, str]
    severity: Severity
    detection: Detection
    summary: str
    evidence: str
    action: str
    #: The nodes that it hurts.
    nodes: tuple[str, ...]

    @property
    def key(self) -> str:
        return alert_key(self.name, self.labels)

    @property
    def symptoms(self) -> tuple[str, ...]:
        """As the alert shows them."""
        found = self.detection
        return tuple("sporadic_" * (word in found.sporadic) + word for word in found.symptoms)

    @property
    def verdict(self) -> Verdict | None:
        return self.detection.verdict

    @property
    def annotations(self) -> dict[str, str]:
        return {
            "summary": self.summary,
            "evidence": self.evidence,
            "action": self.action,
            "symptoms": ", ".join(self.symptoms),
            **({"verdict": self.verdict.value} if self.verdict else {}),
        }


class _Words(NamedTuple):
    #: Follows the part's name, and takes the level.
    summary: str
    own_action: str
    shared_action: str


_CABLE = "Check the cable and both transceivers."
_EVICT = "To move work off a node, drain it with `--evict`."
_SWITCHES = "Check the switches' logs, power and temperature, and their uplinks' error counters."
_UPLINKS = "Look for missing or overloaded uplinks, and for many senders to one receiver."
_RECEIVER = "Look for a slow receiver or an overloaded uplink."
_BUFFERS = "Check that flow control is on along the whole path, with enough buffer."
_PCIE = "Check the PCIe link's width and speed, and the load on the host's memory."
_PACING = "Spread the job's transfers out in time, or look at the switches' buffer histograms."
_NEED = "The job needs more bandwidth than it has: overlap or shrink its transfers."
_SPREAD = "Check that the job uses every NIC (NCCL_IB_HCA), and how its traffic is routed."
_WORDS = {
    Symptom.DOWN: _Words(
        "is down",
        f"{_CABLE} If its state is INIT, check the subnet manager.",
        "Check the switches' power and logs, and the subnet manager.",
    ),
    Symptom.FLAPS: _Words("is flapping", f"{_CABLE} {_EVICT}", _SWITCHES),
    Symptom.PHYSICAL_LOSS: _Words(
        "is losing {:.3%} of its packets", f"{_CABLE} {_EVICT}", _SWITCHES
    ),
    Symptom.SYMBOL_ERRORS: _Words(
        "has {:,.0f} symbol errors a second", f"{_CABLE} Loss is likely to follow.", _SWITCHES
    ),
    Symptom.CORRECTED_BITS: _Words(
        "has a raw bit error ratio of {:.1e}", f"{_CABLE} Loss is likely to follow.", _SWITCHES
    ),
    Symptom.BELOW_RATE: _Words(
        "runs below its rate",
        f"{_CABLE} Then retrain the link.",
        "Check the ports' speed settings.",
    ),
    Symptom.BUFFER_LOSS: _Words("is discarding {:.3%} of its packets", _BUFFERS, _BUFFERS),
    Symptom.RETRANSMITS: _Words(
        "is resending {:.3%} of its packets",
        "The NIC counts no damage, so read the error counters of its port on the leaf.",
        "The NICs count no damage, so read the error counters of the uplinks and spines.",
    ),
    Symptom.SLOW_HOST: _Words("is pausing the network {:.0%} of the time", _PCIE, _PCIE),
    Symptom.STALLS: _Words("is stalled {:.0%} of the time", _RECEIVER, _UPLINKS),
    Symptom.ECN_MARKS: _Words("has {:.0%} of its packets marked by ECN", _RECEIVER, _UPLINKS),
    Symptom.BURSTS: _Words(
        "has bursts (inferred): it is stalled {:.0%} of the time at low mean use", _PACING, _PACING
    ),
    Symptom.SATURATION: _Words("is {:.0%} full", _NEED, _NEED),
    Symptom.IMBALANCE: _Words("carries {:.0%} less than the other rails", _SPREAD, _SPREAD),
}
_CRITICAL = {Symptom.DOWN, Symptom.FLAPS, *LOSSES}


def describe(name: AlertName, part: Part, culprit: Culprit, ports: Ports, rules: Rules) -> Cause:
    layout, state, labels = ports.layout, ports.symptoms, dict(part)
    sporadic, evidence, summary = [], [], ""
    for symptom in culprit.symptoms:
        showing = culprit.ports[state.confirmed[symptom].take(culprit.ports)]
        levels = state.level[symptom].take(showing)
        recurring = state.episodes[symptom].take(showing) >= rules.repeats[symptom]
        is_sporadic = symptom in LOSSES and 2 * int(recurring.sum()) > len(showing)
        sporadic += [symptom.word] * is_sporadic
        worst = int(showing[levels.argmax()])
        seen = _reading(symptom, worst, ports)
        if len(culprit.ports) > 1:
            where = f"{layout.nics[worst]} on {layout.node_name(worst)}"
            # Nodes report at different moments, so on some it has yet to last.
            shows = (state.confirmed[symptom] | state.suspected[symptom]).take(culprit.ports)
            seen = (
                f"on {shows.sum():,} of {len(culprit.ports):,} ports; on the worst, {where}, {seen}"
            )
        evidence.append("sporadic " * is_sporadic + f"{symptom.word.replace('_', ' ')}: {seen}")
        if not summary:
            summary = _WORDS[symptom].summary.format(levels.sum() / len(levels))
            summary += ", on and off" * is_sporadic
    if "nic" in labels and (socket := layout.sockets[culprit.ports[0]]):
        evidence.append(
            f"cabled to {socket.leaf.name}" + f" port {socket.port}" * bool(socket.port)
        )
    shared, gravest = is_shared(part), _WORDS[culprit.symptoms[0]]
    action = gravest.shared_action if shared else gravest.own_action
    if shared or name is AlertName.CONGESTION:
        action += " Nothing is drained for this."
    return Cause(
        name,
        labels,
        Severity.CRITICAL if _CRITICAL.intersection(culprit.symptoms) else Severity.WARNING,
        Detection(tuple(s.word for s in culprit.symptoms), tuple(sporadic), culprit.verdict),
        f"{_title(labels)} {summary}",
        "; ".join(evidence),
        action,
        tuple(layout.names[_distinct(layout.node[culprit.ports])].tolist()),
    )


def _distinct(numbers: Ints) -> Ints:
    return np.flatnonzero(np.bincount(numbers))


def _title(labels: dict[str, str]) -> str:
    if "node" in labels:
        return f"{labels.get('nic', 'every NIC')} on {labels['node']}"
    names = [
        f"{name} {labels[name]}" for name in ("leaf", "plane", "rail", "rack") if name in labels
    ]
    return " of ".join(names) or "the scale-out network (not localised)"


def _reading(symptom: Symptom, port: int, ports: Ports) -> str:
    state, values = ports.symptoms, ports.values[port]
    level, rises = state.level[symptom, port], state.rises[:, port]
    if symptom is Symptom.DOWN:
        return f"its state is {STATE_NAMES.get(values[STATE], 'unknown')}"
    if symptom is Symptom.FLAPS:
        return f"its link went down {state.episodes[symptom, port]:.0f} times"
    if symptom is Symptom.BELOW_RATE:
        if (down := values[MEMBERS_DOWN]) > 0:
            return f"{values[RATE] / 125e6:g} Gb/s, with {down} of its bond's members down"
        return f"{values[RATE] / 125e6:g} Gb/s, where {ports.due_rate[port] / 125e6:g} is expected"
    if symptom in (*LOSSES, Symptom.ECN_MARKS):
        return f"{worst_counter(symptom, rises)} counts {level:.3%} of packets"
    return "it " + _WORDS[symptom].summary.format(level)
