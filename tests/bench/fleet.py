"""A real controller under 128 racks of stand-in agents: its CPU, and an overload."""

import contextlib
import statistics
import time

import psutil

from nvl.client import Client
from nvl.common.errors import Unreachable
from nvl.sim import site
from tests.bench import floor
from tests.bench.load import SAMPLE_SECONDS, stand_ins
from tests.bench.printing import row, scratch
from tests.support.lab import Lab
from tests.support.services import service, write_config
from tests.support.waiting import until

RACKS = 128
NODES = 18 * RACKS


def await_nodes(client, count=NODES):
    def are_there():
        time.sleep(0.5)
        with contextlib.suppress(Unreachable):
            return client.status().nodes["schedulable"] >= count

    until(are_there, 240)


def settle():
    """Until each stand-in has sent its first tables, which cost more than later ones."""
    time.sleep(SAMPLE_SECONDS + 1)


def fill(client, racks):
    for number in range(racks):
        client.submit(f"fill{number}", nodes=16, command=["true"])


@contextlib.contextmanager
def loaded(folder, *flags, racks=RACKS):
    """Yields a lab that has no agents of its own, and a client, once all stand-ins are there."""
    lab = Lab(folder)
    config = site.write(lab.cluster.folder, 1, None, ["failure_limit=99"])
    lab.cluster.controller.start()
    try:
        with stand_ins(folder, config.listen, racks, *flags), Client(lab.config) as client:
            await_nodes(client, 18 * racks - 5 * ("--churn" in flags))
            yield lab, client
    finally:
        lab.down()


def core_shares(*processes, spells=4, seconds=10):
    """Of one core, taken together, in each of some spells."""
    time.sleep(10)
    shares = []
    for _ in range(spells):
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(seconds)
        shares.append((sum(sum(each.cpu_times()[:2]) for each in processes) - before) / seconds)
    return shares


def _shown(shares):
    return f"{statistics.median(shares):.1%} of a core ({min(shares):.1%} to {max(shares):.1%})"


def report_cpu():
    print(f"CPU under {NODES:,} agents, with a job in every rack")
    with scratch() as folder:
        with loaded(folder) as (lab, client):
            fill(client, RACKS)
            controller = lab.cluster.controller.process()
            row("the controller alone", _shown(core_shares(controller)))
            address, leader = f"127.0.0.1:{site.free_port()}", client.config.controller
            keys = {"controller": leader, "listen": address, "address": address}
            with service("nvl-telemetry", write_config(folder / "pki", "controller", **keys)) as (
                w,
                _,
            ):
                both = core_shares(controller, psutil.Process(w.pid))
                row("with a worker, both together", _shown(both))
                row("of which the controller", _shown(core_shares(controller, spells=2)))
            row("counters shed", client.status().telemetry_shed)
            lab.cluster.controller.kill()
            began = time.monotonic()
            lab.cluster.controller.start()
            await_nodes(client)
            restarted = sum(job.generation != 1 for job in client.jobs())
            took = f"{time.monotonic() - began:.0f} s, and {restarted} jobs restarted"
            row("from its start after a kill until all have reconnected", took)
        with floor.running(folder) as (server, address), stand_ins(folder, address, RACKS):
            process = psutil.Process(server.pid)
            until(lambda: process.num_fds() > NODES, 240)
            row("floor: a bare server that discards them", _shown(core_shares(process)))
