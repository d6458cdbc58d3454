"""A quick set of seeds, and proof that the simulation finds bugs."""

import pytest

from tests.simulation.__main__ import failure
from tests.simulation.planted_bugs import BUGS
from tests.simulation.rules import RuleBroken
from tests.simulation.story import Story
from tests.support import depth


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_seeds_pass(first):
    seeds = range(first, first + depth.scaled(50))
    assert [*filter(None, map(failure, seeds))] == []


def test_a_seed_tells_the_same_story_again():
    stories = [], [], []
    for seed, story in zip((5, 5, 6), stories, strict=True):
        Story(seed, story.append).play()
    assert stories[0] == stories[1] != stories[2]


def broken_rule(seed, parts=None):
    try:
        Story(seed, parts=parts).play()
    except RuleBroken as broken:
        return broken.rule
    return None


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name):
    parts, rule, first = BUGS[name]
    # The rarest are caught by about one seed in 200.
    seeds = range(first, first + 2000)
    seed = next((seed for seed in seeds if broken_rule(seed, parts) is rule), None)
    assert seed is not None, f"no seed breaks the rule that {rule.value}"
    assert broken_rule(seed) is None, "the seed fails without the bug too"
