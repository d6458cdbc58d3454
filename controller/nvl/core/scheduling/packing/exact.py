"""Branch and bound over which jobs move. Run to its end, it proves the best plan best."""

from collections.abc import Callable

from nvl.core.scheduling.packing.bins import pack
from nvl.core.scheduling.packing.layout import Layout, Solution, Vacated, Work
from nvl.core.scheduling.packing.prices import (
    Decision,
    Prices,
    decide,
    decide_all,
    lower_bound,
    options,
)


class Tree:
    def __init__(
        self,
        layout: Layout,
        prices: Prices,
        could_win: Callable[[float], bool],
        consider: Callable[[Solution], Work[Solution]],
    ) -> None:
        self._layout, self._prices = layout, prices
        self._could_win, self._consider = could_win, consider
        self._moving = Vacated(layout)
        self._staying: set[int] = set()
        self._decisions: list[Decision] = []
        self._costliest = sorted(range(len(layout.costs)), key=lambda job: -layout.costs[job])

    def explore(self) -> Work[None]:
        self._decisions = yield from decide_all(self._layout, self._prices)
        # The jobs decided so far. Each is tried moving, and then staying.
        path: list[int] = []
        while True:
            job = yield from self._visit(has_grown=not path or path[-1] not in self._staying)
            if job is not None:
                path.append(job)
                self._moving.toggle(job)
            else:
                while path and path[-1] in self._staying:
                    self._staying.remove(path[-1])
                    yield from self._redecide(path.pop())
                if not path:
                    return
                self._moving.toggle(path[-1])
                self._staying.add(path[-1])
            yield from self._redecide(path[-1])

    def _visit(self, *, has_grown: bool) -> Work[int | None]:
        """The job to decide next, or None if nothing better lies this way."""
        layout, moving = self._layout, self._moving
        spent = layout.cost(moving.moved)
        owed = sum(self._prices.slices.get(size, 0) * n for size, n in moving.slices.items())
        owed -= self._prices.slices.get(layout.problem.size, 0) * layout.problem.count
        yield 10 + len(layout.racks) // 4
        if not self._could_win(max(spent, spent + owed + lower_bound(layout, self._decisions))):
            return None
        if has_grown and (packing := (yield from pack(moving.slices, moving.holes))) is not None:
            yield from self._consider(moving.solution(packing))
            return None
        candidates = [
            job
            for job in self._costliest
            if job not in moving.moved
            and job not in self._staying
            and self._could_win(spent + layout.costs[job])
        ]
        yield len(self._costliest)
        # A job that leaves can always go back, so if moving them all fails, moving fewer does.
        everyone = Vacated(layout)
        yield from everyone.add([*moving.moved, *candidates])
        if not candidates or (yield from pack(everyone.slices, everyone.holes)) is None:
            return None
        return candidates[0]

    def _redecide(self, job: int) -> Work[None]:
        layout, prices = self._layout, self._prices
        for _, rack, *_ in layout.by_job[job]:
            undecided = [
                stake
                for stake in layout.by_rack[rack]
                if stake.job not in self._moving.moved and stake.job not in self._staying
            ]
            found = yield from options(prices.charges(layout, undecided))
            self._decisions[rack] = yield from decide(
                layout, prices, self._moving.free[rack], found
            )
