"""When waiting jobs should start, if every job runs to its time limit.

The queue is played in its order, with counts of nodes. It is an estimate: jobs end early, small
ones fill gaps, and faults take nodes away.
"""

import heapq
import math
from itertools import islice

from nvl.core.scheduling.explain import could_fit, why_blocked
from nvl.core.state.job import Job
from nvl.core.state.node import Node, Rack
from nvl.core.state.view import ClusterView

MAX_FORECAST = 100


def jobs_to_book(cluster: ClusterView, until: str = "") -> dict[str, Job]:
    """By id, the first of the queue. With `until`, up to that job if it is one of them."""
    jobs = {}
    for job in islice(cluster.pending, MAX_FORECAST):
        jobs[job.id] = job
        if job.id == until:
            return jobs
    return {} if until else jobs


class Forecast:
    """Add each rack, and then book each job. The cluster may change in between."""

    def __init__(self) -> None:
        #: By job id, for those that limits say enough about.
        self.starts: dict[str, float] = {}
        # By rack, when each of its nodes comes free, soonest first.
        self._racks: dict[str, list[tuple[float, str]]] = {}

    def add_rack(self, cluster: ClusterView, rack: Rack) -> None:
        nodes = cluster.known_nodes(cluster.rack_nodes[rack.id])
        self._racks[rack.id] = sorted((_free_at(cluster, node), node.name) for node in nodes)

    def book(self, cluster: ClusterView, job: Job) -> None:
        may_start = job.is_in_queue and could_fit(cluster, job) and not why_blocked(cluster, job)
        if may_start and (at := _book(cluster, job, self._racks)) < math.inf:
            self.starts[job.id] = at


def expected_starts(cluster: ClusterView, until: str = "") -> dict[str, float]:
    """All at once, for a cluster that no fault waits for."""
    forecast = Forecast()
    for rack in cluster.racks.values():
        forecast.add_rack(cluster, rack)
    for job in jobs_to_book(cluster, until).values():
        forecast.book(cluster, job)
    return forecast.starts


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
