"""The settings of one replay: each node's faults, and the jobs' shape under the policy."""

import random
from dataclasses import dataclass, replace

from nvl.common.nvl72 import TRAYS_PER_RACK, places
from nvl.options.spec import JobSpec
from nvl.planning.replay.policies import PlacementPolicy
from nvl.planning.replay.work import Costs
from nvl.planning.traces.faults import FaultTrace, Outage
from nvl.planning.traces.jobs import TracedJob

FILLER = JobSpec("", "replay", 1, ("run",), priority=-1, preemptible=True)


@dataclass(frozen=True)
class Setup:
    racks: int
    slice_size: int
    placement: PlacementPolicy
    costs: Costs
    probation_seconds: float
    #: None keeps the queue full of one-slice jobs.
    jobs: list[TracedJob] | None = None
    gpus_per_node: int = 4
    filler: bool = False
    spares: int | None = None

    @property
    def name(self) -> str:
        return self.placement.value

    @property
    def has_filler(self) -> bool:
        """Without a job trace, nothing else could borrow."""
        return self.filler or (self.placement is PlacementPolicy.LENDING and self.jobs is None)

    def nodes_for(self, job: TracedJob) -> int:
        return -(-job.gpus // self.gpus_per_node)

    def spec(self, nodes: int) -> JobSpec:
        """A job of several slices, or of whole racks, is rounded up to them."""
        spec = JobSpec("", "replay", nodes, ("run",), spares=self.spares)
        if self.placement is PlacementPolicy.BLIND:
            return replace(spec, slice_size=1, spares=0)
        whole = self.placement is PlacementPolicy.RACKS
        size = TRAYS_PER_RACK if whole else min(nodes, self.slice_size)
        return replace(
            spec,
            nodes=-(-nodes // size) * size,
            slice_size=size,
            spares=0 if whole else self.spares,
            restartable=self.placement in (PlacementPolicy.DEFRAG, PlacementPolicy.LENDING),
            preemptible=self.placement is PlacementPolicy.LENDING and nodes == 1,
        )


def assign_outages(trace: FaultTrace, racks: int, seed: int) -> dict[str, list[Outage]]:
    """By node. Ids that are node names keep their place. Those past the last node are left out."""
    names = [place.name for place in places(racks)]
    assigned = {name: trace.outages[name] for name in names if name in trace.outages}
    vacant = [name for name in names if name not in assigned]
    others = [outages for name, outages in trace.outages.items() if name not in assigned]
    rng = random.Random(seed)
    rng.shuffle(vacant)
    rng.shuffle(others)
    return assigned | dict(zip(vacant, others, strict=False))
