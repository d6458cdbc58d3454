"""Unequal groups, on 5 heads, 37 hidden features and 13 rows, against plain PyTorch."""

from tests.support.trainee import assert_undisturbed


def shapes(journal, generation):
    """Each worker's hidden features and rows."""
    attempts = journal.events("attempt", generation=generation)
    by_worker = {(each["node"], each["gpu"]): (each["hidden"], each["rows"]) for each in attempts}
    return [by_worker[worker] for worker in sorted(by_worker)]


def test_groups_of_three_and_two_match_one_process(agent):
    agent.launch(list("abcde"), "--steps 20 --tensor-parallel 3")
    assert agent.statuses() == [0] * 5
    assert shapes(agent.journal, 1) == [(12, 7), (12, 7), (13, 7), (18, 6), (19, 6)]
    assert_undisturbed(agent.journal, 20)


def test_groups_shrink_and_grow_in_the_middle_of_a_run(agent):
    journal = agent.journal
    for trap in ("6.b", "11.a", "16.a"):
        journal.lay_trap(trap)
    agent.launch({"a": [0, 1, 2], "b": [0, 1, 2]}, "--steps 20 --tensor-parallel 3")
    keeper = agent.processes["a.2"].pid

    journal.await_catch("6.b")
    agent.kill("b.1")
    agent.assign({"a": [0, 1, 2], "b": [0, 2]})
    journal.release("6.b")

    # No replica is whole after this, but between them they hold every part.
    journal.await_catch("11.a")
    agent.kill("a.0")
    agent.kill("b.2")
    replicas = [{"gpus": [[0, 1], [0, 2]], "share": 1}, {"gpus": [[1, 0]], "share": 0.3}]
    agent.assign({"a": [1, 2], "b": [0]}, replicas=replicas, tensor_parallel=3)
    journal.release("11.a")

    journal.await_catch("16.a")
    agent.kill("b.0")
    agent.assign({"a": [1, 2], "c": [0, 1, 2]})
    for gpu in range(3):
        agent.start("c", gpu)
    journal.release("16.a")

    assert agent.statuses("a.1", "a.2", "c.0", "c.1", "c.2") == [0] * 5
    assert shapes(journal, 2) == [(12, 7), (12, 7), (13, 7), (18, 6), (19, 6)]
    assert shapes(journal, 3) == [(18, 10), (19, 10), (37, 3)]
    assert shapes(journal, 4) == [(18, 5), (19, 5), (12, 8), (12, 8), (13, 8)]
    assert journal.numbers("step", keeper) == list(range(1, 21))
    assert_undisturbed(journal, 20)


def test_what_no_replica_holds_comes_from_the_last_checkpoint(agent):
    journal = agent.journal
    journal.lay_trap("8.a")
    agent.launch({"a": [0, 1, 2]}, "--steps 10 --tensor-parallel 3 --checkpoint-every 5")
    journal.await_catch("8.a")
    survivor = agent.processes["a.0"].pid
    agent.kill("a.1")
    agent.assign({"a": [0, 2]})
    journal.release("8.a")
    assert agent.statuses() == [0, 0]
    assert journal.numbers("step", survivor) == [*range(1, 8), *range(6, 11)]
    assert agent.await_report(phase="training", generation=2)["source"] == "checkpoint"
    assert_undisturbed(journal, 10)


def test_with_neither_the_job_ends_and_says_why(agent):
    # Nothing has been committed yet either.
    agent.journal.lay_trap("1.b")
    agent.launch(["a", "b"], "--steps 3 --tensor-parallel 2")
    agent.journal.await_catch("1.b")
    agent.kill("b")
    agent.assign(["a", "c"])
    agent.start("c")
    assert agent.statuses() == [1, 1]
    assert any("no live worker holds the lost part" in agent.errors(name) for name in "ac")
