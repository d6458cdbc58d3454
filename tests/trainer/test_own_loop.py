"""`recoverable`, on real processes and real gloo, with the test in the place of nvlctl."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import time

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from nvl.trainer.meeting import channels
from tests.formats import samples
from tests.support.stand_in_agent import undisturbed
from tests.support.waiting import until
from tests.trainer import own_loops
from tests.trainer.own_loops import train


def ends(agent):
    assert {*agent.statuses()} == {0}
    return {event["digest"] for event in agent.journal.events("end")}


def restored(agent, generation):
    return {event["number"] for event in agent.journal.events("restored", generation=generation)}


def test_twenty_swaps_leak_no_threads_descriptors_or_memory(agent):
    journal, nodes, options = agent.journal, ["a", "keeper", "b"], {"steps": 46, "width": 2000}
    journal.lay_trap("3.keeper")
    agent.play(nodes, train, **options)
    keeper, trap, seen = psutil.Process(agent.processes["keeper"].pid), "3.keeper", []

    def holdings():
        return keeper.num_threads(), keeper.num_fds(), keeper.memory_info().rss

    for swap in range(21):
        agent.journal.await_catch(trap)
        seen.append(holdings())
        journal.lay_trap(trap := f"{2 * swap + 5}.keeper")
        # Every other victim is rank 0, and half of them keep their sockets open.
        victim, nodes[swap % 2 * 2] = nodes[swap % 2 * 2], f"n{swap}"
        if swap // 2 % 2:
            os.kill(agent.processes.pop(victim).pid, signal.SIGSTOP)
        else:
            agent.kill(victim)
        agent.assign(nodes)
        agent.start(f"n{swap}")
        journal.release(f"{2 * swap + 3}.keeper")

    agent.journal.await_catch(trap)
    threads, descriptors, memory = map(max, zip(*seen[:5], strict=True))
    # The count of descriptors wavers by one. A leak would add at least one at each swap.
    until(lambda: (now := holdings())[0] <= threads and now[1] <= descriptors + 2, seconds=30)
    assert holdings()[2] - memory < 4 << 20, seen
    journal.release(trap)
    assert ends(agent) == undisturbed(agent, "abc", train, **options)


@pytest.mark.parametrize(
    ("layout", "lost", "checkpoint_every", "step"),
    [
        ("sharded", "ac", 4, 6),
        ("sharded", "bc", 4, 4),
        ("sharded", "bc", None, 0),
        ("replicated", "abd", None, 6),
        ("hybrid", "ab", None, 6),
    ],
)
def test_several_nodes_are_lost_at_once(agent, layout, lost, checkpoint_every, step):
    """A sharded worker's holder is on the next node."""
    folder = checkpoint_every and "saved"
    agent.journal.lay_trap(trap := f"7.{lost[0]}")
    agent.play("abcd", train, layout=layout, checkpoints=folder, checkpoint_every=checkpoint_every)
    agent.journal.await_catch(trap)
    until(lambda: not folder or (agent.folder / "saved/step-000000004.generation-1").exists())
    for node in lost:
        agent.kill(node)
    agent.assign([node.upper() if node in lost else node for node in "abcd"])
    for node in lost.upper():
        agent.start(node)
    assert ends(agent) == undisturbed(agent, "abcd", train, layout=layout)
    assert restored(agent, 2) == {step}
    assert ("no whole commit is left" in agent.errors("A" if "a" in lost else "a")) == (step < 6)


@pytest.mark.parametrize(("layout", "copies"), [("sharded", 4), ("hybrid", 2), ("replicated", 2)])
def test_no_copy_travels_to_a_worker_that_has_the_same(agent, layout, copies):
    width, share = 50_000, {"sharded": 4, "hybrid": 2, "replicated": 1}[layout]
    agent.journal.lay_trap("5.a")
    agent.play("abcd", train, layout=layout, width=width)
    agent.journal.await_catch("5.a")
    maps = psutil.Process(agent.processes["a"].pid).memory_maps()
    held = sum(each.rss for each in maps if "nvl-worker" in each.path)
    state = 3 * sum(each.nbytes for each in own_loops.network(width).parameters()) / share
    assert held / state == pytest.approx(copies, rel=0.2)
    said = re.search(r"commits need ([\d.]+) MB of host memory", agent.errors("a"))[1]
    assert float(said) * 1e6 == pytest.approx(held, rel=0.3)


