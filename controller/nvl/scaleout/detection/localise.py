"""Localising faults: from the ports' symptoms to the parts at fault, one family at a time.

Families are judged apart, so that causes at once stay apart. They go from the surest evidence to
the weakest, and a port that an earlier one accounts for is set aside in the later ones.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nvl.core.state.alert import AlertName
from nvl.core.state.findings import Verdict
from nvl.scaleout.detection import echoes
from nvl.scaleout.detection.blame import SEVERAL, Blame, BlameSearch, PortVotes
from nvl.scaleout.detection.layout import Part
from nvl.scaleout.detection.ports import Ports
from nvl.scaleout.detection.symptoms import (
    BLIND,
    NARROW,
    STATE,
    STATE_DOWN,
    Floats,
    Ints,
    Mask,
    Symptom,
)
from nvl.scaleout.detection.thresholds import Thresholds

ALERTS = (AlertName.PACKET_LOSS, AlertName.CONGESTION)
#: A node that has not reported for this long has no vote, beyond what is already confirmed.
STALE_SECONDS = 90
#: This many congested nodes that share nothing are one problem, of the network or of a job.
_SCATTERED = 9


class Family(NamedTuple):
    alert: AlertName
    first: Symptom
    last: Symptom
    needs_traffic: bool = True

    @property
    def rows(self) -> slice:
        return slice(self.first, self.last + 1)

    @property
    def symptoms(self) -> range:
        return range(self.first, self.last + 1)


_OUTAGE = Family(AlertName.PACKET_LOSS, Symptom.DOWN, Symptom.FLAPS, False)
_DAMAGE = Family(AlertName.PACKET_LOSS, Symptom.PHYSICAL_LOSS, Symptom.CORRECTED_BITS)
_SLOW = Family(AlertName.PACKET_LOSS, Symptom.BELOW_RATE, Symptom.BELOW_RATE, False)
_BUFFERS = Family(AlertName.PACKET_LOSS, Symptom.BUFFER_LOSS, Symptom.BUFFER_LOSS)
_RESENT = Family(AlertName.PACKET_LOSS, Symptom.RETRANSMITS, Symptom.RETRANSMITS)
_PAUSING = Family(AlertName.CONGESTION, Symptom.SLOW_HOST, Symptom.SLOW_HOST)
_WAITING = Family(AlertName.CONGESTION, Symptom.STALLS, Symptom.BURSTS)
_FULL = Family(AlertName.CONGESTION, Symptom.SATURATION, Symptom.SATURATION)
_UNEVEN = Family(AlertName.CONGESTION, Symptom.IMBALANCE, Symptom.IMBALANCE)

#: Each family, in order, with the earlier ones that account for it on the same port.
_FAMILIES: dict[Family, tuple[Family, ...]] = {
    _OUTAGE: (),
    _DAMAGE: (_OUTAGE,),
    _SLOW: (_OUTAGE, _DAMAGE),
    _BUFFERS: (_OUTAGE, _DAMAGE, _SLOW),
    _RESENT: (_OUTAGE, _DAMAGE, _SLOW, _BUFFERS),
    _PAUSING: (_OUTAGE,),
    _WAITING: (_OUTAGE, _SLOW, _PAUSING),
    _FULL: (_SLOW, _PAUSING, _WAITING),
    _UNEVEN: (_OUTAGE, _DAMAGE, _SLOW, _BUFFERS, _RESENT, _PAUSING, _WAITING, _FULL),
}


@dataclass
class Culprit:
    ports: Ints
    #: The most serious first.
    symptoms: list[Symptom]
    verdict: Verdict | None


class FiringAlerts(NamedTuple):
    """The alerts of one name that are firing. Masks are by port."""

    parts: Collection[Part]
    covered: Mask
    #: Covered by a part that nodes share.
    shared: Mask
    #: Covered by an alert from before a restart, which has not been judged again yet.
    undecided: Mask


def is_shared(part: Part) -> bool:
    return all(label != "node" for label, _ in part)


class Localiser:
    """One pass over the ports as they are now."""

    def __init__(self, ports: Ports, limits: Thresholds, now: float) -> None:
        self._ports = ports
        self._layout = ports.layout
        self._state = ports.symptoms
        self._limits = limits
        self._now = now
        self._claimed: dict[Family, Mask] = {}
        self.culprits: dict[tuple[AlertName, Part], Culprit] = {}
        #: By alert, the ports that a culprit accounts for, including those that only show its
        #: echoes.
        self.explained = {name: np.zeros(ports.layout.size, bool) for name in ALERTS}

    def run(self, firing: Mapping[AlertName, FiringAlerts]) -> None:
        present = np.logical_or.reduce(self._state.confirmed, axis=1)
        for family, earlier in _FAMILIES.items():
            if present[family.rows].any():
                aside = np.zeros(self._layout.size, bool)
                for other in self._claimed.keys() & earlier:
                    aside |= self._claimed[other]
                self._judge(family, aside, firing[family.alert])

    def _judge(self, family: Family, aside: Mask, firing: FiringAlerts) -> None:
        confirmed = np.logical_or.reduce(self._state.confirmed[family.rows])
        if (confirmed & ~aside).any():
            votes = self._votes(family, confirmed, aside, firing)
            aside = aside | _drop_votes(votes, self._wide_echoes(family, votes))
            search = BlameSearch(self._layout, votes, firing.parts)
            search.shared_parts()
            if (votes.live & search.free).any():
                echoing = self._narrow_echoes(family, votes) & search.free
                # Those on a suspected leaf must stay able to vote against it.
                aside |= _drop_votes(votes, echoing) & ~search.under_suspicion
                if family is _RESENT:
                    left = votes.voters & search.free
                    search.unlocalised(echoes.in_peer_sets_of(2, self._ports.peers, left), 2)
                elif family in (_WAITING, _FULL, _UNEVEN):
                    search.unlocalised(votes.voters, _SCATTERED)
                search.own_parts()
            self._claimed[family] = ~search.free
            self.explained[family.alert] |= ~search.free
            for blame in search.blames:
                self._record(family, blame, search)
                aside[blame.ports] |= len(blame.ports) > 1 or is_shared(blame.part)
        self.explained[family.alert] |= aside & confirmed
        self._state.mark_explained(family.rows, aside)

    def _votes(
        self, family: Family, confirmed: Mask, aside: Mask, firing: FiringAlerts
    ) -> PortVotes:
        ports, state, rows, now = self._ports, self._state, family.rows, self._now
        is_fresh = ports.heard_at > now - STALE_SECONDS
        if family.needs_traffic:
            counted = ports.busy_at > now - self._limits.idle_resolve_seconds
            witnesses = is_fresh & (ports.busy_at == ports.heard_at)
        else:
            counted = witnesses = is_fresh & (ports.due_rate > 0)
        ready, overdue = np.zeros((2, self._layout.size), bool)
        kind, port = np.divmod(np.flatnonzero(state.established[rows]), self._layout.size)
        ready[port[state.ready_at[rows][kind, port] <= now]] = True
        overdue[port[state.overdue_at[rows][kind, port] <= now]] = True
        return PortVotes(
            counted=counted & ~aside,
            witnesses=witnesses & ~aside,
            voters=(confirmed | (state.suspected[rows].any(axis=0) & is_fresh)) & ~aside,
            live=(ready | (confirmed & firing.covered)) & ~aside,
            ready=ready & ~aside,
            overdue=overdue & ~firing.covered,
            waiting=firing.undecided.copy(),
            covered=firing.covered,
            held=firing.shared,
        )

    def _level(self, symptom: Symptom, *, surely: bool = False) -> Floats:
        state = self._state
        shows = (
            state.confirmed[symptom]
            if surely
            else state.confirmed[symptom] | state.suspected[symptom]
        )
        level: Floats = state.level[symptom] * shows
        return level

    def _loss_sources(self, *, surely: bool) -> Floats:
        claimed = self._claimed.get(_DAMAGE, False)
        physical = self._level(Symptom.PHYSICAL_LOSS, surely=surely) * (~self._presumed() | claimed)
        # A link that drops loses everything. Once it has stayed down, nobody sends to it.
        drops = self._level(Symptom.FLAPS, surely=surely) > 0
        if not surely:
            drops |= self._state.suspected[Symptom.DOWN] & ~self._state.confirmed[Symptom.DOWN]
        buffers = self._level(Symptom.BUFFER_LOSS, surely=surely)
        sources: Floats = physical + buffers + drops
        return sources

    def _presumed(self) -> Mask:
        """Its count of damaged packets was stuck beforehand, so its loss may be a peer's."""
        presumed: Mask = (self._ports.values[:, NARROW[0]] == BLIND) & ~self._ports.filled[:, 0]
        return presumed

    def _wide_echoes(self, family: Family, votes: PortVotes) -> Mask:
        """The ports that get no vote.

        A source that is only suspected stops new alerts, but ends none.
        """
        layout, peers = self._layout, self._ports.peers
        if family is _RESENT:
            level, rails = self._level(Symptom.RETRANSMITS) * votes.voters, layout.rail_group
            found = echoes.of_all(peers, level, self._loss_sources(surely=True))
            found |= echoes.of_all(peers, level, self._loss_sources(surely=False)) & ~votes.covered
            is_sure, left = self._state.confirmed[Symptom.RETRANSMITS], level * ~found
            # A leaf serves several jobs, so it is weighed against its whole rail.
            beyond = echoes.of_worst(rails, left, layout.leaf, is_sure, votes.covered)
            found |= beyond & echoes.in_peer_sets_of(SEVERAL, rails, (left > 0) & ~beyond)
            alone = np.arange(layout.size)
            beside = echoes.of_worst(peers, level * ~found, alone, is_sure, votes.covered)
            return found | (beside & ~votes.held)
        if family is _WAITING and self._state.changing[Symptom.SLOW_HOST].any():
            perhaps = self._paused(votes, self._level(Symptom.SLOW_HOST)) & ~votes.covered
            surely = self._paused(votes, self._level(Symptom.SLOW_HOST, surely=True))
            # A port that was stalled before any host was slow has a cause of its own.
            return perhaps | (surely & (votes.held | ~votes.covered))
        return np.zeros(layout.size, bool)

    def _paused(self, votes: PortVotes, pausing: Floats) -> Mask:
        """A slow host's peers, and other jobs' ports if its pauses could have spread to them."""
        rails, stall = self._layout.rail_group, self._stall() * votes.voters
        # Nobody is paused for longer than the host pauses, but a port has stalls of its own too.
        beyond_own = np.maximum(stall - self._limits.stall_fraction, stall / 2)
        peers = echoes.of_one(self._ports.peers, beyond_own.astype(np.float32), pausing, times=1)
        # A pause stops a whole switch port, so it never spreads to just a port or two.
        others = echoes.of_one(rails, stall, pausing, times=1) & ~peers
        return peers | (others & ~votes.held & echoes.in_peer_sets_of(SEVERAL, rails, others))

    def _stall(self) -> Floats:
        worst: Floats = np.maximum.reduce([self._level(Symptom(s)) for s in _WAITING.symptoms])
        return worst

    def _narrow_echoes(self, family: Family, votes: PortVotes) -> Mask:
        """The ports that may vote against what they share, but are not blamed themselves."""
        job, peers, is_new = self._ports.job, self._ports.peers, ~votes.covered
        if family is _DAMAGE and (doubted := self._presumed() & is_new & votes.voters).any():
            level = self._level(Symptom.PHYSICAL_LOSS)
            return echoes.of_one(peers, level * doubted, level * ~self._presumed())
        if family is _RESENT:
            level = self._level(Symptom.RETRANSMITS)
            return echoes.of_one(job, level, self._loss_sources(surely=False)) & is_new
        if family is _WAITING:
            return echoes.of_one(peers, self._stall(), self._level(Symptom.BELOW_RATE)) & is_new
        return np.zeros(self._layout.size, bool)

    def _record(self, family: Family, blame: Blame, search: BlameSearch) -> None:
        shared = is_shared(blame.part)
        # A port's own alert lists all its symptoms. A shared part's lists only those of this
        # family.
        last = family.last if shared else max(f.last for f in _FAMILIES if f.alert is family.alert)
        rows = range(family.first, last + 1)
        symptoms = [Symptom(r) for r in rows if self._state.confirmed[r].take(blame.ports).any()]
        if len(symptoms) > 1 and Symptom.RETRANSMITS in symptoms:
            # They follow from any other loss.
            symptoms.remove(Symptom.RETRANSMITS)
        verdict = None
        is_own = not shared and not search.under_suspicion[blame.ports].any()
        if is_own and family in (_OUTAGE, _DAMAGE):
            verdict = self._verdict(blame.ports, is_alone=not search.has_company(blame.ports))
        culprit = Culprit(blame.ports, symptoms, verdict)
        first = self.culprits.setdefault((family.alert, blame.part), culprit)
        if first is not culprit:
            first.ports = np.union1d(first.ports, culprit.ports)
            first.symptoms = sorted({*first.symptoms, *culprit.symptoms})

    def _verdict(self, ports: Ints, *, is_alone: bool) -> Verdict | None:
        confirmed = self._state.confirmed[:, ports]
        # A port in INIT has a good link, and is waiting for the subnet manager.
        has_no_link = self._ports.values[ports, STATE] == STATE_DOWN
        is_due = self._ports.was_up[ports] | self._layout.is_cabled[ports]
        is_dead = (confirmed[Symptom.DOWN] & is_due & has_no_link).any()
        lossy = confirmed[Symptom.PHYSICAL_LOSS]
        is_swapped = self._limits.fail_lossy_nodes and (lossy & ~self._presumed()[ports]).any()
        if (is_dead or is_swapped) and is_alone:
            return Verdict.FATAL
        is_degraded = is_dead or lossy.any() or confirmed[Symptom.FLAPS].any()
        return Verdict.DEGRADED if is_degraded else None


def _drop_votes(votes: PortVotes, ports: Mask) -> Mask:
    """Takes these ports' votes away, and returns those that had one."""
    ports = ports & votes.voters
    for mask in (votes.voters, votes.live, votes.ready, votes.counted, votes.witnesses):
        mask &= ~ports
    return ports
