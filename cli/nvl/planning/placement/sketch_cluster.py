"""Turning a sketch into the core's own state, so that the core can say why a job would wait."""

from collections import Counter
from itertools import count, islice

from nvl.core.scheduling.explain import reason_of
from nvl.core.state.findings import Finding, Noted, Verdict
from nvl.core.state.indexes import Indexes
from nvl.core.state.inputs import Instant
from nvl.core.state.job import Job, JobState, Seat
from nvl.core.state.node import Failure, Hold, Node
from nvl.core.state.outside import OutsideScheduler
from nvl.core.state.policy import Policy
from nvl.core.state.records import Records
from nvl.core.state.transient import Start, Transient
from nvl.core.state.view import ClusterView
from nvl.options.spec import JobSpec
from nvl.planning.placement.sketch import Sketch

_FAULT = Noted(Finding("sketch", Verdict.FATAL, "failed in the sketch"), 0)


def why_it_waits(sketch: Sketch, nodes: int, size: int, spares: int) -> str:
    job = Job("asked", 1, JobSpec("asked", "", nodes, ()), size, spares, 0)
    return reason_of(_cluster(sketch), job)[1]


def _cluster(sketch: Sketch) -> ClusterView:
    """Only for asking: to stay small, nodes that are alike share a record, and jobs are one."""
    others = Job("others", 0, JobSpec("others", "", 1, ()), 1, 0, 0, JobState.RUNNING)
    records = Records([others])
    indexes = Indexes(records)
    healthy = Node("", "any")
    out_of_service = {
        "failed": Node("", "any", failure=Failure(_FAULT, "")),
        "unknown": Node("", "any", silent=True),
        "drained": Node("", "any", holds={"": Hold("", 0)}),
        "slurm": Node("", "any", is_slurms=True),
    }
    member, spare = Seat(others.id, 0, 0), Seat(others.id, 0, None)
    spares: Counter[str] = Counter()
    for job in sketch.jobs:
        for part in job.slices:
            spares[part.rack] += part.spares
    fresh = map(str, count())
    for rack, free in sketch.free.items():
        names = list(islice(fresh, sketch.healthy[rack]))
        records.nodes.update(dict.fromkeys(names, healthy))
        indexes.capacity.add_new(dict.fromkeys(names[:free], True), rack, rack)
        indexes.in_service.add_new(dict.fromkeys(names, True), rack, rack)
        indexes.members.update(dict.fromkeys(names[free + spares[rack] :], member))
        indexes.spares.update(dict.fromkeys(names[free : free + spares[rack]], spare))
        for cause, number in sketch.out_of_service.get(rack, {}).items():
            out = dict.fromkeys(islice(fresh, number), out_of_service[cause])
            records.nodes.update(out)
            names += out
        indexes.rack_nodes[rack] = set(names)
    policy = Policy(outside=OutsideScheduler("slurm", "Slurm"))
    return ClusterView(policy, Instant(0, 0), records, indexes, Transient(Start(0, 0)))
