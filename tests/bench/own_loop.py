"""`recoverable` beside torchrun and torchft, and what a commit costs.

docs/performance.md has the method.
"""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys

from tests.bench import recovery
from tests.bench.comparison import Pair, Size, compare, contest, pair
from tests.bench.printing import scratch
from tests.bench.recovery import ENVIRONMENT, Steps
from tests.support import namespaces
from tests.support.lab import ROOT
from tests.support.stand_in_agent import StandInAgent
from tests.support.waiting import until

NODES, TRAINEE = 2, "tests.bench.own_loop_trainee"
TORCHFT = ROOT / ".venv/torchft"
_PACKAGES = "torch==2.13.0", "torchft==0.2.0", "opentelemetry-sdk==1.39.*", "numpy"
_LIGHTHOUSE = (
    "from torchft.coordination import LighthouseServer;"
    "server = LighthouseServer('127.0.0.1:29510', 1, {}); print(flush=True); input()"
)
#: In milliseconds: its wait for stragglers, its tick, and the silence that means a death.
_TUNED = "50, 5, 100"
#: Ten such layers, with Adam's moments, are a gigabyte on each of two workers.
_WIDTH = 4096


def under_torchft(folder, kills, rng, settings):
    steps, results = Steps(folder), []

    def prepare(*arguments):
        process = subprocess.Popen(
            [TORCHFT / "bin/python", *arguments],
            cwd=folder,
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        stack.callback(recovery.kill, process)
        assert process.stdout.readline(), (folder / "log").read_text()
        return process

    def start(process, name):
        print(name, "http://127.0.0.1:29510", NODES, file=process.stdin, flush=True)

    with contextlib.ExitStack() as stack, (folder / "log").open("w") as log:
        prepare("-c", _LIGHTHOUSE.format(settings))
        replicas = [prepare("-m", TRAINEE, "torchft") for _ in range(NODES)]
        for name, replica in enumerate(replicas):
            start(replica, name)
        for kill in range(kills):
            spare = prepare("-m", TRAINEE, "torchft")
            until(lambda: "full" in "".join(line[2] for line in steps.all()[-1:]))
            steps.await_some(rng)
            launch, killed_at = steps.all()[-1][2], recovery.kill(replicas[-1])
            start(spare, NODES + kill)
            replicas[-1] = spare
            results.append(steps.await_recovery(launch, killed_at, "full"))
    return results


def recoveries(size):
    kills, warm = size.scaled(5), recovery.IN_PLACE["In place, with a warm spare"]

    def ours(script):
        with scratch() as folder:
            return recovery.under_nvlctl(
                folder, warm, NODES, kills, random.Random(0), [TRAINEE, script]
            )

    def seconds(results):
        return [each.seconds for each in results]

    def lost(*sides):
        return Pair(*(statistics.mean(each.lost_steps for each in side) for side in sides), "")

    sharded, replicated = ours("recoverable-fsdp"), ours("recoverable-ddp")
    with scratch() as folder:
        restarts = recovery.under_torchrun(
            folder, NODES, kills, random.Random(0), [TRAINEE, "fsdp"]
        )
    with scratch() as folder:
        healed = under_torchft(folder, kills, random.Random(0), "")
    with scratch() as folder:
        tuned = under_torchft(folder, kills, random.Random(0), _TUNED)
    return {
        "FSDP2, against torchrun": pair(seconds(sharded), seconds(restarts)),
        "Replicas, against torchft": pair(seconds(replicated), seconds(healed)),
        "Replicas, against torchft tuned": pair(seconds(replicated), seconds(tuned)),
        "Steps lost by FSDP2, against torchrun": lost(sharded, restarts),
        "Steps lost by replicas, against torchft": lost(replicated, healed),
    }


def commit_cost(size):
    from tests.bench.own_loop_trainee import with_a_large_state

    def measure(every, steps):
        with scratch() as folder, contextlib.closing(StandInAgent(folder)) as agent:
            width = size.scaled(_WIDTH)
            agent.play("ab", with_a_large_state, width=width, every=every, steps=steps)
            until(lambda: None not in [each.exitcode for each in agent.processes.values()], 600)
            for log in folder.glob("*.log"):
                assert "Traceback" not in log.read_text(), log.read_text()
                log.unlink()
            return json.loads((folder / "seen.0").read_text())

    spaced, default = measure(3, 21), measure(None, 6)
    # The first two commits also get their memory.
    blocked = pair(spaced["commit"][2:], spaced["copy"][2:])
    return {
        f"A commit of {spaced['bytes'] / 1e9:.2f} GB on each worker holds up its step": blocked,
        "A step": Pair(statistics.median(default["step"])),
        "The default interval": Pair(default["interval"], None, " steps"),
    }


def report(size):
    """Torchrun and torchft listen on every interface, so all get a network of their own."""
    if not (TORCHFT / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", TORCHFT], check=True)
        subprocess.run([TORCHFT / "bin/pip", "install", "--quiet", *_PACKAGES], check=True)
        (TORCHFT / "ready").touch()
    command = [sys.executable, "-m", "tests.bench.own_loop", json.dumps(size)]
    subprocess.run([*namespaces.UNSHARE, *command], check=True)


if __name__ == "__main__":
    namespaces.raise_loopback()
    size = Size(*json.loads(sys.argv[1]))
    title = f"From the death of one node of {NODES} to the next finished step, with a warm spare"
    compare(title, ("nvlctl", "The other", "nvlctl is"), recoveries, size, contest)
    compare("The cost of a commit", ("nvlctl", "A bare copy", "Ratio"), commit_cost, size)
