"""The search for the cheapest moves, in as many time slices as its caller likes.

Prices give a lower bound and guide greedy plans; the best plan is reworked a few racks at a time;
branch and bound then settles a small problem. It stops as soon as plan and bound meet.
"""

from collections import Counter
from math import ceil, gcd, inf

from nvl.core.scheduling.packing.ascent import Ascent
from nvl.core.scheduling.packing.bins import might_fit, pack
from nvl.core.scheduling.packing.exact import Tree
from nvl.core.scheduling.packing.greedy import Builder, trim
from nvl.core.scheduling.packing.layout import Layout, Solution, Vacated, Work, lay_out, to_plan
from nvl.core.scheduling.packing.prices import Prices, opening_prices
from nvl.core.scheduling.packing.problem import Outcome, Problem

#: A step is about a microsecond of work.
BUDGET_STEPS = 1_000_000
#: With more movable jobs than this, a plan that is surely this near the best is good enough.
EXACT_JOBS, TOLERANCE = 48, 0.04

_PRICE_ROUNDS, _ROUNDS_A_PLAN = 32, 4
#: Reworking ends after this many fruitless tries for each job that the plan moves.
_TRIES = 3
#: Both start again while the plan is this far above the bound, unless branching is quicker.
_PASSES, _FAR, _FEW_JOBS = 4, 0.1, 20


