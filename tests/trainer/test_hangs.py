"""Real gloo jobs, with a process for each pretend node, are read and judged."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from nvl.agent.stacks.gather import Target, gather
from nvl.hangs.diagnosis import Member, diagnose
from tests.support.lab import BIN
from tests.support.namespaces import ran_isolated
from tests.support.waiting import until

PATIENCE_SECONDS = 100


class Jobs:
    def __init__(self, forker, folder):
        self._forker, self._folder = forker, folder

    def start(self, job, size, odd, **environment):
        self._mark, self._size = 1 << 61 | secrets.randbits(48) << 8, size
        environment |= {"ODD_RANK": str(odd), "GLOO_SOCKET_IFNAME": "lo"}
        request = {"job": job, "size": size, "folder": str(self._folder), "mark": self._mark}
        print(
            json.dumps(request | {"environment": environment}), file=self._forker.stdin, flush=True
        )
        until(lambda: len([*self._folder.glob("began-*")]) == size, PATIENCE_SECONDS)

    async def read(self):
        targets = (Target(mark=self._mark + rank) for rank in range(self._size))
        answers = await asyncio.gather(*map(gather, targets))
        return [Member(f"n{rank}", answer=answer) for rank, answer in enumerate(answers)]

    async def read_until(self, is_there):
        """Returns the diagnoses before and after the stall is noticed, once both are as wanted."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            members = await self.read()
            both = [diagnose(members, is_stalled=is_stalled) for is_stalled in (False, True)]
            if all(map(is_there, both)):
                return both
            assert time.monotonic() < deadline, both


@pytest.fixture(scope="module")
def forker():
    command = [sys.executable, Path(__file__).with_name("hanging_jobs.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, process_group=0) as process:
        yield process
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def jobs(forker, tmp_path):
    yield Jobs(forker, tmp_path)
    for rank in psutil.Process(forker.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            rank.kill()


@pytest.mark.parametrize(
    ("job", "size", "odd", "function", "evidence"),
    [
        ("sleeps_in_loader", 2, 0, "read_row", "sleeps outside any collective, while the other n"),
        ("sleeps_in_loaders_child", 3, 1, "read_row", "waits in its data loader"),
        ("deadlocks", 2, 1, "take_twice", "waits on a lock outside any collective"),
        ("spins", 4, 3, "spin", "the other 3 nodes wait in all_reduce"),
        ("is_stopped", 3, 0, "is_stopped", "stopped by a signal"),
        ("skips_a_collective", 4, 2, "barrier", "waits in barrier, while the other 3 nodes wait"),
    ],
)
async def test_the_node_that_hangs_a_job_is_named(jobs, job, size, odd, function, evidence):
    jobs.start(job, size, odd)
    node = f"n{odd}"
    for diagnosis in await jobs.read_until(lambda d: evidence in str(d.suspects)):
        assert [*diagnosis.suspects] == [node]
        own = [frame for g in diagnosis.groups if g.nodes == (node,) for frame in g.frames]
        assert any(frame.startswith(function) for frame in own)
        assert diagnosis.is_working == (job == "spins")


@pytest.mark.parametrize(
    ("job", "remark"),
    [
        ("saves", "rank 0 is saving"),
        ("is_a_pipeline", "stages of a pipeline"),
        ("waits_on_a_server", "all workers wait alike"),
    ],
)
async def test_nobody_is_named_for_a_wait_that_is_no_nodes_fault(jobs, job, remark):
    with socket.create_server(("127.0.0.1", 0)) as server:
        jobs.start(job, 3, 0, SERVER_PORT=str(server.getsockname()[1]))
        for diagnosis in await jobs.read_until(lambda d: remark in d.remark):
            assert not diagnosis.suspects
            assert diagnosis.is_working == (job == "saves")


async def test_a_running_job_with_a_slow_rank_names_nobody_and_runs_on(jobs):
    jobs.start("is_healthy", 3, 1)
    for _ in range(2):
        diagnosis = diagnose(await jobs.read(), is_stalled=False)
        assert not diagnosis.suspects
    assert {node for group in diagnosis.groups for node in group.nodes} == {"n0", "n1", "n2"}


def test_an_unmodified_torchrun_job_is_read_through_its_agents(request, tmp_path):
    if ran_isolated(request):
        return
    lab = request.getfixturevalue("start_lab")()
    (lab.folder / "train.py").write_text(
        "import time, torch, torch.distributed as dist\n"
        "def next_batch(step):\n"
        "    if step == 3 and dist.get_rank() == 1:\n"
        "        open('hung', 'w').close()\n"
        "        time.sleep(600)\n"
        "    return torch.ones(4)\n"
        "dist.init_process_group('gloo')\n"
        "for step in range(10):\n"
        "    dist.all_reduce(next_batch(step))\n"
    )
    submit = "job", "submit", "--name=lm", "--nodes=2", "--env=GLOO_SOCKET_IFNAME=lo"
    lab.nvlctl(*submit, "--", BIN / "torchrun", "train.py")
    until((lab.folder / "hung").exists, PATIENCE_SECONDS)
    found = until(lambda: (seen := lab.json("job", "stacks", "lm"))["suspects"] and seen)
    assert found["suspects"] == found["groups"][0]["nodes"] == ["r001-n02"]
    assert found["groups"][0]["frames"][0].startswith("next_batch")
