"""Real processes under the agent's runner, with the test in the controller's place."""

import asyncio
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from nvl.agent.config import AgentConfig, GpusConfig, JobsConfig
from nvl.agent.runs.runner import GpuUsers, Runner
from nvl.proto.v1 import control_pb2 as pb
from nvl.sim.processes import kill_runs
from tests.support.lab import USER, is_running
from tests.support.programs import need
from tests.support.waiting import eventually

JOB_ID = "a" * 32
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a job as someone else")


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.runner = self.task = None
        #: The process ids that NVML would show.
        self.gpu_users = frozenset()

    async def stop_agent(self):
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])

    async def start_agent(self, boot_id="boot-1", release_seconds=60, **jobs):
        async def fresh():
            return self.gpu_users

        await self.stop_agent()
        jobs = JobsConfig(**{"allow_root": True, **jobs})
        config = AgentConfig.model_construct(
            node="n1",
            state_dir=self.folder,
            jobs=jobs,
            gpus=GpusConfig(release_seconds=release_seconds),
        )
        users = GpuUsers(lambda: self.gpu_users, fresh)
        self.runner = Runner(config, boot_id, users, lambda: None)
        self.task = asyncio.create_task(self.runner.run())
        await asyncio.sleep(0)

    def assign(self, script=None, launch=1, epoch=1, grace_seconds=0.5, warning="", **plan):
        assignment = pb.Assignment(stamp=pb.Stamp(epoch=epoch), stop_grace_seconds=grace_seconds)
        if script:
            defaults = {"user": USER, "directory": str(self.folder), "generation": launch}
            members = [pb.Peer(node="n0", gpus=[0, 1]), pb.Peer(node="n1", gpus=[0, 1])]
            plan = {**defaults, "command": ["sh", "-c", script], "members": members, **plan}
            job = pb.JobPlan(id=JOB_ID, name="job", **plan)
            assignment.member.CopyFrom(pb.Member(job=job, rank=1, launch=launch, warning=warning))
        self.runner.assign(assignment)

    def output(self, generation=1, **request):
        return self.runner.read_log(pb.LogRequest(job_id=JOB_ID, generation=generation, **request))

    async def lines(self, count=1, generation=1):
        await eventually(lambda: self.output(generation).data.count(b"\n") >= count)
        return self.output(generation).data.decode().splitlines()

    async def end(self):
        await eventually(lambda: all(run.HasField("end") for run in self.runner.report()))
        return self.runner.report()[-1].end


@pytest.fixture
async def node():
    # Unlike pytest's own, this folder lets a job that runs as another user through.
    with tempfile.TemporaryDirectory() as name:
        node = Node(Path(name))
        node.folder.chmod(0o755)
        await node.start_agent()
        yield node
        await node.stop_agent()
        kill_runs([node.folder])


async def test_stopping_reaches_every_process_even_those_that_hide_or_resist(node):
    need("setsid")
    node.assign(
        "(setsid env -i sh -c 'trap \"\" TERM; echo $$; while :; do sleep 1; done' &);"
        "trap 'echo saved; exit 0' TERM; echo $$; sleep 600 & wait"
    )
    pids = [int(text) for text in await node.lines(2)]
    # The command may take its time to save. What outlives it gets only the run's short grace.
    node.assign(None, grace_seconds=600)
    assert (await node.end()).status == 0
    assert "saved" in await node.lines(3)
    assert not any(map(is_running, pids))


async def test_what_a_finished_command_leaves_behind_is_stopped(node):
    node.assign("sleep 600 & echo $!; exit 5")
    assert (await node.end()).status == 5
    assert not is_running(int((await node.lines())[0]))


async def test_a_new_agent_adopts_the_run_and_learns_an_exit_that_it_missed(node):
    script = "echo $$; until [ -e go ]; do sleep 0.05; done; echo bye; exit 7"

    node.assign(script)
    (pid,) = await node.lines()
    supervisor = psutil.Process(int(pid)).ppid()
    await node.start_agent()
    node.assign(script)
    assert not node.runner.report()[0].HasField("end")

    await node.stop_agent()
    (node.folder / "go").touch()
    await eventually(lambda: not is_running(supervisor))
    await node.start_agent()
    node.assign(script)
    end = await node.end()
    assert (end.status, end.last_lines) == (7, f"{pid}\nbye\n")


