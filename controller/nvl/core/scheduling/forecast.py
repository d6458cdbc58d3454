"""When waiting jobs should start, if every job runs to its time limit.

The queue is played in its order, with counts of nodes. It is an estimate: jobs end early, small
ones fill gaps, and faults take nodes away.
"""

import heapq
import math
from itertools import islice

from nvl.core.scheduling.explain import could_fit, why_blocked
from nvl.core.state.job import Job
from nvl.core.state.node import Node
from nvl.core.state.view import ClusterView

MAX_FORECAST = 100


def expected_starts(cluster: ClusterView, until: str = "") -> dict[str, float]:
    """By job id, for those of the first jobs that limits say enough about. It stops at `until`."""
    jobs = [*islice(cluster.pending, MAX_FORECAST)]
    if not jobs or (until and all(job.id != until for job in jobs)):
        return {}
    # By rack, when each of its nodes comes free, soonest first.
    racks = {
        rack_id: sorted((_free_at(cluster, cluster.nodes[name]), name) for name in names)
        for rack_id, names in cluster.rack_nodes.items()
    }
    starts = {}
    for job in jobs:
        if could_fit(cluster, job) and not why_blocked(cluster, job):
            starts[job.id] = _book(cluster, job, racks)
        if job.id == until:
            break
    return {job_id: at for job_id, at in starts.items() if at < math.inf}


def _free_at(cluster: ClusterView, node: Node) -> float:
    if not cluster.is_in_service(node) or cluster.unseated_job(node.name):
        return math.inf
    owners = filter(None, (cluster.occupant(node.name), cluster.lender(node.name)))
    return max([cluster.now.unix, *(job.ends_by for job in owners)])


def _book(cluster: ClusterView, job: Job, racks: dict[str, list[tuple[float, str]]]) -> float:
    """Takes the nodes that come free first, and returns when."""
    barred, size, count = cluster.barred(job), job.slice_size, len(job.missing_slices)
    usable = {r: [n for n in racks[r] if n[1] not in barred] for r in racks} if barred else racks
    slices = heapq.nsmallest(
        count,
        (
            (nodes[end - 1][0], end, rack_id)
            for rack_id, nodes in usable.items()
            for end in range(size, min(len(nodes), count * size) + 1, size)
        ),
    )
    if len(slices) < count or not slices:
        return math.inf
    start = slices[-1][0]
    ends = start + (job.spec.time_limit_seconds or math.inf) - job.ran_seconds
    for rack_id, end in {rack_id: end for _, end, rack_id in slices}.items():
        taken = {name for _, name in usable[rack_id][:end]}
        racks[rack_id] = sorted((ends if n in taken else at, n) for at, n in racks[rack_id])
    return start