@pytest.mark.parametrize("step", [3, 5])
def test_every_kind_of_state_comes_back_bit_for_bit(agent, step):
    """Step 5 is the first of an epoch."""
    agent.journal.lay_trap(f"{step}.b")
    agent.play("ab", own_loops.with_every_kind_of_state)
    agent.journal.await_catch(f"{step}.b")
    agent.swap("b", "new")
    assert ends(agent) == undisturbed(agent, "ab", own_loops.with_every_kind_of_state)


@pytest.mark.parametrize("step", [1, 4])
def test_a_model_that_is_built_outside_the_function_keeps_nothing_of_a_broken_step(agent, step):
    agent.journal.lay_trap(f"{step}.b")
    agent.variables = {"NVL_GPU": "0", "NVL_WORKERS_PER_NODE": "1"}
    agent.play("ab", own_loops.with_an_outside_model, but="a")
    agent.start_launcher("a", own_loops.__file__, "outside")
    agent.journal.await_catch(f"{step}.b")
    agent.swap("b", "new")
    assert ends(agent) == undisturbed(agent, "ab", own_loops.with_an_outside_model)


def test_a_warning_that_one_worker_hears_does_not_have_it_alone_give_its_state(agent):
    agent.play("ab", own_loops.with_an_outside_model, steps=10**9, every=10**9, checkpoints="saved")
    until(lambda: agent.journal.events("step", number=20))
    os.kill(agent.processes["a"].pid, signal.SIGUSR1)
    assert agent.statuses() == [75, 75]


def test_a_save_that_a_failure_cuts_short_is_made_again(agent):
    agent.journal.lay_trap("6.b")
    options = {"checkpoints": "saved", "checkpoint_every": 100, "keep_checkpoints": None}
    agent.play("ab", own_loops.with_an_outside_model, **options)
    agent.journal.await_catch("6.b")
    saved = agent.folder / "saved/step-000000005.generation-1"
    until(saved.exists)
    saved.rename(f"{saved}.part")
    agent.swap("b", "new")
    assert agent.statuses() == [0, 0]
    assert (agent.folder / "saved/step-000000005.generation-2/.metadata").exists()


def test_hugging_face_keeps_its_callbacks_count_and_saves_when_warned(agent):
    agent.variables = {"OMP_NUM_THREADS": "1"}
    agent.journal.lay_trap("6.b")
    agent.play("ab", own_loops.with_early_stopping)
    agent.journal.await_catch("6.b")
    agent.swap("b", "new")
    assert ends(agent) == {8}
    losses = {
        (e["step"], e["rank"]): e["value"] for e in agent.journal.events("loss") if "step" in e
    }
    logged = [event["loss"] for event in agent.journal.events("end")]
    assert logged == pytest.approx([sum(losses.values()) / 16] * 2, rel=1e-3)

    agent.journal.lay_trap("1.c")
    agent.processes.clear()
    agent.play("c", own_loops.with_early_stopping)
    os.kill(agent.journal.await_catch("1.c")["pid"], signal.SIGUSR1)
    agent.journal.release("1.c")
    assert agent.statuses() == [75]
    assert (agent.folder / "out/checkpoint-1/trainer_state.json").exists()


def test_hugging_face_saves_no_weights_that_an_abort_may_have_spoilt(agent):
    agent.journal.lay_trap("2.a")
    agent.play("a", own_loops.with_early_stopping)
    agent.journal.await_catch("2.a")
    (agent.folder / "unsound").touch()
    agent.journal.release("2.a")
    assert agent.statuses() == [1]
    assert "ended with rubbish" in agent.errors("a")
    assert not [*agent.folder.glob("out/checkpoint-*")]


