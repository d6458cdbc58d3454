"""The memory and CPU of the real `nvl-agent` program, connected and idle."""

import contextlib
import os
import subprocess
import sys
import time

import psutil

from nvl.agent.nics import rdma
from nvl.cli.render.output import plain
from nvl.client import Client, ClientConfig
from nvl.common.config import load_config
from nvl.common.identity import Identity, Role
from nvl.pki.authority import Authority
from nvl.proto.v1.operator_pb2 import GetNodeRequest
from nvl.sim.site import free_port
from tests.bench.comparison import Pair, compare
from tests.bench.printing import scratch
from tests.support.recordings import gb200, play
from tests.support.services import service, write_config
from tests.support.sysfs import write_port
from tests.support.waiting import until

IMPORTS = "import grpc.aio, google.protobuf.message, pydantic_core, pynvml, structlog"


@contextlib.contextmanager
def connected_agent(folder):
    """Yields the agent's process, and a function that tells its node's health."""
    authority = Authority.create(folder / "pki")
    authority.issue(Identity(Role.CONTROLLER, "127.0.0.1"), folder / "controller", days=1)
    authority.issue(Identity(Role.AGENT, "n1"), folder / "agent", days=1)
    authority.issue(Identity(Role.VIEWER, "bench"), folder / "viewer", days=1)
    counters = [rdma.WAIT, *rdma.NARROW, *(name for name, _ in rdma.TRAFFIC.values())]
    for rail in range(4):
        write_port(folder, f"mlx5_{rail}", **dict.fromkeys(counters, 0))
    os.mkfifo(folder / "kmsg")
    address = f"127.0.0.1:{free_port()}"
    controller_config = write_config(folder, "controller", listen=address, state_dir="store")
    agent_config = write_config(
        folder,
        "agent",
        controller=address,
        node="n1",
        state_dir="node",
        gpus={"kernel_log": "kmsg", "expected": 4},
        ports={"sysfs": "."},
    )
    viewer = load_config(write_config(folder, "viewer", controller=address), ClientConfig)
    with (
        service("nvl-controller", controller_config),
        Client(viewer) as client,
        service("nvl-agent", agent_config, play(gb200(), folder)) as (process, _),
    ):
        log = agent_config.with_suffix(".log")
        until(lambda: "controller_attached" in log.read_text())
        assert '"ready": true' in log.read_text()
        yield (
            process,
            lambda: plain(client.operator.GetNode(GetNodeRequest(name="n1")).node)["health"],
        )


def whole_run(size):
    with scratch() as folder, connected_agent(folder) as (process, _):
        agent = psutil.Process(process.pid)
        (child,) = agent.children()
        began, used = time.monotonic(), cpu_seconds(agent, child)
        time.sleep(size.scaled(60))
        share = (cpu_seconds(agent, child) - used) / (time.monotonic() - began)
        resident = agent.memory_info().rss + child.memory_info().rss
    return {
        "Resident memory, with the NVML child": Pair(
            resident / 2**20, floor_bytes() / 2**20, " MiB"
        ),
        "Idle CPU, with that child": Pair(share * 100, None, "% of a core"),
    }


def report(size):
    compare("An idle agent", ("nvlctl", "Floor", "Ratio"), whole_run, size)


def cpu_seconds(*processes):
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)


def floor_bytes():
    command = [sys.executable, "-c", f"{IMPORTS}; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        size = psutil.Process(process.pid).memory_info().rss
        process.stdin.write(b"\n")
    return size
