"""Replays in which a fault is one GPU's, and each slice is one tensor-parallel replica.

They compare what a replica does once it has no spare: drop out, go on reduced, or go on boosted.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from nvl.common.nvl72 import GPU_ADDRESSES, TRAYS_PER_RACK
from nvl.core.jobs import shards
from nvl.core.state import inputs
from nvl.core.state.findings import Finding, Verdict
from nvl.core.state.hardware import Gpu
from nvl.core.state.job import Job
from nvl.core.state.progress import Progress
from nvl.options.spec import JobSpec, Recovery
from nvl.planning.replay.player import Replay, Totals
from nvl.planning.replay.policies import GroupPolicy
from nvl.planning.replay.setup import Setup
from nvl.planning.traces.faults import Outage

_GPUS = tuple(Gpu(index, pci=pci) for index, pci in enumerate(GPU_ADDRESSES))
_FAULT = Finding("trace", Verdict.FATAL, "a fault in the trace", pci=GPU_ADDRESSES[0])
_WATTS = 1200


@dataclass(frozen=True)
class GroupSetup(Setup):
    policy: GroupPolicy = GroupPolicy.DROP

    @property
    def name(self) -> str:
        return self.policy.value

    def spec(self, nodes: int) -> JobSpec:
        spec = super().spec(nodes)
        if self.policy is GroupPolicy.DROP:
            return spec
        size = len(_GPUS) * (spec.slice_size or nodes)
        return replace(spec, degradable=True, tensor_parallel=size, recovery=Recovery.IN_PLACE)


class GroupReplay(Replay):
    def __init__(self, setup: GroupSetup, outages: Mapping[str, list[Outage]]) -> None:
        super().__init__(setup, outages)
        #: In node-seconds at full speed, before restarts and checkpoints are paid for.
        self._throughput = 0.0
        if setup.policy is GroupPolicy.BOOST:
            # A rack that is built for it: every GPU can have the most, all at once.
            rack_watts = math.ceil(len(_GPUS) * TRAYS_PER_RACK * _WATTS * shards.MOST_BOOST)
            self._cluster.policy = replace(self._cluster.policy, power_boost_watts=rack_watts)
            most = _WATTS * shards.MOST_BOOST
            progress = Progress("", "", 0, power_limit_watts=_WATTS, most_power_watts=most)
            self._put([replace(progress, node=name) for name in self._hardware])

    def play(self, until: float, on_time: Callable[[float], None]) -> Totals:
        totals, setup = super().play(until, on_time), self._setup
        faultless = setup.racks * (TRAYS_PER_RACK // setup.slice_size) * setup.slice_size
        if setup.jobs is None and totals.seconds:
            totals.throughput_loss = max(0, 1 - self._throughput / (faultless * totals.seconds))
        return totals

    def _advance(self, when: float) -> None:
        seconds = when - self._now
        for run in self._running.values():
            self._throughput += seconds * run.nodes * (run.period.speed if run.period else 0)
        # A failed node that is at work counts among those that could be.
        self._totals.healthy += seconds * len(self._down & self._cluster.members.keys())
        super()._advance(when)

    def _report(self, name: str) -> inputs.Report:
        report = super()._report(name)
        hardware = replace(report.hardware, gpus=_GPUS)
        return replace(report, hardware=hardware, conditions=(_FAULT,) * len(report.conditions))

    def _repair(self, name: str) -> list[inputs.Input]:
        """The GPU comes back with no reboot, so that a reduced replica runs on until then."""
        self._down.remove(name)
        return [inputs.ClearNodes((name,), "replay"), self._report(name)]

    def _speed(self, job: Job) -> float:
        if not (job.kept_gpus and job.sharding):
            return 1
        size, boosts = job.sharding.tensor_parallel, job.sharding.boosts
        working = sum(
            shards.strength(len(replica.slots), size, boosts.get(replica.number))
            for replica in shards.replicas(self._cluster, job)
        )
        return working / (len(job.ranks) * len(_GPUS))
