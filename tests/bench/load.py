"""Thousands of stand-in agents in one process, each with its own certificate and connection.

They send what a real agent does, as often. They obey at once, and start no process.
"""

import argparse
import asyncio
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np

from nvl.common.identity import Identity, Role
from nvl.common.logs import configure_logging
from nvl.common.nvl72 import places
from nvl.common.service import raise_open_file_limit, run_together
from nvl.common.tables import BLIND, pack
from nvl.common.tls import CHANNEL_OPTIONS, TlsConfig, silence_grpc
from nvl.pki.authority import Authority, tls_table
from nvl.proto.v1 import control_pb2 as pb
from nvl.proto.v1 import hardware_pb2, telemetry_pb2
from nvl.proto.v1.control_pb2_grpc import ControlStub
from nvl.proto.v1.telemetry_pb2_grpc import TelemetryStub
from nvl.sim import site
from nvl.sim.layout import SimDir
from nvl.sim.tray import Tray

HEARTBEAT_SECONDS, SAMPLE_SECONDS = 15 / 4, 5


class Model:
    """One real agent's hardware and tables, with its counters going on at the same rates."""

    async def learn(self):
        with tempfile.TemporaryDirectory() as name:
            site.write(folder := SimDir(Path(name)), 1, None, [])
            async with asyncio.TaskGroup() as tasks:
                place = places(1)[0]
                tray = Tray(place, folder.nodes / place.name, tasks)
                tray.hardware.is_cut_off = True
                await tray.resume()
                monitor = tray.agent.monitor
                await asyncio.sleep(1.5)
                before = monitor.tables()
                await asyncio.sleep(2)
                self.tables, self.hardware = monitor.tables(), monitor.hardware()
                await tray.stop()
        self._lines = {}
        for kind, table in self.tables.items():
            old, new = (np.frombuffer(each.values, np.uint64) for each in (before[kind], table))
            is_counter = np.tile(
                [name[:3] in ("tx_", "rx_") for name in table.columns], len(table.rows)
            )
            rises = np.where(is_counter & (new < BLIND) & (new > old), new - old, 0)
            self._lines[kind] = new, rises / (table.read_at_seconds - before[kind].read_at_seconds)
        self._began = time.monotonic()

    def sample(self, *, is_first):
        sample, now = telemetry_pb2.Sample(), time.monotonic()
        for kind, (start, rate) in self._lines.items():
            packed = getattr(sample, kind)
            if is_first:
                packed.CopyFrom(pack(self.tables[kind], None))
            packed.read_at_seconds = now
            packed.values = (start + (rate * (now - self._began)).astype(np.uint64)).tobytes()
        return sample


