"""Warm spares and workers' reports, under the real runner."""

import asyncio
import json
import os
import socket
from pathlib import Path
from types import SimpleNamespace

from nvl.agent.agent import Agent
from nvl.agent.config import AgentConfig, GpusConfig, JobsConfig
from nvl.agent.health.monitor import Machine
from nvl.agent.nics.sysfs import SysfsFolder
from nvl.proto.v1 import control_pb2 as pb
from tests.agent.runs.test_runner import JOB_ID, as_root, node  # noqa: F401
from tests.support.lab import USER, is_running
from tests.support.waiting import eventually

# ruff: noqa: F811
WAIT = 'echo "$$ $NVL_STANDBY $NVL_MEMBERSHIP" >> starts; trap "" TERM; exec sleep 600'
REPORT = {
    "gpu": 0,
    "tensor_parallel": 2,
    "is_per_gpu": True,
    "phase": "training",
    "generation": 1,
    "step": 100,
    "source": "start",
    "lost": [],
    "checkpoint_request": 0,
    "checkpoint_age_seconds": None,
    "saving_seconds": 0,
    "idle_seconds": 0,
    "longest_idle_seconds": 0,
    "working_seconds": 100,
    "steps": [[n, n / 100, 0] for n in range(1, 101)],
}


def stand_by(node, script, **more):
    members = [pb.Peer(node="n0"), pb.Peer(node="n9")]
    plan = pb.JobPlan(id=JOB_ID, user=USER, directory=str(node.folder), members=members, **more)
    plan.command.extend(["sh", "-c", script])
    node.runner.assign(pb.Assignment(stamp=pb.Stamp(epoch=1), standby=plan, stop_grace_seconds=600))


async def starts(node, count):
    path = node.folder / "starts"
    await eventually(lambda: path.exists() and path.read_text().count("\n") >= count)
    return [line.split() for line in path.read_text().splitlines()]


async def test_a_standby_becomes_the_member_across_restarts_of_the_agent(node):
    stand_by(node, WAIT)
    ((pid, is_standby, membership),) = await starts(node, 1)
    assert (is_standby, node.runner.report()) == ("1", [])
    await node.start_agent()
    stand_by(node, WAIT)
    node.assign(WAIT, launch=4)
    assert json.loads(Path(membership).read_text())["generation"] == 4
    await node.start_agent()
    node.assign(WAIT, launch=4)
    assert [(run.launch, run.HasField("end")) for run in node.runner.report()] == [(4, False)]
    assert is_running(int(pid))
    assert len(await starts(node, 1)) == 1


async def test_a_standby_gets_no_grace_and_is_started_again_when_wanted(node):
    stand_by(node, WAIT)
    ((pid, _, _),) = await starts(node, 1)
    node.runner.assign(pb.Assignment(stamp=pb.Stamp(epoch=1), stop_grace_seconds=600))
    await eventually(lambda: not is_running(int(pid)))
    stand_by(node, WAIT)
    await starts(node, 2)


async def test_a_standby_is_told_the_sites_number_of_workers(node):
    await node.start_agent(processes_per_node=2)
    stand_by(node, "echo $PET_NPROC_PER_NODE >> starts")
    assert await starts(node, 1) == [["2"]]


async def test_the_end_of_the_loop_is_news(node):
    node.assign("echo $NVL_REPORT; exec sleep 600")
    (path,) = await node.lines()
    workers = node.runner.current.workers
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(json.dumps(REPORT).encode(), path)
        training = await eventually(lambda: workers.urgent_state)
        sender.sendto(json.dumps(REPORT | {"phase": "done"}).encode(), path)
        await eventually(lambda: workers.urgent_state != training)


async def test_a_standby_that_crashes_leaves_a_cold_spare(node):
    script = 'echo "$$ $NVL_STANDBY -" >> starts; exit 3'
    stand_by(node, script)
    await eventually(lambda: node.runner.current.end and not node.runner.current.holds_gpus)
    stand_by(node, script)
    assert node.runner.current.end.status == 3
    node.assign(script, launch=2)
    assert [line[1] for line in await starts(node, 2)] == ["1", "0"]


async def test_odd_reports_are_dropped_and_the_slowest_worker_is_found(node):
    node.assign("echo $NVL_REPORT; exec sleep 600")
    (path,) = await node.lines()
    odd = [{"gpu": 10**6}, {"phase": "?"}, {"step": -1}, {"lost": [1]}, {"lost": ["\ud800"]}]
    odd += [{"idle_seconds": float("nan")}, {"steps": [[1]]}, {"steps": None}, {"lost": {}}]
    slow = REPORT | {"gpu": 9, "steps": [[1, 50, 0]]}
    texts = ["", "[]", "7", "[" * 9000, *(json.dumps(slow | each) for each in odd)]
    waiting = REPORT | {"gpu": 1, "steps": [[1, 1, 0.9]], "lost": ["n0"]}
    workers = node.runner.current.workers

    def described():
        workers.describe(progress := pb.Progress())
        return progress.training

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        for text in (*texts, json.dumps(REPORT), json.dumps(waiting)):
            await asyncio.to_thread(sender.sendto, text.encode(), path)
    await eventually(lambda: workers.have_reported and described().lost)
    training = described()
    assert (training.slowest_gpu, training.lost) == (0, ["n0"])
    assert training.step_seconds == [0.5, 0.9, 0.99]


@as_root
async def test_only_the_jobs_user_may_report(node):
    node.assign("echo $NVL_REPORT; exec sleep 600", user="nobody")
    (path,) = await node.lines()
    before = os.stat(path)
    await node.start_agent()
    for status in (before, os.stat(path)):
        assert (status.st_uid != 0, status.st_mode & 0o777) == (True, 0o600)


async def test_a_standbys_status_and_its_output_are_reported_apart(tmp_path):
    os.mkfifo(tmp_path / "kmsg")
    config = AgentConfig.model_construct(
        node="n1",
        state_dir=tmp_path,
        jobs=JobsConfig(allow_root=True),
        gpus=GpusConfig(kernel_log=tmp_path / "kmsg"),
    )
    agent = Agent(config, Machine("boot", gpus=None, sysfs=SysfsFolder(tmp_path)))
    script = "echo first; echo key: secret; exit 3"
    stand_by(SimpleNamespace(folder=tmp_path, runner=agent.runner), script)
    await eventually(lambda: agent.progress().HasField("standby_output"))
    progress = agent.progress()
    assert progress.standby_output == "key: secret"
    assert "3" in progress.problem
    assert "secret" not in progress.problem
