"""From each kind of fault to the next finished step, under each scheduler.

docs/performance.md has the method.
"""

import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nvl.core.state.policy import Policy
from nvl.sim.hardware import Fault
from tests.bench import dead_nodes
from tests.bench.comparison import ranged
from tests.bench.fault_sites import SCHEDULERS, workers
from tests.bench.printing import scratch
from tests.bench.recovery import PATIENCE_SECONDS, Steps
from tests.support import namespaces
from tests.support.lab import ROOT, XID_79, members
from tests.support.waiting import until

#: By default a stall takes five minutes to find, and only raises an alert.
_STALLS = {"stall_seconds": 10, "stall_restarts": 1}
_WARM_UP_STEPS = 100
_HEARTBEAT_SECONDS = Policy.silence_seconds / 4


def _await_any_moment():
    """For a fault whose time depends on where it falls between two heartbeats."""
    time.sleep(random.uniform(0, _HEARTBEAT_SECONDS))


def lose_gpu(scheduler, node, _):
    worker, at = workers()[node], time.time()
    worker.kill()
    scheduler.lab.cluster.inject([node], Fault(kmsg=(XID_79,)))
    return at


def lose_link(scheduler, node, _):
    return scheduler.lab.cluster.inject([node], Fault(link_down=4))


def lose_chip(scheduler, node, _):
    return scheduler.lab.cluster.inject([node], Fault(switch_chip=7))


def lose_power(scheduler, node, _):
    connections = dead_nodes.connections_of_agent(scheduler.lab, node)
    _await_any_moment()
    connections |= dead_nodes.connections_of(workers()[node], *scheduler.daemons_on(node))
    at = time.time()
    dead_nodes.mute(connections)
    scheduler.cut_power(node)
    scheduler.lab.cluster.inject([node], Fault(power_off=True))
    assert scheduler.lab.node(node)["connected"], "the controller saw its stream close"
    return at


def hang(_, node, folder):
    _await_any_moment()
    at = time.time()
    (folder / f"hang.{node}").touch()
    return at


@dataclass
class Row:
    #: Does the harm, and returns the time at which it did.
    strike: Callable
    #: The reason code of the generation that follows. With None, the job must leave its rack.
    code: str | None
    #: A pattern for the cause that nvlctl's record of the job must give.
    cause: str
    #: How the controller's config differs from the usual one.
    settings: dict = field(default_factory=dict)


ROWS = {
    "A lost GPU": Row(lose_gpu, "swapped", "Xid 79"),
    "A fatal NVLink fault on one node": Row(lose_link, "swapped", "Xid 149"),
    "An NVLink switch chip": Row(lose_chip, None, "switch chip 7"),
    "A dead node with a BMC": Row(lose_power, "swapped", "by its BMC|saw its processes die"),
    "A dead node without one": Row(lose_power, "swapped", "saw its processes die", {"bmc": None}),
    f"A hang, with `stall_seconds = {_STALLS['stall_seconds']}`": Row(
        hang, "stalled", "is a suspect", _STALLS
    ),
}


def _await_ready(scheduler, folder):
    """Returns the job once it has a checkpoint, and its spare is as ready as it will be."""
    steps = Steps(folder)
    until(lambda: len(steps.all()) > _WARM_UP_STEPS, PATIENCE_SECONDS)
    until(lambda: any(folder.glob("saved/step-*[0-9]")))
    if scheduler.has_warm_spares:
        try:
            until(lambda: time.sleep(0.2) or "warm" in scheduler.job()["standbys"].values())
        except AssertionError as error:
            events = scheduler.lab.nvlctl("events").stdout
            error.add_note(f"{scheduler.job()}\n{events}\n{(folder / 'log').read_text()}")
            raise
    steps.await_some(random)
    return scheduler.job()


def _check(scheduler, row, before, processes, log):
    """That the job was recovered once, for that cause and in the way that its row says."""
    after, now = scheduler.job(), workers()
    (survivor, _), (spare,) = members(before), before["slices"][0]["spares"]
    latest, story = after["history"][-1], f"{after['history']}\n{log}"
    assert (after["id"], after["generation"]) == (before["id"], before["generation"] + 1), story
    assert latest["reason_code"] == (row.code or scheduler.leaves_rack_as), story
    assert re.search(row.cause, json.dumps([latest, after["verdict"]])), story
    if row.code:
        assert members(after) == [survivor, spare], story
    else:
        assert after["slices"][0]["rack"] != before["slices"][0]["rack"], story
    is_in_place = row.code == "swapped"
    source = "memory" if is_in_place else "saved"
    assert re.findall(r"going on after step \S+ from (\w+)", log) == [source], story
    if is_in_place:
        kept = [survivor, spare] if scheduler.has_warm_spares else [survivor]
        assert all(now[node] == processes[node] for node in kept), story


def measure(scheduler, row, folder):
    """A new job meets the fault on its last node."""
    folder.mkdir()
    scheduler.lab.configure(row.settings)
    scheduler.start(folder)
    before, processes = _await_ready(scheduler, folder), workers()
    struck_at = row.strike(scheduler, members(before)[-1], folder)
    recovery = Steps(folder).await_recovery(str(before["generation"]), struck_at)
    _check(scheduler, row, before, processes, (folder / "log").read_text())
    scheduler.cancel()
    until(lambda: not workers())
    return recovery.seconds


def column(name):
    with scratch() as folder, (scheduler := SCHEDULERS[name](folder)).running():
        rows = enumerate(ROWS.values())
        return [measure(scheduler, row, folder / f"job{number}") for number, row in rows]


def whole_run():
    """Each scheduler gets a network of its own, and leaves no process behind."""
    command = [*namespaces.UNSHARE_AS_ROOT, sys.executable, "-m", "tests.bench.faults"]
    return {name: json.loads(subprocess.check_output([*command, name])) for name in SCHEDULERS}


def table(runs):
    rows = [("Fault", *SCHEDULERS)]
    for index, label in enumerate(ROWS):
        rows.append((label, *(ranged([run[n][index] for run in runs], " s") for n in SCHEDULERS)))
    head, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join([head, "|---|---|---|---|", *body])


def report(size):
    if os.geteuid():
        sys.exit("slurmd needs root")
    subprocess.run([ROOT / ".ci/servers"], check=True)
    print(f"\nFrom a fault to the next finished step; whole runs: {size.runs}\n", flush=True)
    print(table([whole_run() for _ in range(size.runs)]), flush=True)


if __name__ == "__main__":
    namespaces.raise_loopback()
    dead_nodes.allow_muting()
    print(json.dumps(column(sys.argv[1])))
