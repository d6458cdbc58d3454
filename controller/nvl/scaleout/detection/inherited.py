"""Alerts that an earlier controller left firing. Each stays until counters confirm or end it."""

from typing import NamedTuple, Self

import numpy as np

from nvl.core.state.alert import Alert, AlertName, Detection
from nvl.core.state.findings import Verdict
from nvl.scaleout.detection.persistence import Rules
from nvl.scaleout.detection.ports import Ports
from nvl.scaleout.detection.symptoms import Mask, Symptom


class Inherited(NamedTuple):
    labels: dict[str, str]
    #: For how long each symptom must be absent.
    clean_seconds: dict[Symptom, float]
    was_fatal: bool

    @classmethod
    def of(cls, alert: Alert, rules: Rules) -> Self:
        found, seconds = alert.detection or Detection(()), {}
        for symptom in (symptom for symptom in Symptom if symptom.word in found.symptoms):
            recurs = symptom.word in found.sporadic or symptom is Symptom.FLAPS
            gap = float(rules.gap_seconds[symptom]) * recurs
            seconds[symptom] = max(gap, rules.resolve_seconds)
        usual = Symptom.RETRANSMITS if alert.name is AlertName.PACKET_LOSS else Symptom.STALLS
        was_fatal = found.verdict is Verdict.FATAL
        return cls(alert.subject, seconds or {usual: rules.resolve_seconds}, was_fatal)

    def follow(self, ports: Ports) -> Mask:
        """Has its ports' clean time counted, and returns them."""
        scope = ports.layout.scope(self.labels)
        for symptom in self.clean_seconds:
            ports.symptoms.changing[symptom] |= scope
        if Symptom.DOWN in self.clean_seconds and "node" in self.labels:
            ports.expect(scope, was_up=self.was_fatal)
        return scope

    def may_hold(self, ports: Ports, explained: Mask, *, awaits_nodes: bool) -> bool:
        """Whether it could be found again on the ports that have yet to show themselves clean."""
        layout, state = ports.layout, ports.symptoms
        scope = layout.scope(self.labels)
        if not awaits_nodes and (heard := scope & (ports.heard_at > -np.inf)).any():
            scope = heard
        doubted = np.zeros(layout.size, bool)
        for symptom, seconds in self.clean_seconds.items():
            absent = state.absent_seconds[symptom]
            doubted |= (absent < seconds) | (absent == 0)
        doubted &= scope & ~explained
        if not self.labels:
            return bool(doubted.sum() >= 2)
        if self.labels.keys() == {"rail"}:
            sizes = np.bincount(layout.leaf, scope)
            leaves = 2 * np.bincount(layout.leaf, doubted) > sizes
            return bool(leaves.sum() >= max(1, min(2, np.count_nonzero(sizes))))
        return bool(2 * doubted.sum() > scope.sum())
