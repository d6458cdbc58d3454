"""Ordinary scripts, each as it is and then made recoverable, with a node killed half-way."""

import builtins
import os
import re
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.lab import ROOT
from tests.trainer.adoption import ADOPTIONS

NODES, FATAL_STEP = "abcd", 10


def run_script(path, words, is_plain):
    """The first rank stops after it has told of the fatal step, until the test has killed one."""
    from tests.support.trainee import note
    from tests.trainer.own_loops import pass_trap

    def tell(*words, **_):
        note("line", text=(text := " ".join(map(str, words))))
        if text.startswith(f"step {FATAL_STEP} "):
            pass_trap("fatal")

    builtins.print, sys.argv = tell, [path, *words]
    sys.path.insert(0, os.environ["PYTHONPATH"])
    torch.set_num_threads(1)
    if is_plain:
        rank = str(NODES.index(os.environ["NVL_NODE"]))
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(len(NODES)))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        os.environ.update(RANK=rank, LOCAL_RANK=rank, **sizes, **meeting)
        # Torch's usual store would listen on every interface.
        dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=int(rank), world_size=4)
        dist.init_process_group = lambda *_, **__: None
    runpy.run_path(path, run_name="__main__")
    # Neither closes a socket that another needs, or waits for torch to clear up.
    time.sleep(is_plain)
    if is_plain:
        os._exit(0)


@pytest.mark.parametrize(
    ("name", "flags", "victim"),
    [
        ("experts.py", "", "b"),
        ("pipeline.py", "", "c"),
        ("ddp.py", "", "b"),
        ("fsdp2.py", "", "d"),
        ("fsdp2.py", "--replicas=2", "a"),
        ("hf_trainer.py", "", "c"),
    ],
)
def test_a_script_adopts_it_in_a_few_lines_and_loses_a_node(request, agent, name, flags, victim):
    source = Path(__file__).with_name("plain") / name
    if not source.exists():
        source = request.getfixturevalue("corpus") / "workloads" / name
    adoption = ADOPTIONS[name]
    assert adoption.changed_lines(source.read_text()) <= 10
    (agent.folder / name).write_text(adoption.of(source.read_text()))
    agent.variables = {"PYTHONPATH": str(source.parent), "OMP_NUM_THREADS": "1"}

    def play(path, out, is_plain):
        words = [f"--out={out}", "--steps=12", "--every=4", "--pause=0.05", *flags.split()]
        agent.play(NODES, run_script, path=str(path), words=words, is_plain=is_plain)

    def lines(pattern):
        return [e["text"] for e in agent.journal.events("line") if re.match(pattern, e["text"])]

    play(source, "plain", is_plain=True)
    assert agent.statuses() == [0] * 4
    (undisturbed,) = lines("FINAL")
    (agent.folder / "events").unlink()

    agent.journal.lay_trap("fatal")
    play(agent.folder / name, "adopted", is_plain=False)
    agent.journal.await_catch("fatal")
    agent.swap(victim, "new")
    agent.journal.release("fatal")
    assert agent.statuses() == [0] * 4
    assert lines("FINAL") == [undisturbed]
    steps = [int(text.split()[1]) for text in lines(r"step \d")]
    assert steps in ([*range(1, 13)], sorted([*range(1, 13), FATAL_STEP]))


def test_the_example_in_the_manner_of_torchtitan_loses_a_node(agent):
    agent.variables, path = {"PYTHONPATH": ""}, str(ROOT / "examples/sharded.py")
    words = ["--steps=20", "--replicas=2", "--device=cpu"]
    agent.play(NODES, run_script, path=path, words=words, is_plain=False)
    assert agent.statuses() == [0] * 4
    agent.journal.lay_trap("fatal")
    agent.play(NODES, run_script, path=path, words=words, is_plain=False)
    agent.journal.await_catch("fatal")
    agent.swap("a", "new")
    assert agent.statuses() == [0] * 4
    lines = [event["text"] for event in agent.journal.events("line")]
    ends = [text for text in lines if text.startswith("step 20 ")]
    assert ends == ends[:1] * 2
    assert any("from memory" in text for text in lines)