async def test_a_run_that_died_with_its_node_has_no_status(node):
    node.assign("echo up; sleep 600")
    await node.lines()
    await node.stop_agent()
    kill_runs([node.folder])
    await node.start_agent("boot-2")
    end = await node.end()
    assert (end.HasField("status"), end.last_lines) == (False, "rebooted")


@pytest.mark.parametrize("agent_is_away", [False, True])
async def test_a_run_does_not_outlive_its_supervisor_however_it_hides(node, agent_is_away):
    need("setsid")
    bare = "env -i sh -c 'echo $$; exec sleep 600 >&- 2>&-'"
    node.assign(f"(setsid {bare} &); exec {bare}")
    pids = [int(text) for text in await node.lines(2)]
    await eventually(lambda: all(psutil.Process(pid).name() == "sleep" for pid in pids))
    supervisor = psutil.Process(pids[0]).parent()
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            if agent_is_away:
                await node.stop_agent()
            supervisor.kill()
            if agent_is_away:
                await eventually(lambda: not is_running(supervisor.pid))
                await node.start_agent()
            assert (await node.end()).status == -signal.SIGKILL
            await eventually(lambda: not any(map(is_running, pids)))
            assert bystander.poll() is None
        finally:
            bystander.kill()
            for pid in filter(is_running, pids):
                os.kill(pid, signal.SIGKILL)


async def test_the_next_generation_starts_only_when_the_last_has_gone(node):
    node.assign("trap '' TERM; echo $$ | tee old; while :; do sleep 1; done")
    await node.lines()
    node.assign("kill -0 $(cat old) 2>/dev/null && echo overlap || echo alone", launch=2)
    await eventually(lambda: node.output(2).launch == 2)
    assert await node.lines(generation=2) == ["alone"]


async def test_a_controller_that_lost_its_store_stops_nothing(node):
    node.assign("echo up; until [ -e go ]; do sleep 0.05; done; exit 9")
    await node.lines()
    node.assign(None, epoch=2)
    (node.folder / "go").touch()
    assert (await node.end()).status == 9


async def test_a_survivors_membership_file_is_rewritten(node):
    script = "echo $NVL_MEMBERSHIP; sleep 600"

    node.assign(script)
    (path,) = await node.lines()
    node.assign(script, generation=2, master_addr="n7", master_port=1234)
    assert json.loads(Path(path).read_text()) == {
        "version": 1,
        "generation": 2,
        "master_addr": "n7",
        "master_port": 1234,
        "members": [
            {"rank": 0, "node": "n0", "gpus": [0, 1], "rack": "", "slice": 0},
            {"rank": 1, "node": "n1", "gpus": [0, 1], "rack": "", "slice": 0},
        ],
        "job_id": JOB_ID,
        "gpus_per_node": 0,
        "checkpoint_request": 0,
    }
    assert len(node.runner.report()) == 1


@pytest.mark.parametrize(
    ("plan", "status", "cause"),
    [
        ({"command": ["no-such-program"]}, 127, "cannot run no-such-program: No such file"),
        ({"directory": "/no/such"}, 126, "cannot enter /no/such: No such file"),
        ({"user": "no-such-user"}, 126, "this node has no such user"),
    ],
)
async def test_a_run_that_cannot_start_says_why(node, plan, status, cause):
    node.assign("true", **plan)
    end = await node.end()
    assert (end.status, end.not_started) == (status, True)
    assert cause in end.last_lines
    await node.start_agent()
    assert (await node.end()).not_started
    assert not Path("/no").exists()


