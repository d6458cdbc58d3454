"""Prices that say which slices are hard to place again, and the lower bound that they give.

This is a Lagrangian relaxation. Instead of finding a place for each slice that it evicts, a rack
pays the price of the slice's size, and earns the same for each slice that it could take in. A job
in several racks charges each a share of its cost. Racks then decide alone. In a real plan the
payments cancel, so at any prices the racks' best decisions add up to no more than its cost.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from operator import sub
from typing import NamedTuple

from nvl.core.scheduling.packing.layout import Layout, Stake, Work

#: A way to free nodes in a rack: the change in the nodes that jobs hold, so zero or less; what
#: it costs; and the bits of the stakes that leave. A plain tuple, because there are so many.
Option = tuple[int, float, int]

#: Only a rack far larger than an NVL72 has more options, and pauses while it weighs them.
_FEW_OPTIONS = 32


@dataclass(frozen=True)
class Prices:
    #: By slice size.
    slices: Mapping[int, float]
    #: By job and rack, for the jobs in several racks. A job's shares add up to its cost.
    shares: Mapping[tuple[int, int], float]
    #: By free nodes: the most that they can earn, and one size among the slices that earn it.
    worth: list[float]
    filler: list[int]
    #: By rack, its options while all its jobs are in place. `decide_all` leaves some here.
    options: dict[int, list[Option]] = field(default_factory=dict)

    def charge(self, stake: Stake, share: float) -> float:
        """What the stake's rack pays to be rid of it."""
        for size in stake.sizes:
            share += self.slices[size]
        return share

    def charges(self, layout: Layout, stakes: Iterable[Stake]) -> list[tuple[Stake, float]]:
        shares, costs = self.shares, layout.costs
        return [(s, self.charge(s, shares.get(s[:2], costs[s.job]))) for s in stakes]


def quote(
    layout: Layout, slices: Mapping[int, float], shares: Mapping[tuple[int, int], float]
) -> Work[Prices]:
    priced = [(size, price) for size, price in sorted(slices.items()) if price]
    worth, filler = [0.0], [0]
    for free in range(1, max(layout.most) + 1):
        fills = [(worth[free - size] + price, size) for size, price in priced if size <= free]
        best, size = max(fills, default=(0.0, 0))
        worth.append(best)
        filler.append(size)
        yield 1 + len(priced) // 4
    return Prices(slices, shares, worth, filler)


def opening_prices(layout: Layout) -> Work[Prices]:
    """As if every evicted slice found a place for nothing."""
    shares = {}
    for cost, stakes in zip(layout.costs, layout.by_job, strict=True):
        if len(stakes) > 1:
            nodes = sum(stake.nodes for stake in stakes)
            shares.update({stake[:2]: cost * stake.nodes / nodes for stake in stakes})
            yield len(stakes)
    return (yield from quote(layout, dict.fromkeys(layout.sizes, 0.0), shares))


def options(charges: list[tuple[Stake, float]]) -> Work[list[Option]]:
    """Those that no other beats in both nodes and cost, with the most nodes first."""
    found: list[Option] = [(0, 0.0, 0)]
    for (_, _, bit, nodes, _), charge in charges:
        both = [(held - nodes, paid + charge, bits | bit) for held, paid, bits in found]
        both += found
        both.sort()
        found, least = [], inf
        for option in both:
            if option[1] < least:
                found.append(option)
                least = option[1]
        if len(found) > _FEW_OPTIONS:
            yield len(found)
    yield 4 + len(charges) * (3 + min(len(found), _FEW_OPTIONS)) // 3
    return found


class Decision(NamedTuple):
    """A rack's best course for each number of wanted slices that it might take, from none up."""

    #: What it pays less what it earns, the bits of the stakes that leave, and the nodes left free.
    courses: list[tuple[float, int, int]]
    #: What each further wanted slice adds, evened out so that it never falls.
    margins: list[float]


def decide(layout: Layout, prices: Prices, free: int, found: list[Option]) -> Work[Decision]:
    size, count, worth = layout.problem.size, layout.problem.count, prices.worth
    courses: list[tuple[float, int, int]] = []
    margins = []
    while free >= found[0][0] and len(courses) <= count:
        least, best = inf, found[0]
        for option in found:
            if option[0] > free:
                break
            if (net := option[1] - worth[free - option[0]]) <= least:
                least, best = net, option
        if courses:
            margins.append(least - courses[-1][0])
        courses.append((least, best[2], free - best[0]))
        free -= size
        if len(courses) > 2:
            yield 1 + len(found) // 8
    return Decision(courses, _rising(margins) if len(margins) > 1 else margins)


def _rising(margins: list[float]) -> list[float]:
    """Average each run that falls: a cheap second slice is not to be had without the first."""
    runs: list[tuple[float, int]] = []
    for total in margins:
        length = 1
        while runs and runs[-1][0] * length > total * runs[-1][1]:
            earlier, more = runs.pop()
            total, length = total + earlier, length + more
        runs.append((total, length))
    return [total / length for total, length in runs for _ in range(length)]


def decide_all(layout: Layout, prices: Prices) -> Work[list[Decision]]:
    decisions, worth = [], prices.worth
    # By a stake's nodes, the most that they could add to any rack's earnings.
    gains = {}
    for nodes in layout.stake_sizes:
        gains[nodes] = max(map(sub, worth[nodes:], worth))
        yield 1 + len(worth) // 16
    for rack, stakes in enumerate(layout.by_rack):
        charges = prices.charges(layout, stakes)
        if layout.most[rack] >= layout.problem.size:
            found = prices.options[rack] = yield from options(charges)
        else:
            # With no wanted slice to make room for, a job leaves only at a profit.
            found = yield from options([(s, paid) for s, paid in charges if paid < gains[s.nodes]])
        decisions.append((yield from decide(layout, prices, layout.free[rack], found)))
    return decisions


def lower_bound(layout: Layout, decisions: list[Decision]) -> float:
    """The wanted slices go wherever they add least."""
    margins = sorted([margin for decision in decisions for margin in decision.margins])
    if len(margins) < layout.problem.count:
        return inf
    return sum([d.courses[0][0] for d in decisions]) + sum(margins[: layout.problem.count])
