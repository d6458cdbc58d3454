"""How often the right part is blamed, for simulated faults under simulated traffic.

Alone: python -m tests.bench.fabric_accuracy. With NVL_CORPUS set, the cabling is a real capture's.
"""

import argparse
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nvl.cli.files.cabling import read_wiring
from nvl.scaleout.cabling.leaves import Adapter, Cabling
from nvl.scaleout.cabling.rails import infer_rails
from tests.support.scale_out_detector import AT, Fabric, racks
from tests.support.scale_out_traffic import DAY, Workload

CAPTURE = "topology/topograph-8racks-ndr.txt.gz"
WARM_UP_SECONDS, FAULT_SECONDS = 30, 180


class Accuracy(NamedTuple):
    faults: int
    #: Every alert that fired at any time, be it for a second, or for a second time.
    alerts: int
    right: int
    #: Faults whose alert fired, and was firing at the end.
    found: int
    per_port_alerts: int
    #: Nodes that were degraded or failed with no fault of their own.
    wronged_nodes: int
    median_seconds: float
    mistakes: list[str]

    @property
    def precision(self):
        return self.right / self.alerts

    @property
    def recall(self):
        return self.found / self.faults


def real_cabling(corpus):
    """The capture's trays. Those without a name are told by their port on their rack's leaves."""
    wiring = read_wiring([corpus / CAPTURE])
    rails, names = infer_rails(wiring), wiring.switch_names()
    trays = defaultdict(dict)
    for link in wiring.hosts:
        if int(link.switch_port) <= 18:
            rail = rails.ports.get(link, rails.leaves[link.switch]).rail
            trays[names[link.switch][-2:], int(link.switch_port)][rail] = link.guid
    nodes = [
        (f"r{rack}-n{tray:02}", f"r{rack}", [Adapter(f"mlx5_{r}", guids[r]) for r in sorted(guids)])
        for (rack, tray), guids in sorted(trays.items())
    ]
    return nodes, Cabling.of(wiring)


def default_layout():
    return real_cabling(Path(os.environ["NVL_CORPUS"])) if "NVL_CORPUS" in os.environ else racks(8)


class PerPort:
    """The usual rule: an alert for each port that is over a threshold for two 5 s scrapes."""

    def __init__(self, fabric):
        self._fabric, self._last = fabric, fabric.totals.copy()
        self._runs = np.zeros((2, len(fabric.node)))
        self.fired = np.zeros_like(self._runs, bool)

    def scrape(self):
        rise, self._last = (self._fabric.totals - self._last).T, self._fabric.totals.copy()
        lost = rise[[AT["port_rcv_errors"], AT["port_xmit_discards"], AT["packet_seq_err"]]].max(0)
        is_lossy = (lost > 1e-4 * rise[AT["tx_packets"]]) & (rise[AT["tx_packets"]] > 50_000)
        over = [is_lossy | (self._fabric.state != 4), rise[AT["stalled_microseconds"]] > 0.2 * 5e6]
        self._runs = (self._runs + 1) * over
        self.fired |= self._runs >= 2


def start(layout, seed):
    fabric = Fabric(*layout, seed=seed)
    leaf_rails = {leaf.name: leaf.rail for leaf in layout[1].leaves if leaf.rail is not None}
    fabric.rail = np.array(
        [leaf_rails.get(*pair) for pair in zip(fabric.leaf, fabric.rail, strict=True)]
    )
    return fabric, Workload(fabric), PerPort(fabric)


def measure(layout, seeds):
    faults = found = alerts = per_port_alerts = wronged = 0
    delays, mistakes = [], []
    for seed in seeds:
        fabric, workload, per_port = start(layout, seed)
        workload.run(WARM_UP_SECONDS)
        for _ in range(1 + seed % 3):
            workload.add_fault()
        judged = set()
        for _ in range(FAULT_SECONDS // 5):
            for _ in range(5):
                workload.run(1)
                judged |= {
                    cause.labels["node"] for cause in fabric.causes.values() if cause.verdict
                }
            per_port.scrape()
        due = {f"+{fault.name}": fault for fault in workload.faults}
        wronged += sum(all(f"node={node}" not in name for name in due) for node in judged)
        fired = [(at, entry) for at, entry in fabric.log if entry.startswith("+")]
        faults, alerts = faults + len(due), alerts + len(fired)
        per_port_alerts += int(per_port.fired.sum())
        story = ", ".join(f"{fault.kind} ({fault.name})" for fault in workload.faults)
        for at, entry in fired:
            if entry in due:
                delays.append(at - due.pop(entry).begins_at)
            else:
                mistakes.append(f"seed {seed}: fired {entry[1:]} at {at} s, for {story}")
        missed = [fault.name for fault in workload.faults if fault.name not in fabric.alerts]
        found += len(workload.faults) - len(missed)
        mistakes += [f"seed {seed}: missed {name}, of {story}" for name in missed]
    median = float(np.median(delays))
    return Accuracy(faults, alerts, len(delays), found, per_port_alerts, wronged, median, mistakes)


def healthy(layout, seconds=DAY, seed=0):
    """What fired, and on how many ports the per-port rule would have."""
    fabric, workload, per_port = start(layout, seed)
    for _ in range(seconds // 5):
        workload.run(5)
        per_port.scrape()
    return fabric.log, int(per_port.fired.sum())


def report(trials=300, healthy_seconds=DAY, first_seed=0):
    layout = default_layout()
    ports = sum(len(adapters) for *_, adapters in layout[0])
    cabling = "a real capture" if "NVL_CORPUS" in os.environ else "8 made-up racks"
    print(f"Scale-out blame: simulated faults on the cabling of {cabling}, {ports} ports")
    if trials:
        result = measure(layout, range(first_seed, first_seed + trials))
        print(
            f"  {trials} trials, {result.faults} faults; {result.median_seconds:g} s to the alert"
        )
        print(
            f"  precision {result.precision:.2%}, recall {result.recall:.2%}; target 99% for each"
        )
        print(
            f"  {result.alerts} alerts, where a per-port threshold gives {result.per_port_alerts}"
        )
        print(f"  {result.wronged_nodes} nodes degraded or failed with no fault of their own")
        print("".join(f"    {mistake}\n" for mistake in result.mistakes), end="", flush=True)
    if healthy_seconds:
        log, per_port = healthy(layout, healthy_seconds, first_seed)
        fired = [entry for entry in log if entry[1].startswith("+")]
        print(f"  {healthy_seconds / 3600:g} healthy hours: {len(fired)} alerts", *fired[:5])
        print(f"  a per-port threshold fires on {per_port} ports in that time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.bench.fabric_accuracy")
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--healthy-seconds", type=int, default=DAY)
    parser.add_argument("--first-seed", type=int, default=0)
    report(**vars(parser.parse_args()))
