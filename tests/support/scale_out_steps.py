"""Story steps for the scale-out network: counters go through the real detector and core."""

import asyncio
import contextlib
from dataclasses import replace

from nvl.common.hostlist import expand
from nvl.controller.agents.scale_out import ScaleOut
from nvl.core.state.hardware import Nic
from nvl.scaleout.cabling.leaves import Adapter, Cable, Cabling, Leaf
from nvl.scaleout.detection.thresholds import Thresholds
from tests.support.scale_out_detector import AT, RATE, Network

RAILS = range(4)
PACKETS_PER_SECOND = 0.55 * RATE / 4096


class FleetLedger:
    def __init__(self, fleet):
        self._fleet = fleet

    @contextlib.asynccontextmanager
    async def reading(self):
        yield self._fleet.cluster

    async def apply(self, item):
        self._fleet.put(item)


class PortSteps:
    def do_cable(self, *switches):
        """Four busy ports a node, and a leaf for each rack and rail."""
        fleet, cluster = self.fleet, self.fleet.cluster
        racks = {rack.name: cluster.nodes_of(rack.id) for rack in cluster.racks.values()}
        leaves = [
            Leaf(f"{rack}-leaf{r}", r, None, (*(Cable("", "", 1, n.name, f"ib{r}") for n in own),))
            for rack, own in racks.items()
            for r in RAILS
        ]
        for node in fleet.nodes.values():
            node.hardware = replace(node.hardware, nics=tuple(Nic(f"ib{r}") for r in RAILS))
        fleet.report(fleet.nodes)
        adapters = [Adapter(f"ib{r}") for r in RAILS]
        hosts = [(node.name, rack, adapters) for rack, own in racks.items() for node in own]
        self._cabling, self._watcher = Cabling((*leaves,)), None
        self._limits = Thresholds(**dict.fromkeys(switches, True))
        self._fabric = Network(hosts, self._cabling)
        self.do_watch(10)

    def _ports(self, nodes, nic):
        return self._fabric.where(node=expand(nodes), nic=nic)

    def do_lose(self, nodes, nic, ratio):
        lost = float(ratio) * PACKETS_PER_SECOND
        for column in ("port_rcv_errors", "packet_seq_err"):
            self._fabric.per_second[column][self._ports(nodes, nic)] = lost

    def do_stall(self, nodes, nic, fraction):
        self._fabric.stall(float(fraction), node=expand(nodes), nic=nic)

    def do_flap(self, nodes, nic):
        self._fabric.totals[self._ports(nodes, nic), AT["link_downed"]] += 1
        self.do_watch(10)

    def do_unplug(self, nodes, nic):
        self._fabric.state[self._ports(nodes, nic)] = 1

    def do_mend(self):
        self._fabric.clear()
        self._fabric.state[:] = 4

    def do_watch(self, seconds):
        """Time passes, as for `tick`. A controller that has restarted has a new detector."""
        fleet, network = self.fleet, self._fabric

        async def watch():
            if self._watcher is None or self._watcher[0] is not fleet.cluster:
                writer = FleetLedger(fleet)
                self._watcher = fleet.cluster, ScaleOut(writer, self._limits, self._cabling)
            for _ in range(int(seconds)):
                fleet.tick(1)
                for node, table in network.step():
                    self._watcher[1].observe(node, table)
                await self._watcher[1].judge(network.now)

        asyncio.run(watch())

    def do_scale_out_alerts(self):
        for alert in self.fleet.cluster.alerts.values():
            if alert.name.startswith("ScaleOut"):
                names = ("summary", "evidence", "impact", "jobs", "action", "incident")
                print(*(f"{name}: {alert.annotations.get(name)}" for name in names), sep="\n")
