"""What busy shells add to a swap, and how fast a shell's stream is."""

import contextlib
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from nvl.client import Client
from nvl.sim.hardware import Fault
from tests.bench.comparison import Pair, compare, pair
from tests.bench.printing import scratch
from tests.support.lab import BIN, XID_79, Lab
from tests.support.waiting import until

_SWAPS, _STREAMS, _MIB = 24, 4, 128
_REST_SECONDS = 0.3
_COMMAND = ["sh", "-c", "echo $NVL_GENERATION > began; exec sleep 3600"]


@contextlib.contextmanager
def _shell(lab, script):
    """Once it has opened."""
    command = [BIN / "nvlctl", "job", "exec", "run", "--", "sh", "-c", f"echo >&2; {script}"]
    env = os.environ | {"NVLCTL_CONFIG": str(lab.config)}
    with open("/dev/zero", "r+b") as zero:
        process = subprocess.Popen(
            command, env=env, stdin=zero, stdout=zero, stderr=subprocess.PIPE
        )
    with process:
        try:
            assert process.stderr.readline() == b"\n"
            yield process
        finally:
            process.kill()


def _swap(lab, client, began):
    """Of the last rank. The shells are beside the first."""
    until(lambda: client.job("run").slices[0].spares)
    time.sleep(_REST_SECONDS)
    job = client.job("run")
    part = job.slices[0]
    with ThreadPoolExecutor(1) as thread:
        injection = thread.submit(lab.cluster.inject, part.nodes[-1:], Fault(kmsg=(XID_79,)))
        while int(began.readline()) <= job.generation:
            pass
        seconds = time.time() - injection.result()
    lab.cluster.inject(part.nodes[-1:], Fault(clear=True))
    return seconds


def _stream(lab, script, mib):
    """Its MiB a second, and the controller's share of a core meanwhile."""
    controller = psutil.Process(lab.cluster.controller.process().pid)
    with _shell(lab, script) as process:
        began, _ = time.monotonic(), controller.cpu_percent()
        assert process.wait() == 0
        return mib / (time.monotonic() - began), controller.cpu_percent()


def whole_run(size):
    with scratch() as folder, contextlib.ExitStack() as stack:
        lab = Lab(folder)
        stack.callback(lab.down)
        lab.up(1, None, {"probation_seconds": 0, "failure_limit": 999, "budget_nodes": 999})
        os.mkfifo(folder / "began")
        began = stack.enter_context(open(folder / "began", "r+b", buffering=0))
        client = stack.enter_context(Client(lab.config))
        more = {"directory": str(folder), "recovery": "RECOVERY_IN_PLACE"}
        client.submit("run", nodes=16, command=_COMMAND, **more)
        for _ in range(16):
            began.readline()
        calm, busy = [], []
        # They take turns, so that a change in the machine's load falls on both.
        for _ in range(size.scaled(3)):
            calm += [_swap(lab, client, began) for _ in range(size.scaled(_SWAPS // 3))]
            with contextlib.ExitStack() as streams:
                shells = [streams.enter_context(_shell(lab, "exec cat")) for _ in range(_STREAMS)]
                busy += [_swap(lab, client, began) for _ in range(size.scaled(_SWAPS // 3))]
                assert all(shell.poll() is None for shell in shells)
        mib = size.scaled(_MIB)
        down, load = _stream(lab, f"head -c {mib}M /dev/zero", mib)
        up, _ = _stream(lab, f"head -c {mib}M >/dev/null", mib)
    return {
        "The median swap": pair(busy, calm),
        "The slowest swap": Pair(max(busy), max(calm)),
        "One stream, from the node": Pair(down, unit=" MiB/s"),
        "One stream, to the node": Pair(up, unit=" MiB/s"),
        "The controller's share of a core, under one stream": Pair(load, unit="%"),
    }


def report(size):
    title = f"From a fault to the replacement's process in 1 rack, beside {_STREAMS} busy shells"
    compare(title, ("With shells", "Without", "Ratio"), whole_run, size)
