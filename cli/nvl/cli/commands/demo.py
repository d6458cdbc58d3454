"""`nvlctl demo`: a tour of a simulated cluster. All that it prints is read from that cluster."""

import importlib.util
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import typer

from nvl.cli.render import job_views, rack_map
from nvl.cli.render.output import Styled, heading, line, plain, state
from nvl.client import Client
from nvl.common.errors import NvlError
from nvl.common.hostlist import compress
from nvl.proto.v1 import operator_pb2 as pb
from nvl.sim import cluster as sim_cluster
from nvl.sim.cluster import LocalCluster
from nvl.sim.hardware import Fault
from nvl.sim.injection import inject_fault
from nvl.sim.receiver import Receiver

T = TypeVar("T")

_JOB = "pretrain"
_SCRIPT = 'echo "rank $NODE_RANK of $NNODES, generation $NVL_GENERATION"; exec sleep 300'
_XID_79 = Fault(kmsg=("NVRM: Xid (PCI:0008:01:00): 79, GPU has fallen off the bus.",))
_INDENT = "   "
_MODEL = Path(sim_cluster.__file__).with_name("demo_model.py")

app = typer.Typer()


@app.command()
def demo(
    is_training: Annotated[
        bool, typer.Option("--training", help="Watch a model train through a swap. It needs torch.")
    ] = False,
) -> None:
    """Take a short tour on simulated racks. It needs no config, and cleans up afterwards."""
    if is_training and not importlib.util.find_spec("torch"):
        raise NvlError("this tour needs torch; install nvlctl[torch]")
    began = time.monotonic()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="nvlctl-demo-") as folder, Receiver() as receiver:
        racks = 1 if is_training else 3
        line(f"Starting a real controller, and {18 * racks} real agents on simulated NVL72 nodes.")
        cluster = LocalCluster(Path(folder))
        cluster.up(racks, receiver.url)
        try:
            with Client(cluster.client_config) as client:
                (_TrainingTour if is_training else _Tour)(cluster, client, receiver).run()
        finally:
            cluster.down()
    line()
    line(
        f"Done in {time.monotonic() - began:.0f} s. To start a simulated cluster of your own, see "
        "`nvlctl sim up -h`."
    )


class _Tour:
    def __init__(self, cluster: LocalCluster, client: Client, receiver: Receiver) -> None:
        self._cluster = cluster
        self._client = client
        self._receiver = receiver
        self._failed: list[str] = []

    def run(self) -> None:
        heading("1. A 32-node job lands on two racks, with two spares in each")
        self._client.submit(_JOB, nodes=32, command=["sh", "-c", _SCRIPT])
        _await("the job to start", lambda: self._job().generation)
        for rank in range(32):
            self._first_line(rank)
        job_views.slices(plain(self._job()), _INDENT)

        heading("2. A GPU falls off the bus, and a spare takes its rank")
        self._fail(rank=2)

        heading("3. Two more fail: the spares run out, and that slice alone moves")
        self._fail(rank=6)
        self._fail(rank=10)
        job_views.slices(plain(self._job()), _INDENT)

        heading("4. An operator drains a node, and its work is swapped off")
        node, before = self._node(20), self._job().generation
        self._client.drain([node], "fan noise", evict=True)
        _say("operator", f"drain {node}, reason 'fan noise', evict")
        _await("a new generation", lambda: self._job().generation > before)
        _say("nvlctl", self._job().reason)
        line()
        rack_map.draw(plain(self._client.topology()), _INDENT)

        heading("5. A link loses packets")
        node = self._node(24)
        self._cluster.inject([node], Fault(nic_loss=0.001, nics=("mlx5_2",)))
        _say("hardware", f"mlx5_2 of {node} drops one packet in a thousand")
        self._show_alert("ScaleOutPacketLoss", node, "firing")

        heading("6. The failed nodes are repaired, and return after their probation")
        inject_fault(self._cluster, self._failed, Fault(clear=True))
        _say("hardware", f"{compress(self._failed)} reboot")
        for node in self._failed:
            self._show_alert("NodeFailed", node, "resolved")

    def _fail(self, rank: int) -> None:
        node, before = self._node(rank), self._job().generation
        self._failed.append(node)
        injected_at = self._cluster.inject([node], _XID_79)
        _say("kernel", f"{node}: {_XID_79.kmsg[0]}")
        _await("a new generation", lambda: self._job().generation > before)
        job = self._job()
        delay_ms = (job.history[-1].at.ToMilliseconds() / 1e3 - injected_at) * 1e3
        _say("nvlctl", f"after {max(delay_ms, 1):.0f} ms, {job.reason}")
        _say("job", f"{self._node(rank)} prints: {self._first_line(rank)}")
        self._show_alert("NodeFailed", node, "firing")

    def _show_alert(self, name: str, node: str, status: str) -> None:
        alert = _await(name, lambda: self._receiver.find(name, status, node=node))[0]
        severity = state(alert["labels"]["severity"] if status == "firing" else status)
        _say("webhook", f"{name} ", severity, f": {alert['annotations']['summary']}")

    def _job(self) -> pb.Job:
        return self._client.job(_JOB)

    def _node(self, rank: int) -> str:
        return [node for part in self._job().slices for node in part.nodes][rank]

    def _first_line(self, rank: int) -> str:
        request = pb.ReadLogRequest(name=_JOB, rank=rank)
        data = _await("a member's output", lambda: self._client.operator.ReadLog(request).data)
        return data.decode().strip()


