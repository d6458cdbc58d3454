"""Raising the lower bound by deflected subgradient steps: what is in excess rises in price."""

from collections import Counter
from collections.abc import Mapping
from math import inf

from nvl.core.scheduling.packing.layout import Layout, Work
from nvl.core.scheduling.packing.prices import Decision, Prices, decide_all, lower_bound, quote

# These bear on speed alone: the bound holds at any prices.
#: The stride shrinks by so much after so many steps that gain nothing.
_SHRINK, _PATIENCE = 0.7, 2
#: The weight of the newest direction against the earlier ones, which keeps it from zigzagging.
_BLEND = 0.25
#: A share's slope is under 1 where a size's is a count of slices, so shares take longer steps.
_SHARE_PACE = 30
#: In a tight cluster the summit lies far along a gentle ridge, where prices rise with size.
_RIDGE_PACE = 4


class Ascent:
    def __init__(self, layout: Layout, prices: Prices) -> None:
        self._layout = layout
        #: The prices to try next, and those that gave the highest bound.
        self.prices = self.best = prices
        self.bound = -inf
        #: The jobs that some rack chose to evict at the prices last tried.
        self.evicted: set[int] = set()
        self._stride, self._misses, self._blend = 1.0, 0, 1.0
        self._slice_slopes = dict.fromkeys(prices.slices, 0.0)
        self._share_slopes = dict.fromkeys(prices.shares, 0.0)

    def measure(self) -> Work[None]:
        """Find the bound at the present prices, and the direction in which it rises."""
        decisions = yield from decide_all(self._layout, self.prices)
        if (bound := lower_bound(self._layout, decisions)) > self.bound:
            self.bound, self.best, self._misses = bound, self.prices, 0
        else:
            self._misses += 1
            if self._misses % _PATIENCE == 0:
                self._stride *= _SHRINK
        excess, leaving = yield from self._tally(decisions)
        self.evicted = {job for job, _ in leaving}
        self._steer(excess, leaving)
        yield len(self._share_slopes) // 4 + 2 * len(leaving)

    def step(self, target: float) -> Work[bool]:
        """Move the prices as if that could lift the bound to `target`. False at the summit."""
        old = self.best
        slopes = {size: s for size, s in self._slice_slopes.items() if s > 0 or old.slices[size]}
        along = sum(size * s for size, s in slopes.items()) / (sum(z * z for z in slopes) or 1)
        course = {size: s + _RIDGE_PACE * along * size for size, s in slopes.items()}
        norm = sum(s * course[size] for size, s in slopes.items())
        norm += sum(s * s for s in self._share_slopes.values()) * _SHARE_PACE
        if norm < 1e-9:
            return False
        length = self._stride * (target - self.bound) / norm
        slices = {z: max(0.0, price + length * course.get(z, 0)) for z, price in old.slices.items()}
        length *= _SHARE_PACE
        shares = {key: s + length * self._share_slopes[key] for key, s in old.shares.items()}
        yield len(shares) // 4
        self.prices = yield from quote(self._layout, slices, shares)
        return True

    def _tally(
        self, decisions: list[Decision]
    ) -> Work[tuple[dict[int, int], set[tuple[int, int]]]]:
        """By size, the slices evicted less those taken in; and each job and rack that part."""
        layout, filler = self._layout, self.prices.filler
        margins = sorted([(m, rack) for rack, d in enumerate(decisions) for m in d.margins])
        taken = Counter(rack for _, rack in margins[: layout.problem.count])
        excess, leaving = dict.fromkeys(self.prices.slices, 0), set()
        for rack, decision in enumerate(decisions):
            _, bits, free = decision.courses[taken.get(rack, 0)]
            for stake in layout.by_rack[rack] if bits else ():
                if stake.bit & bits:
                    leaving.add(stake[:2])
                    for size in stake.sizes:
                        excess[size] += 1
            while size := filler[free]:
                excess[size] -= 1
                free -= size
            if rack % 16 == 0:
                yield 24
        return excess, leaving

    def _steer(self, excess: Mapping[int, int], leaving: set[tuple[int, int]]) -> None:
        blend, self._blend = self._blend, _BLEND
        for size, count in excess.items():
            self._slice_slopes[size] += blend * (count - self._slice_slopes[size])
        for key in self._share_slopes:
            self._share_slopes[key] *= 1 - blend
        # A job's slopes add up to nothing, so that its shares still add up to its cost.
        for job in self.evicted:
            if len(stakes := self._layout.by_job[job]) > 1:
                mean = sum(stake[:2] in leaving for stake in stakes) / len(stakes)
                for stake in stakes:
                    self._share_slopes[stake[:2]] += blend * ((stake[:2] in leaving) - mean)
