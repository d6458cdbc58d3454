"""nvlctl and Slurm, given the same jobs on 128 racks, in a network namespace of their own."""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import NamedTuple

from nvl.client import Client
from nvl.core.state.inputs import Submit
from nvl.core.state.job import JobState
from nvl.core.step import step_to_rest
from nvl.options.spec import JobSpec
from nvl.proto.v1 import operator_pb2 as pb
from tests.bench import core_scale, fleet
from tests.bench.comparison import Pair, Size, compare, contest, pair
from tests.bench.printing import scratch
from tests.bench.relay import Relay
from tests.support import namespaces
from tests.support.lab import BIN
from tests.support.servers import UNPACKED
from tests.support.slurm import Slurm, add_second_address
from tests.support.waiting import until

#: Nodes, and those that share a rack.
ONE_BY_ONE = [random.Random(n).choice([(16, 16), (32, 16), (64, 16), (8, 8)]) for n in range(10)]
QUEUED = [random.Random(n).choice([(1, 1), (1, 1), (2, 2), (4, 4)]) for n in range(800)]
# So that Slurm's scheduler starts as soon as it can, and takes the whole queue in one pass.
_TUNED = "default_queue_depth=2000,batch_sched_delay=0,sched_min_interval=0,max_sched_time=50"
_SLURMCTLD_PORT = 6817
#: Slurm's numbers for these requests. One follows a message's length, version and flags.
_REQUESTS = {"salloc": (4001).to_bytes(2), "sbatch": (4003).to_bytes(2)}
_ALLOCATED = "(?:Allocate|Started) JobId"
# Both sides start from rest, as a real submission finds them.
_REST_SECONDS = 0.1


class Timing(NamedTuple):
    """Seconds until a job had its nodes: since its command began, and since its request left."""

    command: float
    request: float
    inside: float | None = None


class Burst(NamedTuple):
    #: Seconds until the last job of a queue had its nodes.
    since_release: float
    #: While it was under way.
    jobs_a_second: float


class Theirs:
    def __init__(self, slurm, relay):
        self._slurm, self._relay = slurm, relay
        self._log = (slurm.folder / "timed.log").open()
        conf = slurm.folder / "relayed.conf"
        conf.write_text(f"{(slurm.folder / 'slurm.conf').read_text()}SlurmctldPort={relay.port}\n")
        self._options = {"env": os.environ | {"SLURM_CONF": str(conf)}, "cwd": slurm.folder}

    def _await(self, pattern, count=1):
        """The time and groups of each of so many new lines in slurmctld's log."""
        found, rest = [], ""

        def are_there():
            nonlocal rest
            *lines, rest = (rest + self._log.read()).split("\n")
            found.extend(filter(None, (re.search(rf"\[(\S+)\] .*{pattern}", x) for x in lines)))
            return len(found) >= count

        until(are_there)
        return [(datetime.fromisoformat(x[1]).timestamp(), *x.groups()[1:]) for x in found]

    def _exchange(self, program):
        """When its latest request came, and the end of the answer."""
        for asked, answered in reversed(self._relay.connections):
            if b"".join(data for _, data in asked)[8:10] == _REQUESTS[program]:
                return asked[0][0], answered[-1][0]
        raise AssertionError(f"the relay saw no request from {program}")

    def _flags(self, nodes, size):
        return f"--nodes={nodes}", "--exclusive", *[f"--segment={size}"] * (size < nodes)

    def _batch(self, job):
        return "--output=/dev/null", *self._flags(*job), "--wrap=true"

    def _allocate(self, job):
        command, began = [UNPACKED / "bin/salloc", "--no-shell", *self._flags(*job)], time.time()
        with subprocess.Popen(command, stderr=subprocess.PIPE, **self._options) as process:
            # It would go on to wait for the nodes to boot.
            said, granted = process.stderr.readline(), time.time()
            process.kill()
        assert b"Granted job allocation" in said, said
        return granted - began

    def _inside(self, count):
        lines = self._await(r"_slurm_rpc_allocate_resources .*usec=(\d+)", count)
        return [int(microseconds) / 1e6 for _, microseconds in lines]

    def salloc(self, job):
        time.sleep(_REST_SECONDS)
        seconds = self._allocate(job)
        asked, answered = self._exchange("salloc")
        return Timing(seconds, answered - asked, self._inside(1)[-1])

    def back_to_back(self, jobs):
        for job in jobs:
            self._allocate(job)
        return self._inside(len(jobs))

    def sbatch(self, job, phase):
        """Slurm looks at its queue once a second, and `phase` is where in that second this is."""
        time.sleep((phase - time.time()) % 1)
        command, began = [UNPACKED / "bin/sbatch", *self._batch(job)], time.time()
        subprocess.run(command, check=True, capture_output=True, **self._options)
        (allocated,) = self._await(_ALLOCATED)[-1]
        return Timing(allocated - began, allocated - self._exchange("sbatch")[0])

    def burst(self, jobs):
        self._slurm.run("scontrol", "update", "PartitionName=all", "State=DOWN")
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda job: self._slurm.run("sbatch", *self._batch(job)), jobs))
        release = [UNPACKED / "bin/scontrol", "update", "PartitionName=all", "State=UP"]
        subprocess.run(release, check=True, **self._options)
        released = self._relay.connections[-1][0][0][0]
        (first,), *_, (last,) = self._await(_ALLOCATED, len(jobs))
        return Burst(last - released, (len(jobs) - 1) / (last - first))