class Search:
    """The outcome depends on the problem and the budget, never on how the work is divided."""

    def __init__(
        self, problem: Problem, budget_steps: int = BUDGET_STEPS, *, thorough: bool = False
    ) -> None:
        """`thorough` settles for nothing short of a proof or the end of the budget."""
        assert min(problem.count, problem.size) > 0, "no slice is wanted"
        self.problem, self._layout = problem, Layout(problem)
        self._budget, self._steps = budget_steps, 0
        self._wants_proof = thorough or len(problem.jobs) <= EXACT_JOBS
        self._patience = _TRIES * (10 if thorough else 1)
        self._best: Solution | None = None
        self._bound = 0.0
        # A greedy plan has run out of room, so it pays to pack with more care.
        self._is_tight = False
        # Every plan's cost is a multiple of the unit, if there is one, and below the ceiling.
        self._unit, self._ceiling = 0, inf
        self._work = self._run()
        self._outcome: Outcome | None = None

    def advance(self, steps: int) -> Outcome | None:
        """Work for about so many steps. None until the search is over."""
        if self._outcome is None:
            pause = min(self._steps + steps, self._budget)
            for taken in self._work:
                self._steps += taken
                if self._steps >= self._budget:
                    break
                if self._steps >= pause:
                    return None
            self._work.close()
            plan = to_plan(self._layout, self._best) if self._best else None
            if proven := not self._could_win(self._bound):
                self._bound = plan.cost if plan else inf
            self._outcome = Outcome(plan, proven, self._bound, self._steps)
        return self._outcome

    def _run(self) -> Work[None]:
        problem = self._layout.problem
        layout = self._layout = yield from lay_out(problem)
        if all(cost % 1 == 0 for cost in layout.costs):
            self._unit = gcd(*map(int, layout.costs))
        self._ceiling = sum(layout.costs) * (1 + 1e-6) + 1e-6
        everything = {**layout.sizes, problem.size: layout.sizes[problem.size] + problem.count}
        yield len(layout.costs) // 4
        if not might_fit(everything, Counter(layout.most).items()):
            self._bound = inf
            return
        prices = yield from opening_prices(layout)
        for _ in range(_PASSES):
            ascent = Ascent(layout, prices)
            builders = yield from self._price_and_build(ascent)
            prices = ascent.best
            if self._best is None and not self._is_done():
                yield from self._move_everyone()
            if self._best is None or self._is_done():
                return
            last = [self._builder(prices, hopeful=hopeful) for hopeful in (False, True)]
            yield from self._rework(self._best, [*last, *builders])
            if self._best.cost <= self._bound * (1 + _FAR) or len(layout.costs) <= _FEW_JOBS:
                break
        if self._wants_proof and not self._is_done():
            yield from Tree(layout, prices, self._could_win, self._consider).explore()
            self._bound = inf

    def _price_and_build(self, ascent: Ascent) -> Work[list[Builder]]:
        """Returns the first builder and the latest two."""
        builders: list[Builder] = []
        for turn in range(_PRICE_ROUNDS):
            yield from ascent.measure()
            self._raise_bound(ascent.bound)
            if turn % _ROUNDS_A_PLAN == 0 and not self._is_done():
                # Every other plan starts from what the racks would do if left to themselves.
                hopeful = turn // _ROUNDS_A_PLAN % 2 == 1
                builders.append(self._builder(ascent.prices, hopeful=hopeful))
                del builders[1:-2]
                if found := (yield from builders[-1].build(ascent.evicted if hopeful else ())):
                    yield from self._consider(found)
                else:
                    self._is_tight = True
            target = self._best.cost if self._best else 2 * self._bound + 1
            if self._is_done() or not (yield from ascent.step(target)):
                break
        return builders

    def _builder(self, prices: Prices, *, hopeful: bool) -> Builder:
        return Builder(self._layout, prices, hopeful=hopeful, tight=self._is_tight)

    def _move_everyone(self) -> Work[None]:
        """A job that leaves can always go back, so this finds a plan if there is any."""
        everyone = Vacated(self._layout)
        yield from everyone.add(range(len(self._layout.costs)))
        if (packing := (yield from pack(everyone.slices, everyone.holes))) is None:
            self._bound = inf
        else:
            yield from self._consider(everyone.solution(packing))

    def _rework(self, current: Solution, builders: list[Builder]) -> Work[None]:
        """Put the jobs of a few racks back, mostly bar one from moving, and mend the plan."""
        layout, turn, fruitless = self._layout, 0, 0
        while fruitless < self._patience * len(current.moved) and not self._is_done():
            turn, fruitless = turn + 1, fruitless + 1
            moved = sorted(current.moved)
            picks = [moved[_scatter(3 * turn + n, len(moved))] for n in range(1 + turn % 3)]
            racks = {stake.rack for job in picks for stake in layout.by_job[job]}
            still_moved = current.moved - {
                stake.job for rack in racks for stake in layout.by_rack[rack]
            }
            builder = builders[turn % len(builders)]
            if found := (
                yield from builder.build(still_moved, barred=picks[:1] if turn % 4 else ())
            ):
                found = yield from self._consider(found)
                if found.cost < current.cost:
                    fruitless = 0
                if found.cost <= current.cost:
                    current = found

    def _consider(self, solution: Solution) -> Work[Solution]:
        """Returns it trimmed. It is recorded before that too, in case the budget ends meanwhile."""
        self._record_if_best(solution)
        self._record_if_best(
            solution := (yield from trim(self._layout, solution, tight=self._is_tight))
        )
        return solution

    def _record_if_best(self, found: Solution) -> None:
        best = self._best
        if best is None or (found.cost, len(found.moved)) < (best.cost, len(best.moved)):
            self._best = found

    def _raise_bound(self, bound: float) -> None:
        if self._unit and bound < inf:
            bound = ceil(bound * (1 - 1e-9) / self._unit - 1e-6) * self._unit
        self._bound = max(self._bound, bound)

    def _could_win(self, bound: float) -> bool:
        """Whether a plan that costs at least this might be the best yet, rounding errors aside."""
        if self._best is None:
            return bound < self._ceiling
        cost = self._best.cost
        return bound < min(cost * (1 - 1e-9), cost * (1 + 1e-9) - self._unit * (1 - 1e-6))

    def _is_done(self) -> bool:
        is_near = self._best is not None and self._best.cost <= self._bound * (1 + TOLERANCE)
        return (is_near and not self._wants_proof) or not self._could_win(self._bound)


def _scatter(number: int, below: int) -> int:
    """A fixed sequence that visits a range without an evident order."""
    return (number * number * 0x9E3779B1 >> 16) % below


def solve(problem: Problem, budget_steps: int = BUDGET_STEPS, *, thorough: bool = False) -> Outcome:
    """The whole search in one call."""
    outcome = Search(problem, budget_steps, thorough=thorough).advance(budget_steps)
    assert outcome
    return outcome
