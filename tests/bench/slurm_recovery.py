"""From a fault to the next finished step, under Slurm. docs/performance.md has the method."""

import json
import os
import random
import statistics
import subprocess
import sys
import time

import psutil

from nvl.sim.hardware import Fault
from tests.bench.comparison import Pair, Size, compare, contest
from tests.bench.printing import scratch
from tests.bench.recovery import ENVIRONMENT, NODES, PATIENCE_SECONDS, Steps
from tests.support import namespaces
from tests.support.lab import BIN, ROOT, XID_79, Lab
from tests.support.servers import UNPACKED
from tests.support.slurm import add_second_address
from tests.support.slurm_site import NVLCTL, slurm_site
from tests.support.waiting import until

#: Slurm 25.11 or later, which has the expedited requeue.
NEWER = ROOT / ".venv/slurm-newer"
_TRAINEE = f"{sys.executable} -m tests.bench.trainee"
_PLAIN = (
    f"export MASTER_ADDR=127.0.0.1 WORLD_SIZE={NODES}\n"
    "export MASTER_PORT=$((21000 + SLURM_RESTART_COUNT))\n"
    f"srun --kill-on-bad-exit sh -c 'RANK=$SLURM_PROCID exec {_TRAINEE} ddp {NODES}'"
)
_RUN = (
    f"{NVLCTL} run --nodes={NODES} --recovery=in-place --warm-spares -- {_TRAINEE} library {NODES}"
)
_EXPEDITING = f"SlurmctldParameters=enable_expedited_requeue\nEpilog={BIN}/nvl-epilog\n"


def worker_on(node):
    for process in psutil.process_iter(["cmdline"]):
        is_trainee = process.info["cmdline"][1:3] == ["-m", "tests.bench.trainee"]
        if is_trainee and process.environ()["SLURMD_NODENAME"] == node:
            return process
    raise LookupError(node)


def lose_gpu(site, node):
    """The kernel logs the fault, and the node's worker dies."""
    worker, at = worker_on(node), time.time()
    worker.kill()
    site.lab.cluster.inject([node], Fault(kmsg=(XID_79,)))
    return at


def set_down(site, node):
    """Slurm's best case: it is told at once, where it would take SlurmdTimeout to notice."""
    at = time.time()
    site.slurm.set(node, "DOWN", "fault")
    return at


def measure(script, flags, fault, faults, **settings):
    rng, results = random.Random(0), []
    settings["slurm.poll_seconds"] = 10
    with scratch() as folder, slurm_site(Lab(folder / "lab"), folder, **settings) as site:
        steps, job = Steps(folder), site.start(script, "--exclusive", *flags, env=ENVIRONMENT)
        for attempt in range(faults):
            steps.await_some(rng)
            if script is _RUN:
                until(lambda: "warm" in site.job(job)["standbys"].values(), PATIENCE_SECONDS)
            else:
                site.await_job(job, state="running", requeues=attempt)
            launch, victim = steps.all()[-1][2], site.job(job)["slices"][0]["nodes"][-1]
            results.append(steps.await_recovery(launch, fault(site, victim)).seconds)
            if script is _RUN and attempt + 1 < faults:
                until(lambda: {*site.job(job)["standbys"].values()} == {"warm"})
        site.slurm.run("scancel", job)
        until(lambda: site.slurm.field(job, "State") == "CANCELLED")
    return statistics.median(results)


def whole_run(size):
    faults, plain, alone = size.scaled(3), [f"--nodes={NODES}"], {"slurm.requeue": "false"}
    own = measure(_PLAIN, plain, set_down, 1, mode="observe")
    ours = measure(_PLAIN, plain, lose_gpu, faults)
    expedite = [*plain, "--requeue=expedite"]
    expedited = measure(_PLAIN, expedite, lose_gpu, faults, more=_EXPEDITING, home=NEWER, **alone)
    run = measure(_RUN, [f"--nodes={NODES + faults}", "--no-kill"], lose_gpu, faults, home=NEWER)
    return {
        "nvlctl's requeue, against Slurm 24.11's own": Pair(ours, own),
        "nvlctl's requeue, against the expedited one": Pair(ours, expedited),
        "`nvlctl run` with a warm spare, against the expedited one": Pair(run, expedited),
    }


def report(size):
    if os.geteuid():
        sys.exit("slurmd needs root")
    subprocess.run([ROOT / ".ci/servers", UNPACKED], check=True)
    subprocess.run([ROOT / ".ci/servers", NEWER, "forky"], check=True)
    subprocess.run([NEWER / "bin/slurmd", "-V"], check=True)
    command = [sys.executable, "-m", "tests.bench.slurm_recovery", json.dumps(size)]
    subprocess.run([*namespaces.UNSHARE_AS_ROOT, *command], check=True)


if __name__ == "__main__":
    namespaces.raise_loopback()
    add_second_address()
    title = f"From a fault on one node of {NODES} to the next finished step, under Slurm"
    heads = "nvlctl", "Slurm", "nvlctl is"
    compare(title, heads, whole_run, Size(*json.loads(sys.argv[1])), contest)