def test_the_scripts_groups_use_the_interface_that_leads_to_the_first_node(agent):
    agent.variables = {"GLOO_SOCKET_IFNAME": ""}
    agent.play("ab", train, steps=1)
    assert agent.statuses() == [0, 0]
    assert [event["interface"] for event in agent.journal.events("gloo")] == ["lo", "lo"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_in_the_first_format_opens_whole_and_goes_on(agent):
    saved = shutil.copytree(samples.FORMAT_1 / "recoverable", agent.folder / "saved")
    wanted, model = (saved / "weights.sha256").read_text().strip(), own_loops.network()
    (checkpoint,) = saved.glob("step-*")
    dcp.load({"model": model.state_dict()}, checkpoint_id=checkpoint)
    assert own_loops.digest(model) == wanted
    agent.play("abcd", train, **samples.TRAINING)
    assert (ends(agent), restored(agent, 1)) == ({wanted}, {3})
    agent.play("abcd", train, **samples.TRAINING | {"steps": 4})
    assert agent.statuses() == [0] * 4
    assert [event["number"] for event in agent.journal.events("attempt")] == [4] * 4


def test_a_worker_that_is_only_late_is_waited_for(agent):
    agent.play("ab", own_loops.late)
    assert agent.statuses() == [0, 0]


@pytest.mark.parametrize(
    ("how", "is_restarted"), [("asleep", False), ("deaf", True), ("with the lock", True)]
)
def test_a_survivor_that_is_stuck_is_freed_or_restarted_alone(agent, how, is_restarted):
    """`b` holds the copy of `a`, and keeps it unless it has to be killed."""
    journal, victim = agent.journal, "d" if how == "with the lock" else "a"
    (agent.folder / "stuck.b").write_text(how)
    agent.variables = {"NVL_GPU": "0", "NVL_WORKERS_PER_NODE": "1"}
    agent.play("abcd", train, but="b")
    agent.start_launcher("b", own_loops.__file__, "{}")
    until(lambda: journal.events("stuck"), seconds=120)
    agent.swap(victim, "new")
    assert ends(agent) == undisturbed(agent, "abcd", train)
    assert restored(agent, 2) == {3}
    pids = {(event["node"], event["pid"]) for event in journal.events("restored")}
    assert sorted(node for node, _ in pids) == sorted([*"abcd", "new", *"b" * is_restarted])


def test_rubbish_from_a_silent_abort_is_not_restored_and_a_spoilt_device_restarts_one(agent):
    journal = agent.journal
    journal.lay_trap("4.c")
    agent.variables = {"NVL_GPU": "0", "NVL_WORKERS_PER_NODE": "1"}
    agent.play("abc", own_loops.like_nccl, but="b")
    agent.start_launcher("b", own_loops.__file__, "like-nccl")
    agent.journal.await_catch("4.c")
    (agent.folder / "spoilt.b").touch()
    agent.kill("c")
    # Only `b` hears at first, so `a` finishes its step and commits it.
    agent.assign(["a", "b", "new"], unheard="a")
    until(lambda: journal.events("rubbish", node="a"))
    # It has this long in which to keep a snapshot of that step.
    time.sleep(0.5)
    agent.amend("a")
    agent.start("new")
    assert ends(agent) == {3 * sum(range(7))}
    assert restored(agent, 2) == {3}
    assert "uncorrectable NVLink error" in agent.errors("b")
    assert len({event["pid"] for event in journal.events("restored")}) == 5


def test_a_warm_spare_takes_over_and_the_default_pace_is_said(agent):
    journal, options = agent.journal, {"steps": 40, "pause": 0.01}
    journal.lay_trap("30.b")
    agent.play("ab", train, every=None, **options)
    agent.amend(["spare"])
    spare = agent.start("spare", NVL_STANDBY="1")
    agent.await_report(phase="warm")
    agent.journal.await_catch("30.b")
    assert not journal.events("restored", node="spare")
    agent.kill("b")
    agent.assign(["a", "spare"])

    assert ends(agent) == undisturbed(agent, "ab", train, steps=40)
    (step,) = restored(agent, 2)
    assert journal.numbers("step", spare.pid) == [*range(step + 1, 41)]
    assert journal.events("step", number=29)[0]["interval"] > 1
    assert "committing every" in agent.errors("a")
    joined = agent.await_report(phase="training", generation=2)
    assert (joined["step"], joined["source"]) == (step, "commit")
    assert (joined["undone_seconds"] > 0) == (step < 29)


def test_it_saves_when_asked_or_warned_and_resumes_outside_nvlctl(agent):
    journal, options = agent.journal, {"every": None, "checkpoints": "saved"}
    agent.play("ab", train, steps=10**6, pause=0.01, checkpoint_every=10**6, **options)
    until(lambda: journal.events("step", number=3))
    # One node that has heard is enough.
    agent.amend("b", checkpoint_request=5)
    first = agent.await_report(checkpoint_request=5)["step"]
    assert (agent.folder / f"saved/step-{first:09}.generation-1/.metadata").exists()
    time.sleep(1)
    assert max(event["number"] for event in journal.events("attempt")) == first
    agent.amend("b")
    until(lambda: journal.events("step", number=first + 2))
    os.kill(agent.processes["a"].pid, signal.SIGUSR1)
    assert agent.statuses() == [75, 75]
    last = max(event["number"] for event in journal.events("attempt"))

    agent.play_outside(2, train, steps=last + 3, **options | {"every": 1})
    assert ends(agent) == undisturbed(agent, "ab", train, steps=last + 3)
    assert restored(agent, 0) == {last}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("layout", ["sharded", "hybrid", "replicated"])
def test_torch_reads_its_checkpoints_and_replicas_write_once(agent, layout):
    agent.play("abcd", train, layout=layout, width=5001, every=5, checkpoints="saved")
    (digest,) = ends(agent)
    latest, model = max(agent.folder.glob("saved/step-*")), own_loops.network(5001)
    wrapped = torch.nn.ModuleDict({"module": model}) if layout == "replicated" else model
    dcp.load({"model": wrapped.state_dict()}, checkpoint_id=latest)
    assert own_loops.digest(model) == digest
    size = sum(path.stat().st_size for path in latest.glob("*.distcp"))
    assert size < 1.5 * 3 * sum(each.nbytes for each in model.parameters())

    agent.play("ef", train, layout="sharded", checkpoints="saved")
    assert agent.statuses("e") == [1]
    assert "is of 4 workers, and this job has 2" in agent.errors("e")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("skips one", "rank 0 committed step 3 where rank 1 committed step 4"),
        ("skips the last", "rank 0 committed step 8 where rank 1 had left its function after"),
        ("stops", "rank 0 committed step 3, and rank 1 has not"),
        ("never", "has returned without ever committing"),
        ("raises", "says my data loader"),
        ("shape", "model.0.weight was [8, 4] of torch.float32 then, and is [9, 4]"),
        ("key", "extra.0.weight was absent then"),
    ],
)
def test_a_mistake_is_a_crash_that_names_its_cause(agent, mistake, words):
    if swaps := mistake in ("shape", "key"):
        agent.journal.lay_trap("4.b")
    agent.play("ab", own_loops.small, mistake=mistake)
    if swaps:
        agent.journal.await_catch("4.b")
        agent.swap("b", "new")
    ended = until(lambda: [name for name, each in agent.processes.items() if each.exitcode], 60)
    assert words in agent.errors(ended[0])