@contextlib.contextmanager
def _empty_slurm(racks):
    blocks = [f"BlockName=r{n:03} Nodes=r{n:03}-n[01-18]" for n in range(1, racks + 1)]
    nodes = f"r[001-{racks:03}]-n[01-18]"
    with scratch() as folder, Relay(_SLURMCTLD_PORT) as relay:
        slurm = Slurm(folder)
        with slurm.running(nodes, "\n".join([*blocks, "BlockSizes=18\n"]), tuning=_TUNED):
            yield Theirs(slurm, relay)


class Ours:
    def __init__(self, lab, client, relay):
        self._lab, self._client, self._relay = lab, client, relay

    def _submit(self, name, job):
        nodes, size = job
        return self._client.submit(name, nodes=nodes, command=["true"], slice_size=size, spares=0)

    def _since(self, began):
        """When the first request after `began` came, and the last answer so far."""
        asked, answered = self._relay.connections[-1]
        return next(at for at, _ in asked if at >= began), answered[-1][0]

    def request(self, name, job):
        time.sleep(_REST_SECONDS)
        began = time.time()
        assert self._submit(name, job).state == pb.JOB_STATE_RUNNING
        asked, answered = self._since(began)
        return answered - asked

    def command(self, name, job):
        flags = f"--name={name}", f"--nodes={job[0]}", f"--slice={job[1]}", "--spares=0"
        command = [BIN / "nvlctl", "job", "submit", *flags, "-o", "json", "--", "true"]
        env, began = os.environ | {"NVLCTL_CONFIG": str(self._lab.config)}, time.time()
        with subprocess.Popen(command, env=env, cwd="/", stdout=subprocess.PIPE) as process:
            said, granted = process.stdout.readline(), time.time()
            assert b'"running"' in said + process.stdout.read()
        return granted - began

    def empty(self):
        for job in self._client.jobs():
            self._client.cancel(job.id)

        def is_empty():
            time.sleep(0.5)
            nodes = self._client.status().nodes
            return nodes["free"] == nodes["total"]

        until(is_empty)

    def burst(self, jobs):
        client = self._client
        racks = [rack.name for rack in client.topology().racks]
        client.operator.DrainNodes(pb.DrainNodesRequest(racks=racks, reason="hold"))
        *_, last = (self._submit(f"queued{n}", job) for n, job in enumerate(jobs))
        assert client.status().jobs["pending"] == len(jobs)
        began = time.time()
        client.operator.UndrainNodes(pb.UndrainNodesRequest(racks=racks))
        until(lambda: client.job(last.id).state == pb.JOB_STATE_RUNNING)
        released, allocated = self._since(began)
        assert client.status().jobs["running"] == len(jobs)
        # A job's start is that of its step, which follows the last step's commit. The first step
        # also undrains every node.
        started = [job.started_at.ToMilliseconds() / 1e3 for job in client.jobs(unfinished=True)]
        _, second, *_, final = sorted({*started})
        count = sum(second <= at < final for at in started)
        return Burst(allocated - released, count / (final - second))


