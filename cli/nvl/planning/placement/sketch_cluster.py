"""Turning a sketch into the core's own state, so that the core can say why a job would wait."""

from collections import Counter
from itertools import count, islice

from nvl.core.scheduling.explain import reason_of
from nvl.core.state.cluster import Cluster
from nvl.core.state.inputs import Instant
from nvl.core.state.job import Job, JobState, Seat
from nvl.core.state.node import Failure, Finding, Hold, Node, Noted, Verdict
from nvl.core.state.policy import Policy
from nvl.options.spec import JobSpec
from nvl.planning.placement.sketch import Sketch

_FAULT = Noted(Finding("sketch", Verdict.FATAL, "failed in the sketch"), 0)


def why_it_waits(sketch: Sketch, nodes: int, size: int, spares: int) -> str:
    job = Job("asked", 1, JobSpec("asked", "", nodes, ()), size, spares, 0)
    return reason_of(_cluster(sketch), job)[1]


def _cluster(sketch: Sketch) -> Cluster:
    """Only for asking: to stay small, nodes that are alike share a record, and jobs are one."""
    cluster = Cluster(Policy(), Instant(0, 0))
    others = Job("others", 0, JobSpec("others", "", 1, ()), 1, 0, 0, JobState.RUNNING)
    cluster.add_job(others)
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
        cluster.nodes.update(dict.fromkeys(names, healthy))
        cluster.capacity.add_new(dict.fromkeys(names[:free], True), rack, rack)
        cluster.in_service.add_new(dict.fromkeys(names, True), rack, rack)
        cluster.members.update(dict.fromkeys(names[free + spares[rack] :], member))
        cluster.spares.update(dict.fromkeys(names[free : free + spares[rack]], spare))
        for cause, number in sketch.out_of_service.get(rack, {}).items():
            out = dict.fromkeys(islice(fresh, number), out_of_service[cause])
            cluster.nodes.update(out)
            names += out
        cluster.rack_nodes[rack] = set(names)
    return cluster
