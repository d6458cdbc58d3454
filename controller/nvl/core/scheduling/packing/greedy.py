"""Good plans, quickly: evict wherever the prices say it is cheapest, then drop needless moves."""

from collections.abc import Collection
from math import inf

from nvl.core.scheduling.packing.bins import best_fit, try_to_pack
from nvl.core.scheduling.packing.layout import Layout, Solution, Vacated, Work
from nvl.core.scheduling.packing.prices import Option, Prices, options

#: What it costs, at the prices, to fit a slice into a rack; the rack; the stakes that must leave.
_Offer = tuple[float, int, int]


class Builder:
    """Builds plans at one set of prices, and remembers what each rack would ask."""

    def __init__(self, layout: Layout, prices: Prices, *, hopeful: bool, tight: bool) -> None:
        """`hopeful` charges a rack only its share of a job, as if the others will gain too.

        `tight` packs everything afresh before each eviction, in case that is enough.
        """
        self._tight = tight
        self._layout, self._prices, self._hopeful = layout, prices, hopeful
        self._options: dict[tuple[int, int], list[Option]] = {}
        self._offers: dict[tuple[int, int, int, int], _Offer] = {}
        self._ranked: dict[int, list[_Offer]] = {}

    def build(self, moved: Collection[int], barred: Collection[int] = ()) -> Work[Solution | None]:
        """Start with `moved` gone. Place the largest slice left, evicting when no hole fits it."""
        layout = self._layout
        site, vacated = _Site(layout), Vacated(layout)
        for job in barred:
            site.bar(job)
        for job in sorted(moved):
            site.evict(job)
            yield 4
        yield 10 + len(layout.racks) // 16
        while site.slices:
            size = max(site.slices)
            if hole := self._best_hole(site, size):
                site.place(next(iter(site.holes[hole])), size)
                yield 4 + len(site.holes) // 16
                continue
            if self._tight:
                yield from vacated.add(site.moved[len(vacated.moved) :])
                if packing := (yield from try_to_pack(vacated.slices, vacated.holes)):
                    return vacated.solution(packing)
            asked, rack, bits = yield from self._best_offer(site, size)
            if asked == inf:
                return None
            for stake in layout.by_rack[rack]:
                if stake.bit & bits:
                    site.evict(stake.job)
            site.place(rack, size)
        return Solution(layout.cost(site.moved), frozenset(site.moved), site.places)

    def _best_hole(self, site: "_Site", size: int) -> int:
        if size in site.holes:
            return size
        worth = self._prices.worth
        fitting = [(round(worth[h] - worth[h - size], 9), h) for h in site.holes if h > size]
        return min(fitting)[1] if fitting else 0

    def _best_offer(self, site: "_Site", size: int) -> Work[_Offer]:
        if size not in self._ranked:
            offers = []
            for rack, free in enumerate(self._layout.free):
                offers.append((yield from self._offer(rack, 0, free, size)))
            self._ranked[size] = sorted(offers)
        best = next((o for o in self._ranked[size] if o[1] not in site.settled), (inf, 0, 0))
        for rack, settled in site.settled.items():
            key = rack, settled, site.free[rack], size
            offer = self._offers.get(key) or (yield from self._offer(*key))
            if offer < best:
                best = offer
        yield 10 + len(site.settled) // 2
        return best

    def _offer(self, rack: int, settled: int, free: int, size: int) -> Work[_Offer]:
        if self._layout.most[rack] < size:
            return inf, rack, 0
        if (found := self._options.get((rack, settled))) is None:
            found = self._options[rack, settled] = yield from self._weigh(rack, settled)
        worth, room = self._prices.worth, free - size
        # Room beyond this slice's size is worth no more: the larger slices have their places.
        offers = [
            (paid + worth[free] - worth[min(room - held, size)], rack, bits)
            for held, paid, bits in found
            if held <= room
        ]
        offer = self._offers[rack, settled, free, size] = min(offers, default=(inf, rack, 0))
        yield 3 + len(offers) // 2
        return offer

    def _weigh(self, rack: int, settled: int) -> Work[list[Option]]:
        layout, prices = self._layout, self._prices
        stakes = layout.by_rack[rack]
        known = None if settled else prices.options.get(rack)
        if known and not any(stake[:2] in prices.shares for stake in stakes):
            return known
        charges = []
        for stake in stakes:
            if not stake.bit & settled:
                share = cost = layout.costs[stake.job]
                if self._hopeful:
                    share = min(cost, max(0, prices.shares.get(stake[:2], cost)))
                charges.append((stake, prices.charge(stake, share)))
        return (yield from options(charges))


class _Site:
    """A plan under construction."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.free = layout.free.copy()
        self.holes = {free: dict.fromkeys(racks) for free, racks in layout.holes.items() if free}
        #: By size, how many still lack a place.
        self.slices = {layout.problem.size: layout.problem.count}
        self.moved: list[int] = []
        self.places: list[tuple[int, int]] = []
        #: By rack that has changed, the bits of the stakes that have left or must stay.
        self.settled: dict[int, int] = {}

    def bar(self, job: int) -> None:
        for stake in self._layout.by_job[job]:
            self.settled[stake.rack] = self.settled.get(stake.rack, 0) | stake.bit

    def evict(self, job: int) -> None:
        self.moved.append(job)
        for _, rack, bit, nodes, sizes in self._layout.by_job[job]:
            self._change(rack, nodes, bit)
            for size in sizes:
                self.slices[size] = self.slices.get(size, 0) + 1

    def place(self, rack: int, size: int) -> None:
        self._change(rack, -size, 0)
        self.places.append((rack, size))
        self.slices[size] -= 1
        if not self.slices[size]:
            del self.slices[size]

    def _change(self, rack: int, nodes: int, bit: int) -> None:
        if before := self.free[rack]:
            del self.holes[before][rack]
            if not self.holes[before]:
                del self.holes[before]
        self.free[rack] = after = before + nodes
        if after:
            self.holes.setdefault(after, {})[rack] = None
        self.settled[rack] = self.settled.get(rack, 0) | bit


def trim(layout: Layout, solution: Solution, *, tight: bool) -> Work[Solution]:
    """Leave in place every job that the plan can do without, costliest first."""
    vacated, packing = Vacated(layout), None
    yield from vacated.add(solution.moved)
    for job in sorted(solution.moved, key=lambda job: (-layout.costs[job], job)):
        vacated.toggle(job)
        if tight:
            found = yield from try_to_pack(vacated.slices, vacated.holes)
        else:
            found = best_fit(vacated.slices, vacated.holes)
            yield 8 + len(vacated.slices) * (2 + len(vacated.holes) // 32)
        if found is None:
            vacated.toggle(job)
        else:
            packing = found
    return solution if packing is None else vacated.solution(packing)
