"""A quick set of seeds, and proof that the simulation finds bugs."""

import inspect
import textwrap

import pytest

from nvl.agent.runs import reconcile
from nvl.controller.store import restore
from nvl.core.handlers import agent_reports, job_commands
from nvl.core.jobs import lifecycle
from nvl.core.nodes import unreachable
from nvl.core.recovery import after_restore, drains, recovery
from tests.simulation.__main__ import failure
from tests.simulation.story import Story

#: By name: the function, a piece of it and what takes its place, and the rule that must then break.
BUGS = {
    "an agent obeys a deposed leader": (
        (reconcile.newer_stamp, "stamp >= last", "True"),
        "still wanted|twice",
    ),
    "a run starts before the last has stopped": (
        (reconcile.decide, "(live or awaits_gpus)", "awaits_gpus"),
        "two runs at once",
    ),
    "a hold is not stored": ((drains.drain, "cluster.save(node)", "pass"), "hold|as stored"),
    "a repeated submission makes a new job": (
        (job_commands.submit, "cluster.jobs.get(command.job_id)", "None"),
        "cancel|twice|two owners|runs again|is held",
    ),
    "an application's Xid fails its node": (
        (
            agent_reports._overridden,
            "if verdict else finding",
            "if verdict else replace(finding, verdict=Verdict.FATAL)",
        ),
        "is healthy",
    ),
    "a closed stream or a hold costs a member its rank": (
        (recovery._why_leaving, "node.silent and confirmed", "not cluster.is_schedulable(node)"),
        "for no reason",
    ),
    "a reboot is taken for a crash": (
        (agent_reports._take_exit, "*run, None,", "*run, 1,"),
        "pays for a fault",
    ),
    "a pause stops nothing": (
        (recovery._may_recover, "brakes.why_stopped(cluster)", "None"),
        "while braked",
    ),
    "a job that is cut off is started again": (
        (unreachable.cut_off, "return unknown", "return []"),
        "second copy",
    ),
    "a restore trusts a backup over the store that came after it": (
        (restore.restored, "_descends(live, ", "_descends(live := {}, "),
        "is lost|undone|not as told|no store was lost",
    ),
    "a job that may have run waits as before": (
        (
            after_restore._conclude,
            "has_run = _has_run_since(job, found)",
            "has_run, runs = False, {}",
        ),
        "runs again",
    ),
    "an agent stops what the store does not know": (
        (reconcile._is_answered_for, "return is_named or", "return True or"),
        "for no reason",
    ),
    "a swap is told only to the nodes that change": (
        (lifecycle.begin_generation, "[*new, *replaced.values()]", "replaced.values()"),
        "do not run what",
    ),
}


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_seeds_pass(first):
    assert [*filter(None, map(failure, range(first, first + 50)))] == []


def test_a_seed_tells_the_same_story_again():
    stories = [], [], []
    for seed, story in zip((5, 5, 6), stories, strict=True):
        Story(seed, story.append).play()
    assert stories[0] == stories[1] != stories[2]


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, monkeypatch):
    (function, old, new), rule = BUGS[name]
    source, planted = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1
    exec(source.replace(old, new), function.__globals__, planted)
    monkeypatch.setattr(function, "__code__", planted[function.__name__].__code__)

    def play_on():
        for seed in range(300):
            Story(seed).play()

    with pytest.raises(AssertionError, match=rule):
        play_on()
