import itertools
import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nvl.core.scheduling.packing.bins import pack
from nvl.core.scheduling.packing.problem import Movable, Problem
from nvl.core.scheduling.packing.search import TOLERANCE, Search, solve
from tests.support import depth, packing_problems


def job(name, *slices, cost=None, **spares):
    return Movable(name, slices, sum(n for _, n in slices) if cost is None else cost, spares)


def assert_as_exhaustive(problem):
    outcome, least = solve(problem), packing_problems.exhaustive(problem)
    assert outcome.proven
    if least is None:
        assert outcome.plan is None
    else:
        packing_problems.check(problem, outcome.plan)
        assert outcome.plan.cost == pytest.approx(least)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_small_clusters_cost_the_same_as_an_exhaustive_search(first):
    for seed in range(first, first + depth.scaled(50)):
        assert_as_exhaustive(packing_problems.small(seed))


racks = st.sampled_from("abcd")
movables = st.tuples(
    st.lists(st.tuples(racks, st.integers(1, 7)), min_size=1, max_size=3).map(tuple),
    st.sampled_from([0, 1e-3, 1, 2, 2.5, 7, 1e6]),
    st.dictionaries(racks, st.integers(0, 2), max_size=1),
)


@given(
    st.dictionaries(racks, st.integers(0, 6)),
    st.lists(movables, max_size=6),
    st.integers(1, 3),
    st.integers(1, 9),
)
def test_so_does_any_problem_however_odd(free, jobs, count, size):
    jobs = [Movable(f"j{number}", *fields) for number, fields in enumerate(jobs)]
    assert_as_exhaustive(Problem(free, jobs, count, size))


@given(st.lists(st.lists(st.integers(2, 9), min_size=1, max_size=4), min_size=1, max_size=6))
def test_holes_that_were_cut_into_slices_are_packed_again(cuts):
    slices, holes = Counter(itertools.chain(*cuts)), Counter(map(sum, cuts))
    work = pack(slices, holes)
    with pytest.raises(StopIteration) as end:  # noqa: PT012
        while True:
            next(work)
    for size, hole, count in end.value.value:
        assert holes[hole] >= count
        holes.update({hole: -count})
        holes.update({hole - size: count})
        slices[size] -= count
    assert not any(slices.values())
    assert +holes == {0: len(cuts)}


def test_jobs_trade_places():
    plan = solve(Problem({"a": 2, "b": 2}, [job("x", ("a", 5)), job("y", ("b", 3))], 1, 4)).plan
    assert (plan.moves, plan.racks) == ({"x": ("b",), "y": ("a",)}, ("a",))


def test_a_chain_of_jobs_moves():
    jobs = [job("x", ("a", 4)), job("y", ("b", 3)), job("z", ("c", 2))]
    plan = solve(Problem({"a": 2, "b": 1, "c": 1, "d": 2}, jobs, 1, 6)).plan
    assert plan.moves == {"x": ("b",), "y": ("c",), "z": ("d",)}


def test_a_job_costs_all_of_itself_but_leaves_what_it_can_in_place():
    wide = job("wide", ("a", 2), ("b", 2), ("c", 2))
    plan = solve(Problem({"a": 6, "d": 2}, [wide], 1, 8)).plan
    assert (plan.moves, plan.cost) == ({"wide": ("d", "b", "c")}, 6)


def test_cost_decides_and_not_size():
    jobs = [job("small", ("a", 1), cost=900.5), job("large", ("b", 3), cost=12.25)]
    assert solve(Problem({"a": 3, "b": 1}, jobs, 1, 4)).plan.moves == {"large": ("a",)}


def test_a_moved_job_frees_its_spares():
    plan = solve(Problem({"b": 2}, [job("x", ("a", 2), a=2)], 1, 4)).plan
    assert (plan.moves, plan.racks) == ({"x": ("b",)}, ("a",))


def test_jobs_that_lose_nothing_do_not_move_for_nothing():
    jobs = [job(f"j{n}", (f"r{n}", 1), cost=0) for n in range(5)]
    assert len(solve(Problem({f"r{n}": 3 for n in range(5)}, jobs, 1, 4)).plan.moves) == 1


@pytest.mark.parametrize("mix", packing_problems.MIXES)
@pytest.mark.parametrize("weighted", [False, True])
def test_128_racks_come_near_a_bound_that_a_longer_search_respects(mix, weighted):
    problem = packing_problems.large(0, mix, 0.9, 8, weighted)
    quick, longer = solve(problem), solve(problem, 200_000, thorough=True)
    packing_problems.check(problem, quick.plan)
    packing_problems.check(problem, longer.plan)
    assert quick.bound <= longer.plan.cost <= quick.plan.cost <= quick.bound * (1 + TOLERANCE)


@pytest.mark.parametrize("steps", [1, 2000])
def test_sittings_are_short_and_change_nothing(steps):
    problem = packing_problems.large(0, "several slices", 0.9, 8, True)
    search, sittings = Search(problem), 1
    while (outcome := search.advance(steps)) is None:
        sittings += 1
    assert outcome == solve(problem) == search.advance(steps)
    assert outcome.steps / sittings < steps + 100


def test_a_search_cut_short_claims_only_what_it_has_shown():
    endings = set()
    for problem in map(packing_problems.small, range(25)):
        least = packing_problems.exhaustive(problem)
        least = math.inf if least is None else least
        for budget in (1, 100, 300, 1000, 3000):
            outcome = solve(problem, budget)
            cost = outcome.plan.cost if outcome.plan else math.inf
            if outcome.plan:
                packing_problems.check(problem, outcome.plan)
            assert outcome.steps < budget + 100
            assert outcome.bound <= least * (1 + 1e-9)
            assert not outcome.proven or cost == pytest.approx(least)
            endings.add((outcome.plan is not None, outcome.proven))
    assert len(endings) == 4
