"""A problem with its racks and jobs numbered, and the way back from numbers to a plan."""

from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from nvl.core.scheduling.packing.problem import Plan, Problem

T = TypeVar("T")
#: A computation that can be put down: it yields the steps taken since it last did.
Work = Generator[int, None, T]


class Stake(NamedTuple):
    """What one job holds in one rack."""

    job: int
    rack: int
    #: Marks it among the rack's stakes.
    bit: int
    #: Members and spares.
    nodes: int
    sizes: tuple[int, ...]


class Solution(NamedTuple):
    cost: float
    moved: frozenset[int]
    #: A rack and a size for every slice that is wanted or belongs to a moved job.
    places: list[tuple[int, int]]


@dataclass
class Layout:
    problem: Problem
    racks: list[str] = field(default_factory=list)
    free: list[int] = field(default_factory=list)
    #: By rack, its free nodes if every job left.
    most: list[int] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    by_rack: list[list[Stake]] = field(default_factory=list)
    by_job: list[list[Stake]] = field(default_factory=list)
    #: Racks by their free nodes.
    holes: dict[int, list[int]] = field(default_factory=dict)
    #: By size, how many slices the jobs have.
    sizes: Counter[int] = field(default_factory=Counter)
    stake_sizes: set[int] = field(default_factory=set)

    def cost(self, moved: Iterable[int]) -> float:
        return sum(self.costs[job] for job in sorted(moved))


def lay_out(problem: Problem) -> Work[Layout]:
    layout = Layout(problem)
    numbers: dict[str, int] = {}

    def number(rack: str) -> int:
        if rack not in numbers:
            numbers[rack] = len(numbers)
            free = problem.free.get(rack, 0)
            layout.racks.append(rack)
            layout.free.append(free)
            layout.most.append(free)
            layout.by_rack.append([])
            layout.holes.setdefault(free, []).append(numbers[rack])
        return numbers[rack]

    for rack in problem.free:
        number(rack)
        yield 2
    for index, job in enumerate(problem.jobs):
        held: dict[str, list[int]] = {rack: [] for rack in job.spares}
        for rack, size in job.slices:
            held.setdefault(rack, []).append(size)
            layout.sizes[size] += 1
        layout.costs.append(job.cost)
        layout.by_job.append([])
        for rack, sizes in held.items():
            at, nodes = number(rack), sum(sizes) + job.spares.get(rack, 0)
            stake = Stake(index, at, 1 << len(layout.by_rack[at]), nodes, (*sizes,))
            layout.most[at] += nodes
            layout.stake_sizes.add(nodes)
            layout.by_rack[at].append(stake)
            layout.by_job[index].append(stake)
            yield 4 + len(layout.by_rack[at]) // 64
    return layout


class Vacated:
    """The cluster once some jobs have left: the room in each rack, and the slices to be placed."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.moved: set[int] = set()
        #: By rack, where it may differ from the layout.
        self.free: dict[int, int] = {}
        #: How many racks have each number of free nodes, and how many slices each size.
        self.holes = {free: len(racks) for free, racks in layout.holes.items()}
        self.slices = {layout.problem.size: layout.problem.count}

    def add(self, jobs: Iterable[int]) -> Work[None]:
        for job in jobs:
            self.toggle(job)
            yield 2 * len(self._layout.by_job[job])

    def toggle(self, job: int) -> None:
        """Have the job leave, or bring it back."""
        sign = -1 if job in self.moved else 1
        self.moved ^= {job}
        for _, rack, _, nodes, sizes in self._layout.by_job[job]:
            before = self.free.get(rack, self._layout.free[rack])
            after = self.free[rack] = before + sign * nodes
            self.holes[before] -= 1
            self.holes[after] = self.holes.get(after, 0) + 1
            for size in sizes:
                self.slices[size] = self.slices.get(size, 0) + sign

    def solution(self, packing: Iterable[tuple[int, int, int]]) -> Solution:
        """Give racks to a packing, which knows them only by their room."""
        racks = {
            free: [rack for rack in reversed(alike) if rack not in self.free]
            for free, alike in self._layout.holes.items()
        }
        for rack, free in self.free.items():
            racks.setdefault(free, []).append(rack)
        places = []
        for size, hole, count in packing:
            for _ in range(count):
                rack = racks[hole].pop()
                racks.setdefault(hole - size, []).append(rack)
                places.append((rack, size))
        return Solution(self._layout.cost(self.moved), frozenset(self.moved), places)


def to_plan(layout: Layout, solution: Solution) -> Plan:
    """Slices of one size can trade places, so each stays in its rack if that has one for it."""
    problem = layout.problem
    places = Counter((layout.racks[rack], size) for rack, size in sorted(solution.places))
    jobs = [problem.jobs[job] for job in sorted(solution.moved)]
    staying = set()
    for job in jobs:
        for index, part in enumerate(job.slices):
            if places[part]:
                places[part] -= 1
                staying.add((job.name, index))
    others: dict[int, list[str]] = {}
    for rack, size in reversed(list(places.elements())):
        others.setdefault(size, []).append(rack)
    racks = tuple(others[problem.size].pop() for _ in range(problem.count))
    moves, cost = {}, 0.0
    for job in jobs:
        to = tuple(
            rack if (job.name, index) in staying else others[size].pop()
            for index, (rack, size) in enumerate(job.slices)
        )
        if job.spares or to != tuple(rack for rack, _ in job.slices):
            moves[job.name] = to
            cost += job.cost
    return Plan(moves, racks, cost)