@contextlib.contextmanager
def _empty_nvlctl(racks):
    with scratch() as folder, fleet.loaded(folder, racks=racks) as (lab, direct):
        fleet.settle()
        with Relay(int(direct.config.controller[0].rpartition(":")[2])) as relay:
            config = direct.config.model_copy(update={"controller": [f"127.0.0.1:{relay.port}"]})
            with Client(config) as client:
                client.status()
                yield Ours(lab, client, relay)


def _start_salloc():
    """Between two of Slurm's allocations, that at least must happen."""
    subprocess.run([UNPACKED / "bin/salloc", "--version"], capture_output=True)


def our_steps(racks, jobs, between):
    cluster, times = core_scale.build(racks, full=0), []
    for number, (nodes, size) in enumerate(jobs):
        submit = Submit(f"{number:032x}", JobSpec(f"job{number}", "ana", nodes, ("x",), size, 0))
        between()
        began = time.perf_counter()
        step_to_rest(cluster, [submit], cluster.now)
        times.append(time.perf_counter() - began)
        assert cluster.jobs[submit.job_id].state is JobState.RUNNING
    return times


def whole_run(size):
    jobs, queued = (
        ONE_BY_ONE[: size.scaled(len(ONE_BY_ONE))],
        QUEUED if size.share == 1 else [(1, 1)] * 200,
    )
    with _empty_slurm(size.racks) as slurm:
        salloc = Timing(*zip(*map(slurm.salloc, jobs), strict=True))
    with _empty_slurm(size.racks) as slurm:
        their_warm_steps = slurm.back_to_back(jobs * 3)
    with _empty_slurm(size.racks) as slurm:
        timings = [slurm.sbatch(job, n / len(jobs)) for n, job in enumerate(jobs)]
        sbatch = Timing(*zip(*timings, strict=True))
    with _empty_slurm(size.racks) as slurm:
        their_burst = slurm.burst(queued)
    with _empty_nvlctl(size.racks) as ours:
        requests = [ours.request(f"asked{n}", job) for n, job in enumerate(jobs)]
        ours.empty()
        commands = [ours.command(f"typed{n}", job) for n, job in enumerate(jobs)]
        ours.empty()
        burst = ours.burst(queued)
    steps = our_steps(size.racks, jobs, lambda: time.sleep(_REST_SECONDS))
    warm_steps = our_steps(size.racks, jobs * 3, _start_salloc)
    return {
        "One allocation inside the controller, from rest": pair(steps, salloc.inside),
        "The same, one after another": pair(warm_steps, their_warm_steps),
        "Request to allocation, against `salloc`": pair(requests, salloc.request),
        "Request to allocation, against `sbatch`": pair(requests, sbatch.request),
        "Command to allocation, against `salloc`": pair(commands, salloc.command),
        "Command to allocation, against `sbatch`": pair(commands, sbatch.command),
        f"A queue of {len(queued)} jobs, release to last allocation": Pair(
            burst.since_release, their_burst.since_release
        ),
        "The same, for each job while that is under way": Pair(
            1 / burst.jobs_a_second, 1 / their_burst.jobs_a_second
        ),
    }


def main(size):
    namespaces.raise_loopback()
    add_second_address()
    title = f"Beside Slurm 24.11, on {size.nodes:,} nodes"
    compare(title, ("nvlctl", "Slurm", "nvlctl is"), whole_run, size, contest)


def report(size):
    command = [sys.executable, "-m", __name__, json.dumps(size)]
    subprocess.run([*namespaces.UNSHARE, *command], check=True)


if __name__ == "__main__":
    main(Size(*json.loads(sys.argv[1])))
