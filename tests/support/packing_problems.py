"""Seeded defragmentation problems, an exhaustive search, and a check of any plan."""

import functools
import itertools
import math
import random
from collections import Counter

from nvl.core.scheduling.packing.problem import Movable, Problem


def small(seed):
    """Up to 6 racks and 14 jobs. The wanted slices have enough nodes, but do not fit as it is."""
    rng = random.Random(seed)
    while True:
        largest = rng.choice([6, 9, 18, 18, 18])
        free = {f"r{n}": largest - rng.choice([0, 0, 1, 2]) for n in range(rng.randint(2, 6))}
        jobs, weighted = [], rng.random() < 0.5
        for number in range(rng.randint(6, 14)):
            size, slices, spares = rng.randint(1, largest * 2 // 3), [], Counter()
            for _ in range(rng.choice([1, 1, 1, 2, 3])):
                if racks := [rack for rack in free if free[rack] >= size]:
                    slices.append((rack := rng.choice(racks), size))
                    free[rack] -= size
                    if weighted and free[rack] and rng.random() < 0.15:
                        free[rack] -= 1
                        spares[rack] += 1
            if slices and rng.random() < 0.9:
                seconds = rng.choice([0, 60, rng.uniform(1, 900), rng.uniform(1, 900)])
                cost = size * len(slices) * (seconds if weighted else 1)
                jobs.append(Movable(f"j{number}", (*slices,), cost, spares))
        size, count = rng.randint(2, largest), rng.randint(1, 3)
        if sum(n // size for n in free.values()) < count <= sum(free.values()) // size:
            return Problem(free, jobs, count, size)


#: The sizes that slices are drawn from, and the share of jobs with several slices.
MIXES = {
    "powers of two": ([1, 1, 2, 2, 4, 4, 8], 0),
    "any size": ([1, 2, 3, 4, 5, 6, 7, 8, 9, 12], 0),
    "several slices": ([1, 2, 2, 4, 4, 6, 8, 8], 0.25),
}


def large(seed, mix, fill, count, weighted, racks=128):
    """Racks filled at random to `fill`, a fifth of the jobs pinned, and slices of 16 wanted."""
    rng = random.Random(f"{seed} {mix} {fill} {count} {weighted}")
    sizes, share = MIXES[mix]
    free = {f"r{n:03}": rng.choice([18, 18, 18, 17, 16]) for n in range(racks)}
    jobs, target = [], sum(free.values()) * (1 - fill)
    while sum(free.values()) > target:
        size, slices = rng.choice(sizes), []
        for _ in range(rng.randint(2, 4) if rng.random() < share else 1):
            if roomy := [rack for rack in free if free[rack] >= size]:
                slices.append((rack := rng.choice(roomy), size))
                free[rack] -= size
        if slices and rng.random() < 0.8:
            cost = size * len(slices) * (rng.randint(30, 1800) if weighted else 1)
            jobs.append(Movable(f"j{len(jobs)}", (*slices,), cost))
    return Problem(free, jobs, count, 16)


def exhaustive(problem):
    """The least cost, or None: every set of jobs, cheapest first, with every way to place it."""

    @functools.cache
    def fits(sizes, rooms):
        if not sizes:
            return True
        return sum(sizes) <= sum(room for room in rooms if room >= sizes[-1]) and any(
            fits(sizes[1:], tuple(sorted((*rooms[:n], room - sizes[0], *rooms[n + 1 :]))))
            for n, room in enumerate(rooms)
            if room >= sizes[0]
        )

    jobs = problem.jobs
    sets = [s for n in range(len(jobs) + 1) for s in itertools.combinations(jobs, n)]
    for moved in sorted(sets, key=lambda moved: sum(job.cost for job in moved)):
        rooms, sizes = dict(problem.free), [problem.size] * problem.count
        for job in moved:
            sizes += [size for _, size in job.slices]
            for rack, nodes in (*job.slices, *job.spares.items()):
                rooms[rack] = rooms.get(rack, 0) + nodes
        if fits(tuple(sorted(sizes, reverse=True)), tuple(sorted(rooms.values()))):
            return sum(job.cost for job in moved)
    return None


def check(problem, plan):
    """The plan overfills no rack, and costs what it says."""
    free, jobs = Counter(problem.free), {job.name: job for job in problem.jobs}
    for name, racks in plan.moves.items():
        free.update(jobs[name].spares)
        for (source, size), target in zip(jobs[name].slices, racks, strict=True):
            free[source] += size
            free[target] -= size
    for rack in plan.racks:
        free[rack] -= problem.size
    assert len(plan.racks) == problem.count
    assert min(free.values(), default=0) >= 0
    assert math.isclose(plan.cost, sum(jobs[name].cost for name in plan.moves))
