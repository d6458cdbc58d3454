"""The controller's memory under a whole fleet: beside a bare server's, and through churn."""

import itertools
import random
import time

import psutil

from tests.bench import fleet, floor
from tests.bench.comparison import Pair, compare
from tests.bench.load import stand_ins
from tests.bench.printing import scratch
from tests.support.waiting import until

#: In each of two spells. The first fills the controller's bounded lists.
_JOBS = 5000
_AT_ONCE = 200


def _mib(process):
    return process.memory_info().rss / 2**20


def _churn(client, spells, count):
    """Yields after each spell."""
    rng, jobs, numbers = random.Random(0), [], itertools.count()
    for _ in range(spells):
        for number in itertools.islice(numbers, count):
            nodes = rng.choice([1, 1, 2, 4, 8, 16, 32])
            jobs.append(client.submit(f"job{number}", nodes=nodes, command=["true"]).id)
            if len(jobs) > _AT_ONCE:
                client.cancel(jobs.pop(rng.randrange(len(jobs))))
        client.topology()
        yield


def whole_run(size):
    with scratch() as folder:
        with fleet.loaded(folder, "--churn", racks=size.racks) as (lab, client):
            controller = lab.cluster.controller.process()
            fleet.settle()
            first, second = (_mib(controller) for _ in _churn(client, 2, size.scaled(_JOBS)))
        with floor.running(folder) as (server, address), stand_ins(folder, address, size.racks):
            process = psutil.Process(server.pid)
            until(lambda: process.num_fds() > size.nodes, 240)
            # Its buffers grow over the first few samples.
            time.sleep(size.scaled(30))
            bare = _mib(process)
    count = size.scaled(_JOBS)
    return {
        f"After {2 * count:,} jobs, against a bare server": Pair(second, bare, " MiB"),
        f"The same, against after {count:,}": Pair(second, first, " MiB"),
    }


def report(size):
    title = f"The controller's memory under {size.nodes:,} agents"
    compare(title, ("nvlctl", "Against", "Ratio"), whole_run, size)
