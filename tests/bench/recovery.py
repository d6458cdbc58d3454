"""From a node's death to the next finished step. docs/performance.md has the method."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import psutil

from nvl.sim.hardware import Fault
from tests.bench.comparison import Size, compare, contest, pair
from tests.bench.printing import scratch
from tests.support import namespaces
from tests.support.lab import ROOT, Lab, members
from tests.support.waiting import until

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
NODES = 4
IN_PLACE = {
    "In place, with a warm spare": ["--recovery", "in-place", "--warm-spares"],
    "In place, with a cold spare": ["--recovery", "in-place"],
}
#: Torchrun's static rendezvous does not recover from the loss of a node.
RENDEZVOUS = (
    "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --local-addr=127.0.0.1 --rdzv-conf="
    "is_host={is_host},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=2"
)
#: An agent with its imports done, which starts the moment that it is given its arguments.
WAITING_TORCHRUN = (
    "from torch.distributed.run import main; print(flush=True); main(input().split())"
)
PATIENCE_SECONDS = 240
_TRAINEE = "tests.bench.trainee"


class Recovery(NamedTuple):
    seconds: float
    #: That had been finished, and were done again.
    lost_steps: int


class Steps:
    def __init__(self, folder):
        self._path = folder / "steps"

    def all(self):
        lines = self._path.read_text().split("\n")[:-1] if self._path.exists() else []
        return [(float(at), int(step), launch) for at, step, launch in map(str.split, lines)]

    def await_some(self, rng):
        """Returns at a random place between two checkpoints."""
        wanted = len(self.all()) + rng.randrange(10, 60)
        until(lambda: len(self.all()) >= wanted, PATIENCE_SECONDS)

    def await_recovery(self, launch, killed_at, prefix=""):
        """Until a step of a new launch whose name has that prefix."""

        def is_after(at, _, name):
            return name != launch and name.startswith(prefix) and at > killed_at

        # Looking often would take the CPU from what is being measured.
        while not (after := [line for line in self.all() if is_after(*line)]):
            if time.time() > killed_at + PATIENCE_SECONDS:
                raise TimeoutError("it did not recover")
            time.sleep(0.5)
        reached = max(step for _, step, name in self.all() if name == launch)
        return Recovery(after[0][0] - killed_at, max(0, reached + 1 - after[0][1]))


def under_nvlctl(folder, flags, nodes, kills, rng, module=(_TRAINEE, "library")):
    lab, steps, results = Lab(folder), Steps(folder), []
    lab.up(1, None, {})
    try:
        script = [sys.executable, "-m", *module, str(nodes)]
        submit = ["job", "submit", "--name=lm", f"--nodes={nodes}", "--spares=1", *flags]
        lab.nvlctl(*submit, "--", *script, env=ENVIRONMENT)
        for _ in range(kills):
            if "--warm-spares" in flags:
                until(lambda: "warm" in lab.job("lm")["standbys"].values(), PATIENCE_SECONDS)
            victim = members(lab.job("lm"))[-1]
            steps.await_some(rng)
            launch = steps.all()[-1][2]
            killed_at = cut_power(lab, victim)
            results.append(steps.await_recovery(launch, killed_at))
    finally:
        lab.down()
    return results


def cut_power(lab, node):
    """The simulator takes a while to find a node's processes, so they are found beforehand."""
    folder = f"{lab.folder}/nodes/{node}/"
    children = psutil.Process(lab.cluster.agents.process().pid).children()
    (supervisor,) = [
        child
        for child in children
        if child.status() != psutil.STATUS_ZOMBIE and folder in " ".join(child.cmdline())
    ]
    workers, at = supervisor.children(recursive=True), time.time()
    supervisor.suspend()
    for worker in workers:
        worker.kill()
    lab.cluster.inject([node], Fault(power_off=True))
    return at


def under_torchrun(folder, nodes, kills, rng, module=(_TRAINEE, "ddp")):
    steps, results, port = Steps(folder), [], rng.randrange(20000, 30000)

    def prepare():
        agent = subprocess.Popen(
            [sys.executable, "-c", WAITING_TORCHRUN],
            cwd=folder,
            env=os.environ | ENVIRONMENT | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        stack.callback(kill, agent)
        agent.stdout.readline()
        return agent

    def start(agent, rank):
        own = RENDEZVOUS.format(port=port, is_host=int(rank == 0))
        common = f"--nnodes={nodes} --max-restarts=1000 --monitor-interval=0.01"
        print(own, common, "-m", *module, nodes, file=agent.stdin, flush=True)

    with contextlib.ExitStack() as stack, (folder / "log").open("w") as log:
        agents = [prepare() for _ in range(nodes)]
        for rank, agent in enumerate(agents):
            start(agent, rank)
        for _ in range(kills):
            spare = prepare()
            steps.await_some(rng)
            launch, killed_at = steps.all()[-1][2], kill(agents[-1])
            start(spare, nodes - 1)
            agents[-1] = spare
            results.append(steps.await_recovery(launch, killed_at))
    return results


def kill(agent):
    """With its workers. Returns when the first signal went."""
    if agent.poll() is not None:
        return None
    doomed = [psutil.Process(agent.pid)]
    doomed += doomed[0].children(recursive=True)
    at = time.time()
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    agent.communicate()
    return at


def whole_run(size):
    def measure(method, *flags):
        with scratch() as folder:
            results = method(folder, *flags, NODES, size.scaled(3), random.Random(0))
        return [each.seconds for each in results]

    rows = {name: pair(measure(under_nvlctl, flags)) for name, flags in IN_PLACE.items()}
    restarts = pair(measure(under_nvlctl, []), measure(under_torchrun))
    return rows | {"A restart of every worker": restarts}


def main(size):
    namespaces.raise_loopback()
    title = f"From the death of one node of {NODES} to the next finished step"
    compare(title, ("nvlctl", "torchrun", "nvlctl is"), whole_run, size, contest)


def report(size):
    """Torchrun listens on every interface, so all get a network of their own."""
    command = [sys.executable, "-m", "tests.bench.recovery", json.dumps(size)]
    subprocess.run([*namespaces.UNSHARE, *command], check=True)


if __name__ == "__main__":
    main(Size(*json.loads(sys.argv[1])))
