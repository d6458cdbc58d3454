"""Simulated trays under the agent's real judgement and the real core, on a virtual clock.

Only the agent's event loop and the network are left out.
"""

import heapq
import itertools
from dataclasses import replace

from nvl.agent.config import GpusConfig
from nvl.agent.gpus.nvml import NvmlReader
from nvl.agent.gpus.watch import GpuWatch
from nvl.agent.health.journal import Journal
from nvl.common.nvl72 import Place
from nvl.controller.agents.intake import read_report
from nvl.core.state import inputs
from nvl.core.state.hardware import Gpu, Hardware
from nvl.proto.v1 import control_pb2 as pb
from nvl.sim import gpu_faults
from nvl.sim.gpus import SimulatedNvml
from nvl.sim.hardware import Fault
from nvl.sim.hardware import Hardware as TrayHardware
from tests.support.fleet import Fleet
from tests.support.fleet_parts import Node

#: By place. Probing a tray's GPUs costs far more than reading them, so it is done once.
_READERS = {}


class Tray(Node):
    def __init__(self, name, place, fleet):
        super().__init__(name, Hardware())
        self.fleet = fleet
        if place not in _READERS:
            machine = TrayHardware.running()
            _READERS[place] = machine, NvmlReader(SimulatedNvml(place, machine))
        self.machine, self._reader = _READERS[place]
        vars(self.machine).update(vars(TrayHardware.running()))
        #: Every line that its kernel has logged.
        self.lines = []
        self.start_agent()

    def start_agent(self):
        fleet, boot_id = self.fleet, f"boot-{self.boots}"
        path = fleet.folder / self.name
        self.watch = GpuWatch(GpusConfig(), path.with_suffix(".gpus"), boot_id, lambda: fleet.unix)
        self.journal = Journal(path.with_suffix(".log"), boot_id, self.watch.take_line)
        self.sample()

    def sample(self):
        reading = replace(self._reader.read(), read_at_seconds=self.fleet.unix)
        for finding in self.watch.take(reading, is_busy=bool(self.run and not self.end)):
            self.journal.add(finding)
        identities = [gpu.identity for gpu in reading.gpus]
        gpus = tuple(
            Gpu(g.index, g.uuid, g.name, g.pci, g.serial, g.link_count) for g in identities
        )
        first = identities[0]
        self.hardware = Hardware(
            self.watch.health.domain, False, first.chassis_serial, first.tray, gpus=gpus
        )

    def log(self, lines):
        for line in lines:
            self.lines.append(line)
            self.journal.take(len(self.lines), line)

    def report(self):
        if known := self.fleet.cluster.nodes.get(self.name):
            self.journal.acknowledge(known.log_cursors)
        message = pb.Report(
            boot_id="any",
            conditions=[finding.to_proto() for finding in self.watch.health.conditions],
            logged=[
                pb.LoggedFinding(boot_id=boot, sequence=sequence, finding=finding.to_proto())
                for boot, sequence, finding in self.journal.waiting
            ],
        )
        read = read_report(message, pb.Hello(address=self.name), self.hardware)
        told = {"conditions": read.conditions, "logged": read.logged}
        return replace(super().report(), not_ready=self.watch.health.not_ready, **told)


class Trays(Fleet):
    """Only one at a time. Schedule what happens with `at`, then `play` it."""

    def __init__(self, folder, racks, **settings):
        self.folder = folder
        self._agenda, self._order = [], itertools.count()
        names = {Place(rack, 0).chassis_serial: f"r{rack}" for rack in range(1, racks + 1)}
        super().__init__([18] * racks, rack_names=names, **settings)

    def make_node(self, name, rack, tray):
        return Tray(name, Place(rack, tray), self)

    def rack(self, number):
        return [tray for name, tray in self.nodes.items() if name.startswith(f"r{number}-")]

    def at(self, seconds, action, *arguments, **options):
        """That long from now."""
        entry = self.serving + seconds, next(self._order), lambda: action(*arguments, **options)
        heapq.heappush(self._agenda, entry)

    def play(self, then_seconds=12):
        while self._agenda:
            when, _, action = heapq.heappop(self._agenda)
            self.tick(when - self.serving)
            action()
        self.tick(then_seconds)

    def kernel_logs(self, tray, lines):
        if tray.machine.is_on:
            tray.log(lines)
            self.report([tray.name])

    def sample(self, tray):
        if tray.machine.is_on:
            tray.sample()
            self.report([tray.name])

    def strike(self, tray, *, is_logged=True, sampled_after=0.5, **fault):
        fault = Fault(**fault)
        lines = [
            *gpu_faults.apply_to_rack(tray.machine, fault),
            *gpu_faults.apply_to_gpus(tray.machine, fault),
        ]
        self.kernel_logs(tray, lines if is_logged else [])
        self.at(sampled_after, self.sample, tray)

    def power_cycle(self, tray, off_seconds, training_seconds):
        def boot():
            tray.machine.boot()
            tray.machine.training_seconds = float("inf")
            tray.boots += 1
            tray.start_agent()
            self.reconnect([tray.name])
            self.at(training_seconds / 2, self.sample, tray)
            self.at(training_seconds, trained)

        def trained():
            tray.machine.training_seconds = 0
            self.sample(tray)

        tray.machine.is_on = False
        tray.journal.save()
        tray.watch.save()
        if tray.run and not tray.end:
            tray.end = inputs.Exit(*tray.run, None, self.unix, "rebooted")
        self.cut_off([tray.name])
        self.at(off_seconds, boot)

    def blamed(self):
        """Every hardware alert that has fired, by its name and the part that it names."""
        names = ("NodeFailed", "RackFabricFault", "NVLinkDegrading")
        fired = (alert for alert in self.notices if alert.name in names and not alert.ends_at)
        return {(alert.name.value, *alert.subject.values()): alert for alert in fired}
