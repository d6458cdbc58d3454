"""How long everyday commands take, from the process's start to its exit."""

import contextlib
import os
import subprocess
import sys
import time

from nvl.client import Client
from tests.bench.comparison import compare, pair
from tests.bench.printing import scratch
from tests.support.lab import BIN, Lab

_TURNS, _JOBS = 30, 20
_FLOOR = "import grpc"
_COMMANDS = {
    _FLOOR: [sys.executable, "-c", _FLOOR],
    "`nvlctl --help`": [BIN / "nvlctl", "--help"],
    "`nvlctl status`": [BIN / "nvlctl", "status"],
    "`nvlctl node show`": [BIN / "nvlctl", "node", "show", "r001-n01"],
    f"`nvlctl job list`, with {_JOBS} jobs": [BIN / "nvlctl", "job", "list"],
    "`nvlctl job submit`": [BIN / "nvlctl", "job", "submit", "--name=timed", "--nodes=18", "true"],
}


def _seconds(command, env, folder):
    began = time.perf_counter()
    subprocess.run(command, env=env, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def whole_run(size):
    with scratch() as folder, contextlib.ExitStack() as stack:
        lab = Lab(folder)
        stack.callback(lab.down)
        lab.up(1, None, {})
        client = stack.enter_context(Client(lab.config))
        # Every job then waits, so no agent starts a process while a command is timed.
        client.drain(["r001-n18"], "benchmark")
        for number in range(_JOBS):
            client.submit(f"waiting-{number}", nodes=18, command=["true"])
        env = os.environ | {"NVLCTL_CONFIG": str(lab.config)}
        # An installed program has its bytecode. The first turn writes it, and is not counted.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        seconds = {label: [] for label in _COMMANDS}
        # They take turns, so that a change in the machine's load falls on all.
        for _ in range(1 + size.scaled(_TURNS)):
            for label, command in _COMMANDS.items():
                seconds[label].append(_seconds(command, env, folder))
            client.cancel("timed")
    floor = seconds.pop(_FLOOR)[1:]
    return {label: pair(each[1:], floor) for label, each in seconds.items()}


def report(size):
    title = "A whole command, against the controller of 1 simulated rack over TLS"
    compare(title, ("nvlctl", f'`python -c "{_FLOOR}"`', "Ratio"), whole_run, size)
