"""From a kernel log line to the replacement's process running, taking turns with the floor."""

import contextlib
import json
import os
import queue
import select
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import NamedTuple

import grpc

from nvl.client import Client
from nvl.common.tls import CHANNEL_OPTIONS
from nvl.proto.v1 import checks_pb2
from nvl.proto.v1.checks_pb2_grpc import ChecksStub
from nvl.sim.hardware import Fault
from tests.bench import fleet, floor, floor_server
from tests.bench.comparison import Pair, compare, pair
from tests.bench.load import stand_ins
from tests.bench.printing import scratch
from tests.support.lab import XID_79, Lab
from tests.support.waiting import until

REAL_RACKS = 4
# Both sides start from rest, as a real fault finds them.
_REST_SECONDS = 0.3
_COMMAND = ["sh", "-c", "echo > began; exec sleep 3600"]
OFF_THE_BUS, _LINK_DOWN = Fault(kmsg=(XID_79,)), Fault(link_down=4)


class Swaps(NamedTuple):
    """The seconds of each."""

    whole: tuple
    until_assigned: tuple
    floor: tuple


class Track:
    def __init__(self, lab, client, stack):
        self._lab, self._client, self._turns = lab, client, 0
        self._thread = stack.enter_context(ThreadPoolExecutor(1))
        os.mkfifo(lab.folder / "began")
        self._began = os.open(lab.folder / "began", os.O_RDWR)
        _, address = stack.enter_context(floor.running(lab.folder))
        credentials = client.config.tls.channel_credentials()
        failing, spare = (
            stack.enter_context(grpc.secure_channel(address, credentials, CHANNEL_OPTIONS))
            for _ in range(2)
        )
        self._lines = queue.SimpleQueue()
        stack.callback(self._lines.put, None)
        self._report = failing.stream_stream(floor_server.REPORT)(iter(self._lines.get, None))
        self._watch = spare.unary_stream(floor_server.WATCH)(b"")
        for number in range(REAL_RACKS):
            more = {"directory": str(lab.folder), "recovery": "RECOVERY_IN_PLACE"}
            client.submit(f"run{number}", nodes=16, command=_COMMAND, **more)
        for _ in range(16 * REAL_RACKS):
            self._await_process()
        self._bare()

    def _await_process(self):
        assert select.select([self._began], [], [], 60)[0], "no process began"
        os.read(self._began, 1)
        return time.time()

    def ours(self, fault):
        self._turns += 1
        name, rank = f"run{self._turns % REAL_RACKS}", self._turns // REAL_RACKS % 16
        part = until(lambda: len((part := self._client.job(name).slices[0]).spares) == 2 and part)
        time.sleep(_REST_SECONDS)
        with self._lab.cluster.agents.log.open() as log:
            log.seek(0, os.SEEK_END)
            injection = self._thread.submit(self._inject, part.nodes[rank], fault)
            began, struck = self._await_process(), injection.result()
            entries = [json.loads(line) for line in log if line[0] + line[-1] == "{\n"]
        told = next(e for e in entries if e.get("node") in part.spares and e["event"] == "assigned")
        self._inject(part.nodes[rank], Fault(clear=True))
        return began - struck, datetime.fromisoformat(told["timestamp"]).timestamp() - struck

    def _inject(self, node, fault):
        return self._lab.cluster.inject([node], fault)

    def _bare(self):
        time.sleep(_REST_SECONDS)
        began = time.time()
        self._lines.put(XID_79.encode())
        next(self._watch)
        with subprocess.Popen(_COMMAND, cwd=self._lab.folder) as process:
            seconds = self._await_process() - began
            process.kill()
        return seconds

    def measure(self, fault, count):
        turns = [(*self.ours(fault), self._bare()) for _ in range(count)]
        return Swaps(*zip(*turns, strict=True))


def begin(folder, stack):
    """The racks of real agents, each with a job."""
    lab = Lab(folder)
    stack.callback(lab.down)
    lab.up(REAL_RACKS, None, {"probation_seconds": 0, "failure_limit": 999, "budget_nodes": 999})
    client = stack.enter_context(Client(lab.config))
    return lab, client, Track(lab, client, stack)


def add_stand_ins(folder, client, size, stack):
    address = client.config.controller[0]
    stack.enter_context(stand_ins(folder, address, size.racks, f"--skip={REAL_RACKS}"))
    fleet.await_nodes(client, size.nodes)
    fleet.fill(client, size.racks - REAL_RACKS)
    fleet.settle()


def whole_run(size):
    with scratch() as folder, contextlib.ExitStack() as stack:
        _, client, track = begin(folder, stack)
        small = track.measure(OFF_THE_BUS, size.scaled(8))
        add_stand_ins(folder, client, size, stack)
        large = track.measure(OFF_THE_BUS, size.scaled(20))
        # Each is in another rack, since several in one would be taken for its switch's.
        link = track.measure(_LINK_DOWN, size.scaled(REAL_RACKS))
    return {
        f"Xid 79, {REAL_RACKS} racks": pair(small.whole, small.floor),
        f"Xid 79, {size.racks} racks": pair(large.whole, large.floor),
        "The same, the slowest swap of a run": Pair(max(large.whole), max(large.floor)),
        "The same, only until the spare has its assignment": pair(large.until_assigned),
        f"An NVLink Xid, {size.racks} racks, against Xid 79": pair(link.whole, large.whole),
    }


def _from_a_taken_spare(lab, client, began, by_check):
    """The rack's only spare is running a check, or a preemptible job."""
    part = until(lambda: (part := client.job("run").slices[0]).spares and part)
    more = {"command": _COMMAND, "directory": str(lab.folder)}
    if by_check:
        request = checks_pb2.StartCheckRequest(nodes=part.spares, **more)
        ChecksStub(client.channel).StartCheck(request)
    else:
        client.submit("borrower", nodes=1, preemptible=True, **more)
    os.read(began, 1)
    time.sleep(_REST_SECONDS)
    with ThreadPoolExecutor(1) as thread:
        injection = thread.submit(lab.cluster.inject, part.nodes[:1], OFF_THE_BUS)
        os.read(began, 1)
        seconds = time.time() - injection.result()
    if not by_check:
        client.cancel("borrower")
    lab.cluster.inject(part.nodes[:1], Fault(clear=True))
    return seconds


def under_test(size):
    with scratch() as folder, contextlib.ExitStack() as stack:
        lab = Lab(folder)
        stack.callback(lab.down)
        lab.up(1, None, {"probation_seconds": 0, "failure_limit": 999, "budget_nodes": 999})
        os.mkfifo(folder / "began")
        stack.callback(os.close, began := os.open(folder / "began", os.O_RDWR))
        client = stack.enter_context(Client(lab.config))
        more = {"directory": str(folder), "recovery": "RECOVERY_IN_PLACE", "spares": 1}
        client.submit("run", nodes=17, command=_COMMAND, **more)
        for _ in range(17):
            os.read(began, 1)
        turns = [
            [_from_a_taken_spare(lab, client, began, by_check) for by_check in (True, False)]
            for _ in range(size.scaled(15))
        ]
    return {"Xid 79, 1 rack": pair(*zip(*turns, strict=True))}


def report_under_test(size):
    title = "From a fault to the replacement's process, when the spare is in use"
    compare(title, ("By a check", "By a preemptible job", "Ratio"), under_test, size)


def report(size):
    title = "From a fault to the replacement's process"
    compare(title, ("nvlctl", "Floor", "Ratio"), whole_run, size)
