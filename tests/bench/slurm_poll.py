"""What it costs to follow a large Slurm site's jobs. docs/performance.md has the method."""

import asyncio
import json
import statistics
import subprocess
import sys
import time

from nvl.cli.commands import topology as export
from nvl.common.hostlist import compress
from nvl.common.identity import Identity, Role
from nvl.common.logs import configure_logging
from nvl.controller.integrations.slurm.commands import Commands
from nvl.controller.integrations.slurm.job_watch import JobWatch
from nvl.pki.authority import Authority
from tests.bench.comparison import Pair, Size, compare
from tests.bench.printing import scratch
from tests.support import namespaces
from tests.support.fleet import topology_of
from tests.support.in_process_controller import Rig
from tests.support.slurm import Slurm, add_second_address
from tests.support.waiting import until

_JOBS, _POLLS = 10_000, 5
_TUNING = "default_queue_depth=20000,max_sched_time=30,batch_sched_delay=0,sched_interval=1"
_MORE = "MaxArraySize=20000\nMaxJobCount=50000\nSelectTypeParameters=CR_Core\n"


async def _poll(watch):
    """Its seconds, the controller's CPU seconds, and the longest that other work had to wait."""
    polling, longest = asyncio.create_task(watch.poll()), 0
    began, used = time.monotonic(), time.process_time()
    while not polling.done():
        before = time.monotonic()
        await asyncio.sleep(0.002)
        longest = max(longest, time.monotonic() - before - 0.002)
    await polling
    return time.monotonic() - began, time.process_time() - used, longest


async def _measure(folder, size):
    identity = Identity(Role.CONTROLLER, "c")
    Authority.create(folder / "pki").issue(identity, folder / "controller", days=1)
    rig, slurm, jobs = Rig(folder), Slurm(folder), size.scaled(_JOBS)
    # Its own bridge has no scontrol, so that only the polls that are measured take place.
    await rig.start([18] * size.racks, slurm={"bin_dir": "nowhere"})
    blocks = export.blocks(await rig.look(topology_of), None, None)
    topology = "\n".join(export.lines(export.Target.CONF, blocks))
    with slurm.running(f"{compress(rig.nodes)} CPUs=8", topology, _TUNING, _MORE):
        slurm.run("sbatch", "--output=/dev/null", f"--array=1-{jobs}", "--wrap=true")
        until(lambda: not slurm.run("squeue", "--noheader", "--states=PENDING"), 600)
        watch = JobWatch(Commands(rig.config(slurm=slurm.settings).slurm), rig.writer)
        first, *later = [await _poll(watch) for _ in range(1 + _POLLS)]
        assert await rig.look(lambda cluster: len(cluster.outside_jobs)) == jobs
        alone = []
        for _ in range(_POLLS):
            began = time.monotonic()
            slurm.run("squeue")
            alone.append(time.monotonic() - began)
    await rig.stop()
    seconds, used, longest = map(statistics.median, zip(*later, strict=True))
    return {
        "A poll in which nothing has changed": Pair(seconds, statistics.median(alone)),
        "The controller's CPU time for it": Pair(used),
        "The longest that it holds up other work": Pair(longest),
        "The first poll, which stores every job": Pair(first[0]),
        "The longest that this holds up other work": Pair(first[2]),
    }


def whole_run(size):
    with scratch() as folder:
        return asyncio.run(_measure(folder, size))


def report(size):
    command = [sys.executable, "-m", "tests.bench.slurm_poll", json.dumps(size)]
    subprocess.run([*namespaces.UNSHARE, *command], check=True)


if __name__ == "__main__":
    configure_logging("error")
    namespaces.raise_loopback()
    add_second_address()
    size = Size(*json.loads(sys.argv[1]))
    title = f"Following {size.scaled(_JOBS):,} of Slurm's jobs on {size.nodes:,} nodes"
    compare(title, ("nvlctl", "A plain `squeue`", "Ratio"), whole_run, size)
