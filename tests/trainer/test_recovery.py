"""Real processes and real gloo, with the test in the place of nvlctl."""

import os
import signal

import psutil

from tests.support.trainee import assert_undisturbed
from tests.support.waiting import until
from tests.trainer import scripts


def test_twenty_swaps_leak_no_threads_or_descriptors(agent):
    journal, nodes = agent.journal, ["a", "keeper", "b"]
    journal.lay_trap("2.a")
    agent.launch(nodes, "--steps 44")
    keeper = psutil.Process(agent.processes["keeper"].pid)

    def holdings():
        return keeper.num_threads(), keeper.num_fds()

    journal.await_catch("2.a")
    threads, descriptors = holdings()
    for swap in range(20):
        victim, new = nodes[0], f"n{swap}"
        journal.lay_trap(trap := f"{2 * swap + 4}.{nodes[2]}")
        # Half of the victims keep their sockets open, and every other pair is rank 0.
        if swap % 2:
            os.kill(agent.processes[victim].pid, signal.SIGSTOP)
        else:
            agent.kill(victim)
        nodes = [nodes[2], "keeper", new]
        agent.assign(nodes[::-1] if swap // 2 % 2 else nodes)
        agent.start(new)
        journal.await_catch(trap)

    until(lambda: (now := holdings())[0] <= threads and now[1] <= descriptors, seconds=30)
    journal.release(trap)
    assert agent.statuses(*nodes) == [0, 0, 0]
    assert journal.numbers("step", keeper.pid) == list(range(1, 45))
    assert_undisturbed(journal, 44)


def test_a_model_with_one_replica_goes_on_from_its_last_commit(agent):
    journal = agent.journal
    journal.lay_trap("5.b")
    agent.launch(["a", "b"], "--steps 8 --tensor-parallel 2")
    journal.await_catch("5.b")
    # The vote of step 2 has waited for the commit of step 1.
    agent.swap("b", "new")
    assert agent.statuses() == [0, 0]
    assert agent.await_report(phase="training", generation=2)["source"] == "commit"
    assert_undisturbed(journal, 8)


def test_a_node_that_is_lost_during_an_evaluation_costs_only_that(agent):
    journal = agent.journal
    journal.lay_trap("evaluating.3.b")
    agent.play("abc", scripts.pupil_that_evaluates)
    journal.await_catch("evaluating.3.b")
    agent.swap("b", "new")
    assert agent.statuses() == [0, 0, 0]
    sums = journal.events("evaluated", node="a")
    assert [(each["number"], each["total"]) for each in sums] == [(n, 3) for n in (1, 2, 4, 5, 6)]
    assert_undisturbed(journal, 6)


def test_a_warm_spare_waits_and_is_promoted_by_its_file(agent):
    journal = agent.journal
    journal.lay_trap("4.b")
    agent.launch(["a", "b", "c"], "--steps 8")
    agent.amend(["spare"])
    spare = agent.start("spare", NVL_STANDBY="1", NVL_GENERATION="7")
    agent.await_report(phase="warm")
    assert journal.events("attempt", node="spare"), "it has rehearsed"
    journal.await_catch("4.b")
    assert not any(report["lost"] for report in agent.reports())

    agent.kill("b")
    agent.await_report(phase="joining", generation=1, lost=["b"])
    agent.assign(["a", "spare", "c"])

    assert agent.statuses() == [0, 0, 0]
    joined = agent.await_report(phase="training", generation=2)
    assert (joined["step"], joined["source"], joined["lost"]) == (3, "replica", [])
    assert journal.numbers("step", spare.pid) == [4, 5, 6, 7, 8]
    assert_undisturbed(journal, 8)


def test_checkpoints_come_when_asked_and_a_warning_loses_no_work(agent):
    journal = agent.journal
    journal.lay_trap("3.b")
    agent.launch(["a", "b"], "--steps 100000")
    journal.await_catch("3.b")
    # One node that has heard is enough.
    agent.amend(["b"], checkpoint_request=5)
    journal.release("3.b")
    first = agent.await_report(checkpoint_request=5)
    assert (agent.folder / f"checkpoints/step-{first['step']:09}.generation-1").is_dir()
    # It stands still until the request is withdrawn, for longer than many steps would take.
    until(lambda: any((each["checkpoint_age_seconds"] or 0) > 0.9 for each in agent.reports()))
    assert max(event["number"] for event in journal.events("step")) == first["step"] >= 3

    agent.amend(["b"])
    until(lambda: journal.events("step", number=first["step"] + 2))
    os.kill(agent.processes["a"].pid, signal.SIGUSR1)
    assert agent.statuses() == [75, 75]
    last = max(event["number"] for event in journal.events("step"))
    assert agent.await_report(phase="done")["step"] == last
    timed = [step for each in agent.reports() for step in each["steps"]]
    assert {number for number, _, _ in timed} == {*range(1, last + 1)}
    assert all(0 <= waited < seconds for _, seconds, waited in timed)
    assert sum(waited for _, _, waited in timed) > 0

    agent.launch(["c", "d", "e"], f"--steps {last + 2}")
    assert agent.statuses("c", "d", "e") == [0, 0, 0]
    assert agent.await_report(phase="training", generation=2)["source"] == "checkpoint"
    assert len(journal.events("attempt", generation=2)) == 6
    assert_undisturbed(journal, last + 2)


def test_an_old_generation_neither_joins_the_new_one_nor_saves_over_it(agent):
    journal = agent.journal
    journal.lay_trap("3.old")
    agent.launch(["old"], "--steps 6 --checkpoint-every 2")
    journal.await_catch("3.old")

    agent.words = ["--steps", "5"]
    agent.assign(["a", "b"])
    agent.start("a")
    # It has the right address, port and rank, and only its generation is wrong.
    members = [{"rank": rank, "node": node, "gpus": [0]} for rank, node in enumerate("az")]
    agent.amend(["z"], generation=1, members=members)
    joined = len(agent.reports(phase="joining", generation=1))
    agent.start("z")
    until(lambda: len(agent.reports(phase="joining", generation=1)) > joined + 1)
    agent.start("b")
    assert agent.statuses("a", "b") == [0, 0]
    assert not journal.events("attempt", node="z")

    journal.release("3.old")
    assert agent.statuses("old") == [1]
    assert "generation 1 may not save to checkpoints, which generation 2" in agent.errors("old")
    assert sorted(path.name for path in agent.folder.glob("checkpoints/step-*")) == [
        "step-000000002.generation-1",
        "step-000000005.generation-2",
    ]


def test_a_recovery_that_cannot_finish_ends_by_its_deadline(agent):
    agent.launch(["alone"], "--steps 100000 --recovery-seconds 5")
    agent.await_report(phase="training")
    agent.assign(["alone", "never"])
    assert agent.statuses() == [1]
    assert "gave up after 5 s without a working group, at generation 2" in agent.errors("alone")


def test_a_file_that_is_damaged_frees_a_blocked_collective(agent):
    agent.journal.lay_trap("2.b")
    agent.launch(["a", "b"], "--steps 3")
    agent.journal.await_catch("2.b")
    agent.amend(["a"], members="none")
    assert agent.statuses("a") == [1]
    assert "a.json is damaged: members cannot be 'none'" in agent.errors("a")
