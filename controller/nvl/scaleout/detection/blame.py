"""Naming the fewest parts that explain one family of symptoms, from the widest part down.

Nodes report at different moments, so a shared fault first shows on a few ports. A port that is
merely suspected therefore has a vote, and while a wider part is suspected, narrower ones wait.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nvl.scaleout.detection.layout import UNKNOWN, Layout, Part, part
from nvl.scaleout.detection.symptoms import Ints, Mask

#: Fewer ports than this say nothing about what they share, unless it has no more.
SEVERAL = 3


@dataclass
class PortVotes:
    """What each port says about one family of symptoms. Each field is a mask by port."""

    #: It has lately been in a position to show the symptoms.
    counted: Mask
    #: It is so now.
    witnesses: Mask
    #: It shows them, however briefly.
    voters: Mask
    #: They are established, or still confirmed under an alert that is firing.
    live: Mask
    #: They are established, and so can raise a new alert.
    ready: Mask
    #: They have been so for too long to wait for anything, and no alert tells of them.
    overdue: Mask
    #: A wider cause may be about to show.
    waiting: Mask
    #: An alert that is firing covers it.
    covered: Mask
    #: An alert on a part shared between nodes covers it, which lowers the vote that keeps it.
    held: Mask


class Blame(NamedTuple):
    part: Part
    ports: Ints


class _Tally(NamedTuple):
    """Each is by group."""

    judged: Mask
    #: Several of its ports are busy, and show nothing.
    is_vouched_for: Mask
    suspected: Mask
    at_fault: Mask
    voters: Ints


class BlameSearch:
    def __init__(self, layout: Layout, votes: PortVotes, firing: Container[Part]) -> None:
        self._layout = layout
        self._votes = votes
        self._firing = firing
        self.blames: list[Blame] = []
        #: The ports that nothing has been blamed for.
        self.free = np.ones(layout.size, bool)
        self._leaves = self._tally(layout.leaf, layout.leaf_sizes)
        #: The ports of leaves where most show the symptoms.
        self.under_suspicion: Mask = self._leaves.suspected[layout.leaf]

    def shared_parts(self) -> None:
        if not self._leaves.suspected.any() and self._leaves.voters.sum() < 2 * SEVERAL:
            return
        layout = self._layout
        self._everywhere(part(), np.ones(len(layout.leaf_parts), bool))
        for plane in layout.planes if len(layout.planes) > 1 else ():
            self._everywhere(part(plane=plane), layout.leaf_plane == plane)
        self._racks()
        self._rails()
        self._weigh_leaves()

    def own_parts(self) -> None:
        votes, layout = self._votes, self._layout
        live = votes.live & self.free
        if not live.any():
            return
        for node in dict.fromkeys(layout.node[live].tolist()):
            name = layout.hosts[node].name
            ports = np.array(layout.ports_of(name))
            voters, free = votes.voters[ports], ports[self.free[ports]]
            is_all = (voters >= votes.counted[ports]).all() and 2 * voters.sum() > len(ports)
            if is_all and votes.voters[free].sum() > 1:
                self._weigh(part(node=name), free, 2 * votes.live[ports].sum() > voters.sum())
            for port in ports[live[ports] & self.free[ports]]:
                self._weigh(part(node=name, nic=layout.nics[port]), np.array([port]), True)

    def unlocalised(self, ports: Mask, fewest: int) -> None:
        """Blame the whole network for these ports, if too many nodes have them for each to be at
        fault.
        """
        votes = self._votes
        ports = ports & self.free & votes.voters
        if part() in self._firing:
            fewest = max(2, fewest // 2)
        else:
            # The last ports to report that a shared fault has ended are no new problem.
            ports &= ~votes.held | votes.ready
        if self._count_nodes(ports) >= fewest:
            live = ports & votes.live & (~votes.waiting | votes.overdue | votes.held)
            is_enough = self._count_nodes(live) >= fewest
            self._weigh(part(), np.flatnonzero(live if is_enough else ports), is_enough)

    def has_company(self, ports: Ints) -> bool:
        """Whether several ports on a leaf of these show the same, though not most of it."""
        leaves = self._layout.leaf[ports]
        own = np.bincount(leaves, self._votes.voters[ports])[leaves]
        return bool((self._leaves.voters[leaves] - own >= SEVERAL - 1).any())

    def _count_nodes(self, ports: Mask) -> int:
        return len(np.unique(self._layout.node[ports]))

    def _tally(self, group: Ints, sizes: Ints) -> _Tally:
        votes, count = self._votes, len(sizes)
        voting = np.flatnonzero(votes.voters)
        of = group[voting]
        voters = np.bincount(of, minlength=count)
        counted = np.bincount(group[votes.counted | votes.voters], minlength=count)
        live = np.bincount(of[votes.live[voting]], minlength=count)
        is_held = 2 * np.bincount(of[votes.held[voting]], minlength=count) > voters
        fewest = sizes.clip(2, SEVERAL)
        # A port that has gone idle cannot vote against a new symptom. But faults that were
        # told apart while it was busy do not become one when it goes idle.
        witnesses = np.bincount(group[votes.witnesses | votes.voters], minlength=count)
        is_new = np.bincount(of[~votes.covered[voting]], minlength=count) > 0
        eligible = np.where(is_new | is_held, witnesses, counted)
        has_majority = np.where(is_held, 3, 2) * voters > eligible
        suspected = (
            has_majority & (voters >= fewest) & _varies(of, self._layout.node[voting], count)
        )
        # Ports with alerts of their own do not make a blip on their neighbours last.
        has_lasted = np.bincount(of[(votes.live & ~votes.covered)[voting]], minlength=count) > 0
        is_proven = (3 * live >= voters) & (has_lasted | ~is_new)
        at_fault = suspected & (live >= fewest) & (is_held | is_proven)
        return _Tally(counted >= fewest, witnesses - voters >= fewest, suspected, at_fault, voters)

    def _weigh(self, blamed: Part, ports: Ints, is_at_fault: bool) -> None:
        votes = self._votes
        ports = ports[self.free[ports]]
        if not is_at_fault:
            votes.waiting[ports] = True
        elif votes.live[ports].any() and (
            blamed in self._firing
            or (votes.ready[ports] & (~votes.waiting[ports] | votes.overdue[ports])).any()
        ):
            self.blames.append(Blame(blamed, ports))
            self.free[ports] = False

    def _everywhere(self, blamed: Part, leaves: Mask) -> None:
        """Nearly all of these leaves suffer, on every rail and in more than one rack."""
        layout, tally = self._layout, self._leaves
        judged = tally.judged & leaves

        def is_everywhere(suffering: Mask) -> bool:
            if 4 * (suffering & leaves).sum() <= 3 * judged.sum():
                return False
            rails = set(layout.leaf_rail[judged].tolist())
            on_rails = (judged & (layout.leaf_rail == rail) for rail in rails)
            racks = layout.rack[(suffering & leaves)[layout.leaf]]
            return (
                (len(rails) > 1 or (rails == {UNKNOWN} and judged.sum() > 1))
                and all(2 * (suffering & on).sum() > on.sum() for on in on_rails)
                and bool(racks.min() < racks.max())
            )

        if is_everywhere(tally.suspected):
            self._weigh(blamed, np.flatnonzero(leaves[layout.leaf]), is_everywhere(tally.at_fault))

    def _racks(self) -> None:
        """All of a rack's rails suffer, and they are not just one leaf."""
        layout, count = self._layout, len(self._layout.rack_names)

        def by_rack(cells: Mask | slice) -> Ints:
            return np.bincount(layout.cell_rack[cells], minlength=count)

        voting = np.flatnonzero(self._votes.voters & layout.is_racked & self.free)
        several = np.bincount(layout.cell[voting], minlength=len(layout.cell_sizes)) > 1
        every = by_rack(slice(None))
        if not (2 * by_rack(several) > every).any():
            return
        spread = _varies(layout.rack[voting], layout.leaf[voting], count)
        cells = self._tally(layout.cell, layout.cell_sizes)
        judged, suspected, at_fault = map(by_rack, (cells.judged, cells.suspected, cells.at_fault))
        for rack in np.flatnonzero(spread & (suspected == judged) & (2 * suspected > every)):
            ports = np.flatnonzero(layout.rack == rack)
            self._weigh(part(rack=layout.rack_names[rack]), ports, at_fault[rack] == judged[rack])

    def _rails(self) -> None:
        layout, tally, votes = self._layout, self._leaves, self._votes
        suspected = self._open_leaves()
        for rail in sorted(set(layout.leaf_rail[suspected].tolist()) - {UNKNOWN}):
            on_rail = layout.leaf_rail == rail
            leaves = suspected & on_rail
            if leaves.sum() < 2:
                continue
            at_fault = leaves & tally.at_fault
            ports = at_fault[layout.leaf]
            if 2 * at_fault.sum() > (on_rail & (leaves | tally.is_vouched_for)).sum():
                # The whole rail, but for what is known to be well or to have a fault of its own.
                unknown = (on_rail & ~tally.is_vouched_for)[layout.leaf]
                ports = leaves[layout.leaf] | (unknown & (votes.held | ~votes.covered))
            # A leaf that its rack may be about to account for cannot make a rail of another.
            is_due = ~votes.waiting | votes.overdue | (part(rail=rail) in self._firing)
            if len(np.unique(layout.leaf[at_fault[layout.leaf] & is_due])) >= 2:
                self._weigh(part(rail=rail), np.flatnonzero(ports), True)
            # The rest of the rail may be about to join them.
            votes.waiting |= on_rail[layout.leaf]

    def _weigh_leaves(self) -> None:
        layout, leaves = self._layout, self._open_leaves()
        self._votes.waiting[(leaves & ~self._leaves.at_fault)[layout.leaf]] = True
        for leaf in np.flatnonzero(leaves & self._leaves.at_fault):
            self._weigh(layout.leaf_parts[leaf], np.flatnonzero(layout.leaf == leaf), True)

    def _open_leaves(self) -> Mask:
        """The suspected leaves that no wider part accounts for."""
        tally = self._leaves
        left = self._layout.leaf[self._votes.voters & self.free]
        return tally.suspected & (2 * np.bincount(left, minlength=len(tally.voters)) > tally.voters)


def _varies(group: Ints, values: Ints, count: int) -> Mask:
    """By group, whether its members' values are not all the same."""
    some = np.zeros(count, np.int64)
    some[group] = values
    return np.bincount(group[values != some[group]], minlength=count) > 0
