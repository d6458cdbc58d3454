"""Loopback ports that no other test is given, however long their servers take to start."""

import itertools
import os
import random

from nvl.sim.site import first_free_port

# Below the simulator's ports, and those that the kernel hands out. Each xdist worker has its own.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OURS = range(7000, 10_000)[_WORKER :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
# Shuffled, since another checkout's tests may be running too.
_turns = itertools.cycle(random.SystemRandom().sample(_OURS, len(_OURS)))
#: A job that finds its port taken by another cluster's starts again, which no test expects.
MASTER_PORTS = {"master_port_first": 29_500 + 200 * (_WORKER % 16), "master_port_count": 200}


def free_port():
    return first_free_port(itertools.islice(_turns, len(_OURS)))
