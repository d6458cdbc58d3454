"""From a kernel log line to the spare's assignment, taking turns with the floor."""

import asyncio
import json
import subprocess
import sys
import time
from datetime import datetime

import grpc

from nvl.common.tls import CHANNEL_OPTIONS
from nvl.sim.hardware import Fault
from tests.bench import floor
from tests.support.lab import XID_79, Lab, members
from tests.support.waiting import until

# Both sides start from rest, as a real fault finds them.
REST_SECONDS = 0.4


def measure(folder, count):
    """Returns our times and the floor's, in seconds."""
    lab = Lab(folder)
    lab.up(1, None, {"probation_seconds": 0})
    command = [sys.executable, "-m", "tests.bench.floor", folder]
    try:
        lab.run_job("run", 16)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            return asyncio.run(take_turns(lab, int(server.stdout.readline()), count))
    finally:
        lab.down()


async def take_turns(lab, floor_port, count):
    credentials = lab.cluster.client_config.tls.channel_credentials()
    address = f"127.0.0.1:{floor_port}"
    async with (
        grpc.aio.secure_channel(address, credentials, CHANNEL_OPTIONS) as failing,
        grpc.aio.secure_channel(address, credentials, CHANNEL_OPTIONS) as spare,
    ):
        report, watch = failing.stream_stream(floor.REPORT)(), spare.stream_stream(floor.WATCH)()
        ours, bare = [], []
        for turn in range(count + 1):
            ours.append(await asyncio.to_thread(one_swap, lab, turn % 16))
            await asyncio.sleep(REST_SECONDS)
            began = time.perf_counter()
            await report.write(XID_79.encode())
            await watch.read()
            bare.append(time.perf_counter() - began)
    # The floor's first turn includes its TLS handshakes.
    return ours[1:], bare[1:]


def one_swap(lab, rank):
    job = until(lambda: (job := lab.job("run"))["slices"][0]["spares"] and job)
    victim, spare = members(job)[rank], job["slices"][0]["spares"][0]
    time.sleep(REST_SECONDS)
    with lab.cluster.agents.log.open() as log:
        log.seek(0, 2)
        injected_at = lab.cluster.inject([victim], Fault(kmsg=(XID_79,)))
        lab.await_starts("run", job["generation"] + 1, 16)
        entries = [json.loads(line) for line in log if '"assigned"' in line and line[-1] == "\n"]
    arrival = next(entry["timestamp"] for entry in entries if entry["node"] == spare)
    lab.cluster.inject([victim], Fault(clear=True))
    return datetime.fromisoformat(arrival).timestamp() - injected_at
