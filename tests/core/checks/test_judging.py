"""Checks name exactly the bad nodes, and a broken check fails none, over seeded racks."""

import itertools
import random

import pytest

from nvl.core.state import inputs
from nvl.core.state.checks import COMMAND, Check, CheckScope
from tests.support.fleet import Fleet

RUN = "a" * 32


def finished(fleet, check, before_each_second=lambda: None):
    fleet.put(inputs.StartCheck(RUN, check, (*fleet.nodes,), "sam"))
    while (run := fleet.cluster.check_runs[RUN]).finished_at is None:
        before_each_second()
        fleet.tick(1)
    fleet.check()
    return run


def pairs_of(size, slow, *, is_by_status):
    fleet, chance = Fleet([size]), random.Random(repr((size, slow)))
    nodes = [*fleet.nodes.values()]
    for number, node in enumerate(nodes):
        node.speed = chance.uniform(*(60, 80) if number in slow else (97, 103))
        node.check_status = int(is_by_status and number in slow)
    return finished(fleet, Check(COMMAND, ("x",), CheckScope.PAIR)), {nodes[n].name for n in slow}


def one_or_two_of(size):
    return [(), *itertools.combinations(range(size), 1), *itertools.combinations(range(size), 2)]


@pytest.mark.parametrize("is_by_status", [False, True])
@pytest.mark.parametrize("size", [4, 6, 7, 8, 17, 18])
def test_pairs_name_exactly_one_or_two_slow_nodes_in_three_rounds(size, is_by_status):
    cases = one_or_two_of(size)
    for slow in random.Random(size).sample(cases, min(len(cases), 30)):
        run, names = pairs_of(size, slow, is_by_status=is_by_status)
        assert ({*run.suspects}, run.untested, run.problem) == (names, {}, ""), slow
        assert run.trials[-1].round <= 3


@pytest.mark.parametrize("is_by_status", [False, True])
@pytest.mark.parametrize("size", [2, 3, 5])
def test_too_few_nodes_may_hide_a_slow_one_but_never_blame_a_good_one(size, is_by_status):
    for slow in one_or_two_of(size):
        run, names = pairs_of(size, slow, is_by_status=is_by_status)
        assert {*run.suspects} == names if len(slow) < 2 < size else {*run.suspects} <= names, slow


@pytest.mark.parametrize("scope", CheckScope)
def test_a_check_that_prints_random_numbers_fails_no_node(scope):
    for seed in range(30):
        fleet, chance = Fleet([18]), random.Random(seed)

        def draw(fleet=fleet, chance=chance):
            for node in fleet.nodes.values():
                node.check_prints = f"{chance.randrange(32768)}\n"

        finished(fleet, Check("noise", ("x",), scope), draw)
        assert [node.name for node in fleet.cluster.nodes.values() if node.failure] == [], seed


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("starting\r\n 12.5 \r\n\r\n", 12.5),
        ("\ufeff1e3", 1000),
        ("10%\r-3\n", -3),
        ("12 GB/s\n", None),
        ("", None),
    ],
)
def test_the_value_is_the_last_line_if_that_is_a_number(text, value):
    fleet = Fleet([1])
    fleet.nodes["r1-n01"].check_prints = text
    (trial,) = finished(fleet, Check(COMMAND, ("x",))).trials
    assert (trial.value, trial.flaw) == (value, "")