class StandIn:
    def __init__(self, place, model, credentials, sample_seconds):
        self._model, self._credentials, self._sample_seconds = model, credentials, sample_seconds
        self._hello = pb.Hello(node=place.name, address="127.0.0.1")
        self._hardware = hardware = hardware_pb2.Hardware()
        hardware.CopyFrom(model.hardware)
        hardware.domain, hardware.chassis_serial = place.rack_name, place.chassis_serial
        hardware.tray = place.tray
        for gpu in hardware.gpus:
            gpu.uuid = gpu.serial = f"{place.name}/{gpu.index}"
        for rail, nic in enumerate(hardware.nics):
            nic.guid = place.nic_guid(rail)
        self._report, self._boots = pb.Report(boot_id="boot-0"), 0
        self._outbox, self._worker = asyncio.Queue(), ""
        self._rerouted, self.hang_up = asyncio.Event(), asyncio.Event()

    def _channel(self, address):
        return grpc.aio.secure_channel(address, self._credentials, CHANNEL_OPTIONS)

    async def run(self, address):
        while True:
            await asyncio.sleep(random.uniform(0, 3))
            self.hang_up.clear()
            async with self._channel(address) as channel:
                call, self._worker = ControlStub(channel).Attach(), ""
                with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                    parts = self._speak(call), self._obey(call), self._publish(channel)
                    await run_together(self.hang_up.wait(), *parts)

    async def fail_and_reboot(self):
        finding = hardware_pb2.Finding(code="xid_79", verdict=hardware_pb2.VERDICT_FATAL)
        self._report.logged.add(boot_id=self._report.boot_id, sequence=1, finding=finding)
        self._outbox.put_nowait(self._report)
        await asyncio.sleep(10)
        self._boots += 1
        self._report = pb.Report(boot_id=f"boot-{self._boots}")
        self.hang_up.set()

    async def _speak(self, call):
        first = pb.Report(hello=self._hello, hardware=self._hardware)
        first.MergeFrom(self._report)
        await call.write(pb.AgentMessage(report=first))
        wait = random.uniform(0, HEARTBEAT_SECONDS)
        while True:
            message = pb.AgentMessage(sent_at=time.time())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    message.report.CopyFrom(await self._outbox.get())
            for run in self._report.runs:
                message.progress.job_id, message.progress.launch = run.job_id, run.launch
            await call.write(message)
            wait = HEARTBEAT_SECONDS

    async def _obey(self, call):
        async for message in call:
            if message.HasField("telemetry_address"):
                self._worker = message.telemetry_address
                self._rerouted.set()
            elif message.HasField("assignment"):
                member = message.assignment.member
                runs = [pb.Run(job_id=member.job.id, launch=member.launch)] * bool(member.launch)
                if runs != list(self._report.runs):
                    del self._report.runs[:]
                    self._report.runs.extend(runs)
                    self._outbox.put_nowait(self._report)

    async def _publish(self, leader):
        while True:
            self._rerouted.clear()
            async with (
                self._channel(self._worker)
                if self._worker
                else contextlib.nullcontext(leader) as to
            ):
                await run_together(self._rerouted.wait(), self._stream(to))

    async def _stream(self, channel):
        await asyncio.sleep(random.uniform(0, self._sample_seconds))
        call, is_first = TelemetryStub(channel).Publish(), True
        try:
            with contextlib.suppress(asyncio.InvalidStateError):
                while True:
                    await call.write(self._model.sample(is_first=is_first))
                    is_first = False
                    await asyncio.sleep(self._sample_seconds)
            await asyncio.sleep((await call).pause_seconds)
        finally:
            call.cancel()


async def churn(agents):
    """Each second a connection breaks, and every ten a node fails."""
    async with asyncio.TaskGroup() as tasks:
        while True:
            tasks.create_task(random.choice(agents).fail_and_reboot())
            for _ in range(10):
                await asyncio.sleep(1)
                random.choice(agents).hang_up.set()


async def serve(options):
    await (model := Model()).learn()
    authority, agents = Authority.load(options.folder / "pki"), []
    for place in places(options.last)[options.skip * 18 :]:
        home = options.folder / "stand-ins" / place.name
        if not home.exists():
            authority.issue(Identity(Role.AGENT, place.name), home, days=1)
        credentials = TlsConfig.model_construct(
            **{k: Path(v) for k, v in tls_table(str(home)).items()}
        )
        agents.append(
            StandIn(place, model, credentials.channel_credentials(), options.sample_seconds)
        )
    parts = [agent.run(options.address) for agent in agents] + (
        [churn(agents)] if options.churn else []
    )
    await run_together(asyncio.to_thread(sys.stdin.read), *parts)


def give_way(pid):
    """For a process that leads its session. Linux may share the CPUs by session before niceness."""
    os.setpriority(os.PRIO_PROCESS, pid, 19)
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/autogroup").write_text("19")


@contextlib.contextmanager
def stand_ins(folder, address, last, *flags):
    """Racks up to `last`, with certificates from `folder/pki`."""
    command = [sys.executable, "-m", "tests.bench.load", folder, address, str(last), *flags]
    # A real agent has a CPU of its own, so these must not take the controller's.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
        try:
            give_way(process.pid)
            yield process
        finally:
            process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("address")
    parser.add_argument("last", type=int)
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--sample-seconds", type=float, default=SAMPLE_SECONDS)
    parser.add_argument("--churn", action="store_true")
    configure_logging("error")
    silence_grpc()
    raise_open_file_limit()
    asyncio.run(serve(parser.parse_args()))