async def test_a_command_that_exits_as_a_failed_start_would_has_started(node):
    node.assign("no-such-program")
    end = await node.end()
    assert (end.status, end.not_started) == (127, False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#!/bin/sh\r\ntrue\r\n", "CRLF"),
        ("#!/usr/bin/env sh\r\ntrue\r\n", "CRLF"),
        ("\ufeff#!/bin/sh\ntrue\n", "byte order mark"),
        ("#!/no/python\n", "lacks its interpreter, /no/python"),
    ],
)
async def test_a_script_that_linux_cannot_run_is_not_called_missing(node, text, cause):
    (node.folder / "train").write_bytes(text.encode())
    (node.folder / "train").chmod(0o755)
    node.assign("-", command=["train"], environment={"PATH": f"/bin:{node.folder}"})
    assert cause in (await node.end()).last_lines


async def test_a_job_has_its_id_and_its_umask(node):
    node.assign("echo $NVL_JOB_ID; umask", umask=0o027)
    assert await node.lines(2) == [JOB_ID, "0027"]


async def test_each_run_has_a_session_keyring_of_its_own(node):
    keyctl = {"x86_64": 250, "aarch64": 219}.get(os.uname().machine, -1)
    ask = f"import ctypes; print(ctypes.CDLL(None).syscall({keyctl}, 0, -3, 0))"
    agents = int(subprocess.check_output([sys.executable, "-c", ask]))
    if agents < 0:
        pytest.skip("keyrings cannot be used here")
    seen = {agents}
    for launch in (1, 2):
        node.assign("-", launch=launch, command=[sys.executable, "-c", ask])
        await eventually(lambda launch=launch: node.output(launch).launch == launch)
        seen.add(int((await node.lines(generation=launch))[0]))
    assert len(seen) == 3


async def test_root_is_refused_unless_the_config_allows_it(node):
    await node.start_agent(allow_root=False)
    node.assign("touch ran", user="root")
    assert "jobs.allow_root" in (await node.end()).last_lines
    assert not (node.folder / "ran").exists()


@as_root
async def test_a_job_runs_as_its_submitter_and_its_environment_is_on_no_disk(node):
    script = 'id -un; grep -c rank "$NVL_MEMBERSHIP"; echo ${#TOKEN}; echo $$; exec sleep 600'
    node.assign(script, user="nobody", environment={"TOKEN": "hunter2"})
    *facts, pid = await node.lines(4)
    assert facts == ["nobody", "1", "7"]
    supervisor = psutil.Process(int(pid)).parent()
    assert "hunter2" not in str(supervisor.cmdline())
    files = [path for path in node.folder.rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]
    assert [path.name for path in files if path.stat().st_mode & 0o044] == ["membership.json"]


async def test_memlock_is_raised_as_far_as_it_may_be(node):
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)

    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, limits[1]))
    try:
        node.assign("ulimit -l")
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
    assert await node.lines() in (["unlimited"], [str(limits[1] // 1024)])


async def test_output_is_bounded_and_its_end_is_kept(node):
    await node.start_agent(output_limit_mib=1)
    node.assign("seq 1000000")
    await node.end()
    assert sum(path.stat().st_size for path in node.folder.rglob("output.*")) < 1.2 * 2**20
    assert node.output().offset > 5 * 2**20
    tail = node.output(tail_lines=2)
    assert (tail.data, tail.complete) == (b"999999\n1000000\n", True)


async def test_no_run_starts_while_the_last_one_holds_the_gpus_even_across_a_restart(node):
    node.gpu_users = frozenset([7])
    node.assign("true")
    node.gpu_users = frozenset([7, 8])
    await node.end()
    await node.start_agent()
    node.assign("echo second", launch=2)
    assert [(run.launch, run.holds_gpus) for run in node.runner.report()] == [(1, True)]

    node.gpu_users = frozenset([7])
    await eventually(lambda: node.output(2).data == b"second\n")


async def test_a_process_that_never_lets_go_is_named_and_costs_the_node_its_rank(node):
    await node.start_agent(release_seconds=0)
    node.assign("true")
    node.gpu_users = frozenset([8])
    await eventually(lambda: "process 8 still uses its GPUs" in node.runner.problem)
    node.assign("true", launch=2)
    end = await node.end()
    assert not end.HasField("status")
    assert "process 8" in end.last_lines

    node.runner.clear()
    await eventually(lambda: not node.runner.problem)