class _Step(NamedTuple):
    """A line of `nvl.sim.demo_model`."""

    at: str
    generation: str
    number: str
    loss: str
    pid: str


class _TrainingTour(_Tour):
    def run(self) -> None:
        heading("1. A transformer trains under FSDP2 on two nodes, and a spare warms up")
        self._client.submit(
            _JOB,
            nodes=2,
            command=[sys.executable, "-m", "nvl.trainer", str(_MODEL)],
            directory=str(self._cluster.folder.root),
            environment={"PATH": os.defpath, "GLOO_SOCKET_IFNAME": "lo"},
            spares=1,
            recovery=pb.RECOVERY_IN_PLACE,
            warm_spares=True,
        )
        self._show(_await("the first step", lambda: self._steps("1"))[:1])
        _await("the spare", lambda: "warm" in self._job().standbys.values())
        job_views.slices(plain(self._job()), _INDENT)

        heading("2. A GPU falls off the bus, and takes half of the model with it")
        node = self._node(1)
        failed_at = self._cluster.inject([node], _XID_79)
        _await("the next steps", lambda: self._steps("2")[2:])
        self._show(self._steps("1")[-2:])
        _say("kernel", f"{node}: {_XID_79.kmsg[0]}")
        _say("nvlctl", self._job().reason)
        self._show(after := self._steps("2")[:3])
        seconds = float(after[0].at) - failed_at
        _say("nvlctl", f"the next step ended {seconds:.1f} s after the fault, with no checkpoint")

    def _steps(self, generation: str) -> list[_Step]:
        if not self._job().generation:
            return []
        data = self._client.operator.ReadLog(pb.ReadLogRequest(name=_JOB, rank=0)).data
        if self._job().HasField("finished_at"):
            raise NvlError(f"the demo's job has ended: {data.decode()[-1000:]}")
        lines = (text.split() for text in data.decode().split("\n")[:-1] if text[:1].isdecimal())
        return [_Step(*words) for words in lines if words[1] == generation]

    def _show(self, steps: list[_Step]) -> None:
        for step in steps:
            _say("job", f"step {step.number}, loss {step.loss}, in rank 0's process {step.pid}")


def _say(who: str, *parts: object) -> None:
    line(_INDENT, Styled(f"{who:<10}", "cyan"), *parts)


def _await(what: str, look: Callable[[], T]) -> T:
    deadline = time.monotonic() + 180
    while not (found := look()):
        if time.monotonic() > deadline:
            raise NvlError(f"the demo gave up waiting for {what}")
        time.sleep(0.05)
    return found
