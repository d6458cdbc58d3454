"""A swap, and the controller's memory, while it does heavy work with a full queue."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nvl.client import Client
from nvl.proto.v1 import backups_pb2
from nvl.proto.v1 import operator_pb2 as pb
from nvl.proto.v1.backups_pb2_grpc import BackupsStub
from tests.bench import full_queue, swap
from tests.bench.comparison import Pair, compare, pair
from tests.bench.load import give_way
from tests.bench.printing import scratch

_SWAPS = 8


def _reload(client, folder):
    """Each changes a verdict and a time, so every record and report must be looked at again."""
    path, pid = folder / "controller.toml", int(os.environ["CONTROLLER"])
    text = path.read_text()
    for number in range(sys.maxsize):
        verdict = ["ignore", "degraded"][number % 2]
        path.write_text(f'stall_seconds = {300 + number}\n{text}\n[verdicts]\nxid_13 = "{verdict}"')
        os.kill(pid, signal.SIGHUP)
        time.sleep(0.5)
        yield


def _dry_run(client, _):
    while client.operator.PreviewSubmit(pb.SubmitJobRequest(name="if", nodes=16, command=["x"])):
        yield


def _list(client, _):
    while client.jobs():
        yield


def _backup(client, _):
    while sum(len(p.data) for p in BackupsStub(client.channel).Backup(backups_pb2.BackupRequest())):
        yield


_WORK = {"A reload": _reload, "A dry run": _dry_run, "A list": _list, "A backup": _backup}


@contextlib.contextmanager
def _repeating(lab, label):
    """The caller would have a machine of its own."""
    command = [sys.executable, "-m", __name__, label, lab.config, lab.folder]
    env = os.environ | {"CONTROLLER": str(lab.cluster.controller.process().pid)}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            give_way(process.pid)
            assert process.stdout.readline(), f"{label} failed"
            yield
            assert process.poll() is None, f"{label} failed"
        finally:
            process.kill()


@contextlib.contextmanager
def _sampling(process):
    """Yields a list that gains its resident MiB, 50 times a second."""
    sizes, stop = [], threading.Event()

    def sample():
        while not stop.wait(0.02):
            sizes.append(process.memory_info().rss / 2**20)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(sample)
        try:
            yield sizes
        finally:
            stop.set()


def whole_run(size):
    swaps, memory, slowest = {}, {}, {}
    with scratch() as folder, contextlib.ExitStack() as stack:
        lab, client, track = swap.begin(folder, stack)
        swap.add_stand_ins(folder, client, size, stack)
        # The first in the queue reserves nodes, and must leave the timed racks their spares.
        timed = [node.name for node in client.nodes()][: 18 * swap.REAL_RACKS]
        client.submit("first", nodes=16, command=["true"], exclude=timed)
        full_queue.queue_up(client, size)
        controller, count = lab.cluster.controller.process(), size.scaled(_SWAPS)
        before = controller.memory_info().rss / 2**20
        for label in _WORK:
            calm = [track.ours(swap.OFF_THE_BUS)[0] for _ in range(count)]
            with _sampling(controller) as sizes, _repeating(lab, label):
                busy = [track.ours(swap.OFF_THE_BUS)[0] for _ in range(count)]
            swaps[f"{label}: the median swap"] = pair(busy, calm)
            slowest[f"{label}: the slowest swap"] = Pair(max(busy), max(calm))
            memory[f"{label}: the most memory"] = Pair(max(sizes), before, " MiB")
            # What it had begun is over by then.
            time.sleep(4 * size.share)
    return swaps | slowest | memory


def report(size):
    title = f"Heavy work with a full queue, on {size.nodes:,} nodes"
    compare(title, ("During it", "Calm", "Ratio"), whole_run, size)


if __name__ == "__main__":
    with Client(Path(sys.argv[2])) as caller:
        for _ in _WORK[sys.argv[1]](caller, Path(sys.argv[3])):
            print(flush=True)