def test_nobody_without_the_jobs_secret_joins_it_or_is_answered(agent):
    agent.journal.lay_trap("3.b")
    agent.play("ab", train, but="b")
    outsider = agent.start("b", NVL_SECRET="a guess")
    time.sleep(2)
    assert (outsider.exitcode, agent.journal.events("restored")) == (None, [])
    agent.kill("b")
    agent.start("b")
    agent.journal.await_catch("3.b")

    connections = psutil.Process(agent.processes["a"].pid).net_connections()
    listeners = [each.laddr for each in connections if each.status == "LISTEN"]
    greetings = []
    for address in listeners:
        with socket.create_connection(address, 1) as stranger:
            request = json.dumps([[1, 2], 0]).encode()
            stranger.sendall((len(request).to_bytes(4) + request).ljust(64))
            stranger.shutdown(socket.SHUT_WR)
            with contextlib.suppress(TimeoutError, ConnectionError):
                greetings.append(stranger.makefile("rb").read())
    # Each of the library's servers sends its challenge, and nothing more.
    assert [*map(len, filter(None, greetings))] == [32, 32, 32]
    port = json.loads(agent.membership_path("a").read_text())["master_port"]
    with pytest.raises(ConnectionError):
        channels.Channel(socket.create_connection(("127.0.0.1", port)), b"guess", is_caller=True)
    agent.journal.release("3.b")
    assert ends(agent) == undisturbed(agent, "ab", train)
