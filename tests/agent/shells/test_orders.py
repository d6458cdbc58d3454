"""What an agent checks for itself, whatever a controller orders."""

import asyncio
import contextlib
import functools
import os

import grpc
import pytest

from nvl.agent.config import AgentConfig, GpusConfig, JobsConfig
from nvl.agent.runs.processes import mark_of
from nvl.agent.runs.runner import GpuUsers, Runner
from nvl.agent.shells.shells import Shells
from nvl.agent.stacks.gather import Target, gather
from nvl.common.service import run_together
from nvl.common.tls import TlsConfig
from nvl.pki.authority import tls_table
from nvl.proto.v1 import control_pb2, shells_pb2_grpc
from nvl.proto.v1 import shells_pb2 as pb
from nvl.sim.processes import kill_runs
from tests.support.lab import USER

JOB_ID = "0123456789abcdef" * 2


class Node(shells_pb2_grpc.ShellsServicer):
    """An agent's runs and shells, and the controller's end of their streams."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self._inboxes = folder, stack, {}

    async def ServeShell(self, messages, _):
        inbox = self._inboxes[(await anext(aiter(messages))).order_id]
        async for message in messages:
            inbox.put_nowait(message)
            if message.HasField("end"):
                return

    async def start(self, image="", **jobs):
        async def nobody():
            return frozenset()

        ours, agents = (
            TlsConfig(**tls_table(str(self.folder / role))) for role in ("controller", "agent")
        )
        server, material = grpc.aio.server(), ours.read()
        shells_pb2_grpc.add_ShellsServicer_to_server(self, server)
        credentials = grpc.ssl_server_credentials([(material.key, material.cert)])
        address = f"localhost:{server.add_secure_port('127.0.0.1:0', credentials)}"
        await server.start()
        self._stack.push_async_callback(server.stop, None)

        jobs = JobsConfig(allow_root=True, **jobs)
        config = AgentConfig.model_construct(
            node="n1", state_dir=self.folder, jobs=jobs, gpus=GpusConfig()
        )
        plan = {"user": USER, "directory": str(self.folder), "command": ["sleep", "600"]}
        job = control_pb2.JobPlan(id=JOB_ID, members=[{"node": "n1"}], image=image, **plan)
        member = control_pb2.Member(job=job, launch=1)
        self.runner = Runner(
            config, "boot", GpuUsers(frozenset, nobody), lambda: shells.review(member)
        )
        shells = Shells(config, self.runner)
        self._stack.callback(kill_runs, [self.folder])
        task = asyncio.create_task(run_together(self.runner.run(), shells.run()))
        self._stack.push_async_callback(asyncio.wait, [task])
        self._stack.callback(task.cancel)
        self.runner.assign(control_pb2.Assignment(member=member))
        self._open = functools.partial(
            shells.open, address=address, credentials=agents.channel_credentials()
        )

    def order(self, script, **fields):
        """Returns the queue of what the agent says."""
        inbox = self._inboxes[name := str(len(self._inboxes))] = asyncio.Queue()
        plan = pb.ShellPlan(command=["sh", "-c", script])
        fields = {"job_id": JOB_ID, "user": USER, "launch": 1, "plan": plan} | fields
        self._open(pb.ShellOrder(id=name, **fields))
        return inbox


async def outcome(inbox):
    output = b""
    while not (message := await inbox.get()).HasField("end"):
        output += message.piece.data
    return output.decode(), message.end


@pytest.fixture
async def node(certified):
    async with contextlib.AsyncExitStack() as stack:
        yield Node(certified, stack)


async def test_nothing_runs_for_another_user_job_or_launch_or_before_the_prolog_ends(node):
    os.mkfifo(gate := node.folder / "gate")
    await node.start(prolog_command=["cat", str(gate)])
    others = [node.order("touch proof", **odd) for odd in ({"launch": 2}, {"job_id": "f" * 32})]
    early = node.order("echo ran")
    assert "mallory" in (await outcome(node.order("touch proof", user="mallory")))[1].problem
    assert (await early.get()).waiting
    await asyncio.to_thread(gate.write_text, "")
    assert await outcome(early) == ("ran\n", pb.ShellEnd(status=0))
    for inbox in others:
        assert (await inbox.get()).waiting
        assert inbox.empty()
    assert not (node.folder / "proof").exists()


async def test_a_job_with_an_image_has_its_shells_go_through_the_wrapper(node):
    await node.start(image="torch:1", launch_wrapper=["env", "IMAGE={image}"])
    assert (await outcome(node.order("echo $IMAGE")))[0] == "torch:1\n"


async def test_a_node_has_a_bounded_number_of_shells_and_none_is_taken_for_the_job(node):
    await node.start()
    inboxes = [node.order("exec sleep 600") for _ in range(33)]
    firsts = [await inbox.get() for inbox in inboxes]
    assert sum(bool(each.opened_on) for each in firsts) == 32
    assert sum("32 shells" in each.end.problem for each in firsts) == 1
    run = node.runner.current
    target = Target(mark_of(str(run.folder)), {"NVL_MEMBERSHIP": str(run.membership_path)})
    assert len((await gather(target)).processes) == 1
